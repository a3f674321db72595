"""The copy pointer's scores, and the norm of its queries and keys."""

import math

import torch
from torch import Tensor

from .. import contract
from ..tokens import QK_EPS, SHORTEST_PERIOD, document_bounds, score_scale


def pointer_logsumexp(
    q: Tensor,
    k: Tensor,
    tokens: Tensor,
    targets: Tensor,
    *,
    resets: Tensor | None = None,
    reach: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The copy pointer's two log-sum-exps of `q[t]·k[j]/√dim`, from `[B, T, dim]` to `[B, T]`.

    The first is over the `j < t` of `t`'s document with `t - j <= reach`. The second is over those
    of them where `tokens[j + 1] == targets[t]`, compared as int32. An empty set gives `-inf` and no
    gradient. Documents start where `resets` is true. The results are fp32, or fp64 for fp64 input.
    """
    contract.check_pointer_logsumexp(q, k, tokens, targets, resets, reach)
    q, k = q.to(contract.autocast_dtype(q)), k.to(contract.autocast_dtype(k))
    with torch.autocast(q.device.type, enabled=False):  # 16 bits would round the scores
        dtype = contract.accumulator(q.dtype)
        scores = q.to(dtype) @ k.to(dtype).mT * score_scale(q.shape[2])

    doc_start, _ = document_bounds(resets, q)
    key = torch.arange(q.shape[1], device=q.device)
    query = key[:, None]
    visible = (key >= doc_start[:, :, None]) & (key < query)
    if reach is not None:
        visible = visible & (query - key <= min(reach, q.shape[1]))
    next_tokens = tokens.int().roll(-1, dims=1)  # no query sees the last key, whose token wraps
    matches = next_tokens[:, None, :] == targets.int()[:, :, None]
    return _logsumexp(scores, visible), _logsumexp(scores, visible & matches)


def _logsumexp(scores: Tensor, keep: Tensor) -> Tensor:
    """Over the last axis, where `keep` is true. An empty set sums zeros, so that no NaN arises."""
    is_empty = ~keep.any(-1)
    left_out = torch.where(is_empty, 0.0, -math.inf)[..., None]
    return torch.where(keep, scores, left_out).logsumexp(-1).masked_fill(is_empty, -math.inf)


def pointer_norm(
    packed: Tensor,
    log_scale: Tensor,
    gate_bias: Tensor,
    dim: int,
    pairs: int,
    first: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The copy pointer's `q`, `k` and gate, out of `packed` `[B, T, 3·dim + 1 + padding]`.

    That holds `q`, `a`, `b` and the gate, and `k[t] = a[t] + b[t + 1]`. No query sees the last key,
    whose `b` wraps. `q` and `k` get an RMS norm, and `q` the factor `exp(log_scale)`. The gate gets
    its bias, and is fp32, or fp64 for fp64 input. `log_scale` and `gate_bias` have the shape `[1]`.

    RoPE turns the first `pairs` pairs of neighbouring channels, each with twice the period of the
    one before. Whole periods keep it exact at any position. Positions count from `first` `[B]`.
    """
    wide = packed.to(contract.accumulator(packed.dtype))
    q, a, b, rest = wide.split([dim, dim, dim, packed.shape[2] - 3 * dim], dim=2)
    k = a + b.roll(-1, dims=1)
    q, k = (x * (x.square().mean(-1, keepdim=True) + QK_EPS).rsqrt() for x in (q, k))
    time = torch.arange(packed.shape[1], device=packed.device)
    position = time if first is None else first[:, None] + time
    periods = SHORTEST_PERIOD * 2 ** torch.arange(pairs, device=packed.device)
    angles = (position[..., None] % periods).to(wide.dtype) * math.tau / periods
    q, k = _with_turned_pairs(q, angles), _with_turned_pairs(k, angles)
    q = q * log_scale.to(wide.dtype).exp()
    return q.to(packed.dtype), k.to(packed.dtype), rest[..., 0] + gate_bias.to(wide.dtype)


def _with_turned_pairs(x: Tensor, angles: Tensor) -> Tensor:
    stop = 2 * angles.shape[-1]
    even, odd, cos, sin = x[..., 0:stop:2], x[..., 1:stop:2], angles.cos(), angles.sin()
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return torch.cat([turned.flatten(2), x[..., stop:]], dim=2)
