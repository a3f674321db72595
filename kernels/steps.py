"""The ops of a decoding step in plain PyTorch. Each takes one token, and has no gradient.

They are composites, and not public. They change their state in place, as a CUDA graph needs.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .contract import accumulator, autocast_dtype
from .rotary import Norm, rotated
from .tokens import min_chunk_age, score_scale

MAX_ROWS = 2  # for which `step_linear` beats a matmul, since each row reads the weight again
FIXED_POINT = 2.0**60  # a probability of 1, as an integer


class OpenKVCache(NamedTuple):
    """A KV cache with free slots after its entries, which steps fill."""

    counts: Tensor  # [B, 2]: tokens of the current document so far, and filled slots
    keys: Tensor  # [B, slots, heads, dim], like values
    values: Tensor
    last_key: Tensor | None  # [B, heads, dim], before the key shift
    means: Tensor | None  # see `chunk_means`
    frequencies: Tensor | None  # [dim / 2], of RoPE


class PointerRing(NamedTuple):
    """The copy pointer's last entries. Each step overwrites the oldest."""

    keys: Tensor  # [B, entries, dim]
    ids: Tensor  # [B, entries]
    last: Tensor  # [B, 1, columns]: the last position's projection, for the next token's key
    position: Tensor  # [B], of the last token
    mask: Tensor  # [B, entries]: 0, or -inf for a slot that is not to be read
    offset: Tensor  # [B]: the next slot is `position + offset`, modulo the entries


def _projected(x: Tensor, weight: Tensor, norm: Norm | None) -> Tensor:
    wide = x.to(accumulator(x.dtype))
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(wide if norm is None else norm.of(wide), weight.to(wide.dtype))


def step_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    swiglu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + swiglu(norm(x)·weightᵀ) + bias`, of which all but the product is optional.

    `x` is `[B, width]`. The result has the dtype of `residual`, or else autocast's.
    """
    y = _projected(x, weight, norm)
    if swiglu:
        gate, up = y.chunk(2, dim=1)
        y = F.silu(gate) * up
    if bias is not None:
        y = y + bias
    return y.to(autocast_dtype(x)) if residual is None else (residual + y).to(residual.dtype)


def step_recurrence(
    x: Tensor,
    norm: Norm,
    weight: Tensor,
    gate_bias: Tensor,
    state: Tensor,
    resets: Tensor,
    activation: str,
    state_shift: Tensor | None,
) -> Tensor:
    """`packed_scan` of `norm(x)·weightᵀ`. `x` and `state` are `[B, width]`."""
    gate, value, out_gate = _projected(x, weight, norm).chunk(3, dim=1)
    before = state.masked_fill(resets, 0)
    c = before + torch.sigmoid(gate + gate_bias) * (value - before)
    state.copy_(c)
    if state_shift is not None:
        c = c + state_shift * (before - c)
    factor = F.silu(out_gate) if activation == "silu" else 2 * torch.sigmoid(out_gate)
    return (c * factor).to(autocast_dtype(x))


def chunk_means(keys: Tensor, doc_start: Tensor, chunk_size: int) -> Tensor:
    """`[B, chunks, heads, dim]`: entry `s // chunk_size` is of the chunk that starts at slot `s`.

    Chunks count from the slot `doc_start` `[B]`. The entry of one that is not whole means nothing.
    """
    slots = keys.shape[1]
    slot = torch.arange(slots + -slots % chunk_size, device=keys.device)
    slot = (slot + doc_start[:, None] % chunk_size).clamp(max=slots - 1)
    aligned = keys.take_along_dim(slot[..., None, None], dim=1)
    return aligned.unflatten(1, (-1, chunk_size)).mean(2)


def step_attention(
    packed: Tensor,
    resets: Tensor,
    cache: OpenKVCache,
    *,
    scale: float,
    local: int | None,
    key_shift: Tensor | None = None,
    norms: tuple[Norm, Norm] | None = None,
    rope_scale: float = 1.0,
    chunk_size: int = 1,
    top: int = 0,
    window: int = 0,
    recency: float = 0.0,
) -> Tensor:
    """All that attention heads do between their projections: `[B, 1, query heads, dim]`.

    `packed` `[B, 1, heads, dim]` holds the heads of q, and then those of k and of v, which
    neighbouring queries may share. The key is shifted as in `qk_norm`. Then q and k get their
    `norms` and, if the cache has frequencies, RoPE times `rope_scale`. A query sees the last
    `local` tokens of its document, or else all. If the cache has means, it also sees the chunks
    that `pooled_attention` would choose.
    """
    position, slot = cache.counts[:, :1] * ~resets, cache.counts[:, 1:]
    kv_heads = cache.keys.shape[2]
    q, k, v = packed.split([packed.shape[2] - 2 * kv_heads, kv_heads, kv_heads], dim=2)
    q, k = q.to(accumulator(v.dtype)), k.to(accumulator(v.dtype))
    if key_shift is not None and cache.last_key is not None:
        before = cache.last_key[:, None].masked_fill(resets[..., None, None], 0)
        cache.last_key.copy_(k[:, 0])
        k = k + key_shift.view(k.shape[2:]) * (before - k)
    if norms is not None:
        q, k = norms[0].of(q), norms[1].of(k)
    if cache.frequencies is not None:
        angles = position[..., None] * cache.frequencies
        q, k = (rotated(x, rope_scale * angles.cos(), rope_scale * angles.sin()) for x in (q, k))
    q = q.to(cache.keys.dtype)
    cache.keys.index_copy_(1, slot[0], k.to(cache.keys.dtype))
    cache.values.index_copy_(1, slot[0], v.to(cache.values.dtype))

    age = slot - torch.arange(cache.keys.shape[1], device=q.device)
    is_near = (age >= 0) & (age <= position) & (age < (local or math.inf))
    visible = is_near[:, None, None]
    if cache.means is not None and local is not None:
        cache.means.copy_(chunk_means(cache.keys, (slot - position)[:, 0], chunk_size))
        latest = (position - min_chunk_age(chunk_size, local)) // chunk_size
        chunks = latest - torch.arange(min(window, cache.means.shape[1]), device=q.device)
        entries = ((slot - position) // chunk_size + chunks).clamp(min=0)
        means = cache.means.take_along_dim(entries[..., None, None], dim=1)
        chosen = _best_chunks(q, means, chunks, scale, top, recency)
        is_chosen = (((position - age) // chunk_size)[:, None, None] == chosen[..., None]).any(2)
        visible = visible | (is_chosen & (age <= position)[:, None])[:, :, None]
    cache.counts.copy_(torch.cat([position, slot], dim=1) + 1)

    # A group's heads go in as more queries of one head, so no key or value is copied.
    grouped = q[:, 0].unflatten(1, (kv_heads, -1))
    keys, values = cache.keys.transpose(1, 2), cache.values.transpose(1, 2)
    y = F.scaled_dot_product_attention(grouped, keys, values, visible, scale=scale)
    return y.flatten(1, 2)[:, None].to(v.dtype)


def _best_chunks(
    q: Tensor, means: Tensor, chunks: Tensor, scale: float, top: int, recency: float
) -> Tensor:
    """`[B, heads, top]`, out of `chunks` `[B, N]`: numbers in the document, the latest first."""
    dtype, heads = accumulator(q.dtype), q.shape[2]
    scores = scale * (q.to(dtype) * means.to(dtype)).sum(3).mT
    head = torch.arange(heads, device=q.device, dtype=dtype)[:, None]
    age = torch.arange(chunks.shape[1], device=q.device)
    scores = scores - recency * 256 ** (-head / heads) * age
    scores = scores.masked_fill(chunks[:, None] < 0, -math.inf)
    best = scores.argsort(dim=2, descending=True, stable=True)[..., :top]
    return chunks[:, None].take_along_dim(best, dim=2)


def step_pointer(q: Tensor, k: Tensor, ids: Tensor, resets: Tensor, ring: PointerRing) -> Tensor:
    """Writes the entry `k` `[B, 1, dim]` with `ids` `[B, 1]`, and scores all: `[B, 1, entries]`.

    `last` and `position` are left to the caller.
    """
    slot = (ring.position + ring.offset)[:1] % ring.ids.shape[1]
    ring.keys.index_copy_(1, slot, k.to(ring.keys.dtype))
    ring.ids.index_copy_(1, slot, ids)
    ring.mask.index_fill_(1, slot, 0.0).masked_fill_(resets, -math.inf)
    q, scale = q.to(ring.keys.dtype), score_scale(q.shape[2])
    with torch.autocast(q.device.type, enabled=False):  # 16 bits would round the scores
        return torch.baddbmm(ring.mask[:, None], q, ring.keys.mT, alpha=scale)


def step_mixture(logits: Tensor, gate: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
    """Log-probabilities `[B, 1, classes]` of the softmax, mixed with copies of `ids` `[B, N]`.

    `gate` `[B, 1]` and `scores` `[B, 1, N]` are the logarithms of their weights.
    """
    log_shares = torch.cat([gate[..., None], scores], dim=2).log_softmax(2)
    generated = logits.log_softmax(2, dtype=gate.dtype) + log_shares[..., :1]
    copied = ids.new_zeros(logits.shape)  # integers add up alike in any order
    copied.scatter_add_(2, ids[:, None], (log_shares[..., 1:].exp() * FIXED_POINT).long())
    return torch.logaddexp(generated, (copied.to(gate.dtype) / FIXED_POINT).log())
