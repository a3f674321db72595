"""A stable counting sort of each head's (query, chunk) pairs by chunk.

A pair is its index `query * top + rank` into the head's choices. Each slot has a bitmap of the
queries that may choose it. A pair's place in its bucket is the number of bits set before its own,
so the sort costs the same for any window. Its only atomic is an integer OR, whose order has no
effect on the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...tokens import min_chunk_age
from .._device_functions import block_offsets
from .._launch import cdiv, launch, next_power_of_2, rows_per_block

BLOCK_SIZE = 512


@triton.jit
def _popcount(bits: tl.tensor) -> tl.tensor:
    """The interpreter has no libdevice, and LLVM turns this into one instruction."""
    x = bits.to(tl.uint32, bitcast=True)
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit(do_not_specialize=["head_pairs", "slots", "words", "min_age"])
def bucket_kernel(
    choices: tl.tensor,  # [B * heads, head_pairs]
    bitmaps: tl.tensor,  # [B * heads, slots, words]; out in the first pass
    bits_before: tl.tensor,  # like bitmaps; None in the first pass, like the two below
    bucket_ends: tl.tensor,  # [B * heads, slots]
    pairs: tl.tensor,  # out: like choices
    head_pairs: tl.tensor,
    slots: tl.tensor,
    words: tl.tensor,
    min_age: tl.tensor,
    CHUNK: tl.constexpr,
    TOP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """The first pass sets each pair's bit, and the second writes the pair to its place."""
    blocks = (head_pairs + BLOCK_SIZE - 1) // BLOCK_SIZE
    head = (tl.program_id(0) // blocks).to(tl.int64)
    pair = tl.program_id(0) % blocks * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    start = tl.load(choices + head * head_pairs + pair, pair < head_pairs, other=-1)
    mask, slot = start >= 0, start // CHUNK
    age = pair // TOP - start - min_age
    word, bit = (head * slots + slot) * words + (age >> 5), 1 << (age & 31)
    if pairs is None:
        tl.atomic_or(bitmaps + word, bit, mask, sem="relaxed")
    else:
        index = tl.load(bucket_ends + head * slots + slot - 1, mask & (slot > 0), other=0)
        index += tl.load(bits_before + word, mask, other=0)
        index += _popcount(tl.load(bitmaps + word, mask, other=0) & (bit - 1))
        tl.store(pairs + head * head_pairs + index, pair, mask)


@triton.jit(do_not_specialize=["rows", "words"])
def count_bits_kernel(
    bitmaps: tl.tensor,  # [rows, words]
    bits_before: tl.tensor,  # out: the bits set in the row's earlier words
    counts: tl.tensor,  # out: [rows]
    rows: tl.tensor,
    words: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = block_offsets(tl.program_id(0), BLOCK_M)
    total = tl.full((BLOCK_M,), 0, tl.int32)
    for start in range(0, words, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N)[None, :]
        offsets, mask = row[:, None] * words + column, (row < rows)[:, None] & (column < words)
        count = _popcount(tl.load(bitmaps + offsets, mask, other=0))
        tl.store(bits_before + offsets, total[:, None] + tl.cumsum(count, axis=1) - count, mask)
        total += tl.sum(count, axis=1)
    tl.store(counts + row, total, row < rows)


def sort_pairs(
    choices: Tensor, chunk_size: int, local: int, window: int, *, pairs: Tensor, bucket_ends: Tensor
) -> None:
    """Fill `pairs` `[B, heads, T * top]`, and the end of each slot's bucket within it."""
    batch, heads, length, top = choices.shape
    rows, words = bucket_ends.numel(), cdiv(min(window * chunk_size, length), 32)
    bitmaps = choices.new_zeros(rows, words)
    bits_before, counts = torch.empty_like(bitmaps), torch.empty_like(bucket_ends)

    def run_pass(**tensors: Tensor | None) -> None:
        launch(
            bucket_kernel,
            batch * heads * cdiv(length * top, BLOCK_SIZE),
            choices.device,
            choices=choices,
            bitmaps=bitmaps,
            **tensors,
            head_pairs=length * top,
            slots=bucket_ends.shape[2],
            words=words,
            min_age=min_chunk_age(chunk_size, local),
            CHUNK=chunk_size,
            TOP=top,
            BLOCK_SIZE=BLOCK_SIZE,
        )

    run_pass(bits_before=None, bucket_ends=None, pairs=None)
    block_n = next_power_of_2(words, 64, 256)
    block_m = rows_per_block(BLOCK_SIZE, block_n)
    launch(
        count_bits_kernel,
        cdiv(rows, block_m),
        choices.device,
        bitmaps=bitmaps,
        bits_before=bits_before,
        counts=counts,
        rows=rows,
        words=words,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    torch.cumsum(counts, dim=2, dtype=torch.int32, out=bucket_ends)
    pairs.zero_()  # queries with fewer choices than `top` leave a tail that no bucket covers
    run_pass(bits_before=bits_before, bucket_ends=bucket_ends, pairs=pairs)
