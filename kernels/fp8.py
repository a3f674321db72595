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
    """A matrix in fp8. The forward pass reads `rows`, and saves `columns` for the backward pass."""

    rows: Tensor  # [rows, columns]
    columns: Tensor  # [columns, rows]
    unit: Tensor  # 1/scale


class Written(NamedTuple):
    """A tensor that is cast already, as a fused kernel leaves it."""

    node: Tensor  # has its shape and takes its gradient, but need not hold its values
    operand: Operand
    stream: Tensor | None = None  # of a layer's input: an op may add its result, and return `Added`

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def shape(self) -> torch.Size:
        return self.node.shape


class Added(NamedTuple):
    """A layer's output, which a fused kernel has added to the residual stream already."""

    stream: Tensor


Cast = Callable[[Tensor, torch.dtype, Tensor], Operand]


def padded(size: int) -> int:
    return size + -size % MULTIPLE


def written(x: Tensor | Written, cast: Cast, site: Tensor) -> Written:
    """`x`, cast at `site` unless a kernel has done that already."""
    if isinstance(x, Written):
        return x
    return Written(x, cast(x.detach().flatten(0, -2), E4M3, site))


def cast_gradient(ctx: Any, d_y: Tensor) -> Operand:
    """The gradient of a layer's output, by `ctx.cast` at `ctx.gradient_site`.

    A fused norm that computes this gradient casts it too, and leaves that in `ctx.written`. It
    serves only if nothing has changed the gradient on its way, as a hook or a second use would.
    """
    if not torch.compiler.is_compiling():
        ready = vars(ctx).pop("written", None)
        if ready is not None and ready.node is d_y:
            return ready.operand
    return ctx.cast(d_y.flatten(0, -2), E5M2, ctx.gradient_site)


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
    """Without the padding, as a tensor of `shape`. Autograd lets no view be changed in place."""
    rows, columns = torch.Size(shape[:-1]).numel(), shape[-1]
    return matrix[:rows, :columns].contiguous().view(shape).detach()


def project(x: Operand, weight: Operand, dtype: torch.dtype) -> Tensor:
    return matmul(x.rows, x.unit, weight.rows, weight.unit, dtype, fast=True)


def input_gradient(
    g: Operand, weight_columns: Tensor, weight_unit: Tensor, dtype: torch.dtype
) -> Tensor:
    return matmul(g.rows, g.unit, weight_columns, weight_unit, dtype, fast=True)


def weight_gradient(g: Operand, x_columns: Tensor, x_unit: Tensor) -> Tensor:
    return matmul(g.columns, g.unit, x_columns, x_unit, torch.float32)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        cast: Cast,
        weight_site: Tensor,
        gradient_site: Tensor,
        *x_operand: Tensor,
    ) -> Tensor:
        x8, w8 = Operand(*x_operand), cast(weight, E4M3, weight_site)
        ctx.save_for_backward(x8.columns, x8.unit, w8.columns, w8.unit)
        ctx.cast, ctx.gradient_site = cast, gradient_site
        ctx.x_shape, ctx.weight_shape = x.shape, weight.shape
        return cropped(project(x8, w8, autocast_dtype(x)), (*x.shape[:-1], len(weight)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x_columns, x_unit, weight_columns, weight_unit = ctx.saved_tensors
        g = cast_gradient(ctx, d_y)
        d_x = input_gradient(g, weight_columns, weight_unit, d_y.dtype)
        d_weight = weight_gradient(g, x_columns, x_unit)
        no_gradients = [None] * 6  # for the cast, the sites and the operand
        return cropped(d_x, ctx.x_shape), cropped(d_weight, ctx.weight_shape), *no_gradients


def linear(x: Tensor | Written, weight: Tensor, cast: Cast, sites: Sequence[Tensor]) -> Tensor:
    """`sites` are those of `x`, of `weight` and of the result's gradient."""
    x_site, weight_site, gradient_site = sites[:3]
    x = written(x, cast, x_site)
    return _Linear.apply(x.node, weight, cast, weight_site, gradient_site, *x.operand)
