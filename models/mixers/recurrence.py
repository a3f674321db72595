"""The gated linear recurrence, computed by a parallel scan."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...kernels import Ops, select
from ..config import ModelConfig
from ..layers import INIT_STD, fp8_sites, initialised, linear, output_std
from ..promises import only_projects, traceable
from ..states import zeros_beside


class Recurrence(nn.Module):
    """`W_out·(c·f(o))`, where `c[t] = (1 - g)·c[t-1] + g·m` and `g = sigmoid(z + b)`.

    `output_gate` names `f`. `b` starts with the channels' time constants spread between the two.
    With `state_shift`, the output reads a learned mix of `c[t]` and `c[t-1]` in place of `c[t]`.
    """

    def __init__(
        self,
        width: int,
        *,
        ops: Ops | None = None,
        out_std: float = INIT_STD,
        output_gate: str = "silu",
        time_constants: Sequence[float] = (2.0, 256.0),
        state_shift: bool = False,
    ) -> None:
        super().__init__()
        self.ops = ops or select()
        self.output_gate = output_gate
        self.project = linear(width, width, parts=3)  # z, m and o
        self.out = linear(width, width, out_std)
        fastest, slowest = map(math.log, time_constants)
        spread = torch.linspace(fastest, slowest, width).exp()
        self.gate_bias = nn.Parameter(torch.logit(1 / spread))
        self.state_shift = nn.Parameter(torch.full((width,), 0.5)) if state_shift else None

    @classmethod
    def from_config(cls, config: ModelConfig, *, ops: Ops) -> "Recurrence":
        layer = cls(
            config.width,
            ops=ops,
            out_std=output_std(config),
            output_gate=config.output_gate,
            time_constants=config.time_constants,
            state_shift=config.state_shift,
        )
        return initialised(layer, config, output=layer.out)

    def initial_state(self, batch: int) -> Tensor:
        return zeros_beside(self.gate_bias, batch, len(self.gate_bias))

    @traceable
    @only_projects("project")
    def forward(
        self, x: Tensor, resets: Tensor | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """`x` is `[B, T, width]`, `resets` marks document starts, and `state` is `c[-1]`."""
        readout = self.output_gate, self.state_shift
        project, out = fp8_sites(self.project), fp8_sites(self.out)
        if project and out and state is None:  # the same as below, but the scan writes fp8
            weights = self.project.weight, self.gate_bias, self.out.weight
            sites = [*project.of_matmul(), *out.of_matmul()]
            return self.ops.fp8_recurrence(x, *weights, resets, *readout, sites), None
        y, state = self.ops.packed_scan(self.project(x), self.gate_bias, state, resets, *readout)
        return self.out(y), state
