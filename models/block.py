"""A block: a mixer and an MLP, each behind a norm, on the residual stream."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from ..kernels import Ops
from .config import ModelConfig
from .layers import INIT_STD, AddRMSNorm, SwiGLUMLP
from .mixers.pooled_means import PooledHeads, PooledState
from .mixers.recurrence import Recurrence


class BlockState(NamedTuple):
    recurrence: Tensor | None = None
    pooled: PooledState | None = None


class Block(nn.Module):
    """Takes and returns the stream as `x + residual`: each add is left to the norm after it."""

    def __init__(self, config: ModelConfig, pooled: bool, ops: Ops) -> None:
        super().__init__()
        width, out_std = config.width, INIT_STD / math.sqrt(2 * config.layers)
        self.dropout = nn.Dropout(config.dropout)
        self.recurrence_norm = AddRMSNorm(width, ops=ops)
        self.recurrence = Recurrence(width, ops=ops, out_std=out_std)
        self.pooled: PooledHeads | None = None
        if pooled:
            self.pooled_norm = AddRMSNorm(width, ops=ops)
            self.pooled = PooledHeads(
                width,
                head_dim=config.pooled_head_dim,
                chunk=config.pooled_chunk,
                window=config.pooled_window,
                recency=config.pooled_recency,
                ops=ops,
                out_std=out_std,
            )
        self.mlp_norm = AddRMSNorm(width, ops=ops)
        self.mlp = SwiGLUMLP(width, config.mlp_width, ops=ops, out_std=out_std)

    def forward(
        self, x: Tensor, residual: Tensor | None, resets: Tensor | None, state: BlockState
    ) -> tuple[Tensor, Tensor, BlockState]:
        x, stream = self.recurrence_norm(self.dropout(x), residual)
        x, recurrence_state = self.recurrence(x, resets, state.recurrence)
        pooled_state = None
        if self.pooled is not None:
            x, stream = self.pooled_norm(self.dropout(x), stream)
            x, pooled_state = self.pooled(x, resets, state.pooled)
        x, stream = self.mlp_norm(self.dropout(x), stream)
        return self.mlp(x), stream, BlockState(recurrence_state, pooled_state)
