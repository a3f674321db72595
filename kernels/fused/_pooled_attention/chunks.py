"""Attention to the chosen chunks. A program holds a chunk's keys, and gathers its bucket's queries.

Each pair gets a partial result of its own, which `window.py` merges. A chunk longer than BLOCK_N
is split into TILES tiles, each with its own program and partial results. Keys that are also in the
query's sliding window are masked here, so that they count once.

Early chunks have the largest buckets, and their programs start first. No bucket holds more than
`window * chunk_size` queries.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import contract
from .._device_functions import (
    INF,
    LOG2_E,
    dot,
    downcast,
    finite_or_zero,
    head_dims,
    load_rows,
    locate,
    store_rows,
    upcast,
)
from .._launch import cdiv, launch, strided
from .tiling import chunk_start, head_offset, launch_arguments


class Buckets(NamedTuple):
    """The pairs sorted by chunk, as `buckets.py` leaves them, and what locates their keys."""

    pairs: Tensor
    ends: Tensor
    doc_start: Tensor
    chunk_size: int
    local: int


@triton.jit
def _bucket(bucket_ends: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(bucket_ends + slot - 1, slot > 0, other=0), tl.load(bucket_ends + slot)


@triton.jit
def _load_pairs(
    pairs: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block of a bucket, and its mask. Unsigned indices make the gathers' arithmetic cheaper."""
    mask = tl.arange(0, BLOCK_M) < end - start
    return tl.load(pairs + start + tl.arange(0, BLOCK_M), mask, other=0).to(tl.uint32), mask


@triton.jit
def _masked_qk(
    q: tl.tensor,
    k: tl.tensor,
    offs_m: tl.tensor,
    bounds: tl.tuple,
    CHUNK: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """`q·kᵀ`, with `-inf` for the keys past the chunk or within a query's sliding window.

    A bucket is sorted by query, so only its first CHUNK - 1 windows can overlap the chunk.
    """
    earlier_pairs, first_query, tile = bounds
    qk = dot(q, k.T, tl.full((q.shape[0], BLOCK_N), 0, ACC_DTYPE))
    if (earlier_pairs < CHUNK - 1) | (CHUNK % BLOCK_N != 0):
        last = tl.minimum(offs_m.to(tl.int32) - first_query, CHUNK - 1) - tile * BLOCK_N
        qk = tl.where(tl.arange(0, BLOCK_N)[None, :] <= last[:, None], qk, -INF)
    return qk


@triton.jit(do_not_specialize=["length", "slots", "local"])
def chunk_forward_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    doc_start: tl.tensor,  # [B, T]
    pairs: tl.tensor,  # [B, heads, T * TOP]
    bucket_ends: tl.tensor,  # [B, heads, slots]
    partial_y: tl.tuple,  # out: [B, T * TOP * TILES, heads, head_dim]
    partial_lse: tl.tensor,  # out: [B, heads, T * TOP * TILES], in base 2
    length: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    local: tl.tensor,
    CHUNK: tl.constexpr,
    TOP: tl.constexpr,
    TILES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    QK_SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    batch_head, block = locate(tl.program_id(0), slots * TILES, heads)
    slot, tile, dims = block // TILES, block % TILES, head_dims(HEAD_DIM, BLOCK_D)
    start = chunk_start(doc_start + batch_head[0] * length, slot, CHUNK)
    begin, end = _bucket(bucket_ends + head_offset(batch_head, heads, slots), slot)
    if begin < end:
        offs_n = start + tile * BLOCK_N + tl.arange(0, BLOCK_N)
        k = load_rows(keys, batch_head, offs_n, offs_n < start + CHUNK, dims)
        v = load_rows(values, batch_head, offs_n, offs_n < start + CHUNK, dims)
        pairs += head_offset(batch_head, heads, length) * TOP
        partial_lse += head_offset(batch_head, heads, length) * (TOP * TILES)
        for start_m in range(begin, end, BLOCK_M):
            pair, mask_m = _load_pairs(pairs, start_m, end, BLOCK_M)
            q = load_rows(queries, batch_head, pair // TOP, mask_m, dims)
            bounds = (start_m - begin, start + local, tile)
            qk = _masked_qk(q, k, pair // TOP, bounds, CHUNK, ACC_DTYPE, BLOCK_N)
            row_max = finite_or_zero(tl.max(qk, axis=1)) * QK_SCALE
            p = tl.exp2(qk * QK_SCALE - row_max[:, None])
            row_sum = tl.sum(p, axis=1)
            acc = dot(downcast(p, v.dtype), v, tl.full((BLOCK_M, BLOCK_D), 0, ACC_DTYPE))
            acc *= tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
            part = pair.to(tl.int64) * TILES + tile
            store_rows(partial_y, batch_head, part, mask_m, dims, acc)
            tl.store(partial_lse + part, row_max + tl.log2(row_sum), mask_m)


@triton.jit(do_not_specialize=["length", "slots", "local"])
def chunk_backward_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    doc_start: tl.tensor,
    pairs: tl.tensor,
    bucket_ends: tl.tensor,
    d_y: tl.tuple,
    lse: tl.tensor,  # [B, heads, T], like delta
    delta: tl.tensor,
    partial_dq: tl.tuple,  # out: like partial_y
    d_keys: tl.tuple,  # added to, like d_values
    d_values: tl.tuple,
    length: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    local: tl.tensor,
    CHUNK: tl.constexpr,
    TOP: tl.constexpr,
    TILES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    SCALE: tl.constexpr = HEAD_DIM**-0.5
    batch_head, block = locate(tl.program_id(0), slots * TILES, heads)
    slot, tile, dims = block // TILES, block % TILES, head_dims(HEAD_DIM, BLOCK_D)
    start = chunk_start(doc_start + batch_head[0] * length, slot, CHUNK)
    begin, end = _bucket(bucket_ends + head_offset(batch_head, heads, slots), slot)
    if begin < end:
        offs_n = start + tile * BLOCK_N + tl.arange(0, BLOCK_N)
        mask_n = offs_n < start + CHUNK
        k = load_rows(keys, batch_head, offs_n, mask_n, dims)
        v = load_rows(values, batch_head, offs_n, mask_n, dims)
        tokens = head_offset(batch_head, heads, length)
        pairs, lse, delta = pairs + tokens * TOP, lse + tokens, delta + tokens
        # dK and dV are transposed, so that queries stay the rows of the scores: a thread then
        # gathers lse and delta for 2 rows, and not for 16 columns.
        d_k = tl.full((BLOCK_D, BLOCK_N), 0, ACC_DTYPE)
        d_v = tl.full((BLOCK_D, BLOCK_N), 0, ACC_DTYPE)
        for start_m in range(begin, end, BLOCK_M):
            pair, mask_m = _load_pairs(pairs, start_m, end, BLOCK_M)
            offs_m = pair // TOP
            q = load_rows(queries, batch_head, offs_m, mask_m, dims)
            grad_out = load_rows(d_y, batch_head, offs_m, mask_m, dims)
            row_lse = tl.load(lse + offs_m, mask_m, other=0.0)
            row_delta = tl.load(delta + offs_m, mask_m, other=0.0)
            bounds = (start_m - begin, start + local, tile)
            qk = _masked_qk(q, k, offs_m, bounds, CHUNK, ACC_DTYPE, BLOCK_N)
            p = tl.exp2(qk * (SCALE * LOG2_E) - row_lse[:, None])
            d_p = dot(grad_out, v.T, tl.full((BLOCK_M, BLOCK_N), 0, ACC_DTYPE))
            d_scores = downcast(p * (d_p - row_delta[:, None]), q.dtype)
            d_q = dot(d_scores, k, tl.full((BLOCK_M, BLOCK_D), 0, ACC_DTYPE))
            d_v = dot(grad_out.T, downcast(p, v.dtype), d_v)
            d_k = dot(q.T, d_scores, d_k)
            part = pair.to(tl.int64) * TILES + tile
            store_rows(partial_dq, batch_head, part, mask_m, dims, d_q * SCALE)

        # Chunks do not overlap, so no other program touches these rows.
        d_k = d_k.T * SCALE + upcast(load_rows(d_keys, batch_head, offs_n, mask_n, dims), ACC_DTYPE)
        d_v = d_v.T + upcast(load_rows(d_values, batch_head, offs_n, mask_n, dims), ACC_DTYPE)
        store_rows(d_keys, batch_head, offs_n, mask_n, dims, d_k)
        store_rows(d_values, batch_head, offs_n, mask_n, dims, d_v)


def _prepare(
    name: str, q: Tensor, k: Tensor, v: Tensor, buckets: Buckets
) -> tuple[int, dict[str, Any], Tensor]:
    """The number of programs, the arguments of both kernels, and a buffer of partial results."""
    batch, length, heads, head_dim = q.shape
    arguments = launch_arguments(name, q)
    slots, top = buckets.ends.shape[2], buckets.pairs.shape[2] // length
    tiles = cdiv(buckets.chunk_size, arguments["BLOCK_N"])
    arguments |= {
        "queries": strided(q),
        "keys": strided(k),
        "values": strided(v),
        "doc_start": buckets.doc_start,
        "pairs": buckets.pairs,
        "bucket_ends": buckets.ends,
        "slots": slots,
        "local": buckets.local,
        "CHUNK": buckets.chunk_size,
        "TOP": top,
        "TILES": tiles,
    }
    partials = q.new_empty(batch, heads, length * top * tiles, head_dim).transpose(1, 2)
    return batch * slots * tiles * heads, arguments, partials


def chunk_forward(q: Tensor, k: Tensor, v: Tensor, buckets: Buckets) -> tuple[Tensor, Tensor]:
    """Each pair's attention output and log-sum-exp. Places of missing choices are not written."""
    programs, arguments, partial_y = _prepare("chunk_forward", q, k, v, buckets)
    batch, parts, heads, _ = partial_y.shape
    partial_lse = q.new_empty((batch, heads, parts), dtype=contract.accumulator(q.dtype))
    outputs = {"partial_y": strided(partial_y), "partial_lse": partial_lse}
    launch(chunk_forward_kernel, programs, q.device, **outputs, **arguments)
    return partial_y, partial_lse


def chunk_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    buckets: Buckets,
    d_y: Tensor,
    lse: Tensor,
    delta: Tensor,
    *,
    d_k: Tensor,
    d_v: Tensor,
) -> Tensor:
    """Add the chunks' share to `d_k` and `d_v`, and return each pair's share of dq."""
    programs, arguments, partial_dq = _prepare("chunk_backward", q, k, v, buckets)
    launch(
        chunk_backward_kernel,
        programs,
        q.device,
        d_y=strided(d_y),
        lse=lse,
        delta=delta,
        partial_dq=strided(partial_dq),
        d_keys=strided(d_k),
        d_values=strided(d_v),
        **arguments,
    )
    return partial_dq
