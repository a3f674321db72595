"""The integers that the copy pointer's kernels read, in one launch where torch takes seven.

    next_tokens[j] = tokens[j + 1],  and the targets, both as int32
    first_keys[t]  = max(the start of t's document, t - reach)
    query_stops[j] = min(the end of j's document, j + reach + 1)

So query `t` sees the keys from `first_keys[t]` to `t - 1`, and key `j` is seen by the queries from
`j + 1` to `query_stops[j] - 1`. Neither bound falls along a sequence. A program needs no other's
result: it searches outwards from its tokens, as far as the nearest reset or the reach.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._launch import cdiv, custom_op, launch, strided

BLOCK_SIZE = 64
SPAN = 1024  # the resets that one step of a search reads


@triton.jit
def _load(matrix: tl.tuple, batch: tl.tensor, time: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointer = matrix[0] + batch * matrix[1] + time.to(tl.int64) * matrix[2]
    return tl.load(pointer, mask, other=0).to(tl.int32)


@triton.jit
def _last_reset(
    resets: tl.tuple, batch: tl.tensor, low: tl.tensor, high: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """The last reset after `low` and before `high`, or else `low`."""
    while high > low:
        time = high - SPAN + tl.arange(0, SPAN)
        low = tl.max(tl.where(_load(resets, batch, time, time > low) != 0, time, low), axis=0)
        high -= SPAN
    return low


@triton.jit
def _first_reset(
    resets: tl.tuple, batch: tl.tensor, low: tl.tensor, high: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """The first reset from `low` and before `high`, or else `high`."""
    while low < high:
        time = low + tl.arange(0, SPAN)
        high = tl.min(tl.where(_load(resets, batch, time, time < high) != 0, time, high), axis=0)
        low += SPAN
    return high


@triton.jit(do_not_specialize=["length", "reach"])
def pointer_indices_kernel(
    tokens: tl.tuple,  # [B, T], like all others
    targets: tl.tuple,
    resets: tl.tuple,  # or None
    next_tokens: tl.tensor,  # out and contiguous, like the three below
    int32_targets: tl.tensor,
    first_keys: tl.tensor,
    query_stops: tl.tensor,
    length: tl.tensor,
    reach: tl.tensor,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    blocks = (length + BLOCK - 1) // BLOCK
    batch, start = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK
    time = start + tl.arange(0, BLOCK)
    first_key = tl.maximum(time - reach, 0)
    query_stop = time + tl.minimum(length - time, reach + 1)
    if resets is not None:
        end = start + BLOCK
        before = _last_reset(resets, batch, tl.maximum(start - reach, 0), start, SPAN)
        after = _first_reset(resets, batch, end, end + tl.minimum(length - end, reach), SPAN)
        is_reset = (_load(resets, batch, time, time < length) != 0)[None, :]
        is_later = time[None, :] > time[:, None]
        doc_start = tl.max(tl.where(is_reset & ~is_later, time[None, :], before), axis=1)
        doc_end = tl.min(tl.where(is_reset & is_later, time[None, :], after), axis=1)
        first_key, query_stop = tl.maximum(first_key, doc_start), tl.minimum(query_stop, doc_end)

    offsets, mask = batch * length + time, time < length
    tl.store(next_tokens + offsets, _load(tokens, batch, time + 1, time + 1 < length), mask)
    tl.store(int32_targets + offsets, _load(targets, batch, time, mask), mask)
    tl.store(first_keys + offsets, first_key, mask)
    tl.store(query_stops + offsets, query_stop, mask)


def _outputs(tokens: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    def empty() -> Tensor:
        return tokens.new_empty(tokens.shape, dtype=torch.int32)

    return empty(), empty(), empty(), empty()


@custom_op
def pointer_indices(
    tokens: Tensor, targets: Tensor, resets: Tensor | None, reach: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`next_tokens`, the targets, `first_keys` and `query_stops`. `reach` is at most the length."""
    next_tokens, int32_targets, first_keys, query_stops = _outputs(tokens)
    batch_size, length = tokens.shape
    launch(
        pointer_indices_kernel,
        batch_size * cdiv(length, BLOCK_SIZE),
        tokens.device,
        tokens=strided(tokens),
        targets=strided(targets),
        resets=strided(resets),
        next_tokens=next_tokens,
        int32_targets=int32_targets,
        first_keys=first_keys,
        query_stops=query_stops,
        length=length,
        reach=reach,
        BLOCK=BLOCK_SIZE,
        SPAN=SPAN,
    )
    return next_tokens, int32_targets, first_keys, query_stops


pointer_indices.register_fake(_outputs)
