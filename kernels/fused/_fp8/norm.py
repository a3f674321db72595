"""`fused/_rms_norm.py`, writing its result in fp8 alone, in both layouts.

From bf16 it moves 8 bytes an element, where a norm and then a cast move 12. A program holds enough
whole rows to fill a sector of each column. The backward pass is the norm's own.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import contract
from ...fp8 import E4M3, Operand, Written
from .. import _rms_norm
from .._device_functions import (
    block_offsets,
    downcast,
    fp8_for_two_stores,
    load,
    record_peak,
    store,
    upcast,
)
from .._launch import INTERPRETED, as_rows, cdiv, launch, mutating_op, strided
from .cast import empty_operand

BLOCK_M = 256 if INTERPRETED else 32
MAX_ROW_BYTES = 4096  # of the residual stream; more would not fit in registers


@triton.jit(do_not_specialize=["rows"])
def fp8_norm_kernel(
    x: tl.tuple,
    residual: tl.tuple,
    weight: tl.tensor,
    site: tl.tensor,
    summed: tl.tuple,  # out, given residual; like the three below
    by_rows: tl.tensor,
    by_columns: tl.tensor,
    unit: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    row, sums = block_offsets(tl.program_id(0), BLOCK_M), ()
    squares = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for block in tl.static_range(BLOCKS):
        column = block_offsets(block, BLOCK_N)
        mask = (row < rows)[:, None] & (column < WIDTH)[None, :]
        s = load(x, row, column, mask, x[0].dtype.element_ty)
        if residual is not None:
            s = upcast(s, tl.float32) + load(residual, row, column, mask, tl.float32)
            s = downcast(s, summed[0].dtype.element_ty)
        sums += (s,)  # type: ignore[assignment]
        squares += upcast(s, tl.float32) * upcast(s, tl.float32)
    rstd = tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / WIDTH + EPS)

    scale, peak = tl.load(site), tl.full((BLOCK_M,), 0, tl.float32)
    for block in tl.static_range(BLOCKS):
        column, s = block_offsets(block, BLOCK_N), upcast(sums[block], tl.float32)
        if residual is not None:
            store(summed, row, column, (row < rows)[:, None] & (column < WIDTH)[None, :], s)
        w = upcast(tl.load(weight + column[None, :], column[None, :] < WIDTH, other=0.0), s.dtype)
        normed = s * rstd * w
        peak = tl.maximum(peak, tl.max(tl.abs(normed), axis=1))
        cast = fp8_for_two_stores(normed * scale, by_rows.dtype.element_ty)
        mask = (row < padded_rows)[:, None] & (column < PADDED_WIDTH)[None, :]
        tl.store(by_rows + row[:, None] * PADDED_WIDTH + column[None, :], cast, mask)
        tl.store(by_columns + row[:, None] + column[None, :] * padded_rows, cast, mask)
    record_peak(site, unit, tl.max(peak))


def _outputs(x: Tensor, residual: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    summed = x.new_empty(0 if residual is None else x.shape, dtype=contract.promoted(x, residual))
    return summed, *empty_operand(x, x.shape[:-1].numel(), x.shape[-1], E4M3)


@mutating_op("site")
def _fp8_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, site: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    summed, by_rows, by_columns, unit = _outputs(x, residual)
    block_n = 256 if 512 < x.shape[-1] <= 1024 else 128  # wider rows need the registers of 8 warps
    launch(
        fp8_norm_kernel,
        cdiv(len(by_rows), BLOCK_M),
        x.device,
        x=strided(as_rows(x)),
        residual=None if residual is None else strided(as_rows(residual)),
        weight=weight.contiguous(),
        site=site,
        summed=None if residual is None else strided(as_rows(summed)),
        by_rows=by_rows,
        by_columns=by_columns,
        unit=unit,
        rows=x.shape[:-1].numel(),
        padded_rows=len(by_rows),
        WIDTH=x.shape[-1],
        PADDED_WIDTH=len(by_columns),
        EPS=eps,
        BLOCK_M=BLOCK_M,
        BLOCK_N=block_n,
        num_warps=block_n // 16,
    )
    return summed, by_rows, by_columns, unit


_fp8_norm.register_fake(_outputs)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, site: Tensor, eps: float
    ) -> tuple[Tensor, ...]:
        summed, *operand = _fp8_norm(x, residual, weight, site, eps)
        node = x.new_empty((), dtype=contract.autocast_dtype(x)).expand(x.shape)
        _rms_norm.setup_context(ctx, (x, residual, weight, eps, None), (node, summed))
        if residual is None:
            ctx.mark_non_differentiable(*operand, summed)
        else:
            ctx.mark_non_differentiable(*operand)
        return node, summed, *operand

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor, d_summed: Tensor, *d_operand: Any) -> tuple[Any, ...]:
        d_x, d_residual, d_weight, _, _ = _rms_norm.backward(ctx, d_normed, d_summed)
        return d_x, d_residual, d_weight, None, None


def fp8_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, site: Tensor, eps: float = 1e-6
) -> tuple[Tensor | Written, Tensor]:
    if x.shape[-1] * contract.promoted(x, residual).itemsize > MAX_ROW_BYTES:
        return _rms_norm.add_rms_norm(x, residual, weight, eps)
    node, summed, *operand = _Norm.apply(x, residual, weight, site, eps)
    return Written(node, Operand(*operand)), x if residual is None else summed
