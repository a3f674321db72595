"""The pooled heads' masked softmax, with the matmuls on both sides of it.

Forward    p = softmax([0, q·Kᵀ/√d - slope·age]) over the empty slot and the visible ones,  y = p·V
Backward   ds = p·(dy·Vᵀ - Σ dy·y)/√d,  dq = ds·K,  dK = dsᵀ·q,  dV = pᵀ·dy

No score reaches memory: it moves 2 tensors of the size of `q` forward, and 6 backward. One
backward kernel owns tokens and the other owns slots, so that neither needs atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _contract as contract
from ._blocks import INF, dot, exp, load, narrow, span, store
from ._launch import cdiv, compute_type, custom_op, launch, power_of_two, strided

MAX_HEAD_DIM = 256  # a program holds whole heads
# tokens, slots, warps, stages; for 16-bit heads of up to 64 channels
FORWARD_TILE = (128, 32, 8, 3)
QUERY_TILE = (64, 32, 4, 3)
MEMORY_TILE = (32, 64, 4, 3)
WIDE_TILE = (32, 32, 4, 1)  # for all others


@triton.jit
def _program(count: tl.tensor, heads: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """This program's `(row, head)`, and the first of its SIZE tokens or slots."""
    blocks = (count + SIZE - 1) // SIZE
    program = tl.program_id(0).to(tl.int64)
    return (program // heads // blocks, program % heads), program // heads % blocks * SIZE


@triton.jit
def _matrix(tensor: tl.tuple, track: tl.tuple) -> tl.tuple:
    """One head of one row of a tensor `[B, T, heads, head_dim]`."""
    return tensor[0] + track[0] * tensor[1] + track[1] * tensor[3], tensor[2], tensor[4]


@triton.jit
def _load(
    tensor: tl.tuple, track: tl.tuple, index: tl.tensor, count: tl.tensor, channels: tl.tuple
) -> tl.tensor:
    inside = (index < count)[:, None] & channels[1]
    return load(_matrix(tensor, track), index, channels[0], inside, tensor[0].dtype.element_ty)


@triton.jit
def _channels(HEAD_DIM: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    return span(0, CHANNELS), (tl.arange(0, CHANNELS) < HEAD_DIM)[None, :]


@triton.jit
def _slope(
    head: tl.tensor, heads: tl.tensor, RECENCY: tl.constexpr, COMPUTE: tl.constexpr
) -> tl.tensor:
    return tl.exp2(-8 * head.to(COMPUTE) / heads) * RECENCY


@triton.jit
def _scores(
    products: tl.tensor, limits: tl.tuple, slot: tl.tensor, slope: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Scaled, lowered by age, and `-inf` where a token does not see the slot."""
    first, stop, at, inside = limits
    begin, end = tl.load(first + at, inside, other=0), tl.load(stop + at, inside, other=0)
    slot = slot.to(tl.int32)
    ages = (end - 1).to(slope.dtype) - slot.to(slope.dtype)
    return tl.where((slot >= begin) & (slot < end), products * HEAD_DIM**-0.5 - slope * ages, -INF)


@triton.jit(do_not_specialize=["length", "slots"])
def attend_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    first: tl.tensor,  # [B, T], like stop
    stop: tl.tensor,
    y: tl.tuple,  # out, or given d_y in
    log_totals: tl.tensor,  # [B, heads, T]; out, or given d_y in
    d_y: tl.tuple,  # None in the forward pass, like the two below
    d_queries: tl.tuple,  # out
    overlaps: tl.tensor,  # out: [B, heads, T], Σ dy·y
    length: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    WINDOW: tl.constexpr,
    RECENCY: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COMPUTE: tl.constexpr,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    track, top = _program(length, heads, TOKENS)
    time, channels = top + tl.arange(0, TOKENS), _channels(HEAD_DIM, CHANNELS)
    at, per_head = track[0] * length + time, (track[0] * heads + track[1]) * length + time
    q = _load(queries, track, time, length, channels)
    peak, total = tl.full((TOKENS,), 0, COMPUTE), tl.full((TOKENS,), 1, COMPUTE)  # the empty slot
    if d_y is not None:
        upstream = _load(d_y, track, time, length, channels)
        log_total = tl.load(log_totals + per_head, time < length, other=0.0)
        output = _load(y, track, time, length, channels)
        overlap = tl.sum(upstream.to(COMPUTE) * output.to(COMPUTE), axis=1)
        tl.store(overlaps + per_head, overlap, time < length)

    result, blank = tl.full((TOKENS, CHANNELS), 0, COMPUTE), tl.full((TOKENS, SLOTS), 0, COMPUTE)
    slope = _slope(track[1], heads, RECENCY, COMPUTE)
    for left in range(top // CHUNK, (top + TOKENS - 1) // CHUNK + WINDOW + 1, SLOTS):
        slot = left + tl.arange(0, SLOTS)
        k, v = (
            _load(keys, track, slot, slots, channels),
            _load(values, track, slot, slots, channels),
        )
        limits = (first, stop, at[:, None], (time < length)[:, None])
        scores = _scores(dot(q, k.T, blank), limits, slot[None, :], slope, HEAD_DIM)
        if d_y is None:
            new_peak = tl.maximum(peak, tl.max(scores, axis=1))
            p, shrink = exp(scores - new_peak[:, None]), exp(peak - new_peak)
            peak, total = new_peak, total * shrink + tl.sum(p, axis=1)
            result = dot(narrow(p, v.dtype), v, result * shrink[:, None])
        else:
            d_scores = exp(scores - log_total[:, None]) * (
                dot(upstream, v.T, blank) - overlap[:, None]
            )
            result = dot(narrow(d_scores, k.dtype), k, result)

    inside = (time < length)[:, None] & channels[1]
    if d_y is None:
        store(_matrix(y, track), time, channels[0], inside, result * (1 / total)[:, None])
        tl.store(log_totals + per_head, peak + tl.log(total), time < length)
    else:
        store(_matrix(d_queries, track), time, channels[0], inside, result * HEAD_DIM**-0.5)


@triton.jit(do_not_specialize=["length", "slots"])
def memory_backward_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    log_totals: tl.tensor,
    d_y: tl.tuple,
    overlaps: tl.tensor,
    d_keys: tl.tuple,  # out
    d_values: tl.tuple,  # out
    length: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    WINDOW: tl.constexpr,
    RECENCY: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COMPUTE: tl.constexpr,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    track, left = _program(slots, heads, SLOTS)
    slot, channels = left + tl.arange(0, SLOTS), _channels(HEAD_DIM, CHANNELS)
    k, v = _load(keys, track, slot, slots, channels), _load(values, track, slot, slots, channels)
    d_k, d_v = tl.full((SLOTS, CHANNELS), 0, COMPUTE), tl.full((SLOTS, CHANNELS), 0, COMPUTE)
    blank = tl.full((SLOTS, TOKENS), 0, COMPUTE)
    slope = _slope(track[1], heads, RECENCY, COMPUTE)
    end = tl.minimum((left + SLOTS) * CHUNK, length)
    for top in range(tl.maximum(left - WINDOW, 0) * CHUNK, end, TOKENS):
        time = top + tl.arange(0, TOKENS)
        q = _load(queries, track, time, length, channels)
        upstream = _load(d_y, track, time, length, channels)
        inside, at = (time < length)[None, :], track[0] * length + time[None, :]
        per_head = (track[0] * heads + track[1]) * length + time[None, :]
        limits = (first, stop, at, inside)
        scores = _scores(dot(k, q.T, blank), limits, slot[:, None], slope, HEAD_DIM)
        p = exp(scores - tl.load(log_totals + per_head, inside, other=0.0))
        d_scores = p * (dot(v, upstream.T, blank) - tl.load(overlaps + per_head, inside, other=0.0))
        d_v = dot(narrow(p, v.dtype), upstream, d_v)
        d_k = dot(narrow(d_scores, k.dtype), q, d_k)
    inside = (slot < slots)[:, None] & channels[1]
    store(_matrix(d_keys, track), slot, channels[0], inside, d_k * HEAD_DIM**-0.5)
    store(_matrix(d_values, track), slot, channels[0], inside, d_v)


def _run(
    kernel: Any,
    tile: tuple[int, int, int, int],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, int, int, float],
    **arguments: Any,
) -> None:
    queries, memory, first, stop, chunk, window, recency = inputs
    (batch, length, heads, head_dim), slots = queries.shape, memory.shape[1]
    token_block, slot_block, warps, stages = (
        tile if queries.itemsize == 2 and head_dim <= 64 else WIDE_TILE
    )
    blocks = cdiv(length, token_block) if kernel is attend_kernel else cdiv(slots, slot_block)
    launch(
        kernel,
        batch * blocks * heads,
        queries.device,
        queries=strided(queries),
        keys=strided(memory[:, :, 0]),
        values=strided(memory[:, :, 1]),
        first=first.contiguous(),
        stop=stop.contiguous(),
        **arguments,
        length=length,
        slots=slots,
        heads=heads,
        CHUNK=chunk,
        WINDOW=window,
        RECENCY=recency,
        HEAD_DIM=head_dim,
        COMPUTE=compute_type(queries.dtype),
        TOKENS=token_block,
        SLOTS=slot_block,
        CHANNELS=power_of_two(head_dim, 16, MAX_HEAD_DIM),
        num_warps=warps,
        num_stages=stages,
    )


def _outputs(queries: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _head_dim = queries.shape
    wide = contract.accumulator(queries.dtype)
    return queries.new_empty(queries.shape), queries.new_empty((batch, heads, length), dtype=wide)


def _gradients(queries: Tensor, memory: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return queries.new_empty(queries.shape), memory.new_empty(memory.shape)


@custom_op
def _attend(
    queries: Tensor,
    memory: Tensor,
    first: Tensor,
    stop: Tensor,
    chunk: int,
    window: int,
    recency: float,
) -> tuple[Tensor, Tensor]:
    y, log_totals = _outputs(queries)
    inputs = (queries, memory, first, stop, chunk, window, recency)
    unused = dict.fromkeys(("d_y", "d_queries", "overlaps"))
    _run(attend_kernel, FORWARD_TILE, inputs, y=strided(y), log_totals=log_totals, **unused)
    return y, log_totals


@custom_op
def _attend_backward(
    queries: Tensor,
    memory: Tensor,
    first: Tensor,
    stop: Tensor,
    y: Tensor,
    log_totals: Tensor,
    chunk: int,
    window: int,
    recency: float,
    d_y: Tensor,
) -> tuple[Tensor, Tensor]:
    d_queries, d_memory = _gradients(queries, memory)
    inputs = (queries, memory, first, stop, chunk, window, recency)
    shared = {
        "log_totals": log_totals,
        "overlaps": torch.empty_like(log_totals),
        "d_y": strided(d_y),
    }
    _run(attend_kernel, QUERY_TILE, inputs, y=strided(y), d_queries=strided(d_queries), **shared)
    d_keys, d_values = map(strided, d_memory.unbind(2))
    _run(memory_backward_kernel, MEMORY_TILE, inputs, d_keys=d_keys, d_values=d_values, **shared)
    return d_queries, d_memory


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.chunk, ctx.window, ctx.recency = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_y: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _attend_backward(*ctx.saved_tensors, ctx.chunk, ctx.window, ctx.recency, d_y)
    return *gradients, None, None, None, None, None


_attend.register_fake(_outputs)
_attend_backward.register_fake(_gradients)
_attend.register_autograd(_differentiate, setup_context=_save)


def banded_attention(
    queries: Tensor,
    memory: Tensor,
    first: Tensor,
    stop: Tensor,
    chunk: int,
    window: int,
    recency: float,
) -> Tensor:
    """See `eager.banded_attention`."""
    if queries.shape[3] > MAX_HEAD_DIM:
        raise ValueError(f"head_dim must be at most {MAX_HEAD_DIM}, got {queries.shape[3]}")
    dtype = contract.autocast_dtype(queries)
    tensors = (queries.to(dtype), memory.to(dtype), first.int(), stop.int())
    return _attend(*tensors, chunk, window, recency)[0]
