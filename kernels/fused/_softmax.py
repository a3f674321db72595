"""Softmax and log-softmax along any axis, with a mask and a causal cut.

Forward    p = exp(s - max s) / Σ exp(s - max s),  where s = x + mask
Backward   dx = p·(dy - Σ dy·p),  or for the logarithm dx = dy - p·Σ dy

It moves 2 tensors forward and 3 backward. The backward pass recomputes `p` from `x` and two
numbers per row, because the exponential of a rounded log-probability is off by percents. A row
too long for one block is read twice, the second time from its end, which is still in the cache:
large blocks keep few rows in flight, and all that is not read again is marked to leave first.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _contract as contract
from ._blocks import INF, exp, finite_or_zero, narrow, span, update_softmax_sums, widen
from ._launch import block_rows, cdiv, compute_type, custom_op, launch, power_of_two

BLOCK, ELEMENTS_PER_WARP = 2048, 512
MAX_COLUMNS = 16384


@triton.jit
def _offsets(strides: tl.tuple, sizes: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`row` counts through the axes `sizes`; the last of the `strides` is the column's."""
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
    inside: tl.tensor,
    CACHE: tl.constexpr,
) -> tl.tensor:
    pointer = tensor[0] + _offsets(tensor[1], sizes, row, column)
    return tl.load(pointer, inside, other=0, eviction_policy=CACHE)


@triton.jit
def _store(
    tensor: tl.tuple,
    sizes: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    block: tl.tensor,
    CACHE: tl.constexpr,
) -> None:
    pointer = tensor[0] + _offsets(tensor[1], sizes, row, column)
    tl.store(pointer, narrow(block, tensor[0].dtype.element_ty), inside, eviction_policy=CACHE)


@triton.jit
def _load_scores(
    source: tl.tuple, row: tl.tensor, column: tl.tensor, COMPUTE: tl.constexpr, CACHE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The masked scores, the places kept, and the places inside the tensor."""
    x, mask, causal, sizes, rows, width = source
    inside = (row < rows)[:, None] & (column < width)[None, :]
    scores = widen(_load(x, sizes, row, column, inside, CACHE), COMPUTE)
    keep = inside
    if mask is not None:
        entries = _load(mask, sizes, row, column, inside, "")
        if entries.dtype == tl.int8:
            keep &= entries != 0
        else:
            entries = widen(entries, COMPUTE)
            keep &= entries != -INF
            scores += entries
    if causal is not None:
        keep &= _offsets(causal[1], sizes, row, column) <= causal[0]
    return tl.where(keep, scores, -INF), keep, inside


@triton.jit(do_not_specialize=["rows"])
def softmax_forward_kernel(
    x: tl.tuple,  # (pointer, strides), like mask and y
    mask: tl.tuple,
    causal: tl.tuple,  # (K - Q, strides under which a place's offset is j - i)
    y: tl.tuple,  # out
    statistics: tl.tensor,  # out: [rows, 2], the maximum and the log of the shifted sum
    sizes: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    LOG: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    CACHE: tl.constexpr = "evict_first" if LONG else ""
    row = span(tl.program_id(0), ROWS)
    source = (x, mask, causal, sizes, rows, width)
    peak, total = tl.full((ROWS,), -INF, COMPUTE), tl.full((ROWS,), 0, COMPUTE)
    last = (width - 1) // COLUMNS if LONG else 0
    if LONG:
        for block in range(last):
            earlier = _load_scores(source, row, span(block, COLUMNS), COMPUTE, "")[0]
            peak, total = update_softmax_sums(peak, total, earlier)
    column = span(last, COLUMNS)
    scores, keep, inside = _load_scores(source, row, column, COMPUTE, CACHE)
    peak, total = update_softmax_sums(peak, total, scores)
    peak, log_total = finite_or_zero(peak), tl.log(total)
    tl.store(statistics + 2 * row, peak, row < rows)
    tl.store(statistics + 2 * row + 1, log_total, row < rows)

    result = _normalise(scores, keep, peak, log_total, LOG)
    _store(y, sizes, row, column, inside, result, CACHE)
    if LONG:
        for done in range(last):
            column = span(last - 1 - done, COLUMNS)
            scores, keep, inside = _load_scores(source, row, column, COMPUTE, CACHE)
            result = _normalise(scores, keep, peak, log_total, LOG)
            _store(y, sizes, row, column, inside, result, CACHE)


@triton.jit
def _normalise(
    scores: tl.tensor, keep: tl.tensor, peak: tl.tensor, log_total: tl.tensor, LOG: tl.constexpr
) -> tl.tensor:
    shifted = scores - peak[:, None]
    if LOG:
        return tl.where(keep, shifted - log_total[:, None], -INF)
    else:
        return tl.where(keep, exp(shifted) * exp(-log_total)[:, None], 0.0)


@triton.jit
def _load_backward(
    source: tl.tuple,
    d_y: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    peak: tl.tensor,
    log_total: tl.tensor,
    CACHE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The probabilities and the upstream gradient, zero where masked, and the places inside."""
    scores, keep, inside = _load_scores(source, row, column, peak.dtype, CACHE)
    upstream = widen(_load(d_y, source[3], row, column, inside, CACHE), peak.dtype)
    return _normalise(scores, keep, peak, log_total, False), tl.where(keep, upstream, 0.0), inside


@triton.jit(do_not_specialize=["rows"])
def softmax_backward_kernel(
    x: tl.tuple,
    mask: tl.tuple,
    causal: tl.tuple,
    d_y: tl.tuple,
    d_x: tl.tuple,  # out
    statistics: tl.tensor,
    sizes: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    LOG: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    CACHE: tl.constexpr = "evict_first" if LONG else ""
    row = span(tl.program_id(0), ROWS)
    source = (x, mask, causal, sizes, rows, width)
    peak = tl.load(statistics + 2 * row, row < rows, other=0.0)
    log_total = tl.load(statistics + 2 * row + 1, row < rows, other=0.0)
    total = tl.full((ROWS, 1), 0, COMPUTE)
    last = (width - 1) // COLUMNS if LONG else 0
    if LONG:
        for block in range(last):
            earlier = span(block, COLUMNS)
            p, upstream, _ = _load_backward(source, d_y, row, earlier, peak, log_total, "")
            total += tl.sum(upstream if LOG else upstream * p, axis=1, keep_dims=True)
    column = span(last, COLUMNS)
    p, upstream, inside = _load_backward(source, d_y, row, column, peak, log_total, CACHE)
    total += tl.sum(upstream if LOG else upstream * p, axis=1, keep_dims=True)

    result = upstream - p * total if LOG else p * (upstream - total)
    _store(d_x, sizes, row, column, inside, result, CACHE)
    if LONG:
        for done in range(last):
            column = span(last - 1 - done, COLUMNS)
            p, upstream, inside = _load_backward(source, d_y, row, column, peak, log_total, CACHE)
            result = upstream - p * total if LOG else p * (upstream - total)
            _store(d_x, sizes, row, column, inside, result, CACHE)


def _merge_rows(
    shape: Sequence[int], dim: int, strides: dict[str, Sequence[int]]
) -> tuple[tuple[int, ...], dict[str, tuple[int, ...]]]:
    """The fewest axes that walk the rows of every tensor, and their strides, then `dim`'s."""
    sizes: list[int] = []
    axes: list[int] = []
    for axis, size in enumerate(shape):
        if axis == dim or size == 1:
            continue
        if axes and all(each[axes[-1]] == each[axis] * size for each in strides.values()):
            sizes[-1], axes[-1] = sizes[-1] * size, axis
        else:
            sizes, axes = [*sizes, size], [*axes, axis]
    axes = [*(axes or [dim]), dim]
    merged = {name: tuple(each[axis] for axis in axes) for name, each in strides.items()}
    return tuple(sizes or [1]), merged


def _run(
    kernel: Any,
    statistics: Tensor,
    dim: int,
    mask: Tensor | None,
    causal: bool,
    log: bool,
    **tensors: Tensor,
) -> None:
    x = tensors["x"]
    if mask is not None:
        tensors["mask"] = (mask.view(torch.int8) if mask.dtype == torch.bool else mask).expand_as(x)
    origins: dict[str, Any] = dict(tensors)
    strides: dict[str, Sequence[int]] = {name: each.stride() for name, each in tensors.items()}
    if causal:
        origins["causal"] = x.shape[-1] - x.shape[-2]
        strides["causal"] = [0] * (x.ndim - 2) + [-1, 1]
    sizes, merged = _merge_rows(x.shape, dim, strides)
    views = {"mask": None, "causal": None} | {
        name: (origins[name], merged[name]) for name in merged
    }

    rows, width = len(statistics), x.shape[dim]
    long = width > MAX_COLUMNS
    # Where its rows fit the cache, the logarithm is 12% faster in blocks of half the size.
    columns = power_of_two(
        width, 16, MAX_COLUMNS // 2 if long and log and width < 2**17 else MAX_COLUMNS
    )
    height = block_rows(BLOCK, columns)
    most_warps = 32 if long and torch.version.hip is None else 16  # AMD's are twice as wide
    launch(
        kernel,
        cdiv(rows, height) if width else 0,
        x.device,
        **views,
        statistics=statistics,
        sizes=sizes,
        rows=rows,
        width=width,
        LOG=log,
        COMPUTE=compute_type(statistics.dtype),
        ROWS=height,
        COLUMNS=columns,
        LONG=long,
        num_warps=min(height * columns // ELEMENTS_PER_WARP, most_warps),
    )


def _outputs(x: Tensor, dim: int, dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor]:
    rows = math.prod(x.shape[:dim]) * math.prod(x.shape[dim + 1 :])
    wide = contract.accumulator(torch.promote_types(x.dtype, dtype))
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((rows, 2), dtype=wide)


def _gradient(x: Tensor, dim: int, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@custom_op
def _softmax(
    x: Tensor, dim: int, dtype: torch.dtype, mask: Tensor | None, causal: bool, log: bool
) -> tuple[Tensor, Tensor]:
    y, statistics = _outputs(x, dim, dtype)
    if y.numel() == 0:
        statistics.zero_()
    _run(softmax_forward_kernel, statistics, dim, mask, causal, log, x=x, y=y)
    return y, statistics


@custom_op
def _softmax_backward(
    x: Tensor,
    dim: int,
    dtype: torch.dtype,
    mask: Tensor | None,
    causal: bool,
    log: bool,
    statistics: Tensor,
    d_y: Tensor,
) -> Tensor:
    d_x = _gradient(x, dim, dtype)
    _run(softmax_backward_kernel, statistics, dim, mask, causal, log, x=x, d_y=d_y, d_x=d_x)
    return d_x


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, ctx.dim, _, mask, ctx.causal, ctx.log = inputs
    ctx.save_for_backward(x, mask, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_y: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_y is None:
        return (None,) * 6
    x, mask, statistics = ctx.saved_tensors
    mask_wanted = mask is not None and ctx.needs_input_grad[3]
    dtype = (
        statistics.dtype if mask_wanted else x.dtype
    )  # the mask's is summed before it is rounded
    d_x = _softmax_backward(x, ctx.dim, dtype, mask, ctx.causal, ctx.log, statistics, d_y)
    return d_x, None, None, d_x.sum_to_size(mask.shape) if mask_wanted else None, None, None


_softmax.register_fake(_outputs)
_softmax_backward.register_fake(_gradient)
_softmax.register_autograd(_differentiate, setup_context=_save)


def softmax(
    x: Tensor,
    dim: int = -1,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Softmax along `dim`; masked places give 0. See `eager.softmax`."""
    contract.check_softmax(x, dim, mask, causal, dtype)
    return _softmax(x, dim % x.ndim, dtype or x.dtype, mask, causal, False)[0]


def log_softmax(
    x: Tensor,
    dim: int = -1,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Log-softmax along `dim`; masked places give `-inf`. See `eager.log_softmax`."""
    contract.check_softmax(x, dim, mask, causal, dtype)
    return _softmax(x, dim % x.ndim, dtype or x.dtype, mask, causal, True)[0]
