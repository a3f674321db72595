"""A decoding step of the indexed heads in one launch. `eager.pooled_step` says what it computes.

A program takes one head of one sequence. It shifts and norms the new key, appends it to the cache,
scores the chunks within reach by their means, and attends to the best and to the near tokens.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..tokens import QK_EPS, min_chunk_age
from ._device_functions import (
    INF,
    downcast,
    exp,
    head_dims,
    load_rows,
    locate,
    store_rows,
    upcast,
)
from ._launch import acc_dtype_of, launch, next_power_of_2, strided

BLOCK_SIZE, NUM_WARPS = 8192, 4
EPS = tl.constexpr(QK_EPS)


@triton.jit
def _load(
    tensor: tl.tuple, place: tl.tuple, first: tl.tensor, stop: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """`[N, BLOCK_D]`: the tokens from `first`, with zeros from `stop` on."""
    token = first + tl.arange(0, N)
    return upcast(load_rows(tensor, place[0], token, token < stop, place[1]), place[2].dtype)


@triton.jit
def _store(tensor: tl.tuple, place: tl.tuple, token: tl.tensor, row: tl.tensor) -> None:
    store_rows(tensor, place[0], token + tl.arange(0, 1), tl.arange(0, 1) == 0, place[1], row)


@triton.jit
def _rounded(x: tl.tensor, like: tl.tuple) -> tl.tensor:
    return upcast(downcast(x, like[0].dtype.element_ty), x.dtype)


@triton.jit
def _attend(
    q: tl.tensor,
    cache: tl.tuple,
    place: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    running: tl.tuple,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Takes the tokens from `first` to `stop` into an online softmax."""
    largest, total, acc = running
    for start in range(first, stop, BLOCK_N):
        k, v = (
            _load(cache[0], place, start, stop, BLOCK_N),
            _load(cache[1], place, start, stop, BLOCK_N),
        )
        scores = tl.where(start + tl.arange(0, BLOCK_N) < stop, tl.sum(k * q, axis=1), -INF)
        raised = tl.maximum(largest, tl.max(scores, axis=0))
        p, kept, largest = exp(scores - raised), exp(largest - raised), raised
        total = total * kept + tl.sum(p, axis=0)
        acc = acc * kept + tl.sum(p[:, None] * v, axis=0, keep_dims=True)
    return largest, total, acc


@triton.jit(do_not_specialize=["chunk_size", "local", "top", "window", "min_age", "heads"])
def pooled_step_kernel(
    new: tl.tuple,  # q, k and v: [B, 1, heads, head_dim], like every tensor of heads
    key_shift: tl.tuple,
    resets: tl.tuple,
    counts: tl.tensor,
    last_key: tl.tuple,  # changed in place, like the cache
    cache: tl.tuple,  # keys and values
    y: tl.tuple,  # out
    next_counts: tl.tensor,  # out
    chunk_size: tl.tensor,
    local: tl.tensor,
    top: tl.tensor,
    window: tl.tensor,
    min_age: tl.tensor,
    recency: tl.tensor,
    heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_CHUNK: tl.constexpr,
    BLOCK_TOP: tl.constexpr,
) -> None:
    batch_head, _ = locate(tl.program_id(0), 1, heads)
    batch, head = batch_head
    zero = tl.full((), 0, ACC_DTYPE)
    place = (batch_head, head_dims(HEAD_DIM, BLOCK_D), zero)
    reset = tl.load(resets[0] + batch * resets[1])
    position, slot = (
        tl.where(reset, 0, tl.load(counts + 2 * batch)),
        tl.load(counts + 2 * batch + 1),
    )
    tl.store(next_counts + 2 * batch, position + 1, head == 0)
    tl.store(next_counts + 2 * batch + 1, slot + 1, head == 0)

    q, raw = _load(new[0], place, 0, 1, 1), _load(new[1], place, 0, 1, 1)
    before = tl.where(reset, 0.0, _load(last_key, place, 0, 1, 1))
    k = raw + _load(key_shift, place, 0, 1, 1) * (before - raw)
    q = _rounded(q * tl.rsqrt(tl.sum(q * q) / HEAD_DIM + EPS), y) * HEAD_DIM**-0.5
    _store(cache[0], place, slot, k * tl.rsqrt(tl.sum(k * k) / HEAD_DIM + EPS))
    _store(cache[1], place, slot, _load(new[2], place, 0, 1, 1))
    tl.debug_barrier()  # other threads read those two, and have read the last key
    _store(last_key, place, 0, raw)

    # The best chunks so far, by their numbers in the document. A free place has a negative one.
    rank, doc_start = tl.arange(0, BLOCK_TOP).to(tl.int64), slot - position
    best, chosen = tl.where(rank < top, -INF, INF).to(ACC_DTYPE), -1 - rank
    chunks = tl.where((position >= min_age) & (top > 0), (position - min_age) // chunk_size + 1, 0)
    slope = recency * tl.exp2(-8 * head.to(ACC_DTYPE) / heads)
    for chunk in range(tl.maximum(chunks - window, 0), chunks):
        first, mean = doc_start + chunk * chunk_size, tl.full((1, BLOCK_D), 0, ACC_DTYPE)
        for start in range(first, first + chunk_size, BLOCK_CHUNK):
            keys = _load(cache[0], place, start, first + chunk_size, BLOCK_CHUNK)
            mean += tl.sum(keys, axis=0, keep_dims=True)
        score = tl.sum(q * _rounded(mean / chunk_size, y)) - slope * (chunks - 1 - chunk)
        worst = tl.min(tl.where(best == tl.min(best, axis=0), chosen, chunk), axis=0)
        replaced = (chosen == worst) & (best <= score)
        best, chosen = tl.where(replaced, score, best), tl.where(replaced, chunk, chosen)

    near = tl.maximum(doc_start, slot - local + 1)
    running = (zero - INF, zero, tl.full((1, BLOCK_D), 0, ACC_DTYPE))
    running = _attend(q, cache, place, near, slot + 1, running, BLOCK_N)
    for _ in range(tl.minimum(tl.minimum(top, window), chunks)):
        latest = tl.max(chosen, axis=0)
        first, chosen = doc_start + latest * chunk_size, tl.where(chosen == latest, -1, chosen)
        stop = tl.where(latest < 0, first, tl.minimum(first + chunk_size, near))
        running = _attend(q, cache, place, first, stop, running, BLOCK_CHUNK)
    _store(y, place, 0, running[2] / running[1])


def pooled_step(
    packed: Tensor,
    key_shift: Tensor,
    resets: Tensor,
    cache: Sequence[Tensor],
    *,
    chunk_size: int,
    local: int,
    top: int,
    window: int,
    recency: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """It has no gradient."""
    counts, last_key, keys, values = cache
    q, k, v = packed.unbind(2)
    batch, _, heads, head_dim = q.shape
    y, next_counts = packed.new_empty(q.shape), counts.new_empty(counts.shape)
    top = min(top, window)
    block_d = next_power_of_2(head_dim, 16, 2**30)
    block_n = max(BLOCK_SIZE // block_d, 1)
    launch(
        pooled_step_kernel,
        batch * heads,
        packed.device,
        new=(strided(q), strided(k), strided(v)),
        key_shift=strided(key_shift.view(heads, head_dim).expand_as(y)),
        resets=strided(resets),
        counts=counts.contiguous(),
        last_key=strided(last_key[:, None]),
        cache=(strided(keys), strided(values)),
        y=strided(y),
        next_counts=next_counts,
        chunk_size=chunk_size,
        local=local,
        top=top,
        window=window,
        min_age=min_chunk_age(chunk_size, local),
        recency=float(recency),
        heads=heads,
        HEAD_DIM=head_dim,
        ACC_DTYPE=acc_dtype_of(packed.dtype),
        BLOCK_D=block_d,
        BLOCK_N=block_n,
        BLOCK_CHUNK=next_power_of_2(chunk_size, 1, block_n),
        BLOCK_TOP=next_power_of_2(top, 2, 2**30),
        num_warps=NUM_WARPS,
    )
    return y, next_counts
