"""The state that enters each segment, from the segments and the tiles before it.

Any run of steps is one step `c ← a·c + b`, its *aggregate*. A program that has a whole sequence
carries the state from tile to tile. Where programs share a sequence, each publishes its tile's
aggregate in `links`, looks back over the SEGMENTS tiles before it, and publishes the state that
leaves its tile. That window is fixed, so the result does not depend on which program is first.

`links` is `[tiles, 3, BLOCK_D]`, of `a`, `b` and that state. With a program for each tile, one
waits only for those of lower numbers, which the GPU has started before it.
"""

# Tuples grow in loops that Triton unrolls, which mypy cannot type.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .._device_functions import INTERPRETED
from .tiles import unstack

UNWRITTEN = tl.constexpr(-1)  # the bits that `links` starts with: a NaN that is never published


@triton.jit
def all_segments(a: tl.tensor, b: tl.tensor, SEGMENTS: tl.constexpr) -> tl.tuple:
    """For each segment, its `(a, b)` in every thread of the same channels."""
    VECTOR: tl.constexpr = a.shape[0]
    LANES: tl.constexpr = a.shape[1] // SEGMENTS
    pairs = tl.join(a, b).reshape(VECTOR, SEGMENTS, LANES, 2).permute(0, 2, 1, 3)
    pairs = pairs.reshape(VECTOR, 1, LANES, 2 * SEGMENTS)
    pairs = pairs.broadcast_to(VECTOR, SEGMENTS, LANES, 2 * SEGMENTS)
    blocks, segments = unstack(pairs.reshape(VECTOR, a.shape[1], 2 * SEGMENTS)), ()
    for i in tl.static_range(SEGMENTS):
        segments += ((blocks[2 * i], blocks[2 * i + 1]),)
    return segments


@triton.jit
def _chain(
    aggregates: tl.tuple,
    state: tl.tensor,
    segment: tl.tensor,
    REVERSE: tl.constexpr,
    ADD: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tensor]:
    """The state that enters each segment, and the one that leaves the last.

    Without ADD it leaves out every `b`, and so gives the products of `a`.
    """
    entering = state
    for i in tl.static_range(len(aggregates)):
        entering = tl.where(segment == (len(aggregates) - 1 - i if REVERSE else i), state, entering)
        a, b = aggregates[len(aggregates) - 1 - i if REVERSE else i]
        state = a * state + b if ADD else a * state
    return entering, state


@triton.jit
def _publish(link: tl.tensor, x: tl.tensor, writer: tl.tensor) -> tl.tensor:
    bits = x.to(link.dtype.element_ty, bitcast=True)
    bits = tl.where(bits == UNWRITTEN, UNWRITTEN - 1, bits)
    return tl.atomic_xchg(link, bits, writer, sem="relaxed")


@triton.constexpr_function
def _polling_ptx(n: int) -> str:
    """Loads `n` words, from the addresses in the next `n` operands, until all are written."""
    loads = "".join([f"ld.relaxed.gpu.global.b32 ${i}, [${n + i}];" for i in range(n)])
    tests = "".join([f"@!p setp.eq.s32 p, ${i}, -1;" for i in range(1, n)])
    return f"{{ .reg .pred p; again: {loads} setp.eq.s32 p, $0, -1; {tests} @p bra again; }}"


@triton.constexpr_function
def _polling_operands(n: int) -> str:
    return ",".join(["=&r"] * n + ["l"] * n + ["r"] * (n // 2))


@triton.jit
def _wait_for(
    link_a: tl.tensor, link_b: tl.tensor, after: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each number shows by itself that it has been written, so this needs no fence.

    Triton prefetches nothing in a loop that holds another, so NVIDIA's GPUs wait in PTX. `after` is
    an atomic's result. It is never read, but keeps Triton from repeating the wait in other layouts.
    """
    if not INTERPRETED and is_cuda() and dtype == tl.float32:
        VECTOR: tl.constexpr = link_a.shape[0]
        return tl.inline_asm_elementwise(
            _polling_ptx(2 * VECTOR),
            _polling_operands(2 * VECTOR),
            [link_a.to(tl.int64), link_b.to(tl.int64), after],
            (tl.float32, tl.float32),
            is_pure=False,
            pack=VECTOR,
        )
    else:
        a, b = tl.atomic_or(link_a, 0, sem="relaxed"), tl.atomic_or(link_b, 0, sem="relaxed")
        while tl.max(((a == UNWRITTEN) | (b == UNWRITTEN)).to(tl.int32)) != 0:
            a, b = tl.atomic_or(link_a, 0, sem="relaxed"), tl.atomic_or(link_b, 0, sem="relaxed")
        return a.to(dtype, bitcast=True), b.to(dtype, bitcast=True)


@triton.jit
def _look_back(
    a: tl.tensor,
    b: tl.tensor,
    initial: tl.tensor,
    segment: tl.tensor,
    links: tl.tensor,
    turn: tl.tensor,
    SEGMENTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The states that enter and leave a tile, from its aggregate and its `turn` in the scan."""
    LANES: tl.constexpr = a.shape[1] // SEGMENTS
    BLOCK_D: tl.constexpr = a.shape[0] * LANES
    # In this order, and with no known alignment, the atomics keep the layout of the blocks.
    links += tl.arange(0, a.shape[0])[:, None] * LANES + tl.arange(0, a.shape[1]) % LANES
    own, writer = links + turn * 3 * BLOCK_D, segment == 0
    _publish(own, a, writer)
    published = _publish(own + BLOCK_D, b, writer)

    # Each segment's threads fetch a tile. The oldest gives its state, for all before it.
    earlier = turn - SEGMENTS + segment
    oldest = (segment == 0) & (earlier >= 0)
    link_a = links + tl.maximum(earlier, 0) * 3 * BLOCK_D
    link_b = link_a + tl.where(oldest, 2, 1) * BLOCK_D
    earlier_a, earlier_b = _wait_for(link_a, link_b, published, a.dtype)
    earlier_a = tl.where(earlier < 0, 1.0, tl.where(oldest, 0.0, earlier_a))
    earlier_b = tl.where(earlier < 0, 0.0, earlier_b)
    _, entering = _chain(all_segments(earlier_a, earlier_b, SEGMENTS), initial, segment, False)
    leaving = a * entering + b
    _publish(own + 2 * BLOCK_D, leaving, writer)
    return entering, leaving


@triton.jit
def scan_segments(
    a: tl.tensor,
    b: tl.tensor,
    segment: tl.tensor,
    carry: tl.tensor,  # the state that left this program's last tile
    initial: tl.tensor,  # the state that enters the sequence
    links: tl.tensor,
    turn: tl.tensor,
    SEGMENTS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The state that enters each segment, and the one that leaves the tile."""
    aggregates = all_segments(a, b, SEGMENTS)
    if links is None:
        return _chain(aggregates, carry, segment, REVERSE)
    else:
        zeros = tl.full(carry.shape, 0, carry.dtype)
        before_a, tile_a = _chain(aggregates, zeros + 1, segment, REVERSE, ADD=False)
        before_b, tile_b = _chain(aggregates, zeros, segment, REVERSE)
        entering, leaving = _look_back(tile_a, tile_b, initial, segment, links, turn, SEGMENTS)
        return before_a * entering + before_b, leaving
