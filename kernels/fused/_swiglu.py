"""SwiGLU on a packed `[..., gate | up]`.

Forward    y = silu(gate)·up
Backward   dgate = dy·up·silu'(gate),  dup = dy·silu(gate)

It moves 3 tensors of the size of `y` forward, and 5 backward.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import contract
from ._device_functions import block_offsets, load, silu_and_grad, store
from ._launch import acc_dtype_of, as_rows, cdiv, custom_op, launch, next_power_of_2, strided

BLOCK_SIZE, MAX_BLOCK_N, NUM_WARPS = 2048, 1024, 4


@triton.jit(do_not_specialize=["rows"])
def swiglu_kernel(
    packed: tl.tuple,  # [rows, 2 * width]
    d_y: tl.tuple,  # None in the forward pass
    y: tl.tuple,  # out, in the forward pass
    d_packed: tl.tuple,  # out, in the backward pass
    rows: tl.tensor,
    width: tl.tensor,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks = (width + BLOCK_N - 1) // BLOCK_N
    row = block_offsets(tl.program_id(0) // blocks, BLOCK_M)
    column = block_offsets(tl.program_id(0) % blocks, BLOCK_N)
    mask = (row < rows)[:, None] & (column < width)[None, :]
    gate = load(packed, row, column, mask, ACC_DTYPE)
    up = load(packed, row, width + column, mask, ACC_DTYPE)
    silu, silu_grad = silu_and_grad(gate)
    if d_y is not None:
        grad_out = load(d_y, row, column, mask, ACC_DTYPE)
        store(d_packed, row, column, mask, grad_out * up * silu_grad)
        store(d_packed, row, width + column, mask, grad_out * silu)
    else:
        store(y, row, column, mask, silu * up)


def run_swiglu(
    packed: Tensor,
    *,
    y: Tensor | None = None,
    d_y: Tensor | None = None,
    d_packed: Tensor | None = None,
) -> None:
    """Fill `y`, or given `d_y` fill `d_packed`."""
    matrices = {"packed": packed, "y": y, "d_y": d_y, "d_packed": d_packed}
    rows, width = packed.shape[:-1].numel(), packed.shape[-1] // 2
    block_n = next_power_of_2(width, 16, MAX_BLOCK_N)
    launch(
        swiglu_kernel,
        cdiv(rows, BLOCK_SIZE // block_n) * cdiv(width, block_n),
        packed.device,
        **{name: None if x is None else strided(as_rows(x)) for name, x in matrices.items()},
        rows=rows,
        width=width,
        ACC_DTYPE=acc_dtype_of(packed.dtype),
        BLOCK_M=BLOCK_SIZE // block_n,
        BLOCK_N=block_n,
        num_warps=NUM_WARPS,
    )


def _output(packed: Tensor) -> Tensor:
    return packed.new_empty(*packed.shape[:-1], packed.shape[-1] // 2)


def _gradient(packed: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(packed, memory_format=torch.contiguous_format)


@custom_op
def _swiglu(packed: Tensor) -> Tensor:
    y = _output(packed)
    run_swiglu(packed, y=y)
    return y


@custom_op
def _swiglu_backward(packed: Tensor, d_y: Tensor) -> Tensor:
    d_packed = _gradient(packed)
    run_swiglu(packed, d_y=d_y, d_packed=d_packed)
    return d_packed


def _setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, d_y: Tensor) -> Tensor:
    return _swiglu_backward(*ctx.saved_tensors, d_y)


_swiglu.register_fake(_output)
_swiglu_backward.register_fake(_gradient)
_swiglu.register_autograd(_backward, setup_context=_setup_context)


def swiglu(packed: Tensor) -> Tensor:
    """`silu(gate)·up` of `[..., gate | up]`. See `eager.swiglu`."""
    contract.check_swiglu(packed)
    return _swiglu(packed)
