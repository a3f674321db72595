"""The trunk as a transformers model, under the same names as in a folder."""

import itertools
import warnings
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from ..kernels import select
from ..models.config import ModelConfig
from ..models.layers import INIT_STD
from ..models.pointer import Candidates, Pointer, StepCandidates, ids_of
from ..models.registry import require_patches
from ..models.states import State, map_tensors
from ..models.trunk import Trunk
from .cache import StateLayer
from .calls import CACHE, transformers_forward
from .config import GatefuseConfig
from .rows import Rows, reorder, restarts


class Read(NamedTuple):
    output: BaseModelOutputWithPast
    added: dict[str, Tensor]  # the layers' losses
    candidates: Candidates | StepCandidates | None  # of the pointer
    positions: Tensor  # [B, new tokens]: where each stands among the candidates' positions


class GatefusePreTrainedModel(transformers.PreTrainedModel, Trunk):
    """A subclass adds its head, and then calls `post_init`."""

    config: GatefuseConfig
    loss_function: Any
    generation_config: Any
    config_class = GatefuseConfig
    supports_gradient_checkpointing = True
    _input_embed_layer = "embedding"
    _no_split_modules = ("Block", "Pointer")
    _skip_keys_device_placement = ("cache", "past_key_values")
    _keys_to_ignore_on_load_unexpected = (r"^head\.weight$", r"^pointer\.", r"^lm_head\.weight$")

    def __init__(self, config: GatefuseConfig) -> None:
        super().__init__(config)
        if config.kernels == "fused" and __package__ != "gatefuse.hf":
            raise ValueError(
                'an export has no fused kernels: for kernels="fused", import gatefuse.hf and '
                "load it without trust_remote_code"
            )
        require_patches(getattr(config, "patches", []))
        self.add_trunk(ModelConfig(**config.model), config.vocab_size, select(config.kernels))
        self.pointer: Pointer | None = None
        self.gradient_checkpointing = False
        self._awaits_weights = False

    def post_init(self) -> None:
        super().post_init()
        self._awaits_weights = torch.get_default_device().type == "meta"

    def mark_loaded(self) -> None:
        """For a loader other than `from_pretrained`, so that nothing starts the weights anew."""
        self._awaits_weights = False

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """What a folder lacked takes its value from a new model: layers start their own weights.

        Only the call that ends the loading does so. Loading an adapter makes another.
        """
        lacking = {
            name: tensor
            for name, tensor in _tensors(self).items()
            if not (tensor.is_meta or getattr(tensor, "_is_hf_initialized", False))
        }
        if self._awaits_weights and lacking:
            with torch.device("cpu"):
                fresh = _tensors(type(self)(self.config))
            for name in lacking.keys() & fresh.keys():
                lacking[name].copy_(fresh[name])
        self._awaits_weights = False

    def _init_weights(self, module: nn.Module) -> None:
        """Only for the rows that `resize_token_embeddings` adds."""
        if isinstance(module, nn.Embedding | nn.Linear):
            nn.init.normal_(module.weight, std=INIT_STD)

    def save_pretrained(self, *args: Any, **options: Any) -> Any:
        if self.pointer is None:
            self.config.model = self.config.model | {"pointer_reach": 0}
        self.config.model = self.config.model | {"tied_head": self.config.tie_word_embeddings}
        self.config.labels = self._labels()
        if self.config.labels or self.config.task != "chat":
            plain = "classify" if self.config.labels else "pretrain"
            self.config.task = self._dense_task() or plain
        return super().save_pretrained(*args, **options)

    def _labels(self) -> list[str]:
        """The classes that `gatefuse.load` is to expect a head for."""
        return []

    def _dense_task(self) -> str | None:
        """The folder's own task, if this model still has the multilabel or regression head."""
        return None

    def _rows(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Rows:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give either input_ids or inputs_embeds")
        inputs: Any = inputs_embeds if input_ids is None else input_ids
        if inputs.ndim != (3 if input_ids is None else 2) or not inputs.numel():
            raise ValueError(
                "input_ids must be [batch, tokens] and inputs_embeds [batch, tokens, width], "
                f"with at least one token; got {[*inputs.shape]}"
            )
        if self.config.end_of_text_id is None:  # an open model's tokens never start a document
            resets = inputs.new_zeros(inputs.shape[:2], dtype=torch.bool)
        elif input_ids is None:
            end = torch.full((1, 1), self.config.end_of_text_id, device=inputs.device)
            resets = (inputs == self.embedding(end).to(inputs)).all(2)
        else:
            resets = input_ids == self.config.end_of_text_id
        return Rows(inputs, torch.ones_like(resets), resets, ids_of(inputs).clone())

    def _read(
        self,
        new: Rows,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        output_hidden_states: bool | None,
        cache: Any = None,
        use_cache: bool | None = None,
    ) -> Read:
        """Reads `new`, which follows what `cache` holds."""
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if cache is None and use_cache:
            cache = transformers.DynamicCache()
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        past = StateLayer() if cache is None else StateLayer.of(cache)
        whole = self._after(past, new, attention_mask, position_ids)

        lacks_pointer = self.pointer is not None and past.pointer is None  # another class made it
        continues = past.can_continue(whole) and not lacks_pointer
        rows = whole.cut_off_padding().span(-new.length if continues else None, None)
        state = past.state if continues or cache is None else self._empty_state(rows)
        order, back = rows.padding_first()
        rows, back = rows.reordered(order), back[:, -new.length :]
        reading = self.read(
            rows.inputs,
            rows.resets,
            state,
            recompute=self.gradient_checkpointing and self.training,
            keep_streams=bool(output_hidden_states),
        )
        candidates, entries = None, None
        if self.pointer is not None:
            before = past.pointer if continues else None
            candidates, entries = self.pointer.read(reading.hidden, rows.ids, rows.resets, before)
        past.rows, past.state, past.pointer = whole, reading.state, entries

        states = [reorder(each, back) for each in (*reading.streams, reading.hidden)]
        output = BaseModelOutputWithPast(
            last_hidden_state=states[-1],
            hidden_states=tuple(states) if output_hidden_states else None,
            **{CACHE: cache},
        )
        return Read(output, reading.report.summed_losses(), candidates, back)

    def _after(
        self,
        past: StateLayer,
        new: Rows,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
    ) -> Rows:
        """The cached tokens and the new ones, with their mask and their documents."""
        if past.rows is None:
            whole = new._replace(inputs=new.inputs.clone())  # the caller may write to its own
        elif len(past.rows.mask) == len(new.mask):
            whole = past.rows.followed_by(new, self.embedding)
        else:
            raise ValueError(
                f"the cache has {len(past.rows.mask)} sequences and the input {len(new.mask)}: for "
                "beams or several samples, call cache.batch_repeat_interleave first"
            )
        whole = whole.masked(attention_mask)
        done = past.get_seq_length()
        if new.inputs.is_floating_point() and _hides_a_prompt(whole, done):
            warnings.warn(
                "inputs_embeds holds the end-of-text token after other vectors, and the model sees "
                "nothing before that token. After a soft prompt, tokenise the text with "
                "add_special_tokens=False",
                stacklevel=2,
            )
        if position_ids is None:
            return whole
        starts = nn.functional.pad(restarts(position_ids, whole.mask[:, done:]), (done, 0))
        return whole._replace(resets=whole.resets | starts)

    def _empty_state(self, rows: Rows) -> State | None:
        if not self.has_state:
            return None
        state = self.prefill_state(len(rows.mask))
        return map_tensors(lambda tensor: tensor.to(rows.inputs.device), state)

    def _with_added(self, loss: Tensor, added: dict[str, Tensor], share: Tensor | float) -> Tensor:
        """In training, `loss` plus the layers' own losses, at this batch's share of the step."""
        if not (self.training and added):
            return loss
        return loss + share * sum(each.to(loss.device) for each in added.values())


class GatefuseModel(GatefusePreTrainedModel):
    """The final hidden states, with no head."""

    def __init__(self, config: GatefuseConfig) -> None:
        super().__init__(config)
        self.post_init()

    @transformers_forward
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: transformers.Cache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **_: Any,
    ) -> BaseModelOutputWithPast:
        rows = self._rows(input_ids, inputs_embeds)
        read = self._read(
            rows, attention_mask, position_ids, output_hidden_states, cache, use_cache
        )
        return read.output


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def _hides_a_prompt(rows: Rows, done: int) -> bool:
    """Whether a document starts among the new tokens, after others that are not padding."""
    return bool((rows.resets & rows.mask & (rows.mask.cumsum(1) > 1))[:, done:].any())
