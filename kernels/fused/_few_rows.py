"""`x·Wᵀ` for the few rows of a decoding step, with the norm before it and the gates after it.

Such a product only reads its weight, so it needs no tensor core, and many small programs beat a
matmul's tiles. Each holds whole rows of the weight, which it loads while the kernel before it still
runs. So that kernel must not be the one that writes the weight. `steps.py` has the formulas.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..contract import autocast_dtype
from ..rotary import Norm
from ..steps import MAX_ROWS as MAX_ROWS
from ._device_functions import block_offsets, downcast, sigmoid, upcast
from ._launch import acc_dtype_of, cdiv, custom_op, launch, next_power_of_2, rows_per_block, strided
from ._overlap import overlap_options, wait_for_inputs

BLOCK_SIZE = 8192  # weights of a program
WARP_SIZE = 2048  # and of a warp


@triton.jit
def _weights(weight: tl.tuple, rows: tl.tensor, mask: tl.tensor, k: tl.tuple) -> tl.tensor:
    pointer = weight[0] + rows[:, None] * weight[1] + k[0] * weight[2]
    return tl.load(pointer, mask[:, None] & k[1], other=0.0, eviction_policy="evict_first")


@triton.jit
def _vector(vector: tl.tensor, index: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return upcast(tl.load(vector + index, mask, other=0.0), DTYPE)


@triton.jit
def _place(
    rows: tl.tensor, DEPTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """A program's row and columns; and the offsets and the mask of the axis that it sums."""
    row = (tl.program_id(0) % rows).to(tl.int64)
    k = block_offsets(0, BLOCK_K)[None, :]
    return row, block_offsets(tl.program_id(0) // rows, BLOCK_N), (k, k < DEPTH)


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(tl.sum(x * x, axis=1), axis=0) / DEPTH + eps)


@triton.jit
def _product(weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.sum(upcast(weights, x.dtype) * x, axis=1)


@triton.jit(do_not_specialize=["rows"])
def few_rows_kernel(
    x: tl.tuple,
    weight: tl.tuple,  # [columns, DEPTH]; with SWIGLU, the gate's rows and then as many again
    bias: tl.tensor,  # or None, like the next three
    gain: tl.tensor,
    eps: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,  # out
    rows: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
    SWIGLU: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, column, k = _place(rows, DEPTH, BLOCK_N, BLOCK_K)
    mask, index = column < columns, row * columns + column
    weights = _weights(weight, column, mask, k)
    if SWIGLU:
        up_weights = _weights(weight, columns + column, mask, k)
    if gain is not None:
        gains = _vector(gain, k[0], k[1], ACC_DTYPE)
    added = tl.full((BLOCK_N,), 0, ACC_DTYPE)
    if bias is not None:
        added = _vector(bias, column, mask, ACC_DTYPE)
    wait_for_inputs(OVERLAP)

    inputs = _vector(x[0] + row * x[1], k[0] * x[2], k[1], ACC_DTYPE)
    if residual is not None:
        added += _vector(residual, index, mask, ACC_DTYPE)
    if eps is not None:
        inputs *= _inverse_rms(inputs, eps, DEPTH)
    if gain is not None:
        inputs *= gains
    product = _product(weights, inputs)
    if SWIGLU:
        product *= sigmoid(product) * _product(up_weights, inputs)
    tl.store(y + index, downcast(product + added, y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def step_recurrence_kernel(
    x: tl.tuple,
    weight: tl.tuple,  # [3·columns, DEPTH]: of the gate, the value and the output gate
    gain: tl.tensor,  # or None
    eps: tl.tensor,
    gate_bias: tl.tensor,
    state_shift: tl.tensor,  # or None
    resets: tl.tuple,
    state: tl.tuple,  # changed in place
    y: tl.tensor,  # out
    rows: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
    SILU: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, column, k = _place(rows, DEPTH, BLOCK_N, BLOCK_K)
    mask = column < columns
    gate_weights = _weights(weight, column, mask, k)
    value_weights = _weights(weight, columns + column, mask, k)
    out_weights = _weights(weight, 2 * columns + column, mask, k)
    if gain is not None:
        gains = _vector(gain, k[0], k[1], ACC_DTYPE)
    bias = _vector(gate_bias, column, mask, ACC_DTYPE)
    if state_shift is not None:
        shift = _vector(state_shift, column, mask, ACC_DTYPE)
    wait_for_inputs(OVERLAP)

    inputs = _vector(x[0] + row * x[1], k[0] * x[2], k[1], ACC_DTYPE)
    own_state = state[0] + row * state[1] + column * state[2]
    before = upcast(tl.load(own_state, mask, other=0.0), ACC_DTYPE)
    before = tl.where(tl.load(resets[0] + row * resets[1]), 0.0, before)
    inputs *= _inverse_rms(inputs, eps, DEPTH)
    if gain is not None:
        inputs *= gains
    gate = sigmoid(_product(gate_weights, inputs) + bias)
    c = before + gate * (_product(value_weights, inputs) - before)
    out_gate = _product(out_weights, inputs)
    tl.debug_barrier()  # every thread has read the state
    tl.store(own_state, downcast(c, own_state.dtype.element_ty), mask)
    if state_shift is not None:
        c += shift * (before - c)
    c *= sigmoid(out_gate) * (out_gate if SILU else 2)
    tl.store(y + row * columns + column, downcast(c, y.dtype.element_ty), mask)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _launch(
    kernel: Any, x: Tensor, weight: Tensor, norm: Norm | None, y: Tensor, **arguments: Any
) -> None:
    rows, columns = y.shape
    parts = len(weight) // max(columns, 1)
    block_k = next_power_of_2(x.shape[1], 16, 2**30)
    block_n = rows_per_block(BLOCK_SIZE // next_power_of_2(parts, 1, 4), block_k)
    launch(
        kernel,
        rows * cdiv(columns, block_n),
        x.device,
        x=strided(x),
        weight=strided(weight),
        gain=None if norm is None else _dense(norm.gain),
        eps=None if norm is None else float(norm.eps),
        y=y,
        rows=rows,
        columns=columns,
        DEPTH=x.shape[1],
        ACC_DTYPE=acc_dtype_of(x.dtype),
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=next_power_of_2(parts * block_n * block_k // WARP_SIZE, 1, 16),
        **arguments,
    )


def _output(x: Tensor, weight: Tensor, swiglu: bool) -> Tensor:
    columns = weight.shape[0] // 2 if swiglu else weight.shape[0]
    return x.new_empty(x.shape[0], columns)


@custom_op
def few_rows(x: Tensor, weight: Tensor, swiglu: bool) -> Tensor:
    """For a weight that may have just been cast."""
    y = _output(x, weight, swiglu)
    options = overlap_options(x.device, is_wanted=False)
    _launch(few_rows_kernel, x, weight, None, y, bias=None, residual=None, SWIGLU=swiglu, **options)
    return y


few_rows.register_fake(_output)


def step_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    swiglu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    columns = len(weight) // 2 if swiglu else len(weight)
    dtype = autocast_dtype(x) if residual is None else residual.dtype
    y = x.new_empty(len(x), columns, dtype=dtype)
    options = {"bias": _dense(bias), "residual": _dense(residual), "SWIGLU": swiglu}
    _launch(few_rows_kernel, x, weight, norm, y, **options, **overlap_options(x.device))
    return y


def step_recurrence(
    x: Tensor,
    norm: Norm,
    weight: Tensor,
    gate_bias: Tensor,
    state: Tensor,
    resets: Tensor,
    activation: str,
    state_shift: Tensor | None,
) -> Tensor:
    y = x.new_empty(state.shape, dtype=autocast_dtype(x))
    options = {
        "gate_bias": _dense(gate_bias),
        "state_shift": _dense(state_shift),
        "resets": strided(resets),
        "state": strided(state),
        "SILU": activation == "silu",
    }
    _launch(step_recurrence_kernel, x, weight, norm, y, **options, **overlap_options(x.device))
    return y
