"""Means over segments of time.

Forward    y[s] = Σ x[t] / length[s], over the tokens t of segment s
Backward   dx[t] = dy[s] / length[s]

It reads `x` once and writes `dx` once. Segments given as tensors may leave gaps, so there `dx` is
zeroed first; regular chunks cover the sequence, and the kernel computes their bounds.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import contract
from ..tokens import sequence_segments
from ._device_functions import block_offsets, downcast, load, store, upcast
from ._launch import acc_dtype_of, cdiv, custom_op, launch, next_power_of_2, num_sms, strided

# BLOCK_T, BLOCK_D, num_warps. A wide block needs no reduction across threads.
WIDE_CONFIG, TALL_CONFIG = (32, 128, 1), (64, 64, 4)


@triton.jit(do_not_specialize=["length", "segments", "chunk_size"])
def mean_pool_kernel(
    tokens: tl.tuple,  # [B, T, width]: x, or out: its gradient
    means: tl.tuple,  # [B, S, width]: out, or their gradient
    starts: tl.tuple,  # [B, S], or None for chunks of chunk_size
    lengths: tl.tuple,
    length: tl.tensor,
    segments: tl.tensor,
    width: tl.tensor,
    chunk_size: tl.tensor,
    BACKWARD: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    blocks = (width + BLOCK_D - 1) // BLOCK_D
    column = block_offsets(tl.program_id(0) % blocks, BLOCK_D)
    batch = (tl.program_id(0) // blocks // segments).to(tl.int64)
    segment = (tl.program_id(0) // blocks % segments).to(tl.int64)
    if starts is None:
        start = segment * chunk_size
        end = start + chunk_size
    else:
        start = tl.load(starts[0] + batch * starts[1] + segment * starts[2]).to(tl.int64)
        end = start + tl.load(lengths[0] + batch * lengths[1] + segment * lengths[2])
    start, end = tl.maximum(start, 0), tl.minimum(end, length)
    count = tl.maximum(end - start, 1).to(ACC_DTYPE)

    matrix = (tokens[0] + batch * tokens[1], tokens[2], tokens[3])
    mean = means[0] + batch * means[1] + segment * means[2] + column * means[3]
    acc = tl.full((1, BLOCK_D), 0, ACC_DTYPE)
    if BACKWARD:
        acc += upcast(tl.load(mean[None, :], column[None, :] < width, other=0.0), ACC_DTYPE) / count
    for first in range(start, end, BLOCK_T):
        time = first + block_offsets(0, BLOCK_T)
        mask = (time < end)[:, None] & (column < width)[None, :]
        if BACKWARD:
            store(matrix, time, column, mask, acc.broadcast_to(BLOCK_T, BLOCK_D))
        else:
            acc += tl.sum(load(matrix, time, column, mask, ACC_DTYPE), axis=0, keep_dims=True)
    if not BACKWARD:
        result = downcast(acc / count, means[0].dtype.element_ty)
        tl.store(mean[None, :], result, column[None, :] < width)


def _run(
    tokens: Tensor,
    means: Tensor,
    starts: Tensor | None,
    lengths: Tensor | None,
    chunk_size: int,
    backward: bool,
) -> None:
    batch, length = tokens.shape[:2]
    segments, width = means.shape[1], math.prod(tokens.shape[2:])
    # A few long segments get narrow, tall blocks, which makes more programs.
    block_t, block_d, warps = WIDE_CONFIG
    low_occupancy = batch * segments * cdiv(width, block_d) < 4 * num_sms(tokens.device)
    if low_occupancy and length > 32 * segments:
        block_t, block_d, warps = TALL_CONFIG
    block_d = next_power_of_2(width, 16, block_d)
    launch(
        mean_pool_kernel,
        batch * segments * cdiv(width, block_d),
        tokens.device,
        tokens=strided(tokens.reshape(batch, length, width)),
        means=strided(means.reshape(batch, segments, width)),
        starts=strided(starts),
        lengths=strided(lengths),
        length=length,
        segments=segments,
        width=width,
        chunk_size=chunk_size,
        BACKWARD=backward,
        ACC_DTYPE=acc_dtype_of(tokens.dtype),
        BLOCK_T=block_t,
        BLOCK_D=block_d,
        num_warps=warps,
    )


def _means(x: Tensor, segments: int, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], segments, *x.shape[2:])


@custom_op
def _pool(
    x: Tensor, segments: int, starts: Tensor | None, lengths: Tensor | None, chunk_size: int
) -> Tensor:
    means = _means(x, segments)
    _run(x, means, starts, lengths, chunk_size, backward=False)
    return means


@custom_op
def _pool_backward(
    d_means: Tensor, length: int, starts: Tensor | None, lengths: Tensor | None, chunk_size: int
) -> Tensor:
    d_x = _means(d_means, length)
    if starts is not None:
        d_x.zero_()
    _run(d_x, d_means, starts, lengths, chunk_size, backward=True)
    return d_x


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, starts, lengths, ctx.chunk_size = inputs
    ctx.length = x.shape[1]
    ctx.save_for_backward(starts, lengths)


def _backward(ctx: Any, d_means: Tensor) -> tuple[Tensor | None, ...]:
    d_x = _pool_backward(d_means, ctx.length, *ctx.saved_tensors, ctx.chunk_size)
    return d_x, None, None, None, None


_pool.register_fake(_means)
_pool_backward.register_fake(_means)
_pool.register_autograd(_backward, setup_context=_setup_context)


def segment_mean(x: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    """Means of disjoint segments of `x` `[B, T, ...]`. See `eager.segment_mean`."""
    contract.check_segment_mean(x, starts, lengths)
    return _pool(x, starts.shape[1], starts, lengths, 0)


def mean_pool(
    x: Tensor, chunk_size: int | None = None, *, cu_seqlens: Tensor | None = None
) -> Tensor:
    """Means of chunks of time, or of whole sequences. See `eager.mean_pool`."""
    contract.check_mean_pool(x, chunk_size, cu_seqlens)
    length = x.shape[1]
    if cu_seqlens is not None:
        return segment_mean(x, *sequence_segments(cu_seqlens, chunk_size, length))
    if chunk_size is None:
        return _pool(x, 1, None, None, length)
    return _pool(x, (length + chunk_size - 1) // chunk_size, None, None, chunk_size)
