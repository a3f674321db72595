"""The RMS norms: of the residual stream, of the embedding, and of queries and keys."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import contract
from ..tokens import QK_EPS, rope_table


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(summed)·weight, summed)`, where `summed = x + residual`.

    `summed` has the promoted dtype; the first result has autocast's, else that of `x`.
    """
    contract.check_add_rms_norm(x, residual, weight, eps)
    summed = x if residual is None else x + residual
    dtype = torch.promote_types(summed.dtype, contract.autocast_dtype(weight))
    with torch.autocast(x.device.type, enabled=False):  # autocast would upcast a 16-bit sum
        # On CUDA, torch 2.11 garbles a dynamic shape here; `index` makes it static.
        shape = [operator.index(size) for size in weight.shape]
        normed = F.rms_norm(summed.to(dtype), shape, weight.to(dtype), eps)
    return normed.to(contract.autocast_dtype(x)), summed


def embed(
    ids: Tensor, weight: Tensor, classes: Tensor | None, eps: float | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The rows `ids` of `weight` in `dtype`, given `eps` after an RMS norm with no gain.

    The second result is for a tied head: the rows `classes`, which are distinct, or else all.
    """
    x = F.embedding(ids, weight)
    if eps is not None:
        x = F.rms_norm(x, x.shape[-1:], eps=eps)
    return x.to(dtype), weight if classes is None else weight.index_select(0, classes)


def qk_norm(
    packed: Tensor,
    key_shift: Tensor,
    resets: Tensor,
    rope: bool,
    position: Tensor | None = None,
    last_key: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`q`, `k` and `v` out of `packed` `[B, T, 3, heads, dim]`, ready for attention.

    Each key takes in a share `key_shift` of the one before it in its document. Then `q` and `k`
    get an RMS norm and, with `rope`, a rotation. RoPE is relative, so the index in the sequence
    serves every document. Decoding gives the `position` `[B, T]`, and the `last_key` before these.
    """
    q, k, v = packed.unbind(2)
    q, k = (x.to(contract.accumulator(packed.dtype)) for x in (q, k))
    first = torch.zeros_like(k[:, :1]) if last_key is None else last_key[:, None].to(k.dtype)
    before = torch.where(resets[..., None, None], 0, torch.cat([first, k[:, :-1]], dim=1))
    k = k + key_shift.view(k.shape[2:]) * (before - k)
    q, k = (x * (x.square().mean(3, keepdim=True) + QK_EPS).rsqrt() for x in (q, k))
    if rope:
        position = torch.arange(q.shape[1], device=q.device) if position is None else position
        cos, sin = rope_table(position, q)[..., None, None, :].chunk(2, dim=-1)
        q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
    return q.to(v.dtype), k.to(v.dtype), v


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, which pairs each channel of the first half with one of the second."""
    halves = x.unflatten(3, (2, -1))
    return (halves * cos + halves.flip(3) * torch.cat([-sin, sin], -2)).flatten(3)
