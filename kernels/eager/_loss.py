"""Cross-entropy: of logits, of a linear head, and of its mixture with the copy pointer."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import contract
from ..tokens import CLASS_MULTIPLE, reduce_losses, sum_mixture


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """Log-softmax over the last axis and the negative log-likelihood of `target`, in fp32.

    `z_loss` adds `z_loss·logsumexp²` per token. `mean` is over the tokens not ignored, and 0
    when there are none. A target out of range gives NaN.
    """
    contract.check_cross_entropy(logits, target, reduction, label_smoothing, z_loss)
    losses = _token_losses(logits, target, logits.shape[-1], ignore_index, label_smoothing, z_loss)
    return reduce_losses(losses, target, ignore_index, reduction)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy(x @ weight.T, target)`."""
    contract.check_linear_cross_entropy(x, weight, target, reduction, label_smoothing, z_loss)
    classes, bias = weight.shape[0], None
    if padding := -classes % CLASS_MULTIPLE:  # which the bias hides
        bias = F.pad(weight.new_zeros(classes), (0, padding), value=-math.inf)
        weight = F.pad(weight, (0, 0, 0, padding))
    logits = F.linear(x, weight, bias)
    losses = _token_losses(logits, target, classes, ignore_index, label_smoothing, z_loss)
    return reduce_losses(losses, target, ignore_index, reduction)


def mixture_loss(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    other: Tensor,
    loss: Callable[..., Tensor] = linear_cross_entropy,
) -> Tensor:
    """The sum of `-log(p + exp(other))`, where `p` is the softmax's probability of the target.

    `other` is shaped like `target`, and may be `-inf`. A target of -100 is ignored.
    """
    contract.check_other(other, target)
    return sum_mixture(loss(x, weight, target, reduction="none"), target, other)


def _token_losses(
    logits: Tensor, target: Tensor, classes: int, ignore_index: int, smoothing: float, z_loss: float
) -> Tensor:
    logits = logits.reshape(-1, logits.shape[-1]).to(contract.accumulator(logits.dtype))
    label = target.reshape(-1).long()
    log_probs = torch.log_softmax(logits, dim=-1)
    losses = F.nll_loss(log_probs, label.clamp(0, classes - 1), reduction="none")
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probs[:, :classes].mean(-1)
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(-1).square()
    losses = torch.where((label >= 0) & (label < classes), losses, math.nan)
    return torch.where(label == ignore_index, 0.0, losses).view(target.shape)
