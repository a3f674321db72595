"""The SwiGLU MLP as one op.

Forward    [gate | up] = x·Uᵀ,  h = silu(gate)·up,  y = h·Dᵀ
Backward   dh = dy·D,  dpacked = [dh·up·silu'(gate) | dh·silu(gate)],  dx = dpacked·U,
           dU = dpackedᵀ·x,  dD = dyᵀ·h

On Hopper, in 16 bits, SwiGLU runs in the epilogues of the matmuls that make `gate`, `up` and `dh`,
and none of the three reaches memory. The forward pass keeps the two factors of `dh` instead. That
leaves the backward epilogue two products: 0.30 ms at 32768×768×2048 on an H100, against 0.37 when
it recomputes `h` and the factors, and 0.41 for cuBLAS and a separate kernel.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import _contract as contract
from ._blocks import column_parts, dot, narrow, silu_and_slope, widen
from ._launch import as_rows, cdiv, custom_op, has_hopper_matmul, launch, multiprocessors
from ._matmul import aligned
from ._swiglu import run_swiglu

# Two programs fit a multiprocessor, so that one's epilogue hides behind the other's matmul.
ROWS, COLUMNS, DEPTH, WARPS, STAGES, PROGRAMS_PER_SM = 128, 128, 64, 4, 3, 2
PARTS = 2  # an epilogue passes through shared memory in this many parts


@triton.jit(do_not_specialize=["rows"])
def up_kernel(
    x: tl.tensor_descriptor,  # [rows, width]
    weight: tl.tensor_descriptor,  # [2, hidden, width]
    gate_factor: tl.tensor_descriptor,  # out, like the two below: [rows, hidden]
    up_factor: tl.tensor_descriptor,
    h: tl.tensor_descriptor,
    rows: tl.tensor,
    hidden: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,  # of `gate` and `up` together
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = COLUMNS // 2
    across = (hidden + HALF - 1) // HALF
    tiles = (rows + ROWS - 1) // ROWS * across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, left = tile // across * ROWS, tile % across * HALF
        packed = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for block in range((width + DEPTH - 1) // DEPTH):
            both = weight.load([0, left, block * DEPTH]).reshape(COLUMNS, DEPTH)
            packed = dot(x.load([top, block * DEPTH]), both.T, packed)
        parts = column_parts(packed, 2 * PARTS)
        for part in tl.static_range(PARTS):
            at, up = [top, left + part * (HALF // PARTS)], parts[PARTS + part]
            silu, slope = silu_and_slope(parts[part])
            gate_factor.store(at, narrow(slope * up, h.dtype))
            up_factor.store(at, narrow(silu, h.dtype))
            h.store(at, narrow(silu * up, h.dtype))


@triton.jit(do_not_specialize=["rows"])
def down_backward_kernel(
    d_y: tl.tensor_descriptor,  # [rows, width]
    weight: tl.tensor_descriptor,  # [width, hidden]
    gate_factor: tl.tensor_descriptor,  # [rows, hidden], like the three below
    up_factor: tl.tensor_descriptor,
    d_gate: tl.tensor_descriptor,  # out, like d_up
    d_up: tl.tensor_descriptor,
    rows: tl.tensor,
    hidden: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    across = (hidden + COLUMNS - 1) // COLUMNS
    tiles = (rows + ROWS - 1) // ROWS * across
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        top, left = tile // across * ROWS, tile % across * COLUMNS
        d_h = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for block in range((width + DEPTH - 1) // DEPTH):
            d_h = dot(d_y.load([top, block * DEPTH]), weight.load([block * DEPTH, left]), d_h)
        parts = column_parts(d_h, PARTS)
        for part in tl.static_range(PARTS):
            at = [top, left + part * (COLUMNS // PARTS)]
            for_gate, for_up = gate_factor.load(at), up_factor.load(at)
            d_up.store(at, narrow(parts[part] * widen(for_up, tl.float32), d_up.dtype))
            d_gate.store(at, narrow(parts[part] * widen(for_gate, tl.float32), d_up.dtype))


def _in_matmul(kept: Tensor, width: int) -> bool:
    fits = kept.itemsize == 2 and kept.numel() * width > 0 and width % 8 == kept.shape[1] % 16 == 0
    return fits and has_hopper_matmul(kept.device)


def _run(
    kernel: Any,
    columns: int,
    operands: dict[str, tuple[Tensor, list[int]]],
    **epilogue: Tensor,
) -> None:
    """Launch a matmul. `operands` come with their blocks, and the first has the rows."""
    (x, _), _ = operands.values()
    hidden = next(iter(epilogue.values())).shape[1]
    blocks = operands | {name: (each, [ROWS, columns // PARTS]) for name, each in epilogue.items()}
    tiles = cdiv(len(x), ROWS) * cdiv(hidden, columns)
    launch(
        kernel,
        min(tiles, PROGRAMS_PER_SM * multiprocessors(x.device)),
        x.device,
        **{name: TensorDescriptor.from_tensor(*each) for name, each in blocks.items()},
        rows=len(x),
        hidden=hidden,
        width=x.shape[1],
        ROWS=ROWS,
        COLUMNS=COLUMNS,
        DEPTH=DEPTH,
        PARTS=PARTS,
        num_warps=WARPS,
        num_stages=STAGES,
    )


def _up_outputs(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], weight.shape[0]), x.new_empty(x.shape[0], weight.shape[0] // 2)


@custom_op
def _mlp_up(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """What the backward pass needs, which is the two factors or else `[gate | up]`; and `h`."""
    kept, h = _up_outputs(x, weight)
    hidden = h.shape[1]
    if not _in_matmul(kept, x.shape[1]):
        run_swiglu(torch.mm(x, weight.T, out=kept), y=h)
        return kept, h
    operands = {
        "x": (aligned(x), [ROWS, DEPTH]),
        "weight": (aligned(weight).unflatten(0, (2, hidden)), [2, COLUMNS // 2, DEPTH]),
    }
    gate_factor, up_factor = kept.chunk(2, dim=1)
    _run(up_kernel, COLUMNS // 2, operands, gate_factor=gate_factor, up_factor=up_factor, h=h)
    return kept, h


def _packed_gradient(d_y: Tensor, weight: Tensor, kept: Tensor) -> Tensor:
    return kept.new_empty(kept.shape)


@custom_op
def _mlp_down_backward(d_y: Tensor, weight: Tensor, kept: Tensor) -> Tensor:
    d_packed, hidden = _packed_gradient(d_y, weight, kept), weight.shape[1]
    if not _in_matmul(kept, d_y.shape[1]):
        run_swiglu(kept, d_y=d_y @ weight, d_packed=d_packed)
        return d_packed
    _run(
        down_backward_kernel,
        COLUMNS,
        {"d_y": (aligned(d_y), [ROWS, DEPTH]), "weight": (aligned(weight), [DEPTH, COLUMNS])},
        gate_factor=kept[:, :hidden],
        up_factor=kept[:, hidden:],
        d_gate=d_packed[:, :hidden],
        d_up=d_packed[:, hidden:],
    )
    return d_packed


_mlp_up.register_fake(_up_outputs)
_mlp_down_backward.register_fake(_packed_gradient)


class _SwigluMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
        kept, h = _mlp_up(x, up_weight)
        ctx.save_for_backward(x, up_weight, down_weight, kept, h)
        return h @ down_weight.T

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, up_weight, down_weight, kept, h = ctx.saved_tensors
        x_wanted, up_wanted, down_wanted = ctx.needs_input_grad
        d_packed = _mlp_down_backward(d_y, down_weight, kept)
        return (
            d_packed @ up_weight if x_wanted else None,
            d_packed.T @ x if up_wanted else None,
            d_y.T @ h if down_wanted else None,
        )


def swiglu_mlp(x: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    operands = [
        each.to(contract.autocast_dtype(each)) for each in (as_rows(x), up_weight, down_weight)
    ]
    return _SwigluMlp.apply(*operands).view(x.shape)
