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

from .. import _contract as contract
from ._blocks import load, silu_and_slope, span, store
from ._launch import as_rows, cdiv, compute_type, custom_op, launch, power_of_two, strided

BLOCK, MAX_COLUMNS, WARPS = 2048, 1024, 4


@triton.jit(do_not_specialize=["rows"])
def swiglu_kernel(
    packed: tl.tuple,  # [rows, 2 * width]
    d_y: tl.tuple,  # None in the forward pass
    y: tl.tuple,  # out, in the forward pass
    d_packed: tl.tuple,  # out, given d_y
    rows: tl.tensor,
    width: tl.tensor,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks = (width + COLUMNS - 1) // COLUMNS
    row, column = span(tl.program_id(0) // blocks, ROWS), span(tl.program_id(0) % blocks, COLUMNS)
    inside = (row < rows)[:, None] & (column < width)[None, :]
    gate = load(packed, row, column, inside, COMPUTE)
    up = load(packed, row, width + column, inside, COMPUTE)
    silu, slope = silu_and_slope(gate)
    if d_y is not None:
        upstream = load(d_y, row, column, inside, COMPUTE)
        store(d_packed, row, column, inside, upstream * up * slope)
        store(d_packed, row, width + column, inside, upstream * silu)
    else:
        store(y, row, column, inside, silu * up)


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
    columns = power_of_two(width, 16, MAX_COLUMNS)
    launch(
        swiglu_kernel,
        cdiv(rows, BLOCK // columns) * cdiv(width, columns),
        packed.device,
        **{name: None if x is None else strided(as_rows(x)) for name, x in matrices.items()},
        rows=rows,
        width=width,
        COMPUTE=compute_type(packed.dtype),
        ROWS=BLOCK // columns,
        COLUMNS=columns,
        num_warps=WARPS,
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


def _save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, d_y: Tensor) -> Tensor:
    return _swiglu_backward(*ctx.saved_tensors, d_y)


_swiglu.register_fake(_output)
_swiglu_backward.register_fake(_gradient)
_swiglu.register_autograd(_differentiate, setup_context=_save)


def swiglu(packed: Tensor) -> Tensor:
    """`silu(gate)·up` of `[..., gate | up]`. See `eager.swiglu`."""
    contract.check_swiglu(packed)
    return _swiglu(packed)
