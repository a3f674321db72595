"""`fused/_rms_norm.py` between layers in fp8, casting what each of them needs of it.

Forward, it writes its result in fp8 alone, in both layouts: from bf16, 8 bytes an element, where a
norm and then a cast move 12. A program holds enough whole rows to fill a sector of each column.

Backward, it also writes the stream's gradient in fp8, for the layer before it: 10 bytes for 12.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import contract
from ...fp8 import E4M3, E5M2, Operand, Written
from .. import _rms_norm
from .._column_sum import column_sum
from .._device_functions import (
    block_offsets,
    downcast,
    fp8_for_two_stores,
    load,
    record_peak,
    store,
    upcast,
)
from .._launch import (
    INTERPRETED,
    as_rows,
    cdiv,
    launch,
    mutating_op,
    next_power_of_2,
    num_sms,
    refuse_second_derivative,
    rows_per_block,
    strided,
)
from .cast import empty_operand, fp8_cast

BLOCK_M = 256 if INTERPRETED else 32
MAX_ROW_BYTES = 4096  # of the residual stream; more would not fit in registers
ELEMENTS_PER_WARP, WARPS_PER_SM = 1024, 8  # of the backward pass
STRIP = tl.constexpr(128)  # columns that it transposes at once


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
    # From the end, where L2 still holds what the matmul before has written.
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    row, sums = block_offsets(number, BLOCK_M), ()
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


@triton.jit(do_not_specialize=["rows"])
def fp8_norm_backward_kernel(
    inputs: tl.tuple,  # the sum, and the gradients of the normed result and of the sum
    weight: tl.tensor,
    site: tl.tensor,
    d_x: tl.tuple,  # out, like the four below
    by_rows: tl.tuple,
    by_columns: tl.tensor,
    unit: tl.tensor,
    d_weight: tl.tensor,  # [programs, width], to be summed
    rows: tl.tensor,
    padded_rows: tl.tensor,
    width: tl.tensor,
    EPS: tl.constexpr,
    GROUP: tl.constexpr,  # rows, which are read back from L2 to be transposed
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    column, padded_width = block_offsets(0, BLOCK_N), by_rows[1]
    w = upcast(tl.load(weight + column[None, :], column[None, :] < width, other=0.0), tl.float32)
    d_weight_acc = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    scale, peak = tl.load(site), tl.full((BLOCK_M,), 0, tl.float32)
    for group in range(tl.program_id(0), tl.cdiv(padded_rows, GROUP), tl.num_programs(0)):
        for block in tl.range(GROUP // BLOCK_M, num_stages=3):
            row = block_offsets(group * (GROUP // BLOCK_M) + block, BLOCK_M)
            d_s, d_w = _rms_norm.norm_gradients(inputs, w, row, column, rows, width, EPS)
            d_weight_acc += d_w
            mask = (row < rows)[:, None] & (column < width)[None, :]
            store(d_x, row, column, mask, d_s)
            d_s = upcast(downcast(d_s, d_x[0].dtype.element_ty), tl.float32)  # as a cast reads it
            peak = tl.maximum(peak, tl.max(tl.abs(d_s), axis=1))
            mask = (row < padded_rows)[:, None] & (column < padded_width)[None, :]
            pointers = by_rows[0] + row[:, None] * padded_width + column[None, :]
            tl.store(pointers, downcast(d_s * scale, by_columns.dtype.element_ty), mask)
        tl.debug_barrier()
        members = block_offsets(group, GROUP)[:, None]
        for strip in tl.range(tl.cdiv(padded_width, STRIP), num_stages=3):
            channels = block_offsets(strip, STRIP)[None, :]
            inside = (members < padded_rows) & (channels < padded_width)
            cast = tl.load(by_rows[0] + members * padded_width + channels, inside)
            tl.store(by_columns + members + channels * padded_rows, cast, inside)
    partial = d_weight + tl.program_id(0).to(tl.int64) * width + column
    tl.store(partial, tl.sum(d_weight_acc, axis=0), column < width)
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


def _casting_backward(
    summed: Tensor, weight: Tensor, d_normed: Tensor, d_summed: Tensor, site: Tensor, eps: float
) -> tuple[Written, Tensor]:
    """The gradients of the stream and of `weight`."""
    rows, width = as_rows(summed).shape
    d_x, cast = summed.new_empty(summed.shape), empty_operand(summed, rows, width, E5M2)
    block_n = next_power_of_2(width, 16, MAX_ROW_BYTES)
    warps = cdiv(block_n, ELEMENTS_PER_WARP)
    programs = min(cdiv(len(cast.rows), BLOCK_M), WARPS_PER_SM // warps * num_sms(summed.device))
    partials = weight.new_empty((programs, width), dtype=torch.float32)
    launch(
        fp8_norm_backward_kernel,
        programs,
        summed.device,
        inputs=tuple(strided(as_rows(each)) for each in (summed, d_normed, d_summed)),
        weight=weight.contiguous(),
        site=site,
        d_x=strided(as_rows(d_x)),
        by_rows=strided(cast.rows),
        by_columns=cast.columns,
        unit=cast.unit,
        d_weight=partials,
        rows=rows,
        padded_rows=len(cast.rows),
        width=width,
        EPS=eps,
        GROUP=BLOCK_M,
        BLOCK_M=min(rows_per_block(ELEMENTS_PER_WARP, block_n), BLOCK_M),
        BLOCK_N=block_n,
        num_warps=warps,
    )
    d_weight = partials.new_empty(width)
    column_sum(partials, out=d_weight)
    return Written(d_x, cast), d_weight


def _fp8_layer_before(x: Tensor, residual: Tensor | None) -> Any:
    """The autograd node of `x`, if that is the output of a layer whose gradient a kernel casts."""
    if torch.compiler.is_compiling() or contract.promoted(x, residual) != x.dtype:
        return None
    return x.grad_fn if getattr(x.grad_fn, "cast", None) is fp8_cast else None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        site: Tensor,
        eps: float,
        layer: Any,
    ) -> tuple[Tensor, ...]:
        summed, *operand = _fp8_norm(x, residual, weight, site, eps)
        node = x.new_empty((), dtype=contract.autocast_dtype(x)).expand(x.shape)
        _rms_norm.setup_context(ctx, (x, residual, weight, eps, None), (node, summed))
        ctx.layer = layer
        if residual is None and layer is not None:
            summed = x.view_as(x)  # so that the stream's gradient comes here to be added
            ctx.has_residual = True
        if ctx.has_residual:
            ctx.mark_non_differentiable(*operand)
        else:
            ctx.mark_non_differentiable(*operand, summed)
        return node, summed, *operand

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor, d_summed: Tensor, *d_operand: Any) -> tuple[Any, ...]:
        if ctx.layer is None or d_normed is None or d_summed is None:
            return *_rms_norm.backward(ctx, d_normed, d_summed), None
        refuse_second_derivative()
        summed, weight = ctx.saved_tensors
        site = ctx.layer.gradient_site
        d_x, d_weight = _casting_backward(summed, weight, d_normed, d_summed, site, ctx.eps)
        ctx.layer.written = d_x  # for `cast_gradient`
        d_residual = d_x.node if ctx.needs_input_grad[1] else None
        return d_x.node, d_residual, d_weight, None, None, None


def fp8_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, site: Tensor, eps: float = 1e-6
) -> tuple[Tensor | Written, Tensor]:
    if x.shape[-1] * contract.promoted(x, residual).itemsize > MAX_ROW_BYTES:
        return _rms_norm.add_rms_norm(x, residual, weight, eps)
    layer = _fp8_layer_before(x, residual)
    node, summed, *operand = _Norm.apply(x, residual, weight, site, eps, layer)
    is_alone = residual is None and layer is None
    return Written(node, Operand(*operand)), x if is_alone else summed
