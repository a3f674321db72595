"""A linear layer in fp8, around a backend's own cast: e4m3 forward, and e5m2 for gradients.

    y = x·Wᵀ,  dx = dy·W,  dW = dyᵀ·x

An fp8 matmul wants both operands contiguous along the summed axis, so a cast makes two layouts.
Each tensor that is cast has a *site*, `[scale, peak]` in fp32. A fused cast multiplies by `scale`,
and raises `peak` to the largest magnitude that it saw; the caller turns peaks into later scales.
The eager cast finds its scale from the tensor itself, and ignores the site.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .contract import autocast_dtype

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
MULTIPLE = 16  # to which both axes are padded with zeros, as cuBLAS and TMA need


class Operand(NamedTuple):
    rows: Tensor  # [rows, columns]
    columns: Tensor  # [columns, rows]
    unit: Tensor  # 1/scale


class Written(NamedTuple):
    """A tensor that is cast already, as a fused kernel leaves it."""

    node: Tensor  # has its shape and takes its gradient, but need not hold its values
    operand: Operand

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype


Cast = Callable[[Tensor, torch.dtype, Tensor], Operand]


def padded(size: int) -> int:
    return size + -size % MULTIPLE


def written(x: Tensor | Written, cast: Cast, site: Tensor) -> Written:
    return x if isinstance(x, Written) else Written(x, cast(x.detach().flatten(0, -2), E4M3, site))


def matmul(
    a: Tensor,
    a_unit: Tensor,
    b: Tensor,
    b_unit: Tensor,
    dtype: torch.dtype,
    *,
    fast: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`a·bᵀ` times both units. `fast` sums in less than fp32, which suits only short sums."""
    if a.device.type != "cpu":
        options: dict[str, Any] = {} if out is None else {"out": out}
        return torch._scaled_mm(
            a, b.T, a_unit, b_unit, out_dtype=dtype, use_fast_accum=fast, **options
        )
    with torch.autocast("cpu", enabled=False):
        product = (a.float() @ b.float().T * a_unit * b_unit).to(dtype)
    return product if out is None else out.copy_(product)


def cropped(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """Without the padding, as a tensor of `shape`."""
    return matrix[: torch.Size(shape[:-1]).numel(), : shape[-1]].contiguous().view(shape)


def project(x: Operand, weight: Operand, dtype: torch.dtype) -> Tensor:
    return matmul(x.rows, x.unit, weight.rows, weight.unit, dtype, fast=True)


def input_gradient(g: Operand, weight: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """`weight` is its columns and its unit, which is all that a forward pass saves."""
    return matmul(g.rows, g.unit, weight[0], weight[1], dtype, fast=True)


def weight_gradient(g: Operand, x: Sequence[Tensor]) -> Tensor:
    return matmul(g.columns, g.unit, x[0], x[1], torch.float32)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cast: Cast, site: Tensor, g_site: Tensor, *x8: Tensor
    ) -> Tensor:
        w8 = cast(weight, E4M3, site)
        ctx.save_for_backward(*x8[1:], *w8[1:])
        ctx.cast, ctx.site, ctx.shapes = cast, g_site, (x.shape, weight.shape)
        return cropped(project(Operand(*x8), w8, autocast_dtype(x)), (*x.shape[:-1], len(weight)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        saved, g = ctx.saved_tensors, ctx.cast(d_y.flatten(0, -2), E5M2, ctx.site)
        d_x, d_weight = input_gradient(g, saved[2:], d_y.dtype), weight_gradient(g, saved[:2])
        return cropped(d_x, ctx.shapes[0]), cropped(d_weight, ctx.shapes[1]), *[None] * 6


def linear(x: Tensor | Written, weight: Tensor, cast: Cast, sites: Sequence[Tensor]) -> Tensor:
    """`sites` are those of `x`, of `weight` and of the result's gradient."""
    node, x8 = written(x, cast, sites[0])
    return _Linear.apply(node, weight, cast, sites[1], sites[2], *x8)
