"""The first-order scan, with its gates, resets and states, in one pass over memory.

Forward    c[t] = a[t]·c[t-1] + b[t],  y = c·silu(o),  with a = 0 at a reset
Backward   h[t] = dy[t]·silu(o[t]) + a[t+1]·h[t+1],  da = h·c[t-1],  db = h,  do = dy·c·silu'(o)
Gated      a = 1 - g,  b = g·v,  so dg = h·(v - c[t-1]) and dv = h·g

It moves 3 tensors forward and 5 backward, or 4 and 7 with the output gate. `c` is not saved: the
backward pass recomputes it from one state per tile. Where rows and channels are too few to fill
the GPU, time is cut into spans, and a first pass folds each span, reading the inputs once more.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .. import _contract as contract
from ._launch import INTERPRETED, cdiv, compute_type, custom_op, launch, multiprocessors, strided
from ._scan_kernels import backward_kernel, forward_kernel, summary_kernel

STEPS, STAGES = 8, 3
MIN_SPAN = 256  # steps; a shorter span costs more to start than to walk
PROGRAMS_PER_SM = 3


class Tile(NamedTuple):
    segments: int
    channels: int
    forward_warps: int
    backward_warps: int


# The fastest on an H100 for each case of `_tile`. Wide tiles suit the memory, and tall or narrow
# ones give more threads to the output gate's arithmetic.
TILES = {
    "split": Tile(2, 128, 2, 2),
    "plain": Tile(4, 32, 1, 1),
    "few": Tile(8, 16, 2, 2),
    "some": Tile(8, 32, 4, 2),
    "many": Tile(8, 32, 4, 4),
}


def _tile(gate: Tensor, out_gate: Tensor | None) -> Tile:
    if INTERPRETED:  # which pays for each tile, whatever its size
        return TILES["many"]
    tracks, units = gate.shape[0] * cdiv(gate.shape[2], 32), multiprocessors(gate.device)
    if tracks < units:
        return TILES["split"]
    if out_gate is None:
        return TILES["plain"]
    return TILES["few" if tracks < 2 * units else "some" if tracks < 3 * units else "many"]


def _plan(gate: Tensor, tile: Tile, dtype: torch.dtype, form: str) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the arguments that the three kernels share."""
    batch, length, width = gate.shape
    steps = tile.segments * STEPS
    tiles = max(cdiv(length, steps), 1)
    tracks = batch * cdiv(width, tile.channels)
    units = multiprocessors(gate.device)
    span_tiles = tiles
    if 0 < tracks < units:
        span_tiles = max(cdiv(tiles, PROGRAMS_PER_SM * units // tracks), MIN_SPAN // steps)
    spans = cdiv(tiles, span_tiles)
    return tracks * spans, {
        "length": length,
        "width": width,
        "spans": spans,
        "span_tiles": span_tiles,
        "FORM": form,
        "COMPUTE": compute_type(dtype),
        "SEGMENTS": tile.segments,
        "STEPS": STEPS,
        "CHANNELS": tile.channels,
        "STAGES": STAGES if dtype.itemsize == 2 else 1,  # wider tiles outgrow shared memory
    }


def _unpack(sequences: list[Any]) -> list[Any]:
    """Gate, value and output gate (or None), from separate tensors or from one packed tensor."""
    if len(sequences) == 1:
        return [None] * 3 if sequences[0] is None else list(sequences[0].chunk(3, dim=-1))
    return [*sequences, None][:3]


def _sequence(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """A constant time stride makes addresses immediates, which frees a third of the registers."""
    if tensor is None:
        return None
    row, time, channel = tensor.stride()
    return tensor, row, tl.constexpr(time), channel


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _prepare(
    sequences: list[Tensor],
    gate_bias: Tensor | None,
    resets: Tensor | None,
    form: str,
    d_y: Tensor | None = None,
) -> tuple[int, dict[str, Any]]:
    """The launch of the forward pass, or given `d_y` of the backward pass, with spans folded."""
    gate, value, out_gate = _unpack(sequences)
    dtype, tile = contract.promoted(*sequences), _tile(gate, out_gate)
    programs, shared = _plan(gate, tile, dtype, form)
    shared["num_warps"] = tile.forward_warps if d_y is None else tile.backward_warps
    shared["gate"], shared["out_gate"] = _sequence(gate), _sequence(out_gate)
    shared["gate_bias"] = _dense(gate_bias)
    shared["resets"] = None if resets is None else strided(resets.view(torch.int8))
    shared["summaries"] = None
    if shared["spans"] > 1:
        shape = (gate.shape[0], shared["spans"], 2, gate.shape[2])
        shared["summaries"] = gate.new_empty(shape, dtype=contract.accumulator(dtype))
        source = _sequence(value if d_y is None else d_y)
        reverse = d_y is not None
        launch(summary_kernel, programs, gate.device, source=source, REVERSE=reverse, **shared)
    return programs, shared | {"value": _sequence(value)}


def _outputs(sequences: list[Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    gate, _value, out_gate = _unpack(sequences)
    batch, length, width = gate.shape
    dtype = contract.promoted(*sequences)
    wide = contract.accumulator(dtype)
    steps = _tile(gate, out_gate).segments * STEPS
    tiles = (length + steps - 1) // steps
    return (
        gate.new_empty(gate.shape, dtype=dtype),
        gate.new_empty((batch, width), dtype=wide),
        gate.new_empty((batch, tiles, width), dtype=wide),
    )


@custom_op
def _scan(
    sequences: list[Tensor],
    gate_bias: Tensor | None,
    state: Tensor | None,
    resets: Tensor | None,
    form: str,  # "linear", "gated" or "logits"
) -> tuple[Tensor, Tensor, Tensor]:
    y, final_state, checkpoints = _outputs(sequences)
    programs, shared = _prepare(sequences, gate_bias, resets, form)
    launch(
        forward_kernel,
        programs,
        y.device,
        state=_dense(state),
        y=_sequence(y),
        final_state=final_state,
        checkpoints=checkpoints,
        **shared,
    )
    return y, final_state, checkpoints


def _gradients(
    sequences: list[Tensor], checkpoints: Tensor, wanted: list[bool], *_: Any
) -> list[Tensor]:
    """Buffers for the gradients of the sequences, bias and state; empty where not wanted."""
    batch, _tiles, width = checkpoints.shape
    shapes = [*(sequence.shape for sequence in sequences), (width,), (batch, width)]
    likes = [*sequences, checkpoints, checkpoints]
    return [
        like.new_empty(shape if want else (0,))
        for like, shape, want in zip(likes, shapes, wanted, strict=True)
    ]


@custom_op
def _scan_backward(
    sequences: list[Tensor],
    checkpoints: Tensor,
    wanted: list[bool],
    gate_bias: Tensor | None,
    resets: Tensor | None,
    form: str,
    d_y: Tensor,
    d_final_state: Tensor | None,
) -> list[Tensor]:
    gradients = _gradients(sequences, checkpoints, wanted)
    *d_sequences, d_bias, d_state = _keep(gradients, wanted)
    d_gate, d_value, d_out_gate = _unpack(d_sequences)
    programs, shared = _prepare(sequences, gate_bias, resets, form, d_y)
    batch, _, width = d_y.shape
    bias_parts = None if d_bias is None else d_bias.new_empty(batch * shared["spans"], width)
    launch(
        backward_kernel,
        programs,
        d_y.device,
        checkpoints=checkpoints,
        d_y=_sequence(d_y),
        d_final_state=_dense(d_final_state),
        d_gate=_sequence(d_gate),
        d_value=_sequence(d_value),
        d_out_gate=_sequence(d_out_gate),
        d_bias=bias_parts,
        d_state=d_state,
        **shared,
    )
    if bias_parts is not None:
        torch.sum(bias_parts, dim=0, out=d_bias)
    return gradients


def _keep(gradients: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
    return [gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    sequences, gate_bias, state, resets, ctx.form = inputs
    ctx.wanted = [x is not None and x.requires_grad for x in (*sequences, gate_bias, state)]
    ctx.save_for_backward(output[2], gate_bias, resets, *sequences)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_y: Tensor | None, d_final_state: Tensor | None, _: None
) -> tuple[Any, ...]:
    checkpoints, gate_bias, resets, *sequences = ctx.saved_tensors
    if d_y is None:
        d_y = torch.zeros_like(_unpack(sequences)[0])
    gradients = _scan_backward(
        sequences, checkpoints, ctx.wanted, gate_bias, resets, ctx.form, d_y, d_final_state
    )
    *d_sequences, d_bias, d_state = _keep(gradients, ctx.wanted)
    return d_sequences, d_bias, d_state, None, None


_scan.register_fake(_outputs)
_scan_backward.register_fake(_gradients)
_scan.register_autograd(_differentiate, setup_context=_save)


def linear_scan(
    a: Tensor, b: Tensor, state: Tensor | None = None, *, resets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`c[t] = a[t]·c[t-1] + b[t]` and the final state. See `eager.linear_scan`."""
    contract.check_scan(state, resets, a=a, b=b)
    return _scan([a, b], None, state, resets, "linear")[:2]


def gated_scan(
    gate: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    *,
    resets: Tensor | None = None,
    logits: bool = False,
    gate_bias: Tensor | None = None,
    out_gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`c[t] = (1 - g[t])·c[t-1] + g[t]·value[t]` and the final state. See `eager.gated_scan`."""
    contract.check_scan(state, resets, gate=gate, value=value)
    contract.check_gates(gate, logits, gate_bias, out_gate)
    sequences = [gate, value] if out_gate is None else [gate, value, out_gate]
    return _scan(sequences, gate_bias, state, resets, "logits" if logits else "gated")[:2]


def packed_scan(
    packed: Tensor, gate_bias: Tensor, state: Tensor | None, resets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The model's scan of one projection, whose gradient is written packed and needs no `cat`."""
    contract.check_scan(state, resets, x=_unpack([packed])[0])
    return _scan([packed], gate_bias, state, resets, "logits")[:2]
