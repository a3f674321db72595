"""The gated linear recurrence, computed by a parallel scan."""

import math

import torch
from torch import Tensor, nn

from ...kernels import Ops, select
from ..config import ModelConfig
from ..layers import INIT_STD, linear, output_std
from .registry import register_mixer

TIME_CONSTANTS = (2.0, 256.0)  # in tokens, of the fastest and the slowest channel at the start


class Recurrence(nn.Module):
    """`W_out·(c·silu(o))`, where `c[t] = (1 - g)·c[t-1] + g·m` and `g = sigmoid(z + b)`."""

    def __init__(self, width: int, *, ops: Ops | None = None, out_std: float = INIT_STD) -> None:
        super().__init__()
        self.ops = ops or select()
        self.project = linear(width, width, parts=3)  # z, m and o
        self.out = linear(width, width, out_std)
        fastest, slowest = map(math.log, TIME_CONSTANTS)
        time_constants = torch.linspace(fastest, slowest, width).exp()
        self.gate_bias = nn.Parameter(torch.logit(1 / time_constants))

    def initial_state(self, batch: int) -> Tensor:
        return self.gate_bias.new_zeros(batch, len(self.gate_bias))

    def forward(
        self, x: Tensor, resets: Tensor | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`x` is `[B, T, width]`, `resets` marks document starts, and `state` is `c[-1]`."""
        y, state = self.ops.packed_scan(self.project(x), self.gate_bias, state, resets)
        return self.out(y), state


@register_mixer("recurrence")
def _recurrence(config: ModelConfig, *, ops: Ops) -> Recurrence:
    return Recurrence(config.width, ops=ops, out_std=output_std(config))
