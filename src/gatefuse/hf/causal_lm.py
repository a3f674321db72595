"""The language model in transformers: logits, their loss, and `generate`."""

from typing import Any

import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..models.layers import linear
from ..models.pointer import Pointer
from .calls import CACHE, rename_cache, share_of_step, transformers_forward
from .config import GatefuseConfig
from .model import GatefusePreTrainedModel


class GatefuseForCausalLM(GatefusePreTrainedModel, transformers.GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "embedding.weight"}  # noqa: RUF012

    def __init__(self, config: GatefuseConfig) -> None:
        super().__init__(config)
        if self.sizes.pointer_reach:
            self.pointer = Pointer(self.sizes, self.ops)
        if config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, False, device="meta")
            self.lm_head.weight = self.embedding.weight
        else:
            self.lm_head = linear(config.hidden_size, config.vocab_size)
        self.register_load_state_dict_pre_hook(_fill_in_tied_head)
        self.post_init()

    @transformers_forward
    def forward(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: transformers.Cache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """`input_ids` may be left out for `inputs_embeds`, which the pointer cannot copy.

        With a pointer, the logits are the mixture's log-probabilities.
        """
        rows = self._rows(input_ids, inputs_embeds)
        read = self._read(
            rows, attention_mask, position_ids, output_hidden_states, cache, use_cache
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(read.output.last_hidden_state[:, kept])
        if read.candidates is not None:
            kept = kept.to(read.positions.device) if isinstance(kept, Tensor) else kept
            logits = read.candidates.mixed(logits, read.positions[:, kept])
        loss = None
        # Not a named parameter: `Trainer` would then want it in every batch that it evaluates.
        shift_labels = others.get("shift_labels")
        if labels is not None or shift_labels is not None:
            loss = self.loss_function(
                logits=logits,
                labels=labels,
                vocab_size=logits.shape[-1],
                shift_labels=shift_labels,
                num_items_in_batch=num_items_in_batch,
            )
            targets = labels[..., 1:] if shift_labels is None else shift_labels  # type: ignore[index]
            loss = self._with_added(loss, read.added, share_of_step(targets, num_items_in_batch))
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=read.output.hidden_states,
            **{CACHE: read.output.get(CACHE)},
        )

    def generate(self, *args: Any, **options: Any) -> Any:
        kind = options.get("cache_implementation")
        if kind not in (None, "dynamic"):
            raise ValueError(
                f"cache_implementation={kind!r} is for keys and values, and a gatefuse model has "
                "a state of its own: leave it out"
            )
        if self.generation_config.bos_token_id is None:  # a folder names only the stop token
            self.generation_config.bos_token_id = self.config.bos_token_id
        return super().generate(*args, **rename_cache(options, CACHE))


def _fill_in_tied_head(model: Any, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A folder's weights have no `lm_head`, and `load_state_dict` takes them all the same."""
    if model.config.tie_word_embeddings and f"{prefix}embedding.weight" in weights:
        weights.setdefault(f"{prefix}lm_head.weight", weights[f"{prefix}embedding.weight"])
