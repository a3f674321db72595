"""Each query's choice: the chunks with the highest `q · mean(k)`. The scores are never stored."""

# Tuples grow in loops that Triton unrolls, which mypy cannot type.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl
from torch import Tensor

from ...tokens import min_chunk_age
from .._device_functions import INF, dot, head_dims, load_rows, locate, store_rows, upcast
from .._launch import cdiv, launch, next_power_of_2, strided
from .tiling import chunk_start, head_offset, launch_arguments


@triton.jit(do_not_specialize=["length", "slots"])
def chunk_mean_kernel(
    keys: tl.tuple,
    doc_start: tl.tensor,  # [B, T]
    means: tl.tuple,  # out: [B, slots, heads, head_dim]
    length: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    batch_head, slot = locate(tl.program_id(0), slots, heads)
    dims = head_dims(HEAD_DIM, BLOCK_D)
    start = chunk_start(doc_start + batch_head[0] * length, slot, CHUNK)
    end = tl.minimum(start + CHUNK, length)
    acc = tl.full((BLOCK_T, BLOCK_D), 0, ACC_DTYPE)
    for offset in range(0, CHUNK, BLOCK_T):
        offs_t = start + offset + tl.arange(0, BLOCK_T)
        acc += upcast(load_rows(keys, batch_head, offs_t, offs_t < end, dims), ACC_DTYPE)
    row = slot + tl.arange(0, 1)
    mean = tl.sum(acc, axis=0, keep_dims=True) / CHUNK
    store_rows(means, batch_head, row, row < slots, dims, mean)


@triton.jit
def _insert(
    scores: tl.tuple, slots: tl.tuple, score: tl.tensor, slot: tl.tensor
) -> tuple[tl.tuple, tl.tuple]:
    """Insert one candidate into each row's sorted list, and drop the list's last entry."""
    new_scores, new_slots = (), ()
    for rank in tl.static_range(len(scores)):
        better = (score > scores[rank]) | ((score == scores[rank]) & (slot > slots[rank]))
        new_scores += (tl.where(better, score, scores[rank]),)
        new_slots += (tl.where(better, slot, slots[rank]),)
        score, slot = tl.where(better, scores[rank], score), tl.where(better, slots[rank], slot)
    return new_scores, new_slots


@triton.jit(do_not_specialize=["length", "slots", "min_age", "window"])
def top_k_kernel(
    queries: tl.tuple,
    means: tl.tuple,
    doc_start: tl.tensor,
    choices: tl.tensor,  # out: [B, heads, T, TOP]
    length: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    min_age: tl.tensor,
    window: tl.tensor,
    CHUNK: tl.constexpr,
    TOP: tl.constexpr,
    RECENCY: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    batch_head, block = locate(tl.program_id(0), (length + BLOCK_M - 1) // BLOCK_M, heads)
    offs_m, dims = block * BLOCK_M + tl.arange(0, BLOCK_M), head_dims(HEAD_DIM, BLOCK_D)
    mask_m = offs_m < length
    q = load_rows(queries, batch_head, offs_m, mask_m, dims)

    # Each query chooses from the slots `first` up to `stop`.
    origin = tl.load(doc_start + batch_head[0] * length + offs_m, mask_m, other=0)
    age = offs_m - origin - min_age
    count = tl.where(mask_m & (age >= 0), age // CHUNK + 1, 0)
    stop = origin // CHUNK + count
    first = stop - tl.minimum(count, window)

    top_scores, top_slots = (), ()
    for _ in tl.static_range(TOP):
        top_scores += (tl.full((BLOCK_M,), -INF, ACC_DTYPE),)
        top_slots += (tl.full((BLOCK_M,), -1, tl.int32),)
    begin = tl.min(tl.where(count > 0, first, slots), axis=0)
    for start_n in range(begin, tl.max(tl.where(count > 0, stop, 0), axis=0), BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        mean = load_rows(means, batch_head, offs_n, offs_n < slots, dims)
        scores = dot(q, mean.T, tl.full((BLOCK_M, BLOCK_N), 0, ACC_DTYPE))
        column = offs_n[None, :]
        if RECENCY > 0:
            slope = RECENCY * HEAD_DIM**0.5 * tl.exp2(-8 * batch_head[1].to(ACC_DTYPE) / heads)
            scores -= slope * (stop[:, None] - 1 - column)
        scores = tl.where((column >= first[:, None]) & (column < stop[:, None]), scores, -INF)
        for _round in range(TOP):
            score = tl.max(scores, axis=1)
            slot = tl.max(tl.where(scores == score[:, None], column, -1), axis=1)
            scores = tl.where(column == slot[:, None], -INF, scores)
            slot = tl.where(score > -INF, slot, -1)
            top_scores, top_slots = _insert(top_scores, top_slots, score, slot)

    choices += (head_offset(batch_head, heads, length) + offs_m) * TOP
    for rank in tl.static_range(TOP):
        start = top_slots[rank] * CHUNK + origin % CHUNK
        tl.store(choices + rank, tl.where(top_slots[rank] >= 0, start, -1), mask_m)


def fill_choices(
    choices: Tensor,
    q: Tensor,
    k: Tensor,
    doc_start: Tensor,
    chunk_size: int,
    local: int,
    window: int,
    recency: float,
) -> None:
    batch, length, heads, head_dim = q.shape
    slots = length // chunk_size
    means = k.new_empty(batch, slots, heads, head_dim)
    arguments = launch_arguments("top_k", q)
    shared = {"doc_start": doc_start, "means": strided(means), "slots": slots, "CHUNK": chunk_size}
    launch(
        chunk_mean_kernel,
        batch * slots * heads,
        q.device,
        keys=strided(k),
        **shared,
        length=length,
        heads=heads,
        HEAD_DIM=head_dim,
        ACC_DTYPE=arguments["ACC_DTYPE"],
        BLOCK_D=arguments["BLOCK_D"],
        BLOCK_T=next_power_of_2(chunk_size, 1, 4096 // arguments["BLOCK_D"]),
        num_warps=2,
    )
    launch(
        top_k_kernel,
        batch * cdiv(length, arguments["BLOCK_M"]) * heads,
        q.device,
        queries=strided(q),
        choices=choices,
        min_age=min_chunk_age(chunk_size, local),
        window=min(window, slots),
        RECENCY=recency,
        TOP=choices.shape[3],
        **shared,
        **arguments,
    )
