"""The SwiGLU MLP as one op.

Forward    [gate | up] = x·Uᵀ,  h = silu(gate)·up,  y = h·Dᵀ
Backward   dh = dy·D,  dpacked = [dh·up·silu'(gate) | dh·silu(gate)],  dx = dpacked·U,
           dU = dpackedᵀ·x,  dD = dyᵀ·h

On Hopper, in 16 bits, SwiGLU runs in the epilogues of the matmuls that make `gate`, `up` and `dh`,
and none of the three is stored. The forward pass saves the two factors of `dh` instead. That
leaves the backward epilogue two products: 0.30 ms at 32768×768×2048 on an H100, against 0.37 when
it recomputes `h` and the factors, and 0.41 for cuBLAS and a separate kernel.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import contract
from ._device_functions import dot, downcast, silu_and_grad, split_columns, upcast
from ._few_rows import MAX_ROWS, few_rows
from ._launch import as_rows, cdiv, custom_op, is_hopper, launch, num_sms, refuse_second_derivative
from ._matmul import tma_aligned
from ._swiglu import run_swiglu


class Tile(NamedTuple):
    block_m: int
    block_n: int
    num_stages: int


# Two programs fit on an SM, so that one's epilogue overlaps the other's main loop.
TILE = Tile(128, 128, 3)
BLOCK_K, NUM_WARPS, PROGRAMS_PER_SM = 64, 4, 2
# Decoding has few rows, and needs narrow tiles to spread the weight's loads over the GPU.
SMALL_TILE = Tile(64, 64, 8)
# Tiles go down bands of this many rows, so that those in flight find their weights in L2.
BAND = 8
SUBTILES = 2  # epilogue subtiling, which saves shared memory


@triton.jit(do_not_specialize=["rows"])
def mlp_up_kernel(
    x: tl.tensor_descriptor,  # [rows, width]
    weight: tl.tensor_descriptor,  # [2, hidden, width]
    gate_factor: tl.tensor_descriptor,  # out, like the two below: [rows, hidden]
    up_factor: tl.tensor_descriptor,
    h: tl.tensor_descriptor,
    rows: tl.tensor,
    hidden: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,  # of `gate` and `up` together
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
    SUBTILES: tl.constexpr,
) -> None:
    HALF_N: tl.constexpr = BLOCK_N // 2
    tiles_m, tiles_n = (rows + BLOCK_M - 1) // BLOCK_M, (hidden + HALF_N - 1) // HALF_N
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        tile_m, tile_n = tl.swizzle2d(0, tile, tiles_m, tiles_n, BAND)
        off_m, off_n = tile_m * BLOCK_M, tile_n * HALF_N
        packed = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
        for block in range((width + BLOCK_K - 1) // BLOCK_K):
            w = weight.load([0, off_n, block * BLOCK_K]).reshape(BLOCK_N, BLOCK_K)
            packed = dot(x.load([off_m, block * BLOCK_K]), w.T, packed)
        subtiles = split_columns(packed, 2 * SUBTILES)
        for i in tl.static_range(SUBTILES):
            offsets = [off_m, off_n + i * (HALF_N // SUBTILES)]
            up = subtiles[SUBTILES + i]
            silu, silu_grad = silu_and_grad(subtiles[i])
            gate_factor.store(offsets, downcast(silu_grad * up, h.dtype))
            up_factor.store(offsets, downcast(silu, h.dtype))
            h.store(offsets, downcast(silu * up, h.dtype))


@triton.jit(do_not_specialize=["rows"])
def mlp_down_backward_kernel(
    d_y: tl.tensor_descriptor,  # [rows, width]
    weight: tl.tensor_descriptor,  # [width, hidden]
    gate_factor: tl.tensor_descriptor,  # [rows, hidden], like the three below
    up_factor: tl.tensor_descriptor,
    d_gate: tl.tensor_descriptor,  # out, like d_up
    d_up: tl.tensor_descriptor,
    rows: tl.tensor,
    hidden: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
    SUBTILES: tl.constexpr,
) -> None:
    tiles_m, tiles_n = (rows + BLOCK_M - 1) // BLOCK_M, (hidden + BLOCK_N - 1) // BLOCK_N
    for tile in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
        tile_m, tile_n = tl.swizzle2d(0, tile, tiles_m, tiles_n, BAND)
        off_m, off_n = tile_m * BLOCK_M, tile_n * BLOCK_N
        d_h = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
        for block in range((width + BLOCK_K - 1) // BLOCK_K):
            off_k = block * BLOCK_K
            d_h = dot(d_y.load([off_m, off_k]), weight.load([off_k, off_n]), d_h)
        subtiles = split_columns(d_h, SUBTILES)
        for i in tl.static_range(SUBTILES):
            offsets = [off_m, off_n + i * (BLOCK_N // SUBTILES)]
            for_gate, for_up = gate_factor.load(offsets), up_factor.load(offsets)
            d_up.store(offsets, downcast(subtiles[i] * upcast(for_up, tl.float32), d_up.dtype))
            d_gate.store(offsets, downcast(subtiles[i] * upcast(for_gate, tl.float32), d_up.dtype))


def _in_epilogue(saved: Tensor, width: int) -> bool:
    aligned = width % 8 == 0 and saved.shape[1] % 16 == 0
    is_empty = saved.numel() == 0 or width == 0
    return saved.itemsize == 2 and aligned and not is_empty and is_hopper(saved.device)


def _run(
    kernel: Any,
    tile: Tile,
    columns: int,
    x: Tensor,
    hidden: int,
    operands: dict[str, TensorDescriptor],
    **epilogue: Tensor,
) -> None:
    """Launch a matmul of `x`. A tile covers `columns` of each `epilogue`, `[rows, hidden]`."""
    rows, width = x.shape
    subtile = [tile.block_m, columns // SUBTILES]
    tiles = cdiv(rows, tile.block_m) * cdiv(hidden, columns)
    launch(
        kernel,
        min(tiles, PROGRAMS_PER_SM * num_sms(x.device)),
        x.device,
        **operands,
        **{name: TensorDescriptor.from_tensor(each, subtile) for name, each in epilogue.items()},
        rows=rows,
        hidden=hidden,
        width=width,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=BLOCK_K,
        BAND=BAND,
        SUBTILES=SUBTILES,
        num_warps=NUM_WARPS,
        num_stages=tile.num_stages,
    )


def _up_outputs(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], weight.shape[0]), x.new_empty(x.shape[0], weight.shape[0] // 2)


@custom_op
def _mlp_up(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The tensor saved for backward (the two factors, or else `[gate | up]`), and `h`."""
    saved, h = _up_outputs(x, weight)
    hidden = h.shape[1]
    if not _in_epilogue(saved, x.shape[1]):
        run_swiglu(torch.mm(x, weight.T, out=saved), y=h)
        return saved, h
    tile = SMALL_TILE if len(x) <= SMALL_TILE.block_m else TILE
    columns = tile.block_n // 2  # a tile holds as many of `gate` as of `up`
    halves = tma_aligned(weight).unflatten(0, (2, hidden))
    operands = {
        "x": TensorDescriptor.from_tensor(tma_aligned(x), [tile.block_m, BLOCK_K]),
        "weight": TensorDescriptor.from_tensor(halves, [2, columns, BLOCK_K]),
    }
    gate_factor, up_factor = saved.chunk(2, dim=1)
    outputs = {"gate_factor": gate_factor, "up_factor": up_factor, "h": h}
    _run(mlp_up_kernel, tile, columns, x, hidden, operands, **outputs)
    return saved, h


def _packed_gradient(d_y: Tensor, weight: Tensor, saved: Tensor) -> Tensor:
    return saved.new_empty(saved.shape)


@custom_op
def _mlp_down_backward(d_y: Tensor, weight: Tensor, saved: Tensor) -> Tensor:
    d_packed, hidden = _packed_gradient(d_y, weight, saved), weight.shape[1]
    if not _in_epilogue(saved, d_y.shape[1]):
        run_swiglu(saved, d_y=d_y @ weight, d_packed=d_packed)
        return d_packed
    operands = {
        "d_y": TensorDescriptor.from_tensor(tma_aligned(d_y), [TILE.block_m, BLOCK_K]),
        "weight": TensorDescriptor.from_tensor(tma_aligned(weight), [BLOCK_K, TILE.block_n]),
    }
    _run(
        mlp_down_backward_kernel,
        TILE,
        TILE.block_n,
        d_y,
        hidden,
        operands,
        gate_factor=saved[:, :hidden],
        up_factor=saved[:, hidden:],
        d_gate=d_packed[:, :hidden],
        d_up=d_packed[:, hidden:],
    )
    return d_packed


_mlp_up.register_fake(_up_outputs)
_mlp_down_backward.register_fake(_packed_gradient)


class _SwigluMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
        saved, h = _mlp_up(x, up_weight)
        ctx.save_for_backward(x, up_weight, down_weight, saved, h)
        return h @ down_weight.T

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, up_weight, down_weight, saved, h = ctx.saved_tensors
        x_needs_grad, up_needs_grad, down_needs_grad = ctx.needs_input_grad
        d_packed = _mlp_down_backward(d_y, down_weight, saved)
        return (
            d_packed @ up_weight if x_needs_grad else None,
            d_packed.T @ x if up_needs_grad else None,
            d_y.T @ h if down_needs_grad else None,
        )


def swiglu_mlp(x: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    rows, up_weight, down_weight = (
        each.to(contract.autocast_dtype(each)) for each in (as_rows(x), up_weight, down_weight)
    )
    if not torch.is_grad_enabled() and len(rows) <= MAX_ROWS:
        h = few_rows(rows, up_weight, swiglu=True)
        return few_rows(h, down_weight, swiglu=False).view(x.shape)
    return _SwigluMlp.apply(rows, up_weight, down_weight).view(x.shape)
