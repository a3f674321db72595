"""The norm and the MLP. Each takes the ops to run on, eager by default."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import Ops, select
from .config import ModelConfig

INIT_STD = 0.02


def output_std(config: ModelConfig) -> float:
    """For a projection that writes to the residual stream, as in GPT-2."""
    return INIT_STD / math.sqrt(2 * config.layers)


def linear(inputs: int, outputs: int, std: float = INIT_STD, *, parts: int = 1) -> nn.Linear:
    """`parts` projections of `outputs` each, packed into one. Muon treats each on its own."""
    layer: Any = nn.Linear(inputs, parts * outputs, bias=False)
    layer.packed_parts = parts
    nn.init.normal_(layer.weight, std=std)
    return layer


class AddRMSNorm(nn.Module):
    """Adds a layer's output to the residual stream, and norms the sum for the next layer."""

    def __init__(self, width: int, *, ops: Ops | None = None) -> None:
        super().__init__()
        self.ops = ops or select()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.ops.add_rms_norm(x, residual, self.weight)


class SwiGLUMLP(nn.Module):
    """`W_down·swiglu(W_up·x)`."""

    def __init__(
        self, width: int, hidden: int, *, ops: Ops | None = None, out_std: float = INIT_STD
    ) -> None:
        super().__init__()
        self.ops = ops or select()
        self.up = linear(width, hidden, parts=2)
        self.down = linear(hidden, width, out_std)

    def forward(self, x: Tensor) -> Tensor:
        if _is_plain(self.up) and _is_plain(self.down):
            return self.ops.swiglu_mlp(x, self.up.weight, self.down.weight)
        return self.down(self.ops.swiglu(self.up(x)))


def _is_plain(layer: nn.Module) -> bool:
    """Whether its weight is all there is to it: no adapter, hook or `forward` of its own."""
    return (
        type(layer) is nn.Linear
        and layer.bias is None
        and "forward" not in layer.__dict__
        and not (layer._forward_pre_hooks or layer._forward_hooks)
        and not (layer._backward_pre_hooks or layer._backward_hooks)
    )
