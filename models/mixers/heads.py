"""What every kind of attention head shares: its projections, the key shift and the QK norm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import ModelConfig
from ..layers import linear, output_std

EPS = 1e-6


class Heads(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.width, self.head_dim = config.width, config.pooled_head_dim
        self.project = linear(config.width, 3 * config.width)  # q, k and v
        self.out = linear(config.width, config.width, output_std(config))
        self.key_shift = nn.Parameter(torch.full((config.width,), 0.5))

    def packed(self, x: Tensor) -> Tensor:
        """`[B, T, 3, heads, dim]`."""
        return self.project(x).unflatten(2, (3, -1, self.head_dim))


def shifted_and_normed(
    packed: Tensor, key_shift: Tensor, resets: Tensor, last_key: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`q` and `k` in the dtype of `key_shift`, and `v`. `last_key` is the key before the first.

    Each key takes in a share of the one before it, so one layer can find what followed a token.
    """
    q, k, v = packed.unbind(2)
    q, k = q.to(key_shift.dtype), k.to(key_shift.dtype)
    if last_key is None:
        before = F.pad(k[:, :-1], (0, 0, 0, 0, 1, 0))
    else:
        before = torch.cat([last_key[:, None].to(k.dtype), k[:, :-1]], dim=1)
    before = torch.where(resets[..., None, None], 0, before)
    k = k + key_shift.view(k.shape[2:]) * (before - k)
    q, k = (x * (x.square().mean(3, keepdim=True) + EPS).rsqrt() for x in (q, k))
    return q, k, v


def document_positions(resets: Tensor, before: Tensor | int = 0) -> Tensor:
    """`[B, T]`: the earlier tokens of each token's document, of which `before` precede the row."""
    time = torch.arange(resets.shape[1], device=resets.device)
    return time - torch.where(resets, time, -before).cummax(1).values
