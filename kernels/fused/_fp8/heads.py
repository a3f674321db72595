"""The heads' projection in fp8 and their `qk_norm`, which writes its gradient in fp8 alone.

That spares a cast of three times the size of `q`. Sizes that need padding keep that cast.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import eager
from ...contract import autocast_dtype
from ...fp8 import (
    E4M3,
    E5M2,
    MULTIPLE,
    Operand,
    Written,
    input_gradient,
    project,
    weight_gradient,
    written,
)
from ...tokens import rope_table
from .._launch import mutating_op, refuse_second_derivative
from .._qk_norm import launch_backward, normed_qk, qk_norm
from .cast import empty_operand, fp8_cast, fp8_linear


def _gradients(packed: Tensor, key_shift: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_packed = empty_operand(packed, packed.shape[:2].numel(), packed.shape[2:].numel(), E5M2)
    return key_shift.new_empty(key_shift.shape, dtype=torch.float32), *d_packed


@mutating_op("site")
def _fp8_qk_norm_backward(
    packed: Tensor,
    key_shift: Tensor,
    resets: Tensor,
    rope: Tensor | None,
    grad_out: list[Tensor],
    site: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_key_shift, rows, columns, unit = _gradients(packed, key_shift)
    by_rows, by_columns = (x.view(torch.uint8) for x in (rows, columns))
    launch_backward(
        packed,
        key_shift,
        resets,
        rope,
        grad_out,
        d_packed=by_rows.view(packed.shape),
        d_key_shift=d_key_shift,
        d_transposed=by_columns.T.view(packed.shape),
        site=site,
        unit=unit,
    )
    return d_key_shift, rows, columns, unit


_fp8_qk_norm_backward.register_fake(_gradients)


class _ProjectedHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        key_shift: Tensor,
        resets: Tensor,
        head_dim: int,
        rope: bool,
        weight_site: Tensor,
        gradient_site: Tensor,
        *x_operand: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.gradient_site = gradient_site
        x8, w8 = Operand(*x_operand), fp8_cast(weight, E4M3, weight_site)
        packed = project(x8, w8, autocast_dtype(x)).view(*x.shape[:2], 3, -1, head_dim)
        table = rope_table(torch.arange(x.shape[1], device=x.device), packed) if rope else None
        for_norm = (packed, key_shift, resets, table)
        ctx.save_for_backward(*for_norm, x8.columns, x8.unit, w8.columns, w8.unit)
        q, k = normed_qk(*for_norm)
        return q, k, packed[:, :, 2]

    @staticmethod
    def backward(ctx: Any, *grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        *for_norm, x_columns, x_unit, weight_columns, weight_unit = ctx.saved_tensors
        d_key_shift, *operand = _fp8_qk_norm_backward(*for_norm, list(grad_out), ctx.gradient_site)
        g, d_q = Operand(*operand), grad_out[0]
        d_x = input_gradient(g, weight_columns, weight_unit, d_q.dtype).unflatten(0, d_q.shape[:2])
        no_gradients = [None] * 8  # for the resets, the two options, the sites and the operand
        return d_x, weight_gradient(g, x_columns, x_unit), d_key_shift, *no_gradients


def fp8_qk_norm(
    x: Tensor | Written,
    weight: Tensor,
    key_shift: Tensor,
    resets: Tensor,
    head_dim: int,
    rope: bool,
    sites: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    x_site, weight_site, gradient_site = sites
    x = written(x, fp8_cast, x_site)
    inputs = (weight, key_shift, resets, head_dim, rope)
    _batch, length, width = x.node.shape
    if length % MULTIPLE or width % MULTIPLE or len(weight) % MULTIPLE:
        return eager.fp8_qk_norm(x, *inputs, sites, qk_norm, fp8_linear)
    return _ProjectedHeads.apply(x.node, *inputs, weight_site, gradient_site, *x.operand)
