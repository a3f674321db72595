"""The summed loss with its three matmuls in fp8. `fused/_linear_cross_entropy.py` has the method.

On Hopper, the logits' gradient G comes from `logits.py`, short of a scale for each row, which
multiplies the small operand of dW and the result dx. Elsewhere G lies within ±1 before its cast.

An fp8 matmul cannot add to its output. So the chunks leave their parts of dW side by side in bf16,
whose rounding is small beside that of G, and the backward pass sums them as it scales them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...fp8 import E4M3, E5M2, Operand, cropped, matmul, padded
from .._cross_entropy import CrossEntropyLauncher
from .._device_functions import block_offsets, downcast, upcast
from .._launch import (
    INTERPRETED,
    as_rows,
    cdiv,
    custom_op,
    is_hopper,
    launch,
    mutating_op,
    refuse_second_derivative,
)
from .._linear_cross_entropy import chunk_rows, scale_rows
from .cast import fp8_cast
from .logits import logits_gradient

IGNORED, GRADIENT_SCALE = -100, 2.0**15
PARTS = 4  # of dW; further chunks are added to these
BLOCK_SIZE = 2**15 if INTERPRETED else 2048


@triton.jit
def sum_parts_kernel(
    parts: tl.tensor,  # [PARTS, size]
    scale: tl.tensor,
    total: tl.tensor,  # out: [size]
    size: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets, acc = block_offsets(tl.program_id(0), BLOCK), tl.zeros((BLOCK,), tl.float32)
    for _ in tl.static_range(PARTS):
        acc += upcast(tl.load(parts + offsets, offsets < size), tl.float32)
        parts += size
    scaled = downcast(acc * tl.load(scale), total.dtype.element_ty)
    tl.store(total + offsets, scaled, offsets < size)


def _total(parts: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return parts.new_empty(parts.shape[1:], dtype=dtype)


@custom_op
def _sum_parts(parts: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    total = _total(parts, scale, dtype)
    launch(
        sum_parts_kernel,
        cdiv(total.numel(), BLOCK_SIZE),
        parts.device,
        parts=parts,
        scale=scale,
        total=total,
        size=total.numel(),
        PARTS=len(parts),
        BLOCK=BLOCK_SIZE,
    )
    return total


_sum_parts.register_fake(_total)


def _portable_gradient(
    x: Tensor, x_unit: Tensor, weight: Operand, target: Tensor, classes: int, losses: Tensor
) -> Operand:
    """Also fills `losses`."""
    g = matmul(x, x_unit, weight.rows, weight.unit, torch.bfloat16, fast=True)[: len(target)]
    loss = CrossEntropyLauncher(g, target, classes, IGNORED, 0.0, 0.0)
    loss.forward(losses, stats := losses.new_empty(len(target), 2))
    loss.backward(stats, torch.ones_like(losses), g)
    return fp8_cast(g, E5M2, losses.new_full((2,), GRADIENT_SCALE))


def _outputs(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    losses, row_scale = (x.new_empty(len(x), dtype=torch.float32) for _ in range(2))
    d_x, d_weight = (
        x.new_empty(shape, dtype=torch.bfloat16)
        for shape in ([*map(padded, x.shape)], [PARTS, *map(padded, weight.shape)])
    )
    return losses, row_scale, d_x, d_weight


@mutating_op("x_site", "weight_site")
def _fp8_loss(
    x: Tensor, weight: Tensor, target: Tensor, x_site: Tensor, weight_site: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The losses; a scale per row, and dx still to be multiplied by it; dW's parts. Both padded."""
    losses, row_scale, d_x, d_weight = _outputs(x, weight)
    w8, target, classes = fp8_cast(weight, E4M3, weight_site), target.contiguous(), len(weight)
    x8, x_unit = fp8_cast(x, E4M3, x_site)[::2]  # frees the transposed copy at once
    unit, in_epilogue = x_unit * w8.unit, is_hopper(x.device)
    size = chunk_rows(len(x), len(w8.rows) * (2 if in_epilogue else 4))
    chunks = [slice(first, first + size) for first in range(0, len(x), size)]
    d_weight[len(chunks) :].zero_()
    for number, chunk in enumerate(chunks):
        outputs = losses[chunk], row_scale[chunk]
        if in_epilogue:
            g = logits_gradient(x8[chunk], w8.rows, unit, target[chunk], classes, IGNORED, *outputs)
        else:
            g = _portable_gradient(x8[chunk], x_unit, w8, target[chunk], classes, losses[chunk])
            row_scale[chunk] = 1
        matmul(g.rows, g.unit, w8.columns, w8.unit, torch.bfloat16, out=d_x[chunk])
        scaled = fp8_cast(x[chunk], E4M3, x_site, row_scale[chunk])
        operands = g.columns, g.unit, scaled.columns, scaled.unit, torch.bfloat16
        del g  # its rows make room for a further part
        if number < PARTS:
            matmul(*operands, out=d_weight[number])
        else:
            d_weight[number % PARTS] += matmul(*operands)
        del operands
    return losses, row_scale, d_x, d_weight


_fp8_loss.register_fake(_outputs)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, target: Tensor, *sites: Tensor) -> Tensor:
        losses, *gradients = _fp8_loss(x, weight, target, *sites)
        ctx.save_for_backward(*gradients)
        ctx.shapes, ctx.dtypes = (x.shape, weight.shape), (x.dtype, weight.dtype)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (row_scale, d_x, d_weight), shapes, dtypes = ctx.saved_tensors, ctx.shapes, ctx.dtypes
        d_x = scale_rows(cropped(d_x, shapes[0]), row_scale * d_total, dtypes[0])
        return d_x, cropped(_sum_parts(d_weight, d_total, dtypes[1]), shapes[1]), None, None, None


def fp8_loss(x: Tensor, weight: Tensor, target: Tensor, sites: Sequence[Tensor]) -> Tensor:
    return _SummedLoss.apply(as_rows(x), weight, target.reshape(-1), sites[0], sites[1])
