"""Loads and stores of the scan's tiles.

A tile is SEGMENTS segments of STEPS steps, held as a tuple of STEPS blocks, so that consecutive
steps lie in one thread's registers. A block is `[VECTOR, THREADS]`: each thread has VECTOR
neighbouring channels of one segment. That shape's default layout is also the one that its stores
want, so Triton has nothing to convert.

A `sequence` is `(pointer, batch stride, time stride, channel stride)`. An output in fp8 has three
more entries: its transpose, the row stride of that, and its site.
"""

# Tuples grow in loops that Triton unrolls, which mypy cannot type.
# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

import triton
import triton.language as tl

from .._device_functions import downcast, fp8_for_two_stores, upcast


class Place(NamedTuple):
    """Where a tile lies."""

    batch: tl.tensor
    first_step: tl.tensor
    first_channel: tl.tensor
    steps: tl.tensor  # [BLOCK_T]
    channels: tl.tensor  # [BLOCK_D]
    time: tl.tensor  # [1, THREADS], each thread's first step
    channel: tl.tensor  # [VECTOR, THREADS]
    length: tl.tensor
    width: tl.tensor  # None if every tile is whole: masks take a tenth of the instructions


@triton.jit
def step_mask(place: Place, step: tl.constexpr) -> tl.tensor:
    if place.width is None:
        return tl.full((1, 1), 1, tl.int1)
    else:
        return step < tl.where(place.channel < place.width, place.length - place.time, 0)


@triton.jit
def _pointers(
    sequence: tl.tuple, batch: tl.tensor, time: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    pointer = sequence[0] + batch * sequence[1] + channel.to(tl.int64) * sequence[3]
    return pointer + time.to(tl.int64) * sequence[2]


@triton.jit
def unstack(blocks: tl.tensor) -> tl.tuple:
    """`[VECTOR, THREADS, n]` as `n` blocks."""
    if blocks.shape[2] == 2:
        return blocks.split()
    else:
        halves = blocks.reshape(blocks.shape[0], blocks.shape[1], 2, blocks.shape[2] // 2)
        early, late = halves.permute(0, 1, 3, 2).split()
        return unstack(early) + unstack(late)


@triton.jit
def _widen(x: tl.tensor, ACC_DTYPE: tl.constexpr) -> tl.tensor:
    """ptxas takes two instructions to convert the upper bf16 of a register, and one to mask it."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return upcast(x, ACC_DTYPE)


@triton.jit
def load_tile(
    sequence: tl.tuple, place: Place, STEPS: tl.constexpr, ACC_DTYPE: tl.constexpr
) -> tl.tuple:
    """One load for all the steps, so that a thread copies 16 bytes at a time."""
    VECTOR: tl.constexpr = place.channel.shape[0]
    time, channel = place.steps[:, None], place.channels[None, :]
    pointer = _pointers(sequence, place.batch, time, channel)
    if place.width is None:
        loaded = tl.load(pointer)
    else:
        loaded = tl.load(pointer, (time < place.length) & (channel < place.width), other=0.0)
    loaded = loaded.reshape(time.shape[0] // STEPS, STEPS, channel.shape[1] // VECTOR, VECTOR)
    blocks = unstack(loaded.permute(3, 0, 2, 1).reshape(VECTOR, place.channel.shape[1], STEPS))
    tile = ()
    for step in tl.static_range(STEPS):
        tile += (_widen(blocks[step], ACC_DTYPE),)
    return tile


@triton.jit
def _joined(tile: tl.tuple, FIRST: tl.constexpr = 0, STRIDE: tl.constexpr = 1) -> tl.tensor:
    """The steps along new axes of size 2. No data moves between threads."""
    if len(tile) == STRIDE:
        return tile[FIRST]
    else:
        return tl.join(_joined(tile, FIRST, 2 * STRIDE), _joined(tile, FIRST + STRIDE, 2 * STRIDE))


@triton.jit
def _store_transposed(sequence: tl.tuple, place: Place, cast: tl.tensor) -> None:
    """8 must divide the length."""
    VECTOR: tl.constexpr = cast.shape[0]
    STEPS: tl.constexpr = cast.shape[2]
    time, channel = place.steps[None, :], place.channels[:, None]
    cast = cast.reshape(VECTOR, time.shape[1] // STEPS, channel.shape[0] // VECTOR, STEPS)
    cast = cast.permute(2, 0, 1, 3).reshape(channel.shape[0], time.shape[1])
    # Rounding changes nothing, but tells the compiler how many bytes it may store at a time.
    MULTIPLE: tl.constexpr = STEPS if place.width is None else 8
    length = place.length // MULTIPLE * MULTIPLE
    pointer = sequence[4] + channel.to(tl.int64) * sequence[5] + place.batch * length + time
    mask = None if place.width is None else (time < length) & (channel < place.width)
    tl.store(pointer, cast, mask)


@triton.jit
def _store_rows(sequence: tl.tuple, place: Place, cast: tl.tensor) -> None:
    """One store for all the steps, which compiles twice as fast. Two axes keep the layout."""
    VECTOR: tl.constexpr = cast.shape[0]
    THREADS: tl.constexpr = cast.shape[1]
    STEPS: tl.constexpr = cast.shape[2]
    LANES: tl.constexpr = place.channels.shape[0] // VECTOR
    index = tl.arange(0, STEPS * THREADS)[None, :]
    step, first = index // THREADS, place.first_step + index % THREADS // LANES * STEPS
    channel = place.first_channel + index % LANES * VECTOR + tl.arange(0, VECTOR)[:, None]
    pointer = _pointers(sequence, place.batch, first, channel) + step.to(tl.int64) * sequence[2]
    mask = None if place.width is None else (first + step < place.length) & (channel < place.width)
    tl.store(pointer, cast.permute(0, 2, 1).reshape(pointer.shape), mask)


@triton.jit
def store_tile(
    sequence: tl.tuple, place: Place, tile: tl.tuple, scale: tl.tensor, peak: tl.tensor
) -> tl.tensor:
    """With a `scale`, it stores both layouts of fp8, and returns the raised `peak`."""
    if sequence is not None:
        blocks = _joined(tile).reshape(peak.shape[0], peak.shape[1], len(tile))
        if scale is None:
            cast = downcast(blocks, sequence[0].dtype.element_ty)
        else:
            for step in tl.static_range(len(tile)):
                peak = tl.maximum(peak, tl.where(step_mask(place, step), tl.abs(tile[step]), 0.0))
            cast = fp8_for_two_stores(blocks * scale, sequence[0].dtype.element_ty)
            _store_transposed(sequence, place, cast)
            casts = ()  # each layout is cast from fp32, in the order in which it is packed
            for i in tl.static_range(len(tile)):
                casts += (downcast(tile[i] * scale, cast.dtype),)
            cast = _joined(casts).reshape(cast.shape)
        _store_rows(sequence, place, cast)
    return peak


@triton.jit
def load_keep(
    resets: tl.tensor, place: Place, STEPS: tl.constexpr, ACC_DTYPE: tl.constexpr
) -> tl.tuple:
    """0 at a reset and 1 elsewhere. It loads 8 steps at a time, from rows of whole segments."""
    if resets is None:
        return (tl.full(place.time.shape, 1, ACC_DTYPE),) * STEPS
    else:
        row = resets + place.batch * ((place.length + STEPS - 1) // STEPS * STEPS)
        words = row.to(tl.pointer_type(tl.int64)) + place.time // 8
        keep = ()
        for word in tl.static_range(STEPS // 8):
            if place.width is None:
                flags = tl.load(words + word)
            else:
                flags = tl.load(words + word, place.time < place.length, other=0)
            for byte in tl.static_range(8):
                reset = (flags >> 8 * byte).to(tl.int8) != 0
                keep += (tl.where(reset, 0.0, 1.0).to(ACC_DTYPE),)
        return keep
