"""The language model: an embedding, blocks on a residual stream, and the embedding as the head."""

import itertools
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..kernels import Ops, select
from ..kernels.contract import autocast_dtype
from ..kernels.plugins import BUILT_IN
from .block import Block, BlockState
from .config import BUILT_IN_MIXERS, ModelConfig
from .layers import INIT_STD, AddRMSNorm

# A normed embedding reaches the head nearly unchanged at first, so a token's own logit starts at
# width × std. So does the loss, and above 41 the fused loss takes its slow path for overflows.
MAX_OWN_LOGIT = 16


class LanguageModel(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, *, ops: Ops | None = None) -> None:
        super().__init__()
        self.config, self.ops = config, ops or select()
        self.embedding = nn.Embedding(vocab_size, config.width)
        largest = MAX_OWN_LOGIT / config.width if config.embedding_norm else INIT_STD
        nn.init.normal_(self.embedding.weight, std=min(INIT_STD, largest))
        self.embedding_norm = (
            nn.RMSNorm(config.width, 1e-6, False) if config.embedding_norm else nn.Identity()
        )
        pooled, mixers = config.pooled_blocks(), itertools.cycle(config.mixers)
        self.blocks = nn.ModuleList(
            Block(config, next(mixers), number in pooled, self.ops)
            for number in range(1, config.layers + 1)
        )
        self.dropout = nn.Dropout(config.dropout)
        self.norm = AddRMSNorm(config.width, ops=self.ops)
        self._score = self.ops.linear_cross_entropy
        self.activation_checkpointing = False  # keep only each block's inputs, and run it twice

    def initial_state(self, batch: int) -> list[BlockState]:
        """The state to give `forward` with the first piece of a text."""
        return [block.initial_state(batch) for block in cast(list[Block], self.blocks)]

    def forward(
        self, tokens: Tensor, resets: Tensor | None = None, state: list[BlockState] | None = None
    ) -> tuple[Tensor, list[BlockState] | None]:
        """Final hidden states `[B, T, width]` of `tokens` `[B, T]`, and the state if one came in.

        `resets` `[B, T]` is true where a document starts; nothing crosses such a boundary.
        """
        x, residual = self.embedding_norm(self.embedding(tokens)), None
        # The stream keeps the dtype with which it starts. fp16 has too little range for it.
        if autocast_dtype(x) == torch.bfloat16 and not self.config.residual_in_fp32:
            x = x.bfloat16()
        states, recompute = [], self.activation_checkpointing and torch.is_grad_enabled()
        for index, block in enumerate(self.blocks):
            carried = BlockState() if state is None else state[index]
            inputs = (x, residual, resets, carried)
            x, residual, carried = (
                checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)
            )
            states.append(carried)
        hidden, _ = self.norm(self.dropout(x), residual)
        return hidden, None if state is None else states

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.embedding.weight)

    def loss(
        self, tokens: Tensor, targets: Tensor, resets: Tensor | None = None, reduction: str = "mean"
    ) -> Tensor:
        """The cross-entropy of `targets`, of which -100 is ignored."""
        hidden, _ = self(tokens, resets)
        return self._score(hidden, self.embedding.weight, targets, reduction=reduction)

    def compile_layers(self) -> None:
        """Apply `torch.compile` to each layer and to the loss, in place.

        Every layer starts and ends with a matmul, so there is nothing to fuse across layers, and
        each kind is compiled once whatever the depth.
        """
        options: dict[str, Any] = {"fullgraph": not has_plugins(self), "dynamic": False}
        for layer in (*(layer for block in self.blocks for layer in block.children()), self.norm):
            if not isinstance(layer, nn.Dropout):
                layer.compile(**options)
        self._score = torch.compile(self._score, **options)


def has_plugins(model: LanguageModel) -> bool:
    backends, mixers = set(model.ops.backends.values()), set(model.config.mixers)
    return not (backends <= {*BUILT_IN} and mixers <= {*BUILT_IN_MIXERS})


def has_state(model: LanguageModel) -> bool:
    """Without it, generation must read the whole text again for each token."""
    return all(hasattr(block.mixing, "initial_state") for block in model.blocks)
