"""Softmax and log-softmax, with masks."""

import math

import torch
from torch import Tensor

from .. import contract


def softmax(
    x: Tensor,
    dim: int = -1,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Softmax along `dim`. Masked elements and fully masked rows give 0 and no gradient.

    `mask` broadcasts to `x`: floats are added, booleans mark what is kept. `causal` acts on the
    last two axes `[Q, K]` and keeps key `j` for query `i` when `j <= i + K - Q`.
    """
    return _softmax(x, dim, mask, causal, dtype, log=False)


def log_softmax(
    x: Tensor,
    dim: int = -1,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The logarithm of `softmax`. Masked elements give `-inf` and no gradient."""
    return _softmax(x, dim, mask, causal, dtype, log=True)


def _softmax(
    x: Tensor, dim: int, mask: Tensor | None, causal: bool, dtype: torch.dtype | None, log: bool
) -> Tensor:
    contract.check_softmax(x, dim, mask, causal, dtype)
    dtype = dtype or x.dtype
    keep = mask
    if mask is not None and mask.is_floating_point():
        x, keep = x.to(contract.accumulator(x.dtype)) + mask, mask != -math.inf
    if causal:
        queries, keys = x.shape[-2:]
        past = torch.ones(queries, keys, dtype=torch.bool, device=x.device).tril(keys - queries)
        keep = past if keep is None else keep & past

    normalise = torch.log_softmax if log else torch.softmax
    acc_dtype = torch.promote_types(x.dtype, dtype)
    if keep is None:
        return normalise(x, dim, dtype=acc_dtype).to(dtype)
    # A fully masked row is NaN between the two `where`s, which keep it out of both passes.
    y = normalise(torch.where(keep, x, -math.inf), dim, dtype=acc_dtype).to(dtype)
    return torch.where(keep, y, -math.inf if log else 0.0)
