"""Means over chunks or segments of time."""

import torch
from torch import Tensor

from .. import contract
from ..tokens import sequence_segments


def mean_pool(
    x: Tensor, chunk_size: int | None = None, *, cu_seqlens: Tensor | None = None
) -> Tensor:
    """Means of chunks of time: `[B, T, ...]` to `[B, chunks, ...]`.

    A short last chunk divides by its own length, and `chunk_size=None` gives one mean per
    sequence. With `cu_seqlens`, the batch of 1 holds packed sequences; chunks restart at each.
    """
    contract.check_mean_pool(x, chunk_size, cu_seqlens)
    length = x.shape[1]
    if cu_seqlens is not None:
        return segment_mean(x, *sequence_segments(cu_seqlens, chunk_size, length))
    if chunk_size is None:
        return x.mean(1, keepdim=True) if length else x.sum(1, keepdim=True, dtype=x.dtype)
    chunks, rest = length // chunk_size, length % chunk_size
    if not rest:
        return x.unflatten(1, (chunks, chunk_size)).mean(2)
    whole, last = x.split([length - rest, rest], dim=1)
    return torch.cat([mean_pool(whole, chunk_size), last.mean(1, keepdim=True)], dim=1)


def segment_mean(x: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    """Means of disjoint segments `[B, S]` of `x` `[B, T, ...]`, as `[B, S, ...]`.

    Segments are clipped to the sequence, and an empty one gives zeros.
    """
    contract.check_segment_mean(x, starts, lengths)
    batch, length, *features = x.shape
    segments = starts.shape[1]
    ends = (starts.long() + lengths.clamp(min=0)).clamp(0, length)
    starts = starts.long().clamp(0, length)

    # A cumsum gives each token its segment's number, from 1. Tokens in no segment get 0.
    number = torch.arange(1, segments + 1, device=x.device).expand(batch, segments)
    edges = starts.new_zeros(batch, length + 1).scatter_add(1, starts, number)
    segment_id = edges.scatter_add(1, ends, -number).cumsum(1)[:, :length]
    sequence_offset = (segments + 1) * torch.arange(batch, device=x.device)[:, None]
    segment_id = (segment_id + sequence_offset).flatten()

    tokens = x.flatten(0, 1).to(contract.accumulator(x.dtype))
    sums = tokens.new_zeros(batch * (segments + 1), *features)
    # index_put is the deterministic scatter-add on CUDA, and index_add on a CPU.
    if x.is_cuda:
        sums = sums.index_put([segment_id], tokens, accumulate=True)
    else:
        sums = sums.index_add(0, segment_id, tokens)
    counts = (ends - starts).clamp(min=1).view(batch, segments, *[1] * len(features))
    return (sums.view(batch, segments + 1, *features)[:, 1:] / counts).to(x.dtype)
