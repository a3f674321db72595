"""The first-order scan, with its gates, resets and states, in one pass over memory.

Forward    c[t] = a[t]·c[t-1] + b[t],  y = c·f(o),  with a = 0 at a reset; f is silu or 2·sigmoid
Backward   h[t] = dy[t]·f(o[t]) + a[t+1]·h[t+1],  da = h·c[t-1],  db = h,  do = dy·c·f'(o)
Gated      a = 1 - g,  b = g·v,  so dg = h·(v - c[t-1]) and dv = h·g
Shifted    y reads c[t] - s·Δ, where Δ = c[t] - c[t-1]. With d = dy·f(o) and p the gradient that
           c[t] gets from later steps:  h = p + (1 - s)·d,  p[t-1] = p + d - g·h,  ds = -Σ d·Δ

It moves 3 tensors forward and 5 backward, or 4 and 7 with the output gate. `c` is not saved: the
backward pass recomputes it from one state per tile. Where sequences and channels are too few to
fill the GPU, time is split across programs, and a first pass reduces each split (reduce-then-scan).
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ... import contract
from .._column_sum import column_sum
from .._launch import (
    INTERPRETED,
    acc_dtype_of,
    cdiv,
    custom_op,
    launch,
    num_sms,
    register_limit,
    strided,
)
from .kernels import scan_backward_kernel, scan_forward_kernel, scan_reduce_kernel

STEPS = 8
MIN_SPLIT = 256  # time steps; a shorter split costs more to start than to run
PROGRAMS_PER_SM = 4


class Config(NamedTuple):
    segments: int
    block_d: int
    num_warps: int
    forward_stages: int = 3  # for 16-bit values, like the two below
    backward_stages: int = 3
    maxnreg: int | None = None  # 168 fits 12 warps on an SM


# Tuned on an H100, one for each case of `_pick_config`. Wide tiles coalesce better, and tall ones
# give more threads to the output gate's arithmetic, as long as all programs fit on the GPU at once.
CONFIGS = {
    "split": Config(2, 128, 4),
    "plain": Config(2, 32, 1, forward_stages=6, backward_stages=5),
    "few": Config(16, 16, 4, maxnreg=168),
    "some": Config(8, 32, 4, maxnreg=168),
    "many": Config(4, 32, 2),
}


def _pick_config(gate: Tensor, out_gate: Tensor | None, fp8: bool) -> Config:
    if INTERPRETED:  # the interpreter's cost is per tile, whatever its size
        return Config(8, 32, 4)
    programs, sms = gate.shape[0] * cdiv(gate.shape[2], 32), num_sms(gate.device)
    too_few = programs < sms if out_gate is None else 2 * programs < sms
    if too_few:
        return CONFIGS["many" if fp8 else "split"]  # the transposed copy wants taller tiles
    if out_gate is None:
        return CONFIGS["plain"]
    if 2 * programs <= 3 * sms:
        return CONFIGS["few"]
    # The casts to fp8 need more registers than "some" allows.
    return CONFIGS["some" if programs <= 3 * sms and not fp8 else "many"]


def _launch_arguments(
    gate: Tensor, config: Config, dtype: torch.dtype, form: str, backward: bool
) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the arguments that the three kernels share."""
    batch, length, width = gate.shape
    block_t = config.segments * STEPS
    tiles = max(cdiv(length, block_t), 1)
    programs = batch * cdiv(width, config.block_d)
    sms = num_sms(gate.device)
    tiles_per_split = tiles
    if 0 < programs < sms:
        tiles_per_split = max(cdiv(tiles, PROGRAMS_PER_SM * sms // programs), MIN_SPLIT // block_t)
    splits = cdiv(tiles, tiles_per_split)
    whole_tiles = length % (tiles_per_split * block_t) == 0 and width % config.block_d == 0
    stages = config.backward_stages if backward else config.forward_stages
    return programs * splits, {
        **register_limit(config.maxnreg if dtype.itemsize == 2 else None, gate.device),
        "num_warps": config.num_warps,
        "length": length,
        "width": width,
        "splits": splits,
        "tiles_per_split": tiles_per_split,
        "FORM": form,
        "ACC_DTYPE": acc_dtype_of(dtype),
        "SEGMENTS": config.segments,
        "STEPS": STEPS,
        "BLOCK_D": config.block_d,
        "WHOLE": whole_tiles,
        # Stages of wider values outgrow shared memory.
        "NUM_STAGES": stages if dtype.itemsize == 2 else 1,
    }


def _unpack(sequences: list[Any]) -> list[Any]:
    """Gate, value and output gate (or None), from separate tensors or from one packed tensor."""
    if len(sequences) == 3:
        return sequences
    if len(sequences) == 2:
        return [*sequences, None]
    (packed,) = sequences
    if packed is None:  # a gradient that is not needed
        return [None, None, None]
    return list(packed.chunk(3, dim=-1))


def as_sequence(tensor: Tensor | None) -> Any:
    """A constant time stride makes addresses immediates, which frees a third of the registers."""
    if tensor is None:
        return None
    batch_stride, time_stride, channel_stride = tensor.stride()
    return tensor, batch_stride, tl.constexpr(time_stride), channel_stride


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def prepare(
    sequences: list[Tensor],
    gate_bias: Tensor | None,
    state_shift: Tensor | None,
    resets: Tensor | None,
    form: str,
    activation: str,
    d_y: Tensor | None = None,
    fp8: bool = False,
) -> tuple[int, dict[str, Any]]:
    """Run the reduce pass if needed. Returns the forward launch, or given `d_y` the backward."""
    gate, value, out_gate = _unpack(sequences)
    dtype = contract.promoted(*sequences)
    config = _pick_config(gate, out_gate, fp8)
    reverse = d_y is not None
    programs, shared = _launch_arguments(gate, config, dtype, form, reverse)
    shared["gate"], shared["out_gate"] = as_sequence(gate), as_sequence(out_gate)
    shared["ACTIVATION"] = activation
    shared["gate_bias"], shared["state_shift"] = _contiguous(gate_bias), _contiguous(state_shift)
    shared["resets"] = None if resets is None else strided(resets.view(torch.int8))
    shared["aggregates"] = None
    if shared["splits"] > 1:
        shape = (gate.shape[0], shared["splits"], 2, gate.shape[2])
        shared["aggregates"] = gate.new_empty(shape, dtype=contract.accumulator(dtype))
        source = as_sequence(value if d_y is None else d_y)
        launch(scan_reduce_kernel, programs, gate.device, source=source, REVERSE=reverse, **shared)
    return programs, shared | {"value": as_sequence(value)}


def scan_outputs(
    sequences: list[Tensor], *_: Any, fp8: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    gate, _value, out_gate = _unpack(sequences)
    batch, length, width = gate.shape
    dtype = contract.promoted(*sequences)
    acc_dtype = contract.accumulator(dtype)
    block_t = _pick_config(gate, out_gate, fp8).segments * STEPS
    tiles = (length + block_t - 1) // block_t
    y = gate.new_empty(gate.shape, dtype=dtype)
    final_state = gate.new_empty((batch, width), dtype=acc_dtype)
    checkpoints = gate.new_empty((batch, tiles, width), dtype=acc_dtype)
    return y, final_state, checkpoints


@custom_op
def _scan(
    sequences: list[Tensor],
    gate_bias: Tensor | None,
    state_shift: Tensor | None,  # only with "logits"
    state: Tensor | None,
    resets: Tensor | None,
    form: str,  # "linear", "gated" or "logits"
    activation: str,  # of the output gate
) -> tuple[Tensor, Tensor, Tensor]:
    y, final_state, checkpoints = scan_outputs(sequences)
    programs, shared = prepare(sequences, gate_bias, state_shift, resets, form, activation)
    launch(
        scan_forward_kernel,
        programs,
        y.device,
        state=_contiguous(state),
        y=as_sequence(y),
        unit=None,
        final_state=final_state,
        checkpoints=checkpoints,
        **shared,
    )
    return y, final_state, checkpoints


def _gradients(
    sequences: list[Tensor], checkpoints: Tensor, needs_grad: list[bool], *_: Any
) -> list[Tensor]:
    """Buffers for the gradients of the sequences, bias, shift and state; empty where not needed."""
    batch, _tiles, width = checkpoints.shape
    shapes = [*(sequence.shape for sequence in sequences), (width,), (width,), (batch, width)]
    likes = [*sequences, checkpoints, checkpoints, checkpoints]
    return [
        like.new_empty(shape if needed else (0,))
        for like, shape, needed in zip(likes, shapes, needs_grad, strict=True)
    ]


def launch_backward(programs: int, summed: dict[str, Tensor | None], **arguments: Any) -> None:
    """`summed` holds the gradients `[D]` to which every sequence and split adds, by their names."""
    checkpoints = arguments["checkpoints"]
    shape = (len(checkpoints) * arguments["splits"], arguments["width"])
    partials = {name: None if out is None else out.new_empty(shape) for name, out in summed.items()}
    launch(scan_backward_kernel, programs, checkpoints.device, **partials, **arguments)
    for out, parts in zip(summed.values(), partials.values(), strict=True):
        if out is not None and parts is not None:
            column_sum(parts, out=out)


@custom_op
def _scan_backward(
    sequences: list[Tensor],
    checkpoints: Tensor,
    needs_grad: list[bool],
    gate_bias: Tensor | None,
    state_shift: Tensor | None,
    resets: Tensor | None,
    form: str,
    activation: str,
    d_y: Tensor,
    d_final_state: Tensor | None,
) -> list[Tensor]:
    gradients = _gradients(sequences, checkpoints, needs_grad)
    *d_sequences, d_bias, d_shift, d_state = _keep(gradients, needs_grad)
    d_gate, d_value, d_out_gate = _unpack(d_sequences)
    programs, shared = prepare(sequences, gate_bias, state_shift, resets, form, activation, d_y)
    launch_backward(
        programs,
        {"d_bias": d_bias, "d_shift": d_shift},
        checkpoints=checkpoints,
        d_y=as_sequence(d_y),
        d_final_state=_contiguous(d_final_state),
        d_gate=as_sequence(d_gate),
        d_value=as_sequence(d_value),
        d_out_gate=as_sequence(d_out_gate),
        d_state=d_state,
        unit=None,
        **shared,
    )
    return gradients


def _keep(gradients: list[Tensor], needs_grad: list[bool]) -> list[Tensor | None]:
    return [
        gradient if needed else None for gradient, needed in zip(gradients, needs_grad, strict=True)
    ]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    sequences, gate_bias, state_shift, state, resets, *ctx.options = inputs
    differentiable = (*sequences, gate_bias, state_shift, state)
    ctx.needs_grad = [x is not None and x.requires_grad for x in differentiable]
    _y, _final_state, checkpoints = output
    ctx.save_for_backward(checkpoints, gate_bias, state_shift, resets, *sequences)
    ctx.mark_non_differentiable(checkpoints)
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, d_y: Tensor | None, d_final_state: Tensor | None, _: None
) -> tuple[Any, ...]:
    checkpoints, gate_bias, state_shift, resets, *sequences = ctx.saved_tensors
    if d_y is None:
        gate, _value, _out_gate = _unpack(sequences)
        d_y = torch.zeros_like(gate)
    inputs = (gate_bias, state_shift, resets, *ctx.options)
    gradients = _scan_backward(sequences, checkpoints, ctx.needs_grad, *inputs, d_y, d_final_state)
    *d_sequences, d_bias, d_shift, d_state = _keep(gradients, ctx.needs_grad)
    return d_sequences, d_bias, d_shift, d_state, None, None, None


_scan.register_fake(scan_outputs)
_scan_backward.register_fake(_gradients)
_scan.register_autograd(_backward, setup_context=_setup_context)


def linear_scan(
    a: Tensor, b: Tensor, state: Tensor | None = None, *, resets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`c[t] = a[t]·c[t-1] + b[t]` and the final state. See `eager.linear_scan`."""
    contract.check_scan(state, resets, a=a, b=b)
    y, final_state, _ = _scan([a, b], None, None, state, resets, "linear", "silu")
    return y, final_state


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
    form = "logits" if logits else "gated"
    y, final_state, _ = _scan(sequences, gate_bias, None, state, resets, form, "silu")
    return y, final_state


def packed_scan(
    packed: Tensor,
    gate_bias: Tensor,
    state: Tensor | None,
    resets: Tensor | None,
    activation: str,
    state_shift: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The model's scan of one projection, whose gradient is written packed and needs no `cat`."""
    gate, _value, _out_gate = _unpack([packed])
    contract.check_scan(state, resets, x=gate)
    y, final_state, _ = _scan([packed], gate_bias, state_shift, state, resets, "logits", activation)
    return y, final_state
