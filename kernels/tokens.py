"""Index arithmetic and loss reductions that both backends share."""

import math

import torch
from torch import Tensor

from .contract import accumulator

IGNORED = -100  # a target that is not scored
QK_EPS = 1e-6
ROPE_BASE = 1e4
SHORTEST_PERIOD = 128  # in tokens, of the copy pointer's RoPE
CLASS_MULTIPLE = 64  # matmuls are several times slower at a size such as 50,257


def sequence_segments(
    cu_seqlens: Tensor, chunk_size: int | None, length: int
) -> tuple[Tensor, Tensor]:
    """`starts` and `lengths`, `[1, segments]`, of packed sequences or of their chunks.

    The number of chunks depends on the offsets, so that form syncs with the host. It can then
    also refuse bad offsets; without chunks they are clipped to `length`, as any segment is.
    """
    starts, lengths = cu_seqlens[:-1], cu_seqlens.diff()
    if chunk_size is None:
        return starts[None], lengths[None]
    if bool((lengths < 0).any() | (cu_seqlens[0] < 0) | (cu_seqlens[-1] > length)):
        raise ValueError(f"cu_seqlens must rise within 0 to {length}, got {cu_seqlens}")
    chunk_size = min(chunk_size, max(length, 1))
    counts = (lengths + chunk_size - 1) // chunk_size
    sequence = torch.repeat_interleave(counts)
    first_chunk = counts.cumsum(0) - counts
    chunk = torch.arange(len(sequence), device=sequence.device) - first_chunk[sequence]
    offset = chunk * chunk_size
    starts, lengths = starts[sequence] + offset, (lengths[sequence] - offset).clamp(max=chunk_size)
    return starts[None], lengths[None]


def document_bounds(resets: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of `x` `[B, T, ...]`: its document's first token, and one past its last."""
    if resets is None:
        start = x.new_zeros(x.shape[:2], dtype=torch.int32)
        return start, torch.full_like(start, x.shape[1])
    document = resets.cumsum(1, dtype=torch.int32).contiguous()
    return (
        torch.searchsorted(document, document, out_int32=True),
        torch.searchsorted(document, document, out_int32=True, right=True),
    )


def rope_frequencies(like: Tensor) -> Tensor:
    """`[dim / 2]`, for heads `like` `[..., dim]`."""
    dim = like.shape[-1]
    channel = torch.arange(0, dim, 2, device=like.device, dtype=accumulator(like.dtype))
    return ROPE_BASE ** (channel / -dim)


def rope_table(position: Tensor, like: Tensor) -> Tensor:
    """`[*position.shape, dim]`: RoPE's cosines, then its sines, for heads `like` `[..., dim]`."""
    angles = position[..., None] * rope_frequencies(like)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def score_scale(dim: int) -> float:
    """`1/√dim`. With no channels, every score is 0 at any scale."""
    return float(max(dim, 1) ** -0.5)


def min_chunk_age(chunk_size: int, local: int) -> int:
    """How many tokens before a query a chunk must start: `local`, and enough to be whole."""
    return max(local, chunk_size - 1)


def chunk_reach(chunk_size: int, local: int, top: int, window: int) -> int:
    """The most tokens before its own that a query of `pooled_attention` may read."""
    if top == 0:
        return local - 1
    return min_chunk_age(chunk_size, local) + window * chunk_size - 1


def max_choices(length: int, chunk_size: int, local: int, top: int, window: int) -> int:
    """The most chunks that any query in a sequence of `length` tokens chooses."""
    candidates = (length - 1 - min_chunk_age(chunk_size, local)) // chunk_size + 1
    return min(top, window, max(candidates, 0))


def count_valid(target: Tensor, ignore_index: int) -> Tensor:
    """The divisor of a mean loss: the tokens not ignored, or 1 where there are none."""
    return (target != ignore_index).sum().clamp(min=1)


def reduce_losses(losses: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / count_valid(target, ignore_index)


def sum_mixture(losses: Tensor, target: Tensor, other: Tensor) -> Tensor:
    """The sum of `-logaddexp(-losses, other)`. An ignored target, whose loss is 0, adds nothing."""
    return -torch.logaddexp(-losses, other.masked_fill(target == IGNORED, -math.inf)).sum()
