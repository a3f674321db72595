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

from ._contract import autocast_dtype

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
MULTIPLE = 16  # to which both axes are padded with zeros, as cuBLAS and TMA need


class Operand(NamedTuple):
    rows: Tensor  # [rows, columns]
    columns: Tensor  # [columns, rows]
    unit: Tensor  # 1/scale


Cast = Callable[[Tensor, torch.dtype, Tensor], Operand]


def padded(size: int) -> int:
    return size + -size % MULTIPLE


def matmul(
    a: Tensor, a_unit: Tensor, b: Tensor, b_unit: Tensor, dtype: torch.dtype, *, fast: bool = False
) -> Tensor:
    """`a·bᵀ` times both units. `fast` sums in less than fp32, which suits only short sums."""
    if a.device.type != "cpu":
        return torch._scaled_mm(a, b.T, a_unit, b_unit, out_dtype=dtype, use_fast_accum=fast)
    with torch.autocast("cpu", enabled=False):
        return (a.float() @ b.float().T * a_unit * b_unit).to(dtype)


def cropped(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """Without the padding, as a tensor of `shape`."""
    return matrix[: torch.Size(shape[:-1]).numel(), : shape[-1]].contiguous().view(shape)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, cast: Cast, *sites: Tensor) -> Tensor:
        x8, w8 = cast(x.flatten(0, -2), E4M3, sites[0]), cast(weight, E4M3, sites[1])
        ctx.save_for_backward(x8.columns, x8.unit, w8.columns, w8.unit)
        ctx.cast, ctx.site, ctx.shapes = cast, sites[2], (x.shape, weight.shape)
        y = matmul(x8.rows, x8.unit, w8.rows, w8.unit, autocast_dtype(x), fast=True)
        return cropped(y, (*x.shape[:-1], len(weight)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, x_unit, weight, weight_unit = ctx.saved_tensors
        g = ctx.cast(d_y.flatten(0, -2), E5M2, ctx.site)
        d_x = matmul(g.rows, g.unit, weight, weight_unit, d_y.dtype)
        d_weight = matmul(g.columns, g.unit, x, x_unit, torch.float32)
        return cropped(d_x, ctx.shapes[0]), cropped(d_weight, ctx.shapes[1]), *[None] * 4


def linear(x: Tensor, weight: Tensor, cast: Cast, sites: Sequence[Tensor]) -> Tensor:
    """`sites` are those of `x`, of `weight` and of the result's gradient."""
    return _Linear.apply(x, weight, cast, *sites)
