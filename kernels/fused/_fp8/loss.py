"""The summed loss with its three matmuls in fp8. `fused/_linear_cross_entropy.py` has the method.

The epilogue's unnormalised P has too wide a range for fp8, so it is stored in bf16, and the cast
that follows divides each row by its sum. The logits' gradient then lies within ±1, and its scale
is a constant.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._fp8 import E4M3, E5M2, Operand, cropped, matmul
from .._cross_entropy import CrossEntropyLauncher
from .._launch import as_rows, is_hopper, mutating_op, refuse_second_derivative
from .._linear_cross_entropy import chunk_rows, scale_rows
from .._loss_epilogue import exp_logits
from .cast import fp8_cast

IGNORED, GRADIENT_SCALE = -100, 2.0**15


def _logits_gradient(
    x: Operand, weight: Operand, target: Tensor, classes: int, losses: Tensor
) -> Operand:
    """Also fills `losses`."""
    rows, ones, row_scale = x.rows[: len(target)], torch.ones_like(losses), None
    if is_hopper(rows.device):
        g = rows.new_empty(len(rows), len(weight.rows), dtype=torch.bfloat16)
        row_scale = torch.empty_like(losses)
        outputs = {"p": g, "losses": losses, "row_scale": row_scale, "unit": x.unit * weight.unit}
        exp_logits(rows, weight.rows, target, ones, classes, IGNORED, **outputs)
    else:
        g = matmul(x.rows, x.unit, weight.rows, weight.unit, torch.bfloat16, fast=True)[: len(rows)]
        loss = CrossEntropyLauncher(g, target, classes, IGNORED, 0.0, 0.0)
        loss.forward(losses, stats := losses.new_empty(len(rows), 2))
        loss.backward(stats, ones, g)
    return fp8_cast(g, E5M2, losses.new_full((2,), GRADIENT_SCALE), row_scale)


def _outputs(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    shapes = x.shape[:1], x.shape, weight.shape
    losses, d_x, d_weight = (x.new_empty(shape, dtype=torch.float32) for shape in shapes)
    return losses, d_x, d_weight


@mutating_op("x_site", "weight_site")
def _fp8_loss(
    x: Tensor, weight: Tensor, target: Tensor, x_site: Tensor, weight_site: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, and the gradients of their sum."""
    (losses, d_x, _), d_weight = _outputs(x, weight[:0]), None
    w8, target = fp8_cast(weight, E4M3, weight_site), target.contiguous()
    size = chunk_rows(len(x), 4 * len(w8.rows))  # P in bf16, and its two casts
    for chunk in (slice(first, first + size) for first in range(0, len(x), size)):
        x8 = fp8_cast(x[chunk], E4M3, x_site)
        g = _logits_gradient(x8, w8, target[chunk], len(weight), losses[chunk])
        by_x = matmul(g.rows, g.unit, w8.columns, w8.unit, torch.float32)
        d_x[chunk] = cropped(by_x, d_x[chunk].shape)
        by_weight = matmul(g.columns, g.unit, x8.columns, x8.unit, torch.float32)
        d_weight = by_weight if d_weight is None else d_weight.add_(by_weight)
        del g, by_weight  # before the next chunk's are made
    assert d_weight is not None
    return losses, d_x, cropped(d_weight, weight.shape)


_fp8_loss.register_fake(_outputs)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, target: Tensor, *sites: Tensor) -> Tensor:
        losses, d_x, d_weight = _fp8_loss(x, weight, target, *sites)
        ctx.save_for_backward(d_x, d_weight)
        ctx.dtypes = x.dtype, weight.dtype
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (d_x, d_weight), dtypes = ctx.saved_tensors, ctx.dtypes
        d_x = scale_rows(d_x, d_total, dtypes[0])
        return d_x, scale_rows(d_weight, d_total, dtypes[1]), None, None, None


def fp8_loss(x: Tensor, weight: Tensor, target: Tensor, sites: Sequence[Tensor]) -> Tensor:
    return _SummedLoss.apply(as_rows(x), weight, target.reshape(-1), sites[0], sites[1])
