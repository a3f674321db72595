"""A block: a mixer and an MLP, each behind a norm, on the residual stream."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels import Ops
from .config import BUILT_IN_MIXERS, ModelConfig
from .layers import INIT_STD, AddRMSNorm, SwiGLUMLP, output_std
from .mixers.pooled_index import IndexedHeads
from .mixers.pooled_means import PooledHeads
from .mixers.registry import build_mixer


class BlockState(NamedTuple):
    mixer: Any = None
    pooled: Any = None


class Block(nn.Module):
    """Takes and returns the stream as `x + residual`: each add is left to the norm after it."""

    def __init__(self, config: ModelConfig, mixer: str, pooled: bool, ops: Ops) -> None:
        super().__init__()
        width, out_std = config.width, output_std(config)
        self.dropout = nn.Dropout(config.dropout)
        indexed = pooled and config.pooled_kind == "index"
        replaced = indexed and mixer == "recurrence"  # indexed heads follow any other mixer
        # The mixer's name in stored weights.
        self.slot = "recurrence" if mixer == "recurrence" and not replaced else "mixer"
        self.add_module(f"{self.slot}_norm", AddRMSNorm(width, ops=ops))
        self.add_module(
            self.slot, IndexedHeads(config, ops) if replaced else build_mixer(mixer, config, ops)
        )
        self.pooled: PooledHeads | IndexedHeads | None = None
        if pooled and not replaced:
            self.pooled_norm = AddRMSNorm(width, ops=ops)
            self.pooled = (
                IndexedHeads(config, ops)
                if indexed
                else PooledHeads(
                    width,
                    head_dim=config.pooled_head_dim,
                    chunk=config.pooled_chunk,
                    window=config.pooled_window,
                    recency=config.pooled_recency,
                    ops=ops,
                    out_std=out_std,
                )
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

    @property
    def stateful(self) -> tuple[Any, Any]:
        """The layer behind each field of its state."""
        return self.mixing, self.pooled

    def initial_state(self, batch: int) -> BlockState:
        return BlockState(
            *(None if layer is None else layer.initial_state(batch) for layer in self.stateful)
        )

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
