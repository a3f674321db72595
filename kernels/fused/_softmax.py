"""Softmax and log-softmax along any axis, with an optional mask and causal mask.

Forward    p = exp(s - max s) / Σ exp(s - max s),  where s = x + mask
Backward   dx = p·(dy - Σ dy·p),  or for the logarithm dx = dy - p·Σ dy

It moves 2 tensors forward and 3 backward. The backward pass recomputes `p` from `x` and two
numbers per row, because the exponential of a rounded log-probability is off by percents. A row
too long for one block is read twice, the second time from its end, which is still in the cache:
large blocks keep few rows in flight, and each load tells the cache whether it is the last.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import contract
from ._device_functions import (
    INF,
    block_offsets,
    downcast,
    exp,
    finite_or_zero,
    online_softmax_update,
    upcast,
)
from ._launch import (
    acc_dtype_of,
    cdiv,
    custom_op,
    has_fast_memory,
    launch,
    next_power_of_2,
    rows_per_block,
)

BLOCK_SIZE, ELEMENTS_PER_WARP = 2048, 512
MAX_BLOCK_N = 16384
VERY_LONG = 2**17  # from this width on, the rows in flight outgrow the cache


@triton.jit
def _offsets(strides: tl.tuple, sizes: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`row` is a flat index into the axes `sizes`. The last stride is the column's."""
    offset = 0
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += row % sizes[axis] * strides[axis]
        row //= sizes[axis]
    return (offset + row * strides[0])[:, None] + column[None, :] * strides[len(sizes)]


@triton.jit
def _load(
    tensor: tl.tuple,
    sizes: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    in_bounds: tl.tensor,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    pointer = tensor[0] + _offsets(tensor[1], sizes, row, column)
    return tl.load(pointer, in_bounds, other=0, eviction_policy=EVICTION)


@triton.jit
def _store(
    tensor: tl.tuple,
    sizes: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    in_bounds: tl.tensor,
    block: tl.tensor,
    EVICTION: tl.constexpr,
) -> None:
    pointer = tensor[0] + _offsets(tensor[1], sizes, row, column)
    block = downcast(block, tensor[0].dtype.element_ty)
    tl.store(pointer, block, in_bounds, eviction_policy=EVICTION)


@triton.jit
def _load_scores(
    source: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    ACC_DTYPE: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The masked scores, the mask of kept elements, and the bounds mask."""
    x, mask, causal, sizes, rows, width = source
    in_bounds = (row < rows)[:, None] & (column < width)[None, :]
    scores = upcast(_load(x, sizes, row, column, in_bounds, EVICTION), ACC_DTYPE)
    keep = in_bounds
    if mask is not None:
        entries = _load(mask, sizes, row, column, in_bounds, "")
        if entries.dtype == tl.int8:
            keep &= entries != 0
        else:
            entries = upcast(entries, ACC_DTYPE)
            keep &= entries != -INF
            scores += entries
    if causal is not None:
        keep &= _offsets(causal[1], sizes, row, column) <= causal[0]
    return tl.where(keep, scores, -INF), keep, in_bounds


@triton.jit(do_not_specialize=["rows"])
def softmax_forward_kernel(
    x: tl.tuple,  # (pointer, strides), like mask and y
    mask: tl.tuple,
    causal: tl.tuple,  # (K - Q, strides under which an element's offset is j - i)
    y: tl.tuple,  # out
    stats: tl.tensor,  # out: [rows, 2], the maximum and the log of the shifted sum
    sizes: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    LOG: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MULTI_BLOCK: tl.constexpr,
) -> None:
    EVICTION: tl.constexpr = "evict_first" if MULTI_BLOCK else ""
    row = block_offsets(tl.program_id(0), BLOCK_M)
    source = (x, mask, causal, sizes, rows, width)
    row_max, row_sum = tl.full((BLOCK_M,), -INF, ACC_DTYPE), tl.full((BLOCK_M,), 0, ACC_DTYPE)
    last = (width - 1) // BLOCK_N if MULTI_BLOCK else 0
    if MULTI_BLOCK:
        for block in range(last):
            earlier = block_offsets(block, BLOCK_N)
            seen = _load_scores(source, row, earlier, ACC_DTYPE, "evict_last")[0]
            row_max, row_sum = online_softmax_update(row_max, row_sum, seen)
    column = block_offsets(last, BLOCK_N)
    scores, keep, in_bounds = _load_scores(source, row, column, ACC_DTYPE, EVICTION)
    row_max, row_sum = online_softmax_update(row_max, row_sum, scores)
    row_max, log_sum = finite_or_zero(row_max), tl.log(row_sum)
    tl.store(stats + 2 * row, row_max, row < rows)
    tl.store(stats + 2 * row + 1, log_sum, row < rows)

    result = _normalise(scores, keep, row_max, log_sum, LOG)
    _store(y, sizes, row, column, in_bounds, result, EVICTION)
    if MULTI_BLOCK:
        for step in range(last):
            column = block_offsets(last - 1 - step, BLOCK_N)
            scores, keep, in_bounds = _load_scores(source, row, column, ACC_DTYPE, EVICTION)
            result = _normalise(scores, keep, row_max, log_sum, LOG)
            _store(y, sizes, row, column, in_bounds, result, EVICTION)


@triton.jit
def _normalise(
    scores: tl.tensor, keep: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor, LOG: tl.constexpr
) -> tl.tensor:
    shifted = scores - row_max[:, None]
    if LOG:
        return tl.where(keep, shifted - log_sum[:, None], -INF)
    else:
        return tl.where(keep, exp(shifted) * exp(-log_sum)[:, None], 0.0)


@triton.jit
def _load_backward(
    source: tl.tuple,
    d_y: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    row_max: tl.tensor,
    log_sum: tl.tensor,
    EVICTION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The probabilities and `grad_out`, both zero where masked, and the bounds mask."""
    scores, keep, in_bounds = _load_scores(source, row, column, row_max.dtype, EVICTION)
    grad_out = upcast(_load(d_y, source[3], row, column, in_bounds, EVICTION), row_max.dtype)
    return (
        _normalise(scores, keep, row_max, log_sum, False),
        tl.where(keep, grad_out, 0.0),
        in_bounds,
    )


@triton.jit(do_not_specialize=["rows"])
def softmax_backward_kernel(
    x: tl.tuple,
    mask: tl.tuple,
    causal: tl.tuple,
    d_y: tl.tuple,
    d_x: tl.tuple,  # out
    stats: tl.tensor,
    sizes: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    LOG: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MULTI_BLOCK: tl.constexpr,
) -> None:
    EVICTION: tl.constexpr = "evict_first" if MULTI_BLOCK else ""
    row = block_offsets(tl.program_id(0), BLOCK_M)
    source = (x, mask, causal, sizes, rows, width)
    row_max = tl.load(stats + 2 * row, row < rows, other=0.0)
    log_sum = tl.load(stats + 2 * row + 1, row < rows, other=0.0)
    row_sum = tl.full((BLOCK_M, 1), 0, ACC_DTYPE)
    last = (width - 1) // BLOCK_N if MULTI_BLOCK else 0
    if MULTI_BLOCK:
        for block in range(last):
            earlier = block_offsets(block, BLOCK_N)
            p, grad_out, _ = _load_backward(
                source, d_y, row, earlier, row_max, log_sum, "evict_last"
            )
            row_sum += tl.sum(grad_out if LOG else grad_out * p, axis=1, keep_dims=True)
    column = block_offsets(last, BLOCK_N)
    p, grad_out, in_bounds = _load_backward(source, d_y, row, column, row_max, log_sum, EVICTION)
    row_sum += tl.sum(grad_out if LOG else grad_out * p, axis=1, keep_dims=True)

    result = grad_out - p * row_sum if LOG else p * (grad_out - row_sum)
    _store(d_x, sizes, row, column, in_bounds, result, EVICTION)
    if MULTI_BLOCK:
        for step in range(last):
            column = block_offsets(last - 1 - step, BLOCK_N)
            p, grad_out, in_bounds = _load_backward(
                source, d_y, row, column, row_max, log_sum, EVICTION
            )
            result = grad_out - p * row_sum if LOG else p * (grad_out - row_sum)
            _store(d_x, sizes, row, column, in_bounds, result, EVICTION)


def _coalesce_axes(
    shape: Sequence[int], dim: int, strides: dict[str, Sequence[int]]
) -> tuple[tuple[int, ...], dict[str, tuple[int, ...]]]:
    """Merge the axes other than `dim` where all strides allow. `dim`'s stride comes last."""
    sizes: list[int] = []
    axes: list[int] = []
    for axis, size in enumerate(shape):
        if axis == dim or size == 1:
            continue
        if axes and all(each[axes[-1]] == each[axis] * size for each in strides.values()):
            sizes[-1] *= size
            axes[-1] = axis
        else:
            sizes.append(size)
            axes.append(axis)
    if not axes:  # a single row, whose stride has no effect
        sizes, axes = [1], [dim]
    axes.append(dim)
    merged = {name: tuple(each[axis] for axis in axes) for name, each in strides.items()}
    return tuple(sizes), merged


def _multi_block_config(width: int, log: bool, device: torch.device) -> tuple[int, int]:
    """BLOCK_N and warps for rows longer than a block: the fastest on an H100, or on an H200."""
    if width >= VERY_LONG:
        return (32768, 32) if log else (16384, 32)
    if has_fast_memory(device):
        return (8192, 8) if log else (8192, 16)
    return (8192, 16) if log else (16384, 32)


def _run(
    kernel: Any,
    stats: Tensor,
    dim: int,
    mask: Tensor | None,
    causal: bool,
    log: bool,
    **tensors: Tensor,
) -> None:
    x = tensors["x"]
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = mask.view(torch.int8)
        tensors["mask"] = mask.expand_as(x)
    bases: dict[str, Any] = dict(tensors)
    strides: dict[str, Sequence[int]] = {name: each.stride() for name, each in tensors.items()}
    if causal:
        bases["causal"] = x.shape[-1] - x.shape[-2]
        strides["causal"] = [0] * (x.ndim - 2) + [-1, 1]
    sizes, merged = _coalesce_axes(x.shape, dim, strides)
    views = {"mask": None, "causal": None} | {name: (bases[name], merged[name]) for name in merged}

    rows, width = len(stats), x.shape[dim]
    multi_block = width > MAX_BLOCK_N
    block_n = next_power_of_2(width, 16, MAX_BLOCK_N)
    block_m = rows_per_block(BLOCK_SIZE, block_n)
    warps = min(block_m * block_n // ELEMENTS_PER_WARP, 16)
    if multi_block:
        block_n, warps = _multi_block_config(width, log, x.device)
    launch(
        kernel,
        cdiv(rows, block_m) if width else 0,
        x.device,
        **views,
        stats=stats,
        sizes=sizes,
        rows=rows,
        width=width,
        LOG=log,
        ACC_DTYPE=acc_dtype_of(stats.dtype),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        MULTI_BLOCK=multi_block,
        num_warps=warps if torch.version.hip is None else min(warps, 16),  # AMD's have 64 threads
    )


def _outputs(x: Tensor, dim: int, dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor]:
    rows = math.prod(x.shape[:dim]) * math.prod(x.shape[dim + 1 :])
    acc_dtype = contract.accumulator(torch.promote_types(x.dtype, dtype))
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((rows, 2), dtype=acc_dtype)


def _gradient(x: Tensor, dim: int, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@custom_op
def _softmax(
    x: Tensor, dim: int, dtype: torch.dtype, mask: Tensor | None, causal: bool, log: bool
) -> tuple[Tensor, Tensor]:
    y, stats = _outputs(x, dim, dtype)
    if y.numel() == 0:
        stats.zero_()
    _run(softmax_forward_kernel, stats, dim, mask, causal, log, x=x, y=y)
    return y, stats


@custom_op
def _softmax_backward(
    x: Tensor,
    dim: int,
    dtype: torch.dtype,
    mask: Tensor | None,
    causal: bool,
    log: bool,
    stats: Tensor,
    d_y: Tensor,
) -> Tensor:
    d_x = _gradient(x, dim, dtype)
    _run(softmax_backward_kernel, stats, dim, mask, causal, log, x=x, d_y=d_y, d_x=d_x)
    return d_x


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, ctx.dim, _, mask, ctx.causal, ctx.log = inputs
    _, stats = output
    ctx.save_for_backward(x, mask, stats)
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_y: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_y is None:
        return (None,) * 6
    x, mask, stats = ctx.saved_tensors
    mask_needs_grad = mask is not None and ctx.needs_input_grad[3]
    # The mask's gradient is a sum over d_x, so d_x must not be rounded first.
    dtype = stats.dtype if mask_needs_grad else x.dtype
    d_x = _softmax_backward(x, ctx.dim, dtype, mask, ctx.causal, ctx.log, stats, d_y)
    d_mask = d_x.sum_to_size(mask.shape) if mask_needs_grad else None
    return d_x, None, None, d_mask, None, None


_softmax.register_fake(_outputs)
_softmax_backward.register_fake(_gradient)
_softmax.register_autograd(_backward, setup_context=_setup_context)


def softmax(
    x: Tensor,
    dim: int = -1,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Softmax along `dim`; masked elements give 0. See `eager.softmax`."""
    contract.check_softmax(x, dim, mask, causal, dtype)
    y, _ = _softmax(x, dim % x.ndim, dtype or x.dtype, mask, causal, log=False)
    return y


def log_softmax(
    x: Tensor,
    dim: int = -1,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Log-softmax along `dim`; masked elements give `-inf`. See `eager.log_softmax`."""
    contract.check_softmax(x, dim, mask, causal, dtype)
    y, _ = _softmax(x, dim % x.ndim, dtype or x.dtype, mask, causal, log=True)
    return y
