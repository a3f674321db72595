"""Attention to a sliding window, and to the chunks whose mean keys score highest."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import contract, flex
from ..tokens import (
    chunk_reach,
    document_bounds,
    max_choices,
    min_chunk_age,
)


def pooled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    resets: Tensor | None = None,
    chunk_size: int = 64,
    local: int = 256,
    top: int = 4,
    window: int = 128,
    recency: float = 0.0,
) -> Tensor:
    """Causal attention over `[B, T, heads, dim]`, to a sliding window and to chosen chunks.

    A query sees the last `local` tokens of its document, itself included, and the `top` chunks
    with the highest `q · mean(k)`. It chooses from the last `window` whole chunks that start at
    least `local` tokens before it. Documents start where `resets` `[B, T]` is true, and chunks
    count from there. The choice has no gradient, and a tie goes to the later chunk. In head
    `h`, `recency` lowers `q · mean(k) / √dim` by `recency / 256^(h/heads)` for each chunk of age.
    """
    contract.check_pooled_attention(q, k, v, resets, chunk_size, local, top, window, recency)
    q, k, v = (x.to(contract.autocast_dtype(x)) for x in (q, k, v))
    if q.numel() == 0:  # with no heads, torch 2.11's SDPA on a CPU ends the process
        return q + k + v
    doc_start, doc_end = document_bounds(resets, q)
    choices = choose_chunks(q, k, doc_start, chunk_size, local, top, window, recency)
    return attend_chunks(q, k, v, choices, (doc_start, doc_end), chunk_size, local, window)


def attend_last(q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor, **options: Any) -> Tensor:
    """`pooled_attention` for the last tokens of `k`. `doc_start` is of every key."""
    choices = choose_chunks(q, k, doc_start, **options)
    chunk_size, local, window = options["chunk_size"], options["local"], options["window"]
    bounds = (doc_start, doc_start)  # the eager form reads no document's end
    return attend_chunks(q, k, v, choices, bounds, chunk_size, local, window)


def choose_chunks(
    q: Tensor,
    k: Tensor,
    doc_start: Tensor,
    chunk_size: int,
    local: int,
    top: int,
    window: int,
    recency: float = 0.0,
) -> Tensor:
    """`[B, heads, T, choices]`: the first token of each chosen chunk, best first, or else -1.

    In decoding, `q` is of the last tokens of `k` only.
    """
    batch, length, heads, dim = k.shape
    queries = slice(length - q.shape[1], None)
    top = max_choices(length, chunk_size, local, top, window)
    if top == 0:
        return doc_start.new_empty(batch, heads, q.shape[1], 0)
    time = torch.arange(length, device=q.device)
    # Every whole chunk contains exactly one of these tokens.
    starts = (time - (time - doc_start) % chunk_size)[:, chunk_size - 1 :: chunk_size]
    tokens = (starts[..., None] + time[:chunk_size]).clamp(0, length - 1)
    means = k.detach()[torch.arange(batch, device=q.device)[:, None, None], tokens].mean(2)
    with torch.autocast(q.device.type, enabled=False):  # 16-bit scores would often tie
        dtype = contract.accumulator(q.dtype)
        scores = torch.einsum("bthd,bshd->bhts", q.detach().to(dtype), means.to(dtype))

    starts = starts[:, None, None]
    age = (time[queries, None] - starts - min_chunk_age(chunk_size, local)) // chunk_size
    if recency:
        head = torch.arange(heads, device=q.device, dtype=dtype)[:, None, None]
        scores = scores - recency * dim**0.5 * 256 ** (-head / heads) * age
    allowed = (starts >= doc_start[:, None, queries, None]) & (age >= 0) & (age < window)
    ascending = torch.where(allowed, scores, -math.inf).argsort(dim=3, stable=True)
    best = ascending[..., -top:].flip(3)
    return torch.where(allowed, starts, -1).expand_as(scores).gather(3, best).int()


def attend_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    choices: Tensor,
    bounds: tuple[Tensor, Tensor],
    chunk_size: int,
    local: int,
    window: int,
) -> Tensor:
    """`pooled_attention` with the choices given.

    A dense mask; or, when compiled, `flex_attention`, which is faster. A gather is the slowest.
    """
    doc_start, _ = bounds
    key = torch.arange(k.shape[1], device=q.device)
    chunk_start = key - (key - doc_start) % chunk_size
    chunk_start = chunk_start.masked_fill(chunk_start < 0, -2).int()  # cut off by a KV cache
    near = doc_start.maximum(key - min(local, len(key)) + 1).int()
    if torch.compiler.is_compiling() and flex.suits(q) and q.shape == k.shape:
        ranks = [choice.contiguous() for choice in choices.unbind(3)]

        def chosen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            hits = (rank[batch, head, query] == chunk_start[batch, key] for rank in ranks)
            none = key < 0
            return functools.reduce(torch.logical_or, hits, none)

        far = doc_start.maximum(key - chunk_reach(chunk_size, local, len(ranks), window))
        mask = flex.block_mask(near, far, chosen)  # with which torch's backward tiles are best
        return flex.attend(q, k, v, mask, flex.FORWARD_TILES, None)

    queries = slice(k.shape[1] - q.shape[1], None)
    visible = (key <= key[queries, None]) & (key >= near[:, None, queries, None])
    for choice in choices.unbind(3):
        visible = visible | (chunk_start[:, None, None] == choice[..., None])
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)
