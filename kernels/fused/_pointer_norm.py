"""What the copy pointer does between its projection and its scores.

Forward    k[t] = a[t] + b[t+1],  q' = exp(τ)·rope(q·r),  k' = rope(k·r),
           where r = 1/rms(x) for each;  gate' = gate + bias
Backward   dx = r·(g - x·r·mean(g·x·r)),  with g = exp(τ)·rope⁻¹(dq'), or rope⁻¹(dk'),
           da[t] = db[t+1] = dk[t],  dτ = Σ dq'·q',  dbias = Σ dgate'

It moves 5 tensors of the size of `q` forward. Backward it moves 8, and writes the projection's
whole gradient, with zeros for its padding.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import contract
from ..tokens import QK_EPS, SHORTEST_PERIOD
from ._column_sum import column_sum
from ._device_functions import block_offsets, load, store, upcast
from ._launch import (
    acc_dtype_of,
    as_rows,
    cdiv,
    custom_op,
    launch,
    next_power_of_2,
    rows_per_block,
    strided,
)

BLOCK_SIZE = 2048
EPS = tl.constexpr(QK_EPS)
PERIOD, TURN = tl.constexpr(SHORTEST_PERIOD), tl.constexpr(math.tau)
# dτ and dbias share a buffer, so that one launch sums both. They lie this many values apart, since
# one unaligned gradient would cost the optimiser's kernel its vector loads.
SPACING = 4


@triton.jit
def _normed(x: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rstd = tl.rsqrt(tl.sum(x * x, axis=1) / DIM + EPS)[:, None]
    return x * rstd, rstd


@triton.jit
def _norm_backward(
    x: tl.tensor, grad_out: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """dx, and each row's derivative by the logarithm of a gain."""
    y, rstd = _normed(x, DIM)
    along = tl.sum(grad_out * y, axis=1)
    return rstd * (grad_out - y * (along / DIM)[:, None]), along


@triton.jit
def _angles(
    row: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> tl.tensor:
    """`[rows, BLOCK_D / 2]`, with 0 for the pairs of channels that do not turn."""
    position = row % length
    if first is not None:
        position += tl.load(first + row // length, row < rows, other=0)
    pair = tl.arange(0, BLOCK_D // 2)[None, :]
    period = PERIOD << tl.minimum(pair, PAIRS)
    phase = (position[:, None] & (period - 1)).to(tl.int32)
    return tl.where(pair < PAIRS, phase.to(ACC_DTYPE) * TURN / period.to(ACC_DTYPE), 0.0)


@triton.jit
def _rotated(x: tl.tensor, angles: tl.tensor) -> tl.tensor:
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    cos, sin = tl.cos(angles), tl.sin(angles)
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(x.shape)


@triton.jit
def _next_row(row: tl.tensor, length: tl.tensor) -> tl.tensor:
    """A sequence's first position follows its last, so that every row follows exactly one."""
    return tl.where((row + 1) % length == 0, row + 1 - length, row + 1)


@triton.jit(do_not_specialize=["rows", "length"])
def pointer_norm_forward_kernel(
    packed: tl.tuple,
    log_scale: tl.tensor,
    first: tl.tensor,  # [B]
    gate_bias: tl.tensor,
    queries: tl.tuple,  # out, like the two below
    keys: tl.tuple,
    gates: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row, column = block_offsets(tl.program_id(0), BLOCK_M), block_offsets(0, BLOCK_D)
    mask = (row < rows)[:, None] & (column < DIM)[None, :]
    q, _ = _normed(load(packed, row, column, mask, ACC_DTYPE), DIM)
    a = load(packed, row, DIM + column, mask, ACC_DTYPE)
    k, _ = _normed(a + load(packed, _next_row(row, length), 2 * DIM + column, mask, ACC_DTYPE), DIM)
    gate_column = tl.cast(3 * DIM, tl.int64)
    gate = tl.load(packed[0] + row * packed[1] + gate_column * packed[2], row < rows, other=0.0)
    gate = upcast(gate, ACC_DTYPE) + upcast(tl.load(gate_bias), ACC_DTYPE)
    angles = _angles(row, rows, length, first, PAIRS, BLOCK_D, ACC_DTYPE)
    q, k = _rotated(q, angles), _rotated(k, angles)
    store(queries, row, column, mask, q * tl.exp(upcast(tl.load(log_scale), ACC_DTYPE)))
    store(keys, row, column, mask, k)
    tl.store(gates + row, gate, row < rows)


@triton.jit(do_not_specialize=["rows", "length"])
def pointer_norm_backward_kernel(
    packed: tl.tuple,
    log_scale: tl.tensor,
    first: tl.tensor,  # [B]
    d_queries: tl.tuple,
    d_keys: tl.tuple,
    d_gates: tl.tuple,
    d_packed: tl.tuple,  # out
    partials: tl.tensor,  # out: [programs, 2·SPACING], of dτ and dbias
    rows: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,  # the gate's column and the padding
    SPACING: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    row, column = block_offsets(tl.program_id(0), BLOCK_M), block_offsets(0, BLOCK_D)
    mask = (row < rows)[:, None] & (column < DIM)[None, :]
    q = load(packed, row, column, mask, ACC_DTYPE)
    next_row = _next_row(row, length)
    k = load(packed, row, DIM + column, mask, ACC_DTYPE)
    k += load(packed, next_row, 2 * DIM + column, mask, ACC_DTYPE)
    scale = tl.exp(upcast(tl.load(log_scale), ACC_DTYPE))
    angles = -_angles(row, rows, length, first, PAIRS, BLOCK_D, ACC_DTYPE)
    d_q = _rotated(load(d_queries, row, column, mask, ACC_DTYPE), angles)
    d_k = _rotated(load(d_keys, row, column, mask, ACC_DTYPE), angles)
    d_q, d_log_scale = _norm_backward(q, d_q * scale, DIM)
    d_k, _ = _norm_backward(k, d_k, DIM)
    d_gate = tl.load(d_gates[0] + row * d_gates[1], row < rows, other=0.0)
    store(d_packed, row, column, mask, d_q)
    store(d_packed, row, DIM + column, mask, d_k)
    store(d_packed, next_row, 2 * DIM + column, mask, d_k)

    rest = block_offsets(0, BLOCK_REST)
    d_rest = tl.where((rest == 0)[None, :], d_gate[:, None], 0.0)
    store(d_packed, row, 3 * DIM + rest, (row < rows)[:, None] & (rest < REST)[None, :], d_rest)
    slot = tl.arange(0, 2 * SPACING)
    sums = tl.where(slot < SPACING, tl.sum(d_log_scale, axis=0), tl.sum(d_gate, axis=0))
    tl.store(partials + block_offsets(tl.program_id(0), 2 * SPACING), sums)


def _launch_arguments(
    packed: Tensor, log_scale: Tensor, dim: int, pairs: int, first: Tensor | None
) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the arguments that both kernels share."""
    block_d = next_power_of_2(dim, 16, 2**30)
    block_m = rows_per_block(BLOCK_SIZE, block_d)
    batch, length, _ = packed.shape
    return cdiv(batch * length, block_m), {
        "packed": strided(as_rows(packed)),
        "log_scale": log_scale,
        "rows": batch * length,
        "length": length,
        "first": None if first is None else first.contiguous(),
        "DIM": dim,
        "PAIRS": pairs,
        "ACC_DTYPE": acc_dtype_of(packed.dtype),
        "BLOCK_M": block_m,
        "BLOCK_D": block_d,
    }


def _outputs(
    packed: Tensor, log_scale: Tensor, gate_bias: Tensor, dim: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    shape = packed.shape[:2]
    gate = packed.new_empty(shape, dtype=contract.accumulator(packed.dtype))
    return packed.new_empty(*shape, dim), packed.new_empty(*shape, dim), gate


@custom_op
def _pointer_norm(
    packed: Tensor, log_scale: Tensor, gate_bias: Tensor, dim: int, pairs: int, first: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, gate = _outputs(packed, log_scale, gate_bias, dim)
    programs, shared = _launch_arguments(packed, log_scale, dim, pairs, first)
    launch(
        pointer_norm_forward_kernel,
        programs,
        packed.device,
        gate_bias=gate_bias,
        queries=strided(as_rows(q)),
        keys=strided(as_rows(k)),
        gates=gate,
        **shared,
    )
    return q, k, gate


def _gradients(packed: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    d_scalars = packed.new_empty(2 * SPACING, dtype=contract.accumulator(packed.dtype))
    return packed.new_empty(packed.shape), d_scalars


@custom_op
def _pointer_norm_backward(
    packed: Tensor,
    log_scale: Tensor,
    first: Tensor | None,
    pairs: int,
    d_q: Tensor,
    d_k: Tensor,
    d_gate: Tensor,
) -> tuple[Tensor, Tensor]:
    d_packed, d_scalars = _gradients(packed)
    dim = d_q.shape[2]
    rest = packed.shape[2] - 3 * dim
    programs, shared = _launch_arguments(packed, log_scale, dim, pairs, first)
    partials = d_scalars.new_empty(programs, len(d_scalars))
    launch(
        pointer_norm_backward_kernel,
        programs,
        packed.device,
        d_queries=strided(as_rows(d_q)),
        d_keys=strided(as_rows(d_k)),
        d_gates=strided(d_gate.flatten()),
        d_packed=strided(as_rows(d_packed)),
        partials=partials,
        **shared,
        REST=rest,
        SPACING=SPACING,
        BLOCK_REST=next_power_of_2(rest, 16, 2**30),
    )
    column_sum(partials, out=d_scalars)
    return d_packed, d_scalars


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    packed, log_scale, _gate_bias, _dim, ctx.pairs, first = inputs
    ctx.save_for_backward(packed, log_scale, first)


def _backward(ctx: Any, *grad_out: Tensor) -> tuple[Tensor | None, ...]:
    d_packed, d_scalars = _pointer_norm_backward(*ctx.saved_tensors, ctx.pairs, *grad_out)
    return d_packed, d_scalars[:1], d_scalars[SPACING : SPACING + 1], None, None, None


_pointer_norm.register_fake(_outputs)
_pointer_norm_backward.register_fake(_gradients)
_pointer_norm.register_autograd(_backward, setup_context=_setup_context)


def pointer_norm(
    packed: Tensor,
    log_scale: Tensor,
    gate_bias: Tensor,
    dim: int,
    pairs: int,
    first: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `eager.pointer_norm`."""
    return _pointer_norm(packed, log_scale, gate_bias, dim, pairs, first)
