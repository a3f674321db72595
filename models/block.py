"""A block: a mixer and an MLP, each behind a norm, on the residual stream."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels import Ops
from .config import BUILT_IN_MIXERS, ModelConfig
from .layers import INIT_STD, AddRMSNorm, SwiGLUMLP, output_std
from .mixers.pooled_means import PooledHeads, PooledState
from .mixers.registry import build_mixer


class BlockState(NamedTuple):
    mixer: Any = None
    pooled: PooledState | None = None


class Block(nn.Module):
    """Takes and returns the stream as `x + residual`: each add is left to the norm after it."""

    def __init__(self, config: ModelConfig, mixer: str, pooled: bool, ops: Ops) -> None:
        super().__init__()
        width, out_std = config.width, output_std(config)
        self.dropout = nn.Dropout(config.dropout)
        self.slot = "recurrence" if mixer == "recurrence" else "mixer"  # its name in stored weights
        self.add_module(f"{self.slot}_norm", AddRMSNorm(width, ops=ops))
        self.add_module(self.slot, build_mixer(mixer, config, ops))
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
        if config.zero_init:
            for layer in self.children():
                if mixer in BUILT_IN_MIXERS or layer is not self.mixing:  # a plugin starts its own
                    _zero_init(layer, width)

    @property
    def mixing(self) -> Any:
        return getattr(self, self.slot)

    def initial_state(self, batch: int) -> BlockState:
        pooled = self.pooled.initial_state(batch) if self.pooled else None
        return BlockState(self.mixing.initial_state(batch), pooled)

    def forward(
        self, x: Tensor, residual: Tensor | None, resets: Tensor | None, state: BlockState
    ) -> tuple[Tensor, Tensor, BlockState]:
        x, stream = getattr(self, f"{self.slot}_norm")(self.dropout(x), residual)
        dtype = x.dtype
        x, mixer_state = self.mixing(x, resets, state.mixer)
        x, pooled_state = x.to(dtype), None  # a plugin's fp32 result would widen the stream
        if self.pooled is not None:
            x, stream = self.pooled_norm(self.dropout(x), stream)
            x, pooled_state = self.pooled(x, resets, state.pooled)
        x, stream = self.mlp_norm(self.dropout(x), stream)
        return self.mlp(x), stream, BlockState(mixer_state, pooled_state)


@torch.no_grad()
def _zero_init(layer: nn.Module, width: int) -> None:
    """Projections that write to the stream start at zero, and the others at 1/√width."""
    for name, child in layer.named_children():
        if isinstance(child, nn.Linear):
            child.weight *= 0 if name in ("out", "down") else width**-0.5 / INIT_STD
