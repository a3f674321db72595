"""A residual add and the RMS norm after it.

Forward    s = x + residual,  r = 1/√(mean(s²) + eps),  n = s·r·w
Backward   ds = ds_in + r·(dn·w - s·r·mean(dn·w·s·r)),  dw = Σ dn·s·r,  dx = dresidual = ds

It moves 4 tensors forward and 4 backward, or 5 where `x` and `residual` differ in dtype.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import contract
from ._column_sum import column_sum
from ._device_functions import block_offsets, downcast, load, store, upcast
from ._launch import (
    acc_dtype_of,
    as_rows,
    cdiv,
    custom_op,
    launch,
    next_power_of_2,
    num_sms,
    rows_per_block,
    strided,
)

MAX_WIDTH = 65536  # a program holds whole rows
BLOCK_SIZE = 1024
# The backward pass loops over rows, and must prefetch this much to saturate memory bandwidth.
ELEMENTS_PER_SM, NUM_STAGES, MAX_STAGE_BYTES = 8192, 3, 2**13


@triton.jit(do_not_specialize=["rows"])
def rms_norm_forward_kernel(
    x: tl.tuple,
    residual: tl.tuple,
    weight: tl.tensor,
    normed: tl.tuple,  # out
    summed: tl.tuple,  # out, given residual
    rows: tl.tensor,
    width: tl.tensor,
    EPS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row, column = block_offsets(tl.program_id(0), BLOCK_M), block_offsets(0, BLOCK_N)
    mask = (row < rows)[:, None] & (column < width)[None, :]
    w = upcast(tl.load(weight + column[None, :], column[None, :] < width, other=0.0), ACC_DTYPE)
    s = load(x, row, column, mask, ACC_DTYPE)
    if residual is not None:
        s += load(residual, row, column, mask, ACC_DTYPE)
        store(summed, row, column, mask, s)
        # Normalise the rounded sum, which is what the backward pass reads.
        s = upcast(downcast(s, summed[0].dtype.element_ty), ACC_DTYPE)
    rstd = tl.rsqrt(tl.sum(s * s, axis=1, keep_dims=True) / width + EPS)
    store(normed, row, column, mask, s * rstd * w)


@triton.jit
def norm_gradients(
    inputs: tl.tuple,
    w: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    EPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`ds` for a block of whole rows, and each row's part of `dw`."""
    summed, d_normed, d_summed = inputs
    mask = (row < rows)[:, None] & (column < width)[None, :]
    s = load(summed, row, column, mask, w.dtype)
    grad_out = load(d_normed, row, column, mask, w.dtype)
    d_s = 0.0 if d_summed is None else load(d_summed, row, column, mask, w.dtype)
    rstd = tl.rsqrt(tl.sum(s * s, axis=1, keep_dims=True) / width + EPS)
    x_hat = s * tl.where((row < rows)[:, None], rstd, 0.0)
    d_x_hat = grad_out * w
    d_s += rstd * (d_x_hat - x_hat * (tl.sum(d_x_hat * x_hat, axis=1, keep_dims=True) / width))
    return d_s, grad_out * x_hat


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward_kernel(
    summed: tl.tuple,
    weight: tl.tensor,
    d_normed: tl.tuple,
    d_summed: tl.tuple,
    d_x: tl.tuple,  # out, like the two below; each is None where it is not needed
    d_residual: tl.tuple,
    d_weight: tl.tensor,  # [programs, width], to be summed
    rows: tl.tensor,
    width: tl.tensor,
    EPS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    column = block_offsets(0, BLOCK_N)
    w = upcast(tl.load(weight + column[None, :], column[None, :] < width, other=0.0), ACC_DTYPE)
    d_weight_acc = tl.full((BLOCK_M, BLOCK_N), 0, ACC_DTYPE)
    blocks = (rows + BLOCK_M - 1) // BLOCK_M
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=NUM_STAGES):
        row = block_offsets(block, BLOCK_M)
        mask = (row < rows)[:, None] & (column < width)[None, :]
        d_s, d_w = norm_gradients((summed, d_normed, d_summed), w, row, column, rows, width, EPS)
        d_weight_acc += d_w
        if d_x is not None:
            store(d_x, row, column, mask, d_s)
        if d_residual is not None:
            store(d_residual, row, column, mask, d_s)
    if d_weight is not None:
        pointer = d_weight + tl.program_id(0).to(tl.int64) * width + column
        tl.store(pointer, tl.sum(d_weight_acc, axis=0), column < width)


def _launch_arguments(
    summed: Tensor, eps: float, **matrices: Tensor | None
) -> tuple[int, dict[str, Any]]:
    """The number of row blocks, and the arguments that both kernels share."""
    rows, width = summed.shape[:-1].numel(), summed.shape[-1]
    block_n = next_power_of_2(width, 16, MAX_WIDTH)
    block_m = rows_per_block(BLOCK_SIZE, block_n)
    blocks = cdiv(rows, block_m) if width else 0
    return blocks, {
        **{name: None if x is None else strided(as_rows(x)) for name, x in matrices.items()},
        "rows": rows,
        "width": width,
        "EPS": eps,
        "ACC_DTYPE": acc_dtype_of(summed.dtype),
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
    }


def _outputs(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Without a residual the sum is `x` itself, which an op may not return: it is left empty."""
    summed = x.new_empty(0 if residual is None else x.shape, dtype=contract.promoted(x, residual))
    return x.new_empty(x.shape, dtype=dtype), summed


@custom_op
def _add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    normed, summed = _outputs(x, residual, weight, eps, dtype)
    like = x if residual is None else summed
    blocks, shared = _launch_arguments(like, eps, x=x, residual=residual, normed=normed)
    shared["summed"] = None if residual is None else strided(as_rows(summed))
    shared["num_warps"] = next_power_of_2(shared["BLOCK_N"] // 512, 4, 16)
    launch(rms_norm_forward_kernel, blocks, x.device, weight=weight.contiguous(), **shared)
    return normed, summed


def _gradients(
    summed: Tensor,
    weight: Tensor,
    x_dtype: torch.dtype | None,
    residual_dtype: torch.dtype | None,
    weight_needs_grad: bool,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """A dtype of None marks a gradient that is not needed, whose buffer is empty."""
    acc_dtype = contract.accumulator(summed.dtype)
    d_x = summed.new_empty(summed.shape if x_dtype else 0, dtype=x_dtype)
    d_residual = summed.new_empty(summed.shape if residual_dtype else 0, dtype=residual_dtype)
    d_weight = weight.new_empty(weight.shape if weight_needs_grad else 0, dtype=acc_dtype)
    return d_x, d_residual, d_weight


@custom_op
def _add_rms_norm_backward(
    summed: Tensor,
    weight: Tensor,
    x_dtype: torch.dtype | None,
    residual_dtype: torch.dtype | None,
    weight_needs_grad: bool,
    d_normed: Tensor,
    d_summed: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    d_x, d_residual, d_weight = _gradients(
        summed, weight, x_dtype, residual_dtype, weight_needs_grad
    )
    blocks, shared = _launch_arguments(
        summed,
        eps,
        d_normed=d_normed,
        d_summed=d_summed,
        d_x=d_x if x_dtype else None,
        d_residual=d_residual if residual_dtype else None,
    )
    size = max(shared["BLOCK_N"], BLOCK_SIZE)
    programs = min(blocks, cdiv(ELEMENTS_PER_SM, size) * num_sms(summed.device))
    partials = d_weight.new_empty(programs, len(weight)) if weight_needs_grad else None
    launch(
        rms_norm_backward_kernel,
        programs,
        summed.device,
        summed=strided(as_rows(summed)),
        weight=weight.contiguous(),
        d_weight=partials,
        NUM_STAGES=NUM_STAGES if size * summed.itemsize <= MAX_STAGE_BYTES else 1,
        num_warps=1 if size == BLOCK_SIZE else min(size // 512, 16),  # one warp needs no barrier
        **shared,
    )
    if partials is not None:
        column_sum(partials, out=d_weight)
    return d_x, d_residual, d_weight


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, ctx.eps, _ = inputs
    _, summed = output
    ctx.dtypes = [t.dtype if t is not None and t.requires_grad else None for t in (x, residual)]
    ctx.save_for_backward(x if residual is None else summed, weight)
    ctx.set_materialize_grads(False)
    if residual is None:
        ctx.mark_non_differentiable(summed)
    ctx.has_residual = residual is not None


def backward(ctx: Any, d_normed: Tensor | None, d_summed: Tensor | None) -> tuple[Any, ...]:
    summed, weight = ctx.saved_tensors
    x_dtype, residual_dtype = ctx.dtypes
    weight_needs_grad = ctx.needs_input_grad[2]
    shared = x_dtype == residual_dtype  # then one buffer serves both
    d_x, d_residual, d_weight = _add_rms_norm_backward(
        summed,
        weight,
        x_dtype,
        None if shared else residual_dtype,
        weight_needs_grad,
        torch.zeros_like(summed) if d_normed is None else d_normed,
        d_summed if ctx.has_residual else None,
        ctx.eps,
    )
    if shared:
        d_residual = d_x
    return (
        d_x if x_dtype else None,
        d_residual if residual_dtype else None,
        d_weight if weight_needs_grad else None,
        None,
        None,
    )


_add_rms_norm.register_fake(_outputs)
_add_rms_norm_backward.register_fake(_gradients)
_add_rms_norm.register_autograd(backward, setup_context=setup_context)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual)·weight, x + residual)`. See `eager.add_rms_norm`."""
    contract.check_add_rms_norm(x, residual, weight, eps)
    if x.shape[-1] > MAX_WIDTH:
        raise ValueError(f"x must be at most {MAX_WIDTH} wide, got {x.shape[-1]}")
    normed, summed = _add_rms_norm(x, residual, weight, eps, contract.autocast_dtype(x))
    return normed, x if residual is None else summed
