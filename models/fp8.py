"""A linear layer in fp8. `Fp8Scales` turns each `nn.Linear` of a model into one.

Weights keep their names and stay fp32. Without gradients, as in validation, it runs in bf16.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..kernels import Ops
from ..kernels.fp8 import Written


class Sites(NamedTuple):
    """The `[scale, peak]` of each tensor that a matmul casts."""

    input: Tensor
    weight: Tensor
    gradient: Tensor  # of the output
    output: Tensor  # only a fused op that saves the output for its backward pass casts it

    def of_matmul(self) -> list[Tensor]:
        return [self.input, self.weight, self.gradient]


class Fp8Linear(nn.Linear):
    ops: Ops
    fp8_sites: Sites

    @property
    def casts(self) -> bool:
        """Not in a region from which its owner has taken autocast, to compute in fp32."""
        return torch.is_grad_enabled() and torch.is_autocast_enabled(self.weight.device.type)

    def forward(self, x: Tensor | Written) -> Tensor:
        # An expert may be given no tokens, and a cast needs a matrix with some.
        if isinstance(x, Tensor) and not (self.casts and x.ndim > 1 and x.numel()):
            return super().forward(x)
        y = self.ops.fp8_linear(x, self.weight, self.fp8_sites.of_matmul())
        return y if self.bias is None else y + self.bias.to(y.dtype)
