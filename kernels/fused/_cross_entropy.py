"""Log-softmax and negative log-likelihood in one pass over the logits.

Forward    loss = lse - (1 - ε)·logit[target] - ε·mean(logits) + z·lse²,  lse = log Σ exp(logits)
Backward   dlogits = dloss·(softmax(logits)·(1 + 2z·lse) - (1 - ε)·onehot(target) - ε/classes)

It reads the logits once forward; backward it reads them again and writes their gradient.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import contract
from ..tokens import reduce_losses
from ._device_functions import INF, block_offsets, exp, load, online_softmax_update, store, upcast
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

BLOCK_SIZE, NUM_WARPS = 2048, 4


@triton.jit
def mask_losses(
    losses: tl.tensor, label: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor
) -> tl.tensor:
    """0 for an ignored target, and NaN for one out of range."""
    losses = tl.where((label >= 0) & (label < classes), losses, float("nan"))
    return tl.where(label == ignore_index, 0.0, losses)


@triton.jit
def has_gradient(label: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    return (label >= 0) & (label < classes) & (label != ignore_index)


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def cross_entropy_forward_kernel(
    logits: tl.tuple,
    target: tl.tensor,
    losses: tl.tensor,  # out
    stats: tl.tensor,  # out: [rows, 2], the maximum and the log of the shifted sum
    rows: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,  # classes and any padding after them, which lets loads be vectorised
    ignore_index: tl.tensor,
    SMOOTHING: tl.constexpr,
    Z_LOSS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = block_offsets(tl.program_id(0), BLOCK_M)
    row_max = tl.full((BLOCK_M,), -INF, ACC_DTYPE)
    row_sum, logit_sum = tl.full((BLOCK_M,), 0, ACC_DTYPE), tl.full((BLOCK_M,), 0, ACC_DTYPE)
    for block in range((classes + BLOCK_N - 1) // BLOCK_N):
        column = block_offsets(block, BLOCK_N)
        scores = load(logits, row, column, (row < rows)[:, None] & (column < width), ACC_DTYPE)
        is_class = (column < classes)[None, :]
        row_max, row_sum = online_softmax_update(row_max, row_sum, tl.where(is_class, scores, -INF))
        if SMOOTHING > 0:
            logit_sum += tl.sum(tl.where(is_class, scores, 0.0), axis=1)

    label = tl.load(target + row, row < rows, other=-1)
    pointer = logits[0] + row * logits[1] + label.to(tl.int64) * logits[2]
    target_logit = upcast(tl.load(pointer, (label >= 0) & (label < classes), other=0.0), ACC_DTYPE)
    log_sum = tl.log(row_sum)
    loss = row_max - target_logit + log_sum
    if SMOOTHING > 0:
        loss += SMOOTHING * (target_logit - logit_sum / classes)
    if Z_LOSS > 0:
        loss += Z_LOSS * (row_max + log_sum) * (row_max + log_sum)
    tl.store(losses + row, mask_losses(loss, label, classes, ignore_index), row < rows)
    tl.store(stats + 2 * row, row_max, row < rows)
    tl.store(stats + 2 * row + 1, log_sum, row < rows)


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def cross_entropy_backward_kernel(
    logits: tl.tuple,
    target: tl.tensor,
    stats: tl.tensor,
    d_losses: tl.tuple,
    d_logits: tl.tuple,  # out; may be the logits themselves
    rows: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    ignore_index: tl.tensor,
    SMOOTHING: tl.constexpr,
    Z_LOSS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks = (width + BLOCK_N - 1) // BLOCK_N
    row = block_offsets(tl.program_id(0) // blocks, BLOCK_M)
    column = block_offsets(tl.program_id(0) % blocks, BLOCK_N)
    mask = (row < rows)[:, None] & (column < width)[None, :]
    label = tl.load(target + row, row < rows, other=-1)[:, None]
    row_max = tl.load(stats + 2 * row, row < rows, other=0.0)[:, None]
    log_sum = tl.load(stats + 2 * row + 1, row < rows, other=0.0)[:, None]
    grad_out = tl.load(d_losses[0] + row * d_losses[1], row < rows, other=0.0)[:, None]

    gradient = exp(load(logits, row, column, mask, ACC_DTYPE) - row_max - log_sum)
    if Z_LOSS > 0:
        gradient *= 1 + 2 * Z_LOSS * (row_max + log_sum)
    gradient -= (column[None, :] == label).to(ACC_DTYPE) * (1 - SMOOTHING)
    if SMOOTHING > 0:
        gradient -= SMOOTHING / tl.cast(classes, ACC_DTYPE)
    valid = has_gradient(label, classes, ignore_index) & (column < classes)[None, :]
    store(d_logits, row, column, mask, tl.where(valid, gradient * grad_out, 0.0))


class CrossEntropyLauncher:
    """Launches both kernels on logits `[rows, width]`. Columns past `classes` are padding."""

    def __init__(
        self,
        logits: Tensor,
        target: Tensor,
        classes: int,
        ignore_index: int,
        smoothing: float,
        z_loss: float,
    ) -> None:
        rows, width = logits.shape
        block_n = next_power_of_2(width, 16, BLOCK_SIZE)
        block_m = rows_per_block(BLOCK_SIZE, block_n)
        self.device = logits.device
        self.row_blocks, self.column_blocks = cdiv(rows, block_m), cdiv(width, block_n)
        self.shared = {
            "logits": strided(logits),
            "target": target.contiguous(),
            "rows": rows,
            "classes": classes,
            "width": width,
            "ignore_index": ignore_index,
            "SMOOTHING": smoothing,
            "Z_LOSS": z_loss,
            "ACC_DTYPE": acc_dtype_of(logits.dtype),
            "BLOCK_M": block_m,
            "BLOCK_N": block_n,
            "num_warps": NUM_WARPS,
        }

    def forward(self, losses: Tensor, stats: Tensor) -> None:
        outputs = {"losses": losses, "stats": stats}
        launch(cross_entropy_forward_kernel, self.row_blocks, self.device, **outputs, **self.shared)

    def backward(self, stats: Tensor, d_losses: Tensor, d_logits: Tensor) -> None:
        launch(
            cross_entropy_backward_kernel,
            self.row_blocks * self.column_blocks,
            self.device,
            stats=stats,
            d_losses=strided(d_losses),
            d_logits=strided(d_logits),
            **self.shared,
        )


def _outputs(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, acc_dtype = logits.shape[0], contract.accumulator(logits.dtype)
    return logits.new_empty(rows, dtype=acc_dtype), logits.new_empty((rows, 2), dtype=acc_dtype)


def _gradient(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


@custom_op
def _cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, z_loss: float
) -> tuple[Tensor, Tensor]:
    losses, stats = _outputs(logits)
    loss = CrossEntropyLauncher(logits, target, logits.shape[1], ignore_index, smoothing, z_loss)
    loss.forward(losses, stats)
    return losses, stats


@custom_op
def _cross_entropy_backward(
    logits: Tensor,
    target: Tensor,
    stats: Tensor,
    d_losses: Tensor,
    ignore_index: int,
    smoothing: float,
    z_loss: float,
) -> Tensor:
    d_logits = _gradient(logits)
    loss = CrossEntropyLauncher(logits, target, logits.shape[1], ignore_index, smoothing, z_loss)
    loss.backward(stats, d_losses, d_logits)
    return d_logits


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, *ctx.options = inputs
    _, stats = output
    ctx.save_for_backward(logits, target, stats)
    ctx.mark_non_differentiable(stats)


def _backward(ctx: Any, d_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    d_logits = _cross_entropy_backward(*ctx.saved_tensors, d_losses, *ctx.options)
    return d_logits, None, None, None, None


_cross_entropy.register_fake(_outputs)
_cross_entropy_backward.register_fake(_gradient)
_cross_entropy.register_autograd(_backward, setup_context=_setup_context)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """The fp32 loss of `logits` `[..., classes]`. See `eager.cross_entropy`."""
    contract.check_cross_entropy(logits, target, reduction, label_smoothing, z_loss)
    options = (ignore_index, label_smoothing, z_loss)
    losses, _ = _cross_entropy(as_rows(logits), target.reshape(-1), *options)
    return reduce_losses(losses.view(target.shape), target, ignore_index, reduction)
