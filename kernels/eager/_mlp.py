"""SwiGLU, and the MLP around it."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from .. import contract


def swiglu(packed: Tensor) -> Tensor:
    """`silu(gate)·up`, where `gate` is the first half of the last axis and `up` the second."""
    contract.check_swiglu(packed)
    gate, up = packed.chunk(2, dim=-1)
    return F.silu(gate) * up


def swiglu_mlp(
    x: Tensor, up_weight: Tensor, down_weight: Tensor, activation: Callable[..., Tensor] = swiglu
) -> Tensor:
    return F.linear(activation(F.linear(x, up_weight)), down_weight)
