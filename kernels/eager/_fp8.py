"""fp8 in plain PyTorch, with one scale for each tensor, taken from its largest magnitude."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import contract, fp8
from ..fp8 import MULTIPLE, Operand, Written
from ..tokens import sum_mixture
from ._loss import cross_entropy
from ._mlp import swiglu
from ._norms import add_rms_norm, qk_norm
from ._scan import packed_scan


def fp8_cast(x: Tensor, dtype: torch.dtype, site: Tensor) -> Operand:
    largest = torch.finfo(dtype).max
    x = F.pad(x, (0, -x.shape[1] % MULTIPLE, 0, -len(x) % MULTIPLE))
    unit = x.abs().amax().float().clamp(min=1e-12) / largest
    rows = (x.float() / unit).clamp(-largest, largest).to(dtype).contiguous()
    return Operand(rows, rows.T.contiguous(), unit)


def fp8_linear(x: Tensor | Written, weight: Tensor, sites: Sequence[Tensor]) -> Tensor:
    return fp8.linear(x, weight, fp8_cast, sites)


def fp8_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    site: Tensor,
    eps: float = 1e-6,
    norm: Callable[..., tuple[Tensor, Tensor]] = add_rms_norm,
) -> tuple[Tensor, Tensor]:
    """The norm before an fp8 layer. A fused form casts its result, at `site`."""
    return norm(x, residual, weight, eps)


def fp8_recurrence(
    x: Tensor | Written,
    w_in: Tensor,
    gate_bias: Tensor,
    w_out: Tensor,
    resets: Tensor | None,
    activation: str,
    state_shift: Tensor | None,
    sites: Sequence[Tensor],
    scan: Callable[..., tuple[Tensor, Tensor]] = packed_scan,
    linear: Callable[..., Tensor] = fp8_linear,
) -> Tensor:
    """`sites` are three for each linear layer. `scan` is a `packed_scan`."""
    in_sites, out_sites = sites[:3], sites[3:6]
    y, _ = scan(linear(x, w_in, in_sites), gate_bias, None, resets, activation, state_shift)
    return linear(y, w_out, out_sites)


def fp8_qk_norm(
    x: Tensor | Written,
    weight: Tensor,
    key_shift: Tensor,
    resets: Tensor,
    head_dim: int,
    rope: bool,
    sites: Sequence[Tensor],
    norm: Callable[..., tuple[Tensor, Tensor, Tensor]] = qk_norm,
    linear: Callable[..., Tensor] = fp8_linear,
) -> tuple[Tensor, Tensor, Tensor]:
    """`norm` is a `qk_norm`, which is given the projection of `x`."""
    packed = linear(x, weight, sites).unflatten(2, (3, -1, head_dim))
    return norm(packed, key_shift, resets, rope)


def fp8_mlp(
    x: Tensor | Written,
    up_weight: Tensor,
    down_weight: Tensor,
    sites: Sequence[Tensor],
    activation: Callable[[Tensor], Tensor] = swiglu,
    linear: Callable[..., Tensor] = fp8_linear,
) -> Tensor:
    """`sites` are three for each linear layer, and one for what a fused form saves."""
    up_sites, down_sites = sites[:3], sites[3:6]
    hidden = activation(linear(x, up_weight, up_sites))
    return linear(hidden, down_weight, down_sites)


def fp8_loss(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    sites: Sequence[Tensor],
    other: Tensor | None = None,
    loss: Callable[..., Tensor] = cross_entropy,
) -> Tensor:
    """The sum of `linear_cross_entropy` or, with `other`, `mixture_loss`."""
    logits = _logits(x, weight, sites)
    if other is None:
        return loss(logits, target, reduction="sum")
    contract.check_other(other, target)
    return sum_mixture(loss(logits, target, reduction="none"), target, other)


def _logits(x: Tensor, weight: Tensor, sites: Sequence[Tensor]) -> Tensor:
    """With classes of `-inf` for padding, which spares the logits a copy in each pass."""
    padding = -len(weight) % MULTIPLE
    logits = fp8_linear(x, F.pad(weight, (0, 0, 0, padding)), sites)
    if not padding:
        return logits
    return logits + F.pad(logits.new_zeros(len(weight)), (0, padding), value=-math.inf)
