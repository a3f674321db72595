"""A token's cross-entropy `ce`, joined to the log-weight `other` of a second way to predict it.

    loss = -logaddexp(-ce, other),  share = dloss/dce = sigmoid(-ce - other),  dother = share - 1

The share multiplies a whole row of the logits' gradient, so it needs no pass over the logits.
Both forms take `ce` as 0 for an ignored target, and then give 0 for the loss and for dother.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._device_functions import INF, exp

Mixture = tuple[Tensor, Tensor]  # `other` and the buffer for dother, [rows] each and contiguous


def mixture_of(other: Tensor | None, d_other: Tensor, chunk: slice) -> Mixture | None:
    return None if other is None else (other[chunk], d_other[chunk])


def mix_in_place(losses: Tensor, mixture: Mixture, is_ignored: Tensor) -> Tensor:
    """Turns cross-entropies into the mixture's `losses`, fills `d_other`, and returns the share."""
    other, d_other = mixture
    other = other.masked_fill(is_ignored, -math.inf)
    log_odds = losses + other
    torch.neg(log_odds.sigmoid(), out=d_other)
    torch.neg(torch.logaddexp(-losses, other), out=losses)
    return torch.sigmoid(-log_odds)


@triton.jit
def mix(
    ce: tl.tensor, mixture: tl.tuple, row: tl.tensor, rows: tl.tensor, is_ignored: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Stores dother, and returns the loss and the share."""
    others, d_others = mixture
    other = tl.load(others + row, (row < rows) & ~is_ignored, other=-INF)
    log_odds = ce + other
    ratio = exp(-tl.abs(log_odds))
    larger = 1 / (1 + ratio)
    smaller = ratio * larger
    tl.store(d_others + row, -tl.where(log_odds > 0, larger, smaller), row < rows)
    return tl.minimum(ce, -other) - tl.log(1 + ratio), tl.where(log_odds > 0, smaller, larger)
