"""Importing this lets `AutoModelForCausalLM` and `AutoTokenizer` load a gatefuse model folder."""

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
import transformers
from tokenizers import processors
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.modeling_outputs import CausalLMOutput

from .kernels import select
from .models import LanguageModel, ModelConfig
from .models.block import BlockState
from .models.language_model import has_state
from .recipes.base.formats import check_version
from .recipes.data.tokenizer import end_token

__all__ = ["GatefuseConfig", "GatefuseForCausalLM", "GatefuseTokenizer"]


class GatefuseConfig(transformers.PretrainedConfig):
    """A folder's `config.json`. `from_pretrained(..., kernels="fused")` chooses the kernels."""

    model_type = "gatefuse"

    def __init__(self, kernels: str = "eager", **stored: Any) -> None:
        if "model" in stored:  # transformers also makes an empty one, to find the defaults
            check_version(stored, "model", "config.json")
        super().__init__(**stored)
        self.kernels = kernels
        self.bos_token_id = self.pad_token_id = stored.get("eos_token_id")


class GatefuseTokenizer(transformers.PreTrainedTokenizerFast):
    """Starts each text with the end-of-text token, as training does, and pads on the left."""

    padding_side = "left"

    @classmethod
    def from_pretrained(cls, *args: Any, **options: Any) -> "GatefuseTokenizer":
        # Not in `__init__`: given one, transformers reads only a part of tokenizer.json.
        self = super().from_pretrained(*args, **{"split_special_tokens": True} | options)
        name = end_token(self.backend_tokenizer)
        self.bos_token = self.eos_token = self.pad_token = name
        self.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=[name, "$A"],
            pair=[name, "$A", name, "$B"],
            special_tokens=[(name, self.backend_tokenizer.token_to_id(name))],
        )
        return self


@dataclass
class _Carry:
    """The state after `tokens`, which one call of `generate` keeps from step to step."""

    tokens: Tensor | None = None
    state: list[BlockState] | None = None

    def resume(self, tokens: Tensor) -> tuple[int, list[BlockState] | None]:
        """How many of `tokens` were read, and the state. A beam may continue another's row."""
        if self.tokens is None or self.tokens.shape[1] >= tokens.shape[1]:
            return 0, None
        done = self.tokens.shape[1]
        if torch.equal(tokens[:, :done], self.tokens):
            return done, self.state
        found, rows = (tokens[:, None, :done] == self.tokens).all(2).max(1)
        if not found.all():
            return 0, None
        return done, tree_map_only(Tensor, lambda part: part[rows], self.state)


class GatefuseForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = GatefuseConfig
    _is_stateful = True
    _keys_to_ignore_on_load_unexpected = ("head.weight",)

    def __init__(self, config: GatefuseConfig) -> None:
        super().__init__(config)
        self.ops, self.sizes = select(config.kernels), ModelConfig(**config.model)
        model = LanguageModel(self.sizes, config.vocab_size, ops=self.ops)
        # With the same children under the same names, both classes read the same weights.
        for name, child in model.named_children():
            self.add_module(name, child)
        self.activation_checkpointing = False
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """The layers have started their own weights."""

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        carry: _Carry | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        """Given `carry`, there are logits for the last token only."""
        model, resets = cast(LanguageModel, self), input_ids == self.config.eos_token_id
        if attention_mask is not None:  # a text starts afresh after padding
            resets = resets | F.pad(attention_mask[:, :-1] == 0, (1, 0))
        if carry is None:
            hidden, _state = LanguageModel.forward(model, input_ids, resets)
        else:
            done, state = carry.resume(input_ids)
            if state is None:
                done = 0
                state = (
                    LanguageModel.initial_state(model, len(input_ids)) if has_state(model) else None
                )
            hidden, state = LanguageModel.forward(
                model, input_ids[:, done:], resets[:, done:], state
            )
            hidden, carry.tokens, carry.state = hidden[:, -1:], input_ids.clone(), state
        logits, loss = LanguageModel.logits(model, hidden), None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)

    def generate(self, *args: Any, **options: Any) -> Any:
        """The state is not a cache that transformers knows, so it travels beside the inputs."""
        return super().generate(*args, **options | {"use_cache": False, "carry": _Carry()})


transformers.AutoConfig.register(GatefuseConfig.model_type, GatefuseConfig)
transformers.AutoModelForCausalLM.register(GatefuseConfig, GatefuseForCausalLM)
transformers.AutoTokenizer.register(GatefuseConfig, GatefuseTokenizer)
