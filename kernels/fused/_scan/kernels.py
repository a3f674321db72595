"""The device code of the scan; `ops.py` has the formulas, and `tiles.py` the layout.

A program handles BLOCK_D channels of one sequence, a tile at a time. Each thread reduces its
segment of the tile to a single step, learns from `prefix.py` which state enters it, and scans it.
`keep` is 0 at a reset and 1 elsewhere.
"""

# Tuples grow in loops that Triton unrolls, which mypy cannot type.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .._device_functions import INTERPRETED, LOG2_E, record_peak, sigmoid, upcast
from .prefix import all_segments, scan_segments
from .tiles import Place, load_keep, load_tile, step_mask, store_tile


@triton.jit
def _doubled_sigmoid(x: tl.tensor, source: tl.tuple) -> tl.tensor:
    """`1 + tanh(x/2)`. NVIDIA's tanh is one instruction, whose error of 2⁻¹¹ only bf16 hides."""
    if not INTERPRETED and cuda_capability_geq(7, 5) and source[0].dtype.element_ty == tl.bfloat16:
        PTX: tl.constexpr = "tanh.approx.f32 $0, $1;"
        return 1 + tl.inline_asm_elementwise(PTX, "=r,r", [x / 2], tl.float32, is_pure=True, pack=1)
    else:
        return 2 * sigmoid(x)


@triton.jit
def _load_gates(
    gate: tl.tuple, bias: tl.tensor, place: Place, keep: tl.tuple, FORM: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """A tile's `g`, and its `a` with resets applied. Steps past the end leave the state alone."""
    raw = load_tile(gate, place, len(keep), bias.dtype)
    gates, decays = (), ()
    for step in tl.static_range(len(keep)):
        mask = step_mask(place, step)
        if FORM == "linear":
            g, a = 1.0, keep[step] * tl.where(mask, raw[step], 1.0)
        else:
            g = raw[step]
            if FORM == "logits":
                # `sigmoid`, with the bias inside its first multiplication.
                root = tl.rsqrt(1 + tl.exp2(g * -LOG2_E + bias * -LOG2_E))
                g = tl.where(mask, root * root, 0.0)
            a = keep[step] - keep[step] * g
        gates += (g,)
        decays += (a,)
    return gates, decays


@triton.jit
def _multiply(lhs: tl.tuple, rhs: tl.tuple) -> tl.tuple:
    products = ()
    for step in tl.static_range(len(rhs)):
        products += (lhs[step] * rhs[step],)
    return products


@triton.jit
def _product(factors: tl.tuple) -> tl.tensor:
    product = factors[0]
    for step in tl.static_range(1, len(factors)):
        product *= factors[step]
    return product


@triton.jit
def _load_output_gates(
    out_gate: tl.tuple,
    place: Place,
    STEPS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """A tile's `f(o)` and `f'(o)`."""
    raw = load_tile(out_gate, place, STEPS, ACC_DTYPE)
    factors, slopes = (), ()
    for step in tl.static_range(STEPS):
        factor = _doubled_sigmoid(raw[step], out_gate)
        half = factor * 0.5
        if ACTIVATION == "silu":
            factor = raw[step] * half
            slope = half + factor * (1 - half)
        else:
            slope = factor * (1 - half)
        factors += (factor,)
        slopes += (slope,)
    return factors, slopes


@triton.jit
def _scan_gradient(
    p: tl.tensor, d_read: tl.tuple, g: tl.tuple, a: tl.tuple, keep: tl.tuple, shift: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """Each step's `h`, and the `p` that leaves the segment at its start."""
    tile = ()
    for step in tl.static_range(len(a) - 1, -1, -1):
        if shift is None:
            h = p + d_read[step]
            p = a[step] * h
        else:  # without `a`, which need not stay in registers
            h = p + (1 - shift) * d_read[step]
            p = keep[step] * (p + d_read[step] - g[step] * h)
        tile = (h,) + tile
    return tile, p


@triton.jit
def _program(
    width: tl.tensor, splits: tl.tensor, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, split and first channel, and the number of its column of tiles."""
    blocks = (width + BLOCK_D - 1) // BLOCK_D
    block, row_split = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    batch = (row_split // splits).to(tl.int64)
    return batch, row_split % splits, block * BLOCK_D, batch * blocks + block


@triton.jit
def _threads(
    SEGMENTS: tl.constexpr, BLOCK_D: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each thread's segment, and its channels within the tile."""
    LANES: tl.constexpr = BLOCK_D // VECTOR
    thread = tl.arange(0, SEGMENTS * LANES)[None, :]
    return thread // LANES, thread % LANES * VECTOR + tl.arange(0, VECTOR)[:, None]


@triton.jit
def _load_row(
    rows: tl.tensor, index: tl.tensor, channel: tl.tensor, width: tl.tensor, ACC_DTYPE: tl.constexpr
) -> tl.tensor:
    """Row `index` of a contiguous `[..., width]` tensor, or zeros for None."""
    if rows is None:
        return tl.full(channel.shape, 0, ACC_DTYPE)
    else:
        return upcast(
            tl.load(rows + index * width + channel, channel < width, other=0.0), ACC_DTYPE
        )


@triton.jit
def _checkpoints_of(
    checkpoints: tl.tensor, place: Place, width: tl.tensor, STEPS: tl.constexpr
) -> tl.tensor:
    segment = place.batch * ((place.length + STEPS - 1) // STEPS) + place.time // STEPS
    return checkpoints + segment * width + place.channel


@triton.jit(do_not_specialize=["length", "splits"], do_not_specialize_on_alignment=["links"])
def scan_forward_kernel(
    gate: tl.tuple,
    value: tl.tuple,
    out_gate: tl.tuple,
    gate_bias: tl.tensor,  # [D], like state_shift
    state_shift: tl.tensor,
    state: tl.tensor,  # [B, D]
    resets: tl.tensor,
    links: tl.tensor,
    y: tl.tuple,  # out
    unit: tl.tensor,  # out, if y is in fp8
    final_state: tl.tensor,  # out: [B, D]
    checkpoints: tl.tensor,  # out: [B, segments, D], the state that enters each segment
    length: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    VECTOR: tl.constexpr,
    WHOLE: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    BLOCK_T: tl.constexpr = SEGMENTS * STEPS
    batch, split, first_channel, column = _program(width, splits, BLOCK_D)
    segment, offset = _threads(SEGMENTS, BLOCK_D, VECTOR)
    channel, channels = first_channel + offset, first_channel + tl.arange(0, BLOCK_D)
    writer = (segment == 0) & (channel < width)
    end = None if WHOLE else width
    tiles = (length + BLOCK_T - 1) // BLOCK_T
    if links is not None:
        links += column * tiles * 3 * BLOCK_D
    bias = _load_row(gate_bias, 0, channel, width, ACC_DTYPE)
    shift = None
    if state_shift is not None:
        shift = _load_row(state_shift, 0, channel, width, ACC_DTYPE)
    initial = _load_row(state, batch, channel, width, ACC_DTYPE)
    scale = None
    if unit is not None:
        scale = tl.load(y[6])

    carry, peak = initial, tl.full(channel.shape, 0, ACC_DTYPE)
    for tile in tl.range(split, tiles, 1 if links is None else splits, num_stages=NUM_STAGES):
        first = tile * BLOCK_T
        steps, time = first + tl.arange(0, BLOCK_T), first + segment * STEPS
        place = Place(batch, first, first_channel, steps, channels, time, channel, length, end)
        keep = load_keep(resets, place, STEPS, ACC_DTYPE)
        g, a = _load_gates(gate, bias, place, keep, FORM)
        b = _multiply(g, load_tile(value, place, STEPS, ACC_DTYPE))
        c = b[0]
        for step in tl.static_range(1, STEPS):
            c = a[step] * c + b[step]
        c, carry = scan_segments(
            _product(a), c, segment, carry, initial, links, tile, SEGMENTS, False
        )
        tl.store(_checkpoints_of(checkpoints, place, width, STEPS), c, step_mask(place, 0))

        read = ()
        for step in tl.static_range(STEPS):
            previous, c = c, a[step] * c + b[step]
            read += (c if shift is None else c - shift * (c - keep[step] * previous),)
        if out_gate is not None:
            factors, _slopes = _load_output_gates(out_gate, place, STEPS, ACC_DTYPE, ACTIVATION)
            read = _multiply(read, factors)
        peak = store_tile(y, place, read, scale, peak)

    if unit is not None:
        record_peak(y[6], unit, tl.max(peak))
    if split == tl.maximum(tiles - 1, 0) % splits:
        tl.store(final_state + batch * width + channel, carry, writer)


@triton.jit(do_not_specialize=["length", "splits"], do_not_specialize_on_alignment=["links"])
def scan_backward_kernel(
    gate: tl.tuple,
    value: tl.tuple,
    out_gate: tl.tuple,
    gate_bias: tl.tensor,
    state_shift: tl.tensor,
    resets: tl.tensor,
    checkpoints: tl.tensor,
    links: tl.tensor,
    d_y: tl.tuple,
    d_final_state: tl.tensor,
    d_gate: tl.tuple,  # out, like the five below; each is None where it is not needed
    d_value: tl.tuple,
    d_out_gate: tl.tuple,
    d_vectors: tl.tensor,  # [B, splits, 2, D], of the bias and the shift, to be summed
    d_state: tl.tensor,
    unit: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    VECTOR: tl.constexpr,
    WHOLE: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    BLOCK_T: tl.constexpr = SEGMENTS * STEPS
    batch, split, first_channel, column = _program(width, splits, BLOCK_D)
    segment, offset = _threads(SEGMENTS, BLOCK_D, VECTOR)
    channel, channels = first_channel + offset, first_channel + tl.arange(0, BLOCK_D)
    writer = (segment == 0) & (channel < width)
    end = None if WHOLE else width
    tiles = (length + BLOCK_T - 1) // BLOCK_T
    if links is not None:
        links += column * tiles * 3 * BLOCK_D
    bias = _load_row(gate_bias, 0, channel, width, ACC_DTYPE)
    shift = None
    if state_shift is not None:
        shift = _load_row(state_shift, 0, channel, width, ACC_DTYPE)
    initial = _load_row(d_final_state, batch, channel, width, ACC_DTYPE)
    scale = None
    if unit is not None:
        scale = tl.load(d_gate[6])

    zeros = tl.full(channel.shape, 0, ACC_DTYPE)
    carry, d_bias_acc, d_shift_acc, peak = initial, zeros, zeros, zeros
    for turn in tl.range(split, tiles, 1 if links is None else splits, num_stages=NUM_STAGES):
        first = (tiles - 1 - turn) * BLOCK_T
        steps, time = first + tl.arange(0, BLOCK_T), first + segment * STEPS
        place = Place(batch, first, first_channel, steps, channels, time, channel, length, end)

        # Recompute each segment's forward pass from its checkpoint.
        keep = load_keep(resets, place, STEPS, ACC_DTYPE)
        g, a = _load_gates(gate, bias, place, keep, FORM)
        v = load_tile(value, place, STEPS, ACC_DTYPE)
        c = tl.load(_checkpoints_of(checkpoints, place, width, STEPS), step_mask(place, 0), 0.0)
        read, slopes = (), ()  # of c, by a or by g; or with logits by log g, which is c's change
        for step in tl.static_range(STEPS):
            slope = keep[step] * c if FORM == "linear" else v[step] - keep[step] * c
            slopes += (slope * g[step] if FORM == "logits" else slope,)
            c = a[step] * c + g[step] * v[step]
            read += (c if shift is None else c - shift * slopes[step],)

        d_read = load_tile(d_y, place, STEPS, ACC_DTYPE)
        if out_gate is not None:
            factors, by_gate = _load_output_gates(out_gate, place, STEPS, ACC_DTYPE, ACTIVATION)
            d_out_gates = _multiply(_multiply(d_read, by_gate), read)
            peak = store_tile(d_out_gate, place, d_out_gates, scale, peak)
            d_read = _multiply(d_read, factors)

        # Scan the gradient in reverse.
        h, p = _scan_gradient(zeros, d_read, g, a, keep, shift)
        p, carry = scan_segments(
            _product(a), p, segment, carry, initial, links, turn, SEGMENTS, True
        )
        h, p = _scan_gradient(p, d_read, g, a, keep, shift)
        d_gates = ()
        for step in tl.static_range(STEPS):
            slope = slopes[step] - slopes[step] * g[step] if FORM == "logits" else slopes[step]
            d_gates += (slope * h[step],)
            d_bias_acc += d_gates[step]
            if shift is not None:
                d_shift_acc -= d_read[step] * slopes[step]
        peak = store_tile(d_gate, place, d_gates, scale, peak)
        peak = store_tile(d_value, place, _multiply(g, h), scale, peak)

    if unit is not None:
        record_peak(d_gate[6], unit, tl.max(peak))
    if d_vectors is not None:
        sums = all_segments(d_bias_acc, d_shift_acc, SEGMENTS)
        d_bias, d_shift = zeros, zeros
        for i in tl.static_range(SEGMENTS):
            d_bias, d_shift = d_bias + sums[i][0], d_shift + sums[i][1]
        pointer = d_vectors + (batch * splits + split) * 2 * width + channel
        tl.store(pointer, d_bias, writer)
        tl.store(pointer + width, d_shift, writer)
    if d_state is not None:
        if split == tl.maximum(tiles - 1, 0) % splits:
            tl.store(d_state + batch * width + channel, carry, writer)
