"""The device code of the scan; `ops.py` has the formulas, and `tiles.py` the layout.

A program handles BLOCK_D channels of one sequence, and loops over its split of time in tiles. Each
segment of a tile is reduced to a single step, only those steps are scanned across threads, and each
thread then scans its own segment. A `carry` is a block in which every segment holds the state that
enters the next tile.
"""

# Tuples grow in loops that Triton unrolls, which mypy cannot type.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from .._device_functions import record_peak, sigmoid, silu_and_grad, upcast
from .tiles import load_resets, load_tile, step_mask, store_tile


@triton.jit
def _load_gates(
    gate: tl.tuple, bias: tl.tensor, coords: tl.tuple, flags: tl.tuple, FORM: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """A tile's `g`, and its `a` with resets applied. Steps past the end leave the state alone."""
    raw = load_tile(gate, coords, len(flags), bias.dtype)
    gates, decays = (), ()
    for step in tl.static_range(len(flags)):
        mask = step_mask(coords, step)
        if FORM == "linear":
            g, a = 1.0, tl.where(mask, raw[step], 1.0)
        else:
            g = tl.where(mask, sigmoid(raw[step] + bias), 0.0) if FORM == "logits" else raw[step]
            a = 1 - g
        gates += (g,)
        decays += (tl.where(flags[step] != 0, 0.0, a),)
    return gates, decays


@triton.jit
def _multiply(lhs: tl.tuple, rhs: tl.tuple) -> tl.tuple:
    products = ()
    for step in tl.static_range(len(rhs)):
        products += (lhs[step] * rhs[step],)
    return products


@triton.jit
def _activation_and_grad(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if ACTIVATION == "silu":
        return silu_and_grad(x)
    else:
        half = sigmoid(x)
        return 2 * half, 2 * half * (1 - half)


@triton.jit
def _gate_output(
    tile: tl.tuple, out_gate: tl.tuple, coords: tl.tuple, ACTIVATION: tl.constexpr
) -> tl.tuple:
    if out_gate is None:
        return tile
    else:
        raw = load_tile(out_gate, coords, len(tile), tile[0].dtype)
        gated = ()
        for step in tl.static_range(len(tile)):
            factor, _ = _activation_and_grad(raw[step], ACTIVATION)
            gated += (tile[step] * factor,)
        return gated


@triton.jit
def _reduce_steps(a: tl.tuple, b: tl.tuple, REVERSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each segment as one step: of `c ← a·c + b`, or in reverse of `p ← a·(p + b)`."""
    decay, acc = a[0], a[0] * b[0] if REVERSE else b[0]
    for step in tl.static_range(1, len(a)):
        decay *= a[step]
        acc = acc + decay * b[step] if REVERSE else a[step] * acc + b[step]
    return decay, acc


@triton.jit
def _reduce_gradient(
    gates: tl.tuple, flags: tl.tuple, d_read: tl.tuple, shift: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each segment as one step in reverse. With a shift, that is `p ← a·p + (a + g·shift)·d`."""
    g, a = gates
    if shift is None:
        return _reduce_steps(a, d_read, True)
    else:
        decays, inputs = (), ()
        for step in tl.static_range(len(a) - 1, -1, -1):
            share = tl.where(flags[step] != 0, 0.0, a[step] + g[step] * shift)
            decays += (a[step],)
            inputs += (share * d_read[step],)
        return _reduce_steps(decays, inputs, False)


@triton.jit
def _shuffle_xor(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Row `i` of the result is row `i ^ DISTANCE` of `x`.

    An integer sum over each pair is exact and compiles to one shuffle. `tl.gather` would impose
    its own layout on the whole tile, and `tl.associative_scan` is too slow to interpret.
    """
    bits = x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)
    pairs = bits.reshape(x.shape[0] // (2 * DISTANCE), 2, DISTANCE, x.shape[1], x.shape[2])
    partners = tl.sum(pairs, axis=1, keep_dims=True) - pairs
    return partners.reshape(x.shape).to(x.dtype, bitcast=True)


@triton.jit
def _scan_segments(
    a: tl.tensor, b: tl.tensor, carry: tl.tensor, REVERSE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The state that enters each segment, and the next carry: an up-sweep, then a down-sweep."""
    SEGMENTS: tl.constexpr = b.shape[0]
    segment = tl.arange(0, SEGMENTS)[:, None]
    siblings = ()
    for level in tl.static_range(5):
        if (1 << level) < SEGMENTS:
            later = (segment >> level & 1) != REVERSE
            other_a, other_b = _shuffle_xor(tl.join(a, b), 1 << level).split()
            siblings = ((later, other_a, other_b),) + siblings
            a, b = a * other_a, tl.where(later, a * other_b + b, other_a * b + other_b)
    prefix = carry
    for level in tl.static_range(len(siblings)):
        later, other_a, other_b = siblings[level]
        prefix = tl.where(later, other_a * prefix + other_b, prefix)
    return prefix, a * carry + b


@triton.jit
def _program(
    width: tl.tensor, splits: tl.tensor, SEGMENTS: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, split, segments `[SEGMENTS, 1]` and channels `[1, BLOCK_D]`."""
    blocks = (width + BLOCK_D - 1) // BLOCK_D
    channel = tl.program_id(0) % blocks * BLOCK_D + tl.arange(0, BLOCK_D)
    row_split = tl.program_id(0) // blocks
    segment = tl.arange(0, SEGMENTS)
    return (
        (row_split // splits).to(tl.int64),
        row_split % splits,
        segment[:, None],
        channel[None, :],
    )


@triton.jit
def _state_at(
    states: tl.tensor, index: tl.tensor, segment: tl.tensor, channel: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Row `index` of a contiguous `[..., width]` tensor, as the pointers of a block."""
    return states + index * width + channel + 0 * segment


@triton.jit
def _load_state(
    states: tl.tensor,
    index: tl.tensor,
    segment: tl.tensor,
    channel: tl.tensor,
    width: tl.tensor,
    ACC_DTYPE: tl.constexpr,
) -> tl.tensor:
    if states is None:
        return tl.full((segment.shape[0], channel.shape[1]), 0, ACC_DTYPE)
    else:
        pointer = _state_at(states, index, segment, channel, width)
        return upcast(tl.load(pointer, channel < width, other=0.0), ACC_DTYPE)


@triton.jit
def _apply_aggregates(
    carry: tl.tensor,
    aggregates: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    segment: tl.tensor,
    channel: tl.tensor,
    width: tl.tensor,
    DIRECTION: tl.constexpr,
) -> tl.tensor:
    """Advance `carry` over `count` splits that other programs handle."""
    if aggregates is not None:
        for i in tl.range(count, loop_unroll_factor=4):
            index = 2 * (first + DIRECTION * i)
            decay = _load_state(aggregates, index, segment, channel, width, carry.dtype)
            acc = _load_state(aggregates, index + 1, segment, channel, width, carry.dtype)
            carry = decay * carry + acc
    return carry


@triton.jit(do_not_specialize=["length", "splits", "tiles_per_split"])
def scan_reduce_kernel(
    gate: tl.tuple,
    source: tl.tuple,  # the values, or in reverse the output's gradient
    out_gate: tl.tuple,
    gate_bias: tl.tensor,
    state_shift: tl.tensor,
    resets: tl.tuple,
    aggregates: tl.tensor,  # out: [B, splits, 2, D], each split as one step (a, b)
    length: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    tiles_per_split: tl.tensor,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    REVERSE: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WHOLE: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    COORDS: tl.constexpr = 4 if WHOLE else 5  # only a masked tile needs the width
    batch, split, segment, channel = _program(width, splits, SEGMENTS, BLOCK_D)
    bias = _load_state(gate_bias, 0, segment, channel, width, ACC_DTYPE)
    shift = None
    if state_shift is not None:
        shift = _load_state(state_shift, 0, segment, channel, width, ACC_DTYPE)
    STRIDE: tl.constexpr = -SEGMENTS * STEPS if REVERSE else SEGMENTS * STEPS
    first_tile = (split + 1) * tiles_per_split - 1 if REVERSE else split * tiles_per_split
    first = (first_tile * SEGMENTS + segment) * STEPS
    zeros = tl.full((SEGMENTS, BLOCK_D), 0, ACC_DTYPE)
    carry, decays = zeros, zeros + 1
    next_flags = load_resets(resets, batch, first, length, STEPS)
    for tile in tl.range(tiles_per_split, num_stages=NUM_STAGES):
        coords = (batch, first + tile * STRIDE, channel, length, width)[:COORDS]
        flags, next_flags = (
            next_flags,
            load_resets(resets, batch, coords[1] + STRIDE, length, STEPS),
        )
        g, a = _load_gates(gate, bias, coords, flags, FORM)
        b = load_tile(source, coords, STEPS, ACC_DTYPE)
        if REVERSE:
            d_read = _gate_output(b, out_gate, coords, ACTIVATION)
            decay, acc = _reduce_gradient((g, a), flags, d_read, shift)
        else:
            decay, acc = _reduce_steps(a, _multiply(g, b), False)
        _, carry = _scan_segments(decay, acc, carry, REVERSE)
        decays *= decay

    _, decays = _scan_segments(decays, zeros, zeros + 1, REVERSE)
    writer = (segment == 0) & (channel < width)
    pointer = _state_at(aggregates, 2 * (batch * splits + split), segment, channel, width)
    tl.store(pointer, decays, writer)
    tl.store(pointer + width, carry, writer)


@triton.jit(do_not_specialize=["length", "splits", "tiles_per_split"])
def scan_forward_kernel(
    gate: tl.tuple,
    value: tl.tuple,
    out_gate: tl.tuple,
    gate_bias: tl.tensor,  # [D], like state_shift
    state_shift: tl.tensor,
    state: tl.tensor,  # [B, D]
    resets: tl.tuple,
    aggregates: tl.tensor,
    y: tl.tuple,  # out
    unit: tl.tensor,  # out, if y is in fp8
    final_state: tl.tensor,  # out: [B, D]
    checkpoints: tl.tensor,  # out: [B, tiles, D], the state that enters each tile
    length: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    tiles_per_split: tl.tensor,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WHOLE: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    COORDS: tl.constexpr = 4 if WHOLE else 5  # only a masked tile needs the width
    batch, split, segment, channel = _program(width, splits, SEGMENTS, BLOCK_D)
    bias = _load_state(gate_bias, 0, segment, channel, width, ACC_DTYPE)
    shift = None
    if state_shift is not None:
        shift = _load_state(state_shift, 0, segment, channel, width, ACC_DTYPE)
    carry = _load_state(state, batch, segment, channel, width, ACC_DTYPE)
    carry = _apply_aggregates(carry, aggregates, batch * splits, split, segment, channel, width, 1)

    BLOCK_T: tl.constexpr = SEGMENTS * STEPS
    tiles = (length + BLOCK_T - 1) // BLOCK_T
    begin = split * tiles_per_split
    writer, peak = (segment == 0) & (channel < width), tl.full(carry.shape, 0, ACC_DTYPE)
    next_flags = load_resets(resets, batch, begin * BLOCK_T + segment * STEPS, length, STEPS)
    for tile in tl.range(begin, tl.minimum(begin + tiles_per_split, tiles), num_stages=NUM_STAGES):
        coords = (batch, tile * BLOCK_T + segment * STEPS, channel, length, width)[:COORDS]
        flags = next_flags
        next_flags = load_resets(resets, batch, coords[1] + BLOCK_T, length, STEPS)
        tl.store(
            _state_at(checkpoints, batch * tiles + tile, segment, channel, width), carry, writer
        )
        g, a = _load_gates(gate, bias, coords, flags, FORM)
        b = _multiply(g, load_tile(value, coords, STEPS, ACC_DTYPE))
        decay, acc = _reduce_steps(a, b, False)
        c, carry = _scan_segments(decay, acc, carry, False)
        read = ()
        for step in tl.static_range(STEPS):
            previous = tl.where(flags[step] != 0, 0.0, c)
            c = a[step] * c + b[step]
            read += (c if shift is None else c + shift * (previous - c),)
        peak = store_tile(y, coords, _gate_output(read, out_gate, coords, ACTIVATION), peak)

    if unit is not None:
        record_peak(y[6], unit, tl.max(peak))
    if split == splits - 1:
        tl.store(_state_at(final_state, batch, segment, channel, width), carry, writer)


@triton.jit(do_not_specialize=["length", "splits", "tiles_per_split"])
def scan_backward_kernel(
    gate: tl.tuple,
    value: tl.tuple,
    out_gate: tl.tuple,
    gate_bias: tl.tensor,
    state_shift: tl.tensor,
    resets: tl.tuple,
    checkpoints: tl.tensor,
    aggregates: tl.tensor,
    d_y: tl.tuple,
    d_final_state: tl.tensor,
    d_gate: tl.tuple,  # out, like the six below; each is None where it is not needed
    d_value: tl.tuple,
    d_out_gate: tl.tuple,
    d_bias: tl.tensor,  # [B, splits, D], to be summed, like d_shift
    d_shift: tl.tensor,
    d_state: tl.tensor,
    unit: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    tiles_per_split: tl.tensor,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WHOLE: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    COORDS: tl.constexpr = 4 if WHOLE else 5  # only a masked tile needs the width
    batch, split, segment, channel = _program(width, splits, SEGMENTS, BLOCK_D)
    bias = _load_state(gate_bias, 0, segment, channel, width, ACC_DTYPE)
    shift = None
    if state_shift is not None:
        shift = _load_state(state_shift, 0, segment, channel, width, ACC_DTYPE)
    carry = _load_state(d_final_state, batch, segment, channel, width, ACC_DTYPE)
    last_split = batch * splits + splits - 1
    carry = _apply_aggregates(
        carry, aggregates, last_split, splits - 1 - split, segment, channel, width, -1
    )

    BLOCK_T: tl.constexpr = SEGMENTS * STEPS
    tiles = (length + BLOCK_T - 1) // BLOCK_T
    last = tl.minimum((split + 1) * tiles_per_split, tiles) - 1
    zeros = tl.full(carry.shape, 0, ACC_DTYPE)
    d_bias_acc, d_shift_acc, peak = zeros, zeros, zeros
    next_flags = load_resets(resets, batch, last * BLOCK_T + segment * STEPS, length, STEPS)
    for iteration in tl.range(last + 1 - split * tiles_per_split, num_stages=NUM_STAGES):
        tile = last - iteration
        coords = (batch, tile * BLOCK_T + segment * STEPS, channel, length, width)[:COORDS]
        flags = next_flags
        next_flags = load_resets(resets, batch, coords[1] - BLOCK_T, length, STEPS)

        # Recompute the tile's forward pass from its checkpoint.
        g, a = _load_gates(gate, bias, coords, flags, FORM)
        v = load_tile(value, coords, STEPS, ACC_DTYPE)
        decay, acc = _reduce_steps(a, _multiply(g, v), False)
        c = _load_state(checkpoints, batch * tiles + tile, segment, channel, width, ACC_DTYPE)
        c, _ = _scan_segments(decay, acc, c, False)
        read, slopes = (), ()  # of c, by a or by g; or with logits by log g, which is c's change
        for step in tl.static_range(STEPS):
            previous = tl.where(flags[step] != 0, 0.0, c)
            slope = previous if FORM == "linear" else v[step] - previous
            slopes += (slope * g[step] if FORM == "logits" else slope,)
            c = a[step] * c + g[step] * v[step]
            read += (c if shift is None else c - shift * slopes[step],)

        d_read = load_tile(d_y, coords, STEPS, ACC_DTYPE)
        if out_gate is not None:
            raw = load_tile(out_gate, coords, STEPS, ACC_DTYPE)
            factors, out_gate_grads = (), ()
            for step in tl.static_range(STEPS):
                factor, grad = _activation_and_grad(raw[step], ACTIVATION)
                factors += (factor,)
                out_gate_grads += (grad * read[step],)
            peak = store_tile(d_out_gate, coords, _multiply(d_read, out_gate_grads), peak)
            d_read = _multiply(d_read, factors)

        # Scan the gradient in reverse.
        decay, acc = _reduce_gradient((g, a), flags, d_read, shift)
        d_prev, carry = _scan_segments(decay, acc, carry, True)
        h, d_gates = (), ()
        for step in tl.static_range(STEPS - 1, -1, -1):
            d_both = d_read[step] + d_prev
            if shift is None:
                h = (d_both,) + h
                d_prev = a[step] * d_both
            else:
                h = (d_both - shift * d_read[step],) + h
                d_prev = tl.where(flags[step] != 0, 0.0, d_both - g[step] * h[0])
                d_shift_acc -= d_read[step] * slopes[step]
            slope = slopes[step] * (1 - g[step]) if FORM == "logits" else slopes[step]
            d_gates = (slope * h[0],) + d_gates
            d_bias_acc += d_gates[0]
        peak = store_tile(d_gate, coords, d_gates, peak)
        peak = store_tile(d_value, coords, _multiply(g, h), peak)

    if unit is not None:
        record_peak(d_gate[6], unit, tl.max(peak))
    partial = (batch * splits + split) * width + channel
    if d_bias is not None:
        tl.store(d_bias + partial, tl.sum(d_bias_acc, axis=0, keep_dims=True), channel < width)
    if d_shift is not None:
        tl.store(d_shift + partial, tl.sum(d_shift_acc, axis=0, keep_dims=True), channel < width)
    if d_state is not None:
        if split == 0:
            writer = (segment == 0) & (channel < width)
            tl.store(_state_at(d_state, batch, segment, channel, width), carry, writer)
