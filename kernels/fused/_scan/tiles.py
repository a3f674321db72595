"""Loads and stores of the scan's tiles.

A tile is SEGMENTS segments of STEPS steps, held as a tuple of STEPS blocks `[SEGMENTS, BLOCK_D]`,
so that consecutive steps lie in one thread's registers. `coords` locates it: `(batch, each
segment's first step, channels, length)`, and the width unless every tile is whole.

A `sequence` is `(pointer, batch stride, time stride, channel stride)`. An output in fp8 has three
more entries: its transpose, the row stride of that, and its site.
"""

# Tuples grow in loops that Triton unrolls, which mypy cannot type.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from .._device_functions import downcast, fp8_for_two_stores, upcast


@triton.jit
def step_mask(coords: tl.tuple, step: tl.constexpr) -> tl.tensor:
    """The mask of a step. A constant one saves a tenth of the instructions."""
    if len(coords) == 4:
        return tl.full((1, 1), 1, tl.int1)
    else:
        _, first, channel, length, width = coords
        return step < tl.where(channel < width, length - first, 0)


@triton.jit
def _first_step(sequence: tl.tuple, coords: tl.tuple) -> tl.tensor:
    """Pointers to the first step of each segment."""
    batch, first, channel = coords[:3]
    pointer = sequence[0] + batch * sequence[1] + channel.to(tl.int64) * sequence[3]
    return pointer + first.to(tl.int64) * sequence[2]


@triton.jit
def _parted(block: tl.tensor) -> tl.tuple:
    """`[SEGMENTS, BLOCK_D, STEPS]` as a tile."""
    if block.shape[2] == 2:
        return block.split()
    else:
        pairs = block.reshape(block.shape[0], block.shape[1], 2, block.shape[2] // 2)
        early, late = pairs.permute(0, 1, 3, 2).split()
        return _parted(early) + _parted(late)


@triton.jit
def load_tile(
    sequence: tl.tuple, coords: tl.tuple, STEPS: tl.constexpr, ACC_DTYPE: tl.constexpr
) -> tl.tuple:
    """One load for all the steps, so that a thread copies 16 bytes at a time."""
    first, channel = coords[1:3]
    steps = tl.arange(0, STEPS)[None, :, None]
    pointer = _first_step(sequence, coords)[:, None, :] + steps.to(tl.int64) * sequence[2]
    if len(coords) == 4:
        block = tl.load(pointer)
    else:
        mask = (channel[:, None, :] < coords[4]) & (steps < coords[3] - first[:, :, None])
        block = tl.load(pointer, mask, other=0.0)
    parts, tile = _parted(block.permute(0, 2, 1)), ()
    for step in tl.static_range(STEPS):
        tile += (upcast(parts[step], ACC_DTYPE),)
    return tile


@triton.jit
def _joined(tile: tl.tuple, FIRST: tl.constexpr = 0, STRIDE: tl.constexpr = 1) -> tl.tensor:
    """The steps along new axes of size 2. No data moves between threads."""
    if len(tile) == STRIDE:
        return tile[FIRST]
    else:
        return tl.join(_joined(tile, FIRST, 2 * STRIDE), _joined(tile, FIRST + STRIDE, 2 * STRIDE))


@triton.jit
def _store_transposed(
    sequence: tl.tuple, coords: tl.tuple, tile: tl.tuple, peak: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """Returns the tile in fp8, and the raised peak. STEPS must divide the length."""
    STEPS: tl.constexpr = len(tile)
    batch, first, channel, length = coords[:4]
    scale, mask = tl.load(sequence[6]), step_mask(coords, 0)
    cast, largest = (), peak
    for step in tl.static_range(STEPS):
        cast += (fp8_for_two_stores(tile[step] * scale, sequence[0].dtype.element_ty),)
        largest = tl.maximum(largest, tl.abs(tile[step]))
    offset = channel.to(tl.int64) * sequence[5] + batch * (length // STEPS) * STEPS + first
    block = _joined(cast).reshape(peak.shape[0], peak.shape[1], STEPS)
    tl.store(sequence[4] + offset[:, :, None] + tl.arange(0, STEPS), block, mask[:, :, None])
    return cast, tl.where(mask, largest, peak)


@triton.jit
def store_tile(sequence: tl.tuple, coords: tl.tuple, tile: tl.tuple, peak: tl.tensor) -> tl.tensor:
    if sequence is not None:
        if len(sequence) > 4:
            tile, peak = _store_transposed(sequence, coords, tile, peak)
        pointer = _first_step(sequence, coords)
        for step in tl.static_range(len(tile)):
            block = (
                tile[step] if len(sequence) > 4 else downcast(tile[step], pointer.dtype.element_ty)
            )
            tl.store(pointer, block, step_mask(coords, step))
            pointer += sequence[2]
    return peak


@triton.jit
def load_resets(
    resets: tl.tuple, batch: tl.tensor, first: tl.tensor, length: tl.tensor, STEPS: tl.constexpr
) -> tl.tuple:
    """Callers prefetch these a tile ahead: Triton does not pipeline loads of single bytes."""
    flags = ()
    for step in tl.static_range(STEPS):
        if resets is None:
            flags += (tl.full(first.shape, 0, tl.int8),)
        else:
            time = first + step
            pointer = resets[0] + batch * resets[1] + time.to(tl.int64) * resets[2]
            flags += (tl.load(pointer, (time >= 0) & (time < length), other=0),)
    return flags
