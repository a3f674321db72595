"""A decoding step of attention heads. `steps.step_attention` says what it computes.

append   A program a head prepares q and k, fills the next slot, and scores the chunks' means.
attend   A program a part: a span of the near tokens, or one chosen chunk.
merge    A program a head joins the parts' softmaxes.

It reads only the keys that a query sees, so the indexed heads take the same time at any context.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..contract import accumulator
from ..rotary import Norm
from ..steps import OpenKVCache
from ..tokens import min_chunk_age
from ._device_functions import (
    INF,
    downcast,
    exp,
    finite_or_zero,
    head_dims,
    load_rows,
    locate,
    store_rows,
    upcast,
)
from ._launch import cdiv, launch, next_power_of_2, num_sms, strided
from ._overlap import overlap_options, wait_for_inputs

BLOCK_SIZE = 4096  # of keys at a time
MEANS_BLOCK_SIZE = 8192
PROGRAMS_PER_SM, MAX_SPANS = 4, 32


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
def _counts(counts: tl.tuple, resets: tl.tuple, batch: tl.tensor, slots: tl.tensor) -> tl.tuple:
    """The new token's position in its document, and its slot, which stays inside the cache."""
    own = counts[0] + batch * counts[1]
    position = tl.where(tl.load(resets[0] + batch * resets[1]), 0, tl.load(own))
    return position, tl.minimum(tl.load(own + counts[2]), slots - 1)


@triton.jit
def _candidates(position: tl.tensor, slot: tl.tensor, index: tl.tuple) -> tl.tuple:
    """How many chunks a query may choose from, and the first slot of the latest."""
    chunk_size, min_age, window = index
    chunks = tl.where(position >= min_age, (position - min_age) // chunk_size + 1, 0)
    return tl.minimum(chunks, window), slot - position + (chunks - 1) * chunk_size


@triton.jit
def _prepared(
    x: tl.tensor,
    gain: tl.tuple,
    eps: tl.tensor,
    rope: tl.tuple,
    place: tl.tuple,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    if eps is not None:
        x *= tl.rsqrt(tl.sum(x * x) / HEAD_DIM + eps)
    if gain is not None:
        x *= _load(gain, place, 0, 1, 1)
    if rope is not None:
        channel = tl.arange(0, x.shape[1])[None, :]
        partner = tl.gather(x, (channel + HEAD_DIM // 2) % HEAD_DIM, axis=1)
        x = x * rope[0] + tl.where(channel < HEAD_DIM // 2, -partner, partner) * rope[1]
    return x


@triton.jit(do_not_specialize=["slots", "heads", "group"])
def step_append_kernel(
    new: tl.tuple,  # q, k and v: [B, 1, heads, head_dim], like every tensor of heads
    resets: tl.tuple,
    counts: tl.tuple,
    keys: tl.tuple,  # changed in place, like the next three
    values: tl.tuple,
    last_key: tl.tuple,  # or None, like all from here to `frequencies`
    means: tl.tuple,
    key_shift: tl.tuple,
    q_gain: tl.tuple,
    k_gain: tl.tuple,
    q_eps: tl.tensor,
    k_eps: tl.tensor,
    frequencies: tl.tensor,
    queries: tl.tuple,  # out, and scaled
    scores: tl.tensor,  # out: [B, heads, window], the latest chunk first
    index: tl.tuple,  # the chunks' size, their least age, and the window
    recency: tl.tensor,
    rope_scale: tl.tensor,
    scale: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    batch_head, _ = locate(tl.program_id(0), 1, heads)
    batch, head = batch_head
    dims, zero = head_dims(HEAD_DIM, BLOCK_D), tl.full((), 0, queries[0].dtype.element_ty)
    place, shared = (batch_head, dims, zero), ((batch, head // group), dims, zero)
    wait_for_inputs(OVERLAP)

    position, slot = _counts(counts, resets, batch, slots)
    q, k = _load(new[0], place, 0, 1, 1), _load(new[1], shared, 0, 1, 1)
    v = _load(new[2], shared, 0, 1, 1)
    if key_shift is not None:
        raw = k
        before = tl.where(position == 0, 0.0, _load(last_key, shared, 0, 1, 1))
        k += _load(key_shift, shared, 0, 1, 1) * (before - k)
    rope = None
    if frequencies is not None:
        frequency = tl.load(frequencies + dims[0] % (HEAD_DIM // 2))[None, :]
        angles = position.to(frequency.dtype) * frequency
        rope = rope_scale * tl.cos(angles), rope_scale * tl.sin(angles)
    q = _prepared(q, q_gain, q_eps, rope, place, HEAD_DIM)
    k = _prepared(k, k_gain, k_eps, rope, shared, HEAD_DIM)
    q = upcast(downcast(q, keys[0].dtype.element_ty), zero.dtype) * scale
    _store(queries, place, 0, q)
    if head % group == 0:
        _store(keys, shared, slot, k)
        _store(values, shared, slot, v)
    tl.debug_barrier()  # other threads read the new key, and have read the last
    if key_shift is not None:
        _store(last_key, shared, 0, raw)

    if means is not None:
        chunk_size = index[0]
        if (position + 1) % chunk_size == 0:
            total = tl.full((1, BLOCK_D), 0, zero.dtype)
            for start in range(slot + 1 - chunk_size, slot + 1, BLOCK_N):
                total += tl.sum(_load(keys, place, start, slot + 1, BLOCK_N), 0, keep_dims=True)
            _store(means, place, (slot + 1) // chunk_size - 1, total / chunk_size)
        tl.debug_barrier()
        candidates, latest = _candidates(position, slot, index)
        slope = recency * tl.exp2(-8 * head.to(zero.dtype) / heads)
        for youngest in range(0, candidates, BLOCK_N):
            age = youngest + tl.arange(0, BLOCK_N)
            block = load_rows(means, place[0], latest // chunk_size - age, age < candidates, dims)
            score = tl.sum(upcast(block, zero.dtype) * q, axis=1) - slope * age
            tl.store(scores + (batch * heads + head) * index[2] + age, score, age < candidates)


@triton.jit(do_not_specialize=["local", "span", "spans", "parts", "slots", "heads", "group"])
def step_attend_kernel(
    queries: tl.tuple,
    resets: tl.tuple,
    counts: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    scores: tl.tensor,  # or None
    sums: tl.tuple,  # out: [B, parts, heads, head_dim], of the weighted values
    weights: tl.tensor,  # out: [B, heads, parts, 2]: the largest score, and the sum of the weights
    index: tl.tuple,
    local: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,  # the first parts; each later one takes a chunk
    parts: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_WINDOW: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    batch_head, part = locate(tl.program_id(0), parts, heads)
    batch, head = batch_head
    dims, zero = head_dims(HEAD_DIM, BLOCK_D), tl.full((), 0, queries[0].dtype.element_ty)
    place, shared = (batch_head, dims, zero), ((batch, head // group), dims, zero)
    wait_for_inputs(OVERLAP)

    position, slot = _counts(counts, resets, batch, slots)
    q = _load(queries, place, 0, 1, 1)
    near = slot - tl.minimum(position, local - 1)
    first = near + part * span
    stop = tl.minimum(first + span, slot + 1)
    if scores is not None:
        age = tl.arange(0, BLOCK_WINDOW)
        left = tl.load(scores + (batch * heads + head) * index[2] + age, age < index[2])
        if part >= spans:
            candidates, latest = _candidates(position, slot, index)
            left = tl.where(age < candidates, left, -INF)
            for _ in range(part - spans):
                left = tl.where(age == tl.argmax(left, axis=0), -INF, left)
            best = tl.argmax(left, axis=0)  # a tie goes to the first, which is the later chunk
            first = latest - best.to(tl.int64) * index[0]
            exists = (part - spans < candidates) & (best < candidates)
            stop = tl.where(exists, tl.minimum(first + index[0], near), first)

    largest, total, acc = zero - INF, zero, tl.full((1, BLOCK_D), 0, zero.dtype)
    for start in range(first, stop, BLOCK_N):
        k = _load(keys, shared, start, stop, BLOCK_N)
        v = _load(values, shared, start, stop, BLOCK_N)
        score = tl.where(start + tl.arange(0, BLOCK_N) < stop, tl.sum(k * q, axis=1), -INF)
        raised = tl.maximum(largest, tl.max(score, axis=0))
        p, kept, largest = exp(score - raised), exp(largest - raised), raised
        total = total * kept + tl.sum(p, axis=0)
        acc = acc * kept + tl.sum(p[:, None] * v, axis=0, keep_dims=True)
    _store(sums, place, part, acc)
    own = weights + 2 * ((batch * heads + head) * parts + part)
    tl.store(own, largest)
    tl.store(own + 1, total)


@triton.jit(do_not_specialize=["parts", "heads"])
def step_merge_kernel(
    sums: tl.tuple,
    weights: tl.tensor,
    resets: tl.tuple,
    counts: tl.tuple,  # changed in place, now that no other program reads them
    y: tl.tuple,  # out
    parts: tl.tensor,
    heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    batch_head, _ = locate(tl.program_id(0), 1, heads)
    batch, head = batch_head
    place = batch_head, head_dims(HEAD_DIM, BLOCK_D), tl.full((), 0, weights.dtype.element_ty)
    part = tl.arange(0, BLOCK_PARTS)
    own = weights + 2 * ((batch * heads + head) * parts + part)
    wait_for_inputs(OVERLAP)

    largest, total = tl.load(own, part < parts, other=-INF), tl.load(own + 1, part < parts, other=0)
    acc = _load(sums, place, 0, parts, BLOCK_PARTS)
    position, slot = _counts(counts, resets, batch, 2**62)
    kept = exp(largest - finite_or_zero(tl.max(largest, axis=0)))
    acc = tl.sum(kept[:, None] * acc, axis=0, keep_dims=True)
    _store(y, place, 0, acc / tl.sum(kept * total, axis=0))
    tl.store(counts[0] + batch * counts[1], position + 1, head == 0)
    tl.store(counts[0] + batch * counts[1] + counts[2], slot + 1, head == 0)


def step_attention(
    packed: Tensor,
    resets: Tensor,
    cache: OpenKVCache,
    *,
    scale: float,
    local: int | None,
    key_shift: Tensor | None = None,
    norms: tuple[Norm, Norm] | None = None,
    rope_scale: float = 1.0,
    chunk_size: int = 1,
    top: int = 0,
    window: int = 0,
    recency: float = 0.0,
) -> Tensor:
    batch, slots, kv_heads, head_dim = cache.keys.shape
    heads, device = packed.shape[2] - 2 * kv_heads, packed.device
    q, k, v = packed.split([heads, kv_heads, kv_heads], dim=2)
    window = 0 if cache.means is None else min(window, cache.means.shape[1])
    local = local or slots

    block_d = next_power_of_2(head_dim, 16, 2**30)
    block_n = max(BLOCK_SIZE // block_d, 1)
    blocks = cdiv(min(local, slots), block_n)
    most_spans = min(cdiv(PROGRAMS_PER_SM * num_sms(device), max(batch * heads, 1)), MAX_SPANS)
    blocks_per_span = cdiv(blocks, most_spans)
    spans = cdiv(blocks, blocks_per_span)
    parts = spans + min(top, window)

    def scratch(*shape: int) -> Tensor:
        return packed.new_empty(batch, *shape, dtype=accumulator(packed.dtype))

    def for_each_head(vector: Tensor | None, like: Tensor) -> tuple[object, ...] | None:
        return None if vector is None else strided(vector.view(-1, head_dim).expand_as(like))

    y, sums, weights = (
        q.new_empty(q.shape),
        scratch(parts, heads, head_dim),
        scratch(heads, parts, 2),
    )
    of_all = {
        "resets": strided(resets),
        "counts": strided(cache.counts),
        "heads": heads,
        "HEAD_DIM": head_dim,
        "BLOCK_D": block_d,
        **overlap_options(device),
    }
    of_cache = {
        "keys": strided(cache.keys),
        "values": strided(cache.values),
        "queries": strided(scratch(1, heads, head_dim)),
        "scores": scratch(heads, window) if window else None,
        "index": (chunk_size, min_chunk_age(chunk_size, local), window) if window else None,
        "slots": slots,
        "group": heads // kv_heads,
    }
    of_parts = {"sums": strided(sums), "weights": weights, "parts": parts}
    (q_gain, q_eps), (k_gain, k_eps) = norms or ((None, None), (None, None))
    launch(
        step_append_kernel,
        batch * heads,
        device,
        new=(strided(q), strided(k), strided(v)),
        last_key=None if cache.last_key is None else strided(cache.last_key[:, None]),
        means=strided(cache.means) if window else None,
        key_shift=for_each_head(key_shift, k),
        q_gain=for_each_head(q_gain, q),
        k_gain=for_each_head(k_gain, k),
        q_eps=q_eps,
        k_eps=k_eps,
        frequencies=cache.frequencies,
        recency=float(recency),
        rope_scale=float(rope_scale),
        scale=float(scale),
        BLOCK_N=max(MEANS_BLOCK_SIZE // block_d, 1),
        **of_all,
        **of_cache,
    )
    launch(
        step_attend_kernel,
        batch * heads * parts,
        device,
        local=local,
        span=blocks_per_span * block_n,
        spans=spans,
        BLOCK_N=block_n,
        BLOCK_WINDOW=next_power_of_2(window, 128, 2**30),
        **of_all,
        **of_cache,
        **of_parts,
    )
    block_parts = next_power_of_2(parts, MAX_SPANS, 2**30)
    merged = {"y": strided(y), "BLOCK_PARTS": block_parts}
    launch(step_merge_kernel, batch * heads, device, **merged, **of_all, **of_parts)
    return y
