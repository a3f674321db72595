"""What Llama's heads do between their projection and their softmax, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from .contract import accumulator


class Norm(NamedTuple):
    """An RMS norm over the last axis."""

    gain: Tensor | None
    eps: float

    def of(self, x: Tensor) -> Tensor:
        normed = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return normed if self.gain is None else normed * self.gain


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` `[B, T, heads, dim]`, in which each channel of the first half has one of the second."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rope_norm(
    packed: Tensor,
    kv_heads: int,
    table: tuple[Tensor, Tensor],
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`q`, `k` and `v` out of `packed` `[B, T, all their heads, dim]`, ready for attention.

    With gains, `q` and `k` get an RMS norm. Then RoPE turns them by the `table` of cosines and
    sines `[B or 1, T, dim / 2]`, which has no gradient. This is a composite, and not public.
    """
    q, k, v = packed.split([packed.shape[2] - 2 * kv_heads, kv_heads, kv_heads], dim=2)
    q, k = q.to(accumulator(v.dtype)), k.to(accumulator(v.dtype))
    if q_gain is not None and k_gain is not None:
        q, k = Norm(q_gain, eps).of(q), Norm(k_gain, eps).of(k)
    return rotated(q, *table).to(v.dtype), rotated(k, *table).to(v.dtype), v
