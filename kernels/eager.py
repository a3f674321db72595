"""Every op in plain PyTorch: the specification of the fused kernels, and their baseline."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _eager_fp8, contract, flex
from ._eager_fp8 import fp8_linear as fp8_linear
from ._eager_optimizer import adamw_step as adamw_step
from ._eager_optimizer import copy_all as copy_all
from ._eager_optimizer import descend as descend
from ._eager_optimizer import descend_orthogonally as descend_orthogonally
from ._eager_optimizer import nesterov as nesterov
from ._eager_optimizer import norm_and_clip as norm_and_clip
from ._eager_optimizer import orthogonalised as orthogonalised
from .flex import dense_attention as dense_attention
from .fp8 import Written
from .rotary import rope_norm as rope_norm
from .steps import step_attention as step_attention
from .steps import step_linear as step_linear
from .steps import step_mixture as step_mixture
from .steps import step_pointer as step_pointer
from .steps import step_recurrence as step_recurrence
from .tokens import (
    CLASS_MULTIPLE,
    QK_EPS,
    SHORTEST_PERIOD,
    chunk_reach,
    document_bounds,
    max_choices,
    min_chunk_age,
    reduce_losses,
    rope_table,
    score_scale,
    sequence_segments,
    sum_mixture,
)

__all__ = [
    "add_rms_norm",
    "cross_entropy",
    "gated_scan",
    "linear_cross_entropy",
    "linear_scan",
    "log_softmax",
    "mean_pool",
    "pointer_logsumexp",
    "pooled_attention",
    "segment_mean",
    "softmax",
    "swiglu",
]

_SCAN_CHUNK = 8


def linear_scan(
    a: Tensor, b: Tensor, state: Tensor | None = None, *, resets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`c[t] = a[t]·c[t-1] + b[t]` over `[B, T, D]`; returns `c` and the final state.

    `state` `[B, D]` is `c[-1]`, zeros by default. Where `resets` `[B, T]` is true, `c[t-1]`
    counts as zero. The final state is fp32, or fp64 for fp64 input.
    """
    contract.check_scan(state, resets, a=a, b=b)
    dtype = contract.promoted(a, b)
    acc_dtype = contract.accumulator(dtype)
    c, final_state = _scan(a.to(acc_dtype), b.to(acc_dtype), state, resets)
    return c.to(dtype), final_state


def gated_scan(
    gate: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    *,
    resets: Tensor | None = None,
    logits: bool = False,
    gate_bias: Tensor | None = None,
    out_gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear_scan` with `a = 1 - g` and `b = g·value`, times `silu(out_gate)` if given.

    `g` is `gate`, or `sigmoid(gate + gate_bias)` with `logits=True`.
    """
    contract.check_scan(state, resets, gate=gate, value=value)
    contract.check_gates(gate, logits, gate_bias, out_gate)
    dtype = contract.promoted(gate, value, out_gate)
    g = gate.to(contract.accumulator(dtype))  # in bf16, 1 - 0.001 is 1
    if logits:
        g = torch.sigmoid(g if gate_bias is None else g + gate_bias.to(g.dtype))
    c, final_state = _scan(1 - g, g * value, state, resets)
    y = c.to(dtype)
    if out_gate is not None:
        y = y * F.silu(out_gate)
    return y, final_state


def _scan(
    a: Tensor, b: Tensor, state: Tensor | None, resets: Tensor | None
) -> tuple[Tensor, Tensor]:
    batch, length, width = b.shape
    state = b.new_zeros(batch, width) if state is None else state.to(b.dtype)
    if length == 0:
        return a * b, state.clone()
    if resets is not None:
        a = torch.where(resets[..., None], 0.0, a)
    c = _parallel_scan(a, b, state)
    return c, c[:, -1].clone()


def _parallel_scan(a: Tensor, b: Tensor, state: Tensor) -> Tensor:
    """Reduce each chunk to one step, scan those steps, then scan all chunks in parallel."""
    length = b.shape[1]
    size = min(_SCAN_CHUNK, length)
    if padding := -length % size:
        a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, 0, 0, padding))
    a_steps = a.unflatten(1, (-1, size)).unbind(2)
    b_steps = b.unflatten(1, (-1, size)).unbind(2)

    c = state[:, None]
    if length > size:
        chunk_a, chunk_b = a_steps[0], b_steps[0]
        for a_t, b_t in zip(a_steps[1:], b_steps[1:], strict=True):
            chunk_a, chunk_b = a_t * chunk_a, torch.addcmul(b_t, a_t, chunk_b)
        c = torch.cat([c, _parallel_scan(chunk_a, chunk_b, state)[:, :-1]], dim=1)

    steps = []
    for a_t, b_t in zip(a_steps, b_steps, strict=True):
        c = torch.addcmul(b_t, a_t, c)
        steps.append(c)
    c = torch.stack(steps, dim=2).flatten(1, 2)
    return c[:, :length] if padding else c


def swiglu(packed: Tensor) -> Tensor:
    """`silu(gate)·up`, where `gate` is the first half of the last axis and `up` the second."""
    contract.check_swiglu(packed)
    gate, up = packed.chunk(2, dim=-1)
    return F.silu(gate) * up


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


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """Log-softmax over the last axis and the negative log-likelihood of `target`, in fp32.

    `z_loss` adds `z_loss·logsumexp²` per token. `mean` is over the tokens not ignored, and 0
    when there are none. A target out of range gives NaN.
    """
    contract.check_cross_entropy(logits, target, reduction, label_smoothing, z_loss)
    losses = _token_losses(logits, target, logits.shape[-1], ignore_index, label_smoothing, z_loss)
    return reduce_losses(losses, target, ignore_index, reduction)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy(x @ weight.T, target)`."""
    contract.check_linear_cross_entropy(x, weight, target, reduction, label_smoothing, z_loss)
    classes, bias = weight.shape[0], None
    if padding := -classes % CLASS_MULTIPLE:  # which the bias hides
        bias = F.pad(weight.new_zeros(classes), (0, padding), value=-math.inf)
        weight = F.pad(weight, (0, 0, 0, padding))
    logits = F.linear(x, weight, bias)
    losses = _token_losses(logits, target, classes, ignore_index, label_smoothing, z_loss)
    return reduce_losses(losses, target, ignore_index, reduction)


def _token_losses(
    logits: Tensor, target: Tensor, classes: int, ignore_index: int, smoothing: float, z_loss: float
) -> Tensor:
    logits = logits.reshape(-1, logits.shape[-1]).to(contract.accumulator(logits.dtype))
    label = target.reshape(-1).long()
    log_probs = torch.log_softmax(logits, dim=-1)
    losses = F.nll_loss(log_probs, label.clamp(0, classes - 1), reduction="none")
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probs[:, :classes].mean(-1)
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(-1).square()
    losses = torch.where((label >= 0) & (label < classes), losses, math.nan)
    return torch.where(label == ignore_index, 0.0, losses).view(target.shape)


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


# The composites below are not public. Layers call them, and `fused` has faster forms of each.
# A plugin's function takes the place of the last argument.


def packed_scan(
    packed: Tensor,
    gate_bias: Tensor,
    state: Tensor | None,
    resets: Tensor | None,
    activation: str,
    state_shift: Tensor | None,
    scan: Callable[..., tuple[Tensor, Tensor]] = gated_scan,
) -> tuple[Tensor, Tensor]:
    """The `activation` of the output gate is "silu", or "sigmoid", which is doubled.

    With `state_shift` `[D]`, the output takes in that share of the state before each token.
    """
    gate, value, out_gate = packed.chunk(3, dim=-1)
    options = {"resets": resets, "logits": True, "gate_bias": gate_bias}
    if activation == "silu" and state_shift is None:
        return scan(gate, value, state, **options, out_gate=out_gate)
    c, final_state = scan(gate, value, state, **options)
    if state_shift is not None:
        first = c.new_zeros(len(c), c.shape[2]) if state is None else state.to(c.dtype)
        before = torch.cat([first[:, None], c], dim=1)[:, :-1]
        if resets is not None:
            before = before.masked_fill(resets[..., None], 0)
        c = torch.lerp(c, before, state_shift.to(c.dtype))
    factor = F.silu(out_gate) if activation == "silu" else 2 * torch.sigmoid(out_gate)
    return c * factor, final_state


def swiglu_mlp(
    x: Tensor, up_weight: Tensor, down_weight: Tensor, activation: Callable[..., Tensor] = swiglu
) -> Tensor:
    return F.linear(activation(F.linear(x, up_weight)), down_weight)


def mixture_loss(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    other: Tensor,
    loss: Callable[..., Tensor] = linear_cross_entropy,
) -> Tensor:
    """The sum of `-log(p + exp(other))`, where `p` is the softmax's probability of the target.

    `other` is shaped like `target`, and may be `-inf`. A target of -100 is ignored.
    """
    contract.check_other(other, target)
    return sum_mixture(loss(x, weight, target, reduction="none"), target, other)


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
) -> Tensor:
    return _eager_fp8.fp8_recurrence(
        x, w_in, gate_bias, w_out, resets, activation, state_shift, sites, packed_scan
    )


def fp8_qk_norm(
    x: Tensor | Written,
    weight: Tensor,
    key_shift: Tensor,
    resets: Tensor,
    head_dim: int,
    rope: bool,
    sites: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    return _eager_fp8.fp8_qk_norm(x, weight, key_shift, resets, head_dim, rope, sites, qk_norm)


def fp8_mlp(
    x: Tensor | Written, up_weight: Tensor, down_weight: Tensor, sites: Sequence[Tensor]
) -> Tensor:
    return _eager_fp8.fp8_mlp(x, up_weight, down_weight, sites, swiglu)


def fp8_loss(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    sites: Sequence[Tensor],
    other: Tensor | None = None,
    loss: Callable[..., Tensor] = cross_entropy,
) -> Tensor:
    """The sum of `linear_cross_entropy` or, with `other`, `mixture_loss`."""
    logits = _eager_fp8.fp8_logits(x, weight, sites)
    if other is None:
        return loss(logits, target, reduction="sum")
    contract.check_other(other, target)
    return sum_mixture(loss(logits, target, reduction="none"), target, other)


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


def attend_last(q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor, **options: Any) -> Tensor:
    """`pooled_attention` for the last tokens of `k`. `doc_start` is of every key."""
    choices = choose_chunks(q, k, doc_start, **options)
    chunk_size, local, window = options["chunk_size"], options["local"], options["window"]
    bounds = (doc_start, doc_start)  # the eager form reads no document's end
    return attend_chunks(q, k, v, choices, bounds, chunk_size, local, window)
