"""The norm, the MLP and their linear layers. Each takes the ops to run on, eager by default."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..kernels import Ops, select
from .config import ModelConfig
from .fp8 import Fp8Linear, Sites
from .promises import only_projects, traceable

INIT_STD = 0.02

Layer = TypeVar("Layer", bound=nn.Module)


def output_std(config: ModelConfig) -> float:
    """For a projection that writes to the residual stream, as in GPT-2."""
    return INIT_STD / math.sqrt(2 * config.layers)


def linear(
    inputs: int, outputs: int, std: float = INIT_STD, *, parts: int = 1, bias: bool = False
) -> nn.Linear:
    """`parts` projections of `outputs` each, packed into one. Muon treats each on its own."""
    layer: Any = nn.Linear(inputs, parts * outputs, bias=bias)
    layer.packed_parts = parts
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


@torch.no_grad()
def initialised(layer: Layer, config: ModelConfig, output: nn.Linear) -> Layer:
    """With `zero_init`, `output` starts at zero, and the layer's other projections at 1/√width."""
    if config.zero_init:
        for child in layer.children():
            if isinstance(child, nn.Linear):
                child.weight *= 0 if child is output else config.width**-0.5 / INIT_STD
    return layer


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def is_plain(layer: nn.Module) -> bool:
    """Whether a fused op may take its weight and not call it: no adapter, bias, hook or patch."""
    return (
        type(layer) in (nn.Linear, Fp8Linear)
        and layer.bias is None
        and "forward" not in layer.__dict__
        and not has_hooks(layer)
    )


def fp8_sites(layer: nn.Module) -> Sites | None:
    """For a fused op that takes a plain layer's place. None unless that is to run in fp8 now."""
    if isinstance(layer, Fp8Linear) and layer.casts and is_plain(layer):
        return layer.fp8_sites
    return None


class AddRMSNorm(nn.Module):
    """Adds a layer's output to the residual stream, and norms the sum for the next layer."""

    def __init__(self, width: int, *, ops: Ops | None = None, eps: float = 1e-6) -> None:
        super().__init__()
        self.ops = ops or select()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    @traceable
    def forward(
        self, x: Tensor, residual: Tensor | None = None, fp8_site: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        """With `fp8_site`, the normed result may be cast already, and fit only for `Fp8Linear`."""
        if fp8_site is not None:
            return self.ops.fp8_norm(x, residual, self.weight, fp8_site, self.eps)
        return self.ops.add_rms_norm(x, residual, self.weight, self.eps)


class SwiGLUMLP(nn.Module):
    """`W_down·swiglu(W_up·x)`."""

    def __init__(
        self, width: int, hidden: int, *, ops: Ops | None = None, out_std: float = INIT_STD
    ) -> None:
        super().__init__()
        self.ops = ops or select()
        self.up = linear(width, hidden, parts=2)
        self.down = linear(hidden, width, out_std)

    @classmethod
    def from_config(cls, config: ModelConfig, *, ops: Ops) -> "SwiGLUMLP":
        mlp = cls(config.width, config.mlp_width, ops=ops, out_std=output_std(config))
        return initialised(mlp, config, output=mlp.down)

    @traceable
    @only_projects("up")
    def forward(self, x: Tensor) -> Tensor:
        is_empty = isinstance(x, Tensor) and not x.numel()
        up, down = fp8_sites(self.up), fp8_sites(self.down)
        if up and down and not is_empty:
            sites = [*up.of_matmul(), *down.of_matmul(), up.output]
            return self.ops.fp8_mlp(x, self.up.weight, self.down.weight, sites)
        if is_plain(self.up) and is_plain(self.down) and not (up or down):
            return self.ops.swiglu_mlp(x, self.up.weight, self.down.weight)
        return self.down(self.ops.swiglu(self.up(x)))
