"""Flash attention over a sliding window within each document.

Blocks outside the window or the document are skipped, and only those on an edge are masked. A
window has so few blocks that one loop serves both kinds: a loop for each would restart the software
pipeline. The accumulators of y and dq start from the partial results of `chunks.py`, if any.

Programs over queries run last block first. Those are the longest when the window covers the
sequence, and their partial results are the likeliest to be in the L2 cache.
"""

import triton
import triton.language as tl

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
from .tiling import head_offset, load_block


@triton.jit
def _query_block(
    length: tl.tensor, heads: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    batch_head, block = locate(program, (length + BLOCK_M - 1) // BLOCK_M, heads)
    return batch_head, block * BLOCK_M


@triton.jit
def _first_key(
    doc_start: tl.tensor, query: tl.tensor, length: tl.tensor, local: tl.tensor
) -> tl.tensor:
    """The first key that `query` sees. It never falls from one query to the next."""
    query = tl.minimum(query, length - 1)
    return tl.maximum(tl.load(doc_start + query), query - local + 1)


@triton.jit
def _query_stop(
    doc_end: tl.tensor, key: tl.tensor, length: tl.tensor, local: tl.tensor
) -> tl.tensor:
    """One past the last query that sees `key`."""
    key = tl.minimum(key, length - 1)
    return key + tl.minimum(tl.load(doc_end + key) - key, local)


@triton.jit
def _keep_columns(scores: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """`-inf` outside each row's columns `first` to `last`. One unsigned comparison tests both."""
    offset = tl.arange(0, scores.shape[1])[None, :] - first[:, None]
    return tl.where(offset.to(tl.uint32) <= (last - first).to(tl.uint32)[:, None], scores, -INF)


@triton.jit
def _masked_qk(
    q: tl.tensor, k: tl.tensor, start_n: tl.tensor, bounds: tl.tuple, ACC_DTYPE: tl.constexpr
) -> tl.tensor:
    """`q·kᵀ`, with `-inf` for the keys that a query does not see."""
    start_m, first_key, first_shared_key = bounds
    qk = dot(q, k.T, tl.full((q.shape[0], k.shape[0]), 0, ACC_DTYPE))
    if (start_n < first_shared_key) | (start_n + k.shape[0] - 1 > start_m):
        qk = _keep_columns(qk, first_key - start_n, start_m - start_n + tl.arange(0, q.shape[0]))
    return qk


@triton.jit
def _is_chosen(
    choices: tl.tensor, token: tl.tensor, mask: tl.tensor, rank: tl.tensor, TOP: tl.constexpr
) -> tl.tensor:
    return tl.load(choices + token * TOP + rank, mask, other=-1) >= 0


@triton.jit(do_not_specialize=["length", "local"])
def window_forward_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    doc_start: tl.tensor,  # [B, T]
    choices: tl.tensor,  # [B, heads, T, TOP]; None without chunks, like the two below
    partial_y: tl.tuple,
    partial_lse: tl.tensor,
    y: tl.tuple,  # out
    lse: tl.tensor,  # out: [B, heads, T], in base 2
    length: tl.tensor,
    heads: tl.tensor,
    local: tl.tensor,
    TOP: tl.constexpr,
    PARTS: tl.constexpr,  # partial results for each query
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    QK_SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    batch_head, start_m = _query_block(length, heads, BLOCK_M)
    offs_m, dims = start_m + tl.arange(0, BLOCK_M), head_dims(HEAD_DIM, BLOCK_D)
    mask_m, token = offs_m < length, head_offset(batch_head, heads, length) + offs_m
    doc_start += batch_head[0] * length
    begin = _first_key(doc_start, start_m, length, local) // BLOCK_N * BLOCK_N
    first_shared_key = _first_key(doc_start, start_m + BLOCK_M - 1, length, local)
    bounds = (start_m, _first_key(doc_start, offs_m, length, local), first_shared_key)
    q = load_rows(queries, batch_head, offs_m, mask_m, dims)

    row_max, row_sum = tl.full((BLOCK_M,), -INF, ACC_DTYPE), tl.full((BLOCK_M,), 0, ACC_DTYPE)
    acc = tl.full((BLOCK_M, BLOCK_D), 0, ACC_DTYPE)
    if choices is not None:
        for part in tl.range(PARTS, loop_unroll_factor=4):
            chosen = _is_chosen(choices, token, mask_m, part // (PARTS // TOP), TOP)
            part_lse = tl.load(partial_lse + token * PARTS + part, chosen, other=-INF)
            row_max = tl.maximum(row_max, part_lse)
        for part in tl.range(PARTS, loop_unroll_factor=4):
            chosen = _is_chosen(choices, token, mask_m, part // (PARTS // TOP), TOP)
            part_lse = tl.load(partial_lse + token * PARTS + part, chosen, other=-INF)
            weight = tl.exp2(part_lse - finite_or_zero(row_max))
            rows = offs_m.to(tl.int64) * PARTS + part
            part_y = upcast(load_rows(partial_y, batch_head, rows, chosen, dims), ACC_DTYPE)
            row_sum, acc = row_sum + weight, acc + part_y * weight[:, None]

    for start_n in range(begin, tl.minimum(start_m + BLOCK_M, length), BLOCK_N):
        k = load_block(keys, batch_head, start_n, length, dims, BLOCK_N)
        v = load_block(values, batch_head, start_n, length, dims, BLOCK_N)
        qk = _masked_qk(q, k, start_n, bounds, ACC_DTYPE)
        new_max = tl.maximum(row_max, tl.max(qk, axis=1) * QK_SCALE)
        shift = finite_or_zero(new_max)
        p, alpha = tl.exp2(qk * QK_SCALE - shift[:, None]), tl.exp2(row_max - shift)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, axis=1)
        acc = dot(downcast(p, v.dtype), v, acc * alpha[:, None])

    store_rows(y, batch_head, offs_m, mask_m, dims, acc * (1 / row_sum)[:, None])
    tl.store(lse + token, row_max + tl.log2(row_sum), mask_m)


@triton.jit
def _delta(grad_out: tl.tensor, y: tl.tensor, ACC_DTYPE: tl.constexpr) -> tl.tensor:
    return tl.sum(upcast(grad_out, ACC_DTYPE) * upcast(y, ACC_DTYPE), axis=1)


@triton.jit(do_not_specialize=["length"])
def delta_kernel(
    y: tl.tuple,
    d_y: tl.tuple,
    delta: tl.tensor,  # out: [B, heads, T], Σ dy·y
    length: tl.tensor,
    heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    batch_head, start_m = _query_block(length, heads, BLOCK_M)
    offs_m, dims = start_m + tl.arange(0, BLOCK_M), head_dims(HEAD_DIM, BLOCK_D)
    mask_m, token = offs_m < length, head_offset(batch_head, heads, length) + offs_m
    grad_out = load_rows(d_y, batch_head, offs_m, mask_m, dims)
    output = load_rows(y, batch_head, offs_m, mask_m, dims)
    tl.store(delta + token, _delta(grad_out, output, ACC_DTYPE), mask_m)


@triton.jit(do_not_specialize=["length", "local"])
def window_dq_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    doc_start: tl.tensor,
    choices: tl.tensor,  # None without chunks, like partial_dq
    partial_dq: tl.tuple,
    y: tl.tuple,
    d_y: tl.tuple,
    lse: tl.tensor,
    delta: tl.tensor,  # out without chunks, or else in
    d_queries: tl.tuple,  # out
    length: tl.tensor,
    heads: tl.tensor,
    local: tl.tensor,
    TOP: tl.constexpr,
    PARTS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    SCALE: tl.constexpr = HEAD_DIM**-0.5
    batch_head, start_m = _query_block(length, heads, BLOCK_M)
    offs_m, dims = start_m + tl.arange(0, BLOCK_M), head_dims(HEAD_DIM, BLOCK_D)
    mask_m, token = offs_m < length, head_offset(batch_head, heads, length) + offs_m
    doc_start += batch_head[0] * length
    begin = _first_key(doc_start, start_m, length, local) // BLOCK_N * BLOCK_N
    first_shared_key = _first_key(doc_start, start_m + BLOCK_M - 1, length, local)
    bounds = (start_m, _first_key(doc_start, offs_m, length, local), first_shared_key)
    q = load_rows(queries, batch_head, offs_m, mask_m, dims)
    grad_out = load_rows(d_y, batch_head, offs_m, mask_m, dims)
    row_lse = tl.load(lse + token, mask_m, other=0.0)

    acc = tl.full((BLOCK_M, BLOCK_D), 0, ACC_DTYPE)
    if choices is None:
        row_delta = _delta(grad_out, load_rows(y, batch_head, offs_m, mask_m, dims), ACC_DTYPE)
        tl.store(delta + token, row_delta, mask_m)
    else:
        row_delta = tl.load(delta + token, mask_m, other=0.0)
        for part in tl.range(PARTS, loop_unroll_factor=4):
            chosen = _is_chosen(choices, token, mask_m, part // (PARTS // TOP), TOP)
            rows = offs_m.to(tl.int64) * PARTS + part
            acc += upcast(load_rows(partial_dq, batch_head, rows, chosen, dims), ACC_DTYPE)
        acc *= 1 / SCALE  # the partial results are scaled already

    for start_n in range(begin, tl.minimum(start_m + BLOCK_M, length), BLOCK_N):
        k = load_block(keys, batch_head, start_n, length, dims, BLOCK_N)
        v = load_block(values, batch_head, start_n, length, dims, BLOCK_N)
        d_p = dot(grad_out, v.T, tl.full((BLOCK_M, BLOCK_N), 0, ACC_DTYPE))
        qk = _masked_qk(q, k, start_n, bounds, ACC_DTYPE)
        p = tl.exp2(qk * (SCALE * LOG2_E) - row_lse[:, None])
        acc = dot(downcast(p * (d_p - row_delta[:, None]), k.dtype), k, acc)
    store_rows(d_queries, batch_head, offs_m, mask_m, dims, acc * SCALE)


@triton.jit(do_not_specialize=["local"])  # a length divisible by 16 vectorises lse and delta
def window_dkdv_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    doc_end: tl.tensor,  # [B, T]
    d_y: tl.tuple,
    lse: tl.tensor,
    delta: tl.tensor,
    d_keys: tl.tuple,  # out
    d_values: tl.tuple,  # out
    length: tl.tensor,
    heads: tl.tensor,
    local: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Scores are transposed, `[keys, queries]`, so that they enter dK and dV from registers."""
    SCALE: tl.constexpr = HEAD_DIM**-0.5
    batch_head, block = locate(tl.program_id(0), (length + BLOCK_N - 1) // BLOCK_N, heads)
    start_n, dims = block * BLOCK_N, head_dims(HEAD_DIM, BLOCK_D)
    offs_n, tokens = start_n + tl.arange(0, BLOCK_N), head_offset(batch_head, heads, length)
    doc_end += batch_head[0] * length
    stop = _query_stop(doc_end, offs_n, length, local)
    shared_stop = _query_stop(doc_end, start_n, length, local)
    end = _query_stop(doc_end, start_n + BLOCK_N - 1, length, local)
    k = load_rows(keys, batch_head, offs_n, offs_n < length, dims)
    v = load_rows(values, batch_head, offs_n, offs_n < length, dims)

    d_k, d_v = tl.full((BLOCK_N, BLOCK_D), 0, ACC_DTYPE), tl.full((BLOCK_N, BLOCK_D), 0, ACC_DTYPE)
    zeros = tl.full((BLOCK_N, BLOCK_M), 0, ACC_DTYPE)
    for start_m in range(start_n, end, BLOCK_M):
        q = load_block(queries, batch_head, start_m, length, dims, BLOCK_M)
        grad_out = load_block(d_y, batch_head, start_m, length, dims, BLOCK_M)
        rows, first_token = tl.arange(0, BLOCK_M), tokens + start_m
        row_lse = tl.load(lse + first_token + rows, rows < length - start_m, other=0.0)
        row_delta = tl.load(delta + first_token + rows, rows < length - start_m, other=0.0)
        qk = dot(k, q.T, zeros)
        d_p = dot(v, grad_out.T, zeros)
        if (start_m < start_n + BLOCK_N - 1) | (start_m + BLOCK_M > shared_stop):
            qk = _keep_columns(qk, offs_n - start_m, stop - 1 - start_m)
        p = tl.exp2(qk * (SCALE * LOG2_E) - row_lse[None, :])
        d_v = dot(downcast(p, v.dtype), grad_out, d_v)
        d_k = dot(downcast(p * (d_p - row_delta[None, :]), q.dtype), q, d_k)
    store_rows(d_keys, batch_head, offs_n, offs_n < length, dims, d_k * SCALE)
    store_rows(d_values, batch_head, offs_n, offs_n < length, dims, d_v)
