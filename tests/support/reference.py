"""Each op as the plainest loop or formula, sharing no code with either backend."""

import itertools
import math

import torch


def linear_scan(a, b, state=None, resets=None):
    c = b.new_zeros(b.shape[0], b.shape[2]) if state is None else state
    steps = []
    for t, (a_t, b_t) in enumerate(zip(a.unbind(1), b.unbind(1), strict=True)):
        if resets is not None:
            c = c * ~resets[:, t, None]
        c = a_t * c + b_t
        steps.append(c)
    return torch.stack(steps, 1), c


def gated_scan(gate, value, state=None, resets=None, logits=False, gate_bias=0, out_gate=None):
    g = torch.sigmoid(gate + gate_bias) if logits else gate
    c, final = linear_scan(1 - g, g * value, state, resets)
    return c if out_gate is None else c * out_gate * out_gate.sigmoid(), final


def packed_scan(packed, gate_bias, state, resets, activation, state_shift):
    gate, value, out_gate = packed.chunk(3, -1)
    c, final = gated_scan(gate, value, state, resets, True, gate_bias)
    if state_shift is not None:
        before = [0 * final if state is None else state, *c.unbind(1)][:-1]
        before = torch.stack(before, 1) * (1 if resets is None else ~resets[..., None])
        c = (1 - state_shift) * c + state_shift * before
    return c * {"silu": out_gate, "sigmoid": 2}[activation] * out_gate.sigmoid(), final


def swiglu(packed):
    gate, up = packed.chunk(2, -1)
    return gate * gate.sigmoid() * up


def swiglu_mlp(x, up_weight, down_weight):
    return swiglu(x @ up_weight.T) @ down_weight.T


def _softmax(x, dim, mask, causal):
    keep = torch.ones_like(x, dtype=torch.bool)
    if mask is not None and mask.dtype == torch.bool:
        keep = keep & mask
    elif mask is not None:
        keep, x = keep & mask.isfinite(), x + mask.nan_to_num(neginf=0.0)
    if causal:
        queries, keys = x.shape[-2:]
        i, j = torch.arange(queries)[:, None], torch.arange(keys)
        keep = keep & (j <= i + keys - queries).to(x.device)
    weights = (x - x.detach().amax(dim, keepdim=True)).exp() * keep
    return weights / (weights.sum(dim, keepdim=True) + ~keep.any(dim, keepdim=True)), keep


def softmax(x, dim=-1, mask=None, causal=False, dtype=None):
    return _softmax(x, dim, mask, causal)[0]


def log_softmax(x, dim=-1, mask=None, causal=False, dtype=None):
    p, keep = _softmax(x, dim, mask, causal)
    return torch.where(keep, (p + ~keep).log(), -math.inf)


def qk_norm(packed, key_shift, resets, rope):
    q, k, v = packed.unbind(2)
    dim, shift = q.shape[3], key_shift.view(q.shape[2:])
    before = k.roll(1, 1) * ~resets[..., None, None]
    before[:, 0] = 0
    results = []
    for x in (q, (1 - shift) * k + shift * before):
        x = x / (x.square().mean(3, keepdim=True) + 1e-6).sqrt()
        if rope:
            time, pair = (torch.arange(n).to(x) for n in (x.shape[1], dim // 2))
            angles = time[:, None, None] / 1e4 ** (2 * pair / dim)
            turned = torch.complex(*x.chunk(2, 3)) * (1j * angles).exp()
            x = torch.cat([turned.real, turned.imag], 3)
        results.append(x)
    return *results, v


def rope_norm(packed, kv_heads, table, q_gain=None, k_gain=None, eps=0.0):
    q, k, v = packed.tensor_split([-2 * kv_heads, -kv_heads], dim=2)
    results = []
    for x, gain in ((q, q_gain), (k, k_gain)):
        if gain is not None:
            x = gain * x / (x.square().mean(3, keepdim=True) + eps).sqrt()
        turned = torch.complex(*x.chunk(2, 3)) * torch.complex(*table)[:, :, None]
        results.append(torch.cat([turned.real, turned.imag], 3))
    return *results, v


def chosen_chunks(q, k, resets, chunk_size, local, top, window, recency=0):
    """By `(batch, head, token)`: its document's start, and its chosen chunks', best first."""
    q, k = q.detach().cpu().double(), k.detach().cpu().double()
    found = {}
    for b, head in itertools.product(range(q.shape[0]), range(q.shape[2])):
        origin, is_reset = 0, [False] * q.shape[1] if resets is None else resets[b].tolist()
        for t in range(q.shape[1]):
            origin = t if is_reset[t] else origin
            whole = range(origin, t + 2 - chunk_size, chunk_size)
            starts = [s for s in whole if s <= t - local][-window:] if top else []
            means = [k[b, s : s + chunk_size, head].mean(0) for s in starts]
            slope = recency * math.sqrt(q.shape[3]) / 256 ** (head / q.shape[2])
            scores = [float(q[b, t, head] @ m) + slope * i for i, m in enumerate(means)]
            ranked = sorted(zip(scores, starts, strict=True))
            found[b, head, t] = origin, [start for _, start in ranked[::-1][:top]]
    return found


def pooled_attention(q, k, v, resets=None, chunk_size=64, local=256, top=4, window=128):
    batch, length, heads, dim = q.shape
    visible = torch.zeros(batch, heads, length, length, dtype=torch.bool)
    choices = chosen_chunks(q, k, resets, chunk_size, local, top, window)
    for (b, head, t), (origin, starts) in choices.items():
        visible[b, head, t, max(origin, t + 1 - local) : t + 1] = True
        for start in starts:
            visible[b, head, t, start : start + chunk_size] = True
    scores = torch.einsum("bthd,bshd->bhts", q, k) / math.sqrt(dim)
    return torch.einsum("bhts,bshd->bthd", softmax(scores, mask=visible.to(q.device)), v)


def pointer_logsumexp(q, k, tokens, targets, resets=None, reach=None):
    batch, length, dim = q.shape
    visible, matching = torch.zeros(2, batch, length, length, dtype=torch.bool)
    for b in range(batch):
        origin, is_reset = 0, [False] * length if resets is None else resets[b].tolist()
        for t in range(length):
            origin = t if is_reset[t] else origin
            first = origin if reach is None else max(origin, t - reach)
            visible[b, t, first:t] = True
            matching[b, t, first:t] = tokens[b, first + 1 : t + 1] == targets[b, t]
    weights = (q @ k.mT / math.sqrt(dim)).exp()

    def log_sum(keep):
        found = keep.any(2)
        return torch.where(found, ((weights * keep).sum(2) + ~found).log(), -math.inf)

    return log_sum(visible.to(q.device)), log_sum(matching.to(q.device))


def pointer_norm(packed, log_scale, gate_bias, dim, pairs, first=None):
    following = [*range(1, packed.shape[1]), 0]
    q, k = packed[..., :dim], packed[..., dim : 2 * dim] + packed[:, following, 2 * dim : 3 * dim]
    q, k = (x / (x.square().sum(-1, keepdim=True) / dim + 1e-6).sqrt() for x in (q, k))
    position = torch.arange(q.shape[1], device=q.device) + (0 if first is None else first[:, None])
    q, k = q.clone(), k.clone()
    for x, pair in itertools.product((q, k), range(pairs)):
        turn = torch.exp(2j * math.pi * (position.double() / (128 * 2**pair)).frac())
        turned = (x[..., 2 * pair] + 1j * x[..., 2 * pair + 1]) * turn
        x[..., 2 * pair], x[..., 2 * pair + 1] = turned.real, turned.imag
    return q * log_scale.exp(), k, packed[..., 3 * dim] + gate_bias


def cross_entropy(logits, target, ignore_index=-100, reduction="mean", label_smoothing=0, z_loss=0):
    kept = target != ignore_index
    total = logits.logsumexp(-1)
    chosen = logits.gather(-1, (target * kept).long()[..., None])[..., 0]
    losses = total - (1 - label_smoothing) * chosen - label_smoothing * logits.mean(-1)
    losses = (losses + z_loss * total**2) * kept
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum()}[reduction]


def linear_cross_entropy(x, weight, target, **options):
    return cross_entropy(x @ weight.T, target, **options)


def mixture_loss(x, weight, target, other):
    kept = target != -100
    p = (x @ weight.T).softmax(-1).gather(-1, (target * kept)[..., None])[..., 0]
    return -(p + other.exp()).log()[kept].sum()


def _means(sequence, bounds):
    return torch.stack([sequence[start:end].sum(0) / max(end - start, 1) for start, end in bounds])


def mean_pool(x, chunk_size=None, cu_seqlens=None):
    bounds = list(
        itertools.pairwise([0, x.shape[1]] if cu_seqlens is None else cu_seqlens.tolist())
    )
    if chunk_size is not None:
        bounds = [(t, min(t + chunk_size, b)) for a, b in bounds for t in range(a, b, chunk_size)]
    return torch.stack([_means(sequence, bounds) for sequence in x])


def segment_mean(x, starts, lengths):
    sequences = zip(x, starts.tolist(), (starts + lengths).tolist(), strict=True)
    return torch.stack([_means(sequence, zip(a, b, strict=True)) for sequence, a, b in sequences])


def add_rms_norm(x, residual, weight, eps=1e-6):
    summed = x if residual is None else x + residual
    return summed / (summed.square().mean(-1, keepdim=True) + eps).sqrt() * weight, summed
