"""The copy pointer: the next token comes from the softmax, or is copied from the document so far.

This is a pointer sentinel mixture (Merity et al., 2016). Each token after a document's first is an
entry. Its key is made from the position before it, which says what the token followed, and from its
own, which says what the token is. A position sees its last `reach` entries.

    s[j] = q·k[j] / √dim, for the entry of token j + 1
    p(y) = (exp(gate)·softmax(logits)[y] + Σ exp(s[j])·[token j + 1 is y]) / (exp(gate) + Σ exp(s))
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..kernels import Ops
from ..kernels.steps import PointerRing
from ..kernels.tokens import score_scale
from .config import ModelConfig
from .layers import linear
from .promises import traceable
from .roles import record_roles, set_role
from .states import zeros_beside

HEAD_DIM = 128
ROPE_PAIRS = 8  # of channels, with periods of 128 to 16,384 tokens
GATE_COLUMNS = 16  # the gate, and then zeros that keep the projection's output aligned
GATE_BIAS = 8.0  # so that training starts on the softmax
OWN_KEY_SCALE = 0.5  # of the first weights for the part of a key that says what its token is
NO_ID = -1  # of an entry that cannot be copied
QUERY_BLOCK = 256  # positions that are scored together, so that memory stays bounded


class PointerSums(NamedTuple):
    """All that the loss needs of the pointer. Each is the logarithm of a weight, `[B, T]`."""

    gate: Tensor
    over_all: Tensor
    over_matching: Tensor  # of the entries whose id is the target


class PointerCache(NamedTuple):
    """The last entries, up to the reach. A document's end takes the ids from all of them."""

    keys: Tensor  # [B, entries, dim], the newest last
    ids: Tensor  # [B, entries]
    last: Tensor  # [B, 1, columns]: the last position's projection, for the next token's key
    position: Tensor  # [B], of the last token; -1 before the first


class Pointer(nn.Module):
    fp8 = False  # too small to gain from it

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.reach = config.pointer_reach
        self.width = config.width
        self.dim = min(HEAD_DIM, config.width)
        self.pairs = min(ROPE_PAIRS, self.dim // 4) if config.pointer_rope else 0
        self.columns = 3 * self.dim + GATE_COLUMNS  # q, the two parts of a key, and the gate
        self.project = linear(config.width, self.columns, config.width**-0.5)
        with torch.no_grad():
            self.project.weight[2 * self.dim : 3 * self.dim] *= OWN_KEY_SCALE
            self.project.weight[3 * self.dim :] = 0
        self.log_scale = nn.Parameter(torch.zeros(1))  # of the scores
        self.gate_bias = nn.Parameter(torch.full((1,), GATE_BIAS))
        set_role(self.project.weight, "head")  # type: ignore[arg-type]
        record_roles(self)

    @traceable
    def forward(
        self, hidden: Tensor, cache: PointerCache | PointerRing | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`q` and `k` `[B, T, dim]`, the gate `[B, T]`, and the projection that they come from.

        With a `cache`, each starts with the last position that it has read.
        """
        packed, first = self.project(hidden), None
        if cache is not None:
            packed = torch.cat([cache.last.to(packed), packed], dim=1)
            first = cache.position.to(packed.device)
        scalars = self.log_scale, self.gate_bias
        q, k, gate = self.ops.pointer_norm(packed, *scalars, self.dim, self.pairs, first)
        return q, k, gate, packed

    def flops(self, seq_len: int) -> float:
        """Of a token's forward and backward pass, in a sequence of one document."""
        most = min(self.reach, seq_len - 1)
        mean_keys = most - most * (most + 1) / (2 * seq_len)
        forward = 2 * (3 * self.dim + 1) * self.width + 2 * self.dim * mean_keys
        return (3 if self.gate_bias.requires_grad else 1) * forward

    def sums(
        self, hidden: Tensor, tokens: Tensor, targets: Tensor, resets: Tensor | None
    ) -> PointerSums:
        """Over whole sequences, as in training."""
        q, k, gate, _ = self(hidden)
        sums = self.ops.pointer_logsumexp(q, k, tokens, targets, resets=resets, reach=self.reach)
        return PointerSums(gate, *sums)

    def read(
        self,
        hidden: Tensor,
        ids: Tensor,
        resets: Tensor | None,
        cache: PointerCache | PointerRing | None = None,
    ) -> "tuple[Candidates | StepCandidates, PointerCache | PointerRing]":
        """What each position may copy, and the cache after them. `ids` may hold `NO_ID`."""
        if cache is None:
            cache = self.prefill_state(len(ids))
        q, k, gate, packed = self(hidden, cache)
        q, k, gate = q[:, 1:], k[:, :-1], gate[:, 1:]
        ids = ids.to(q.device, torch.int64)
        resets = torch.zeros_like(ids, dtype=torch.bool) if resets is None else resets.to(q.device)
        if isinstance(cache, PointerRing):
            scores = self.ops.step_pointer(q, k, ids, resets, cache)
            cache.last.copy_(packed[:, -1:])
            cache.position.add_(1)
            return StepCandidates(gate, scores, cache.ids, self.ops), cache
        q, k = q.to(gate.dtype), k.to(gate.dtype)
        cache = PointerCache(*(part.to(q.device) for part in cache))

        has_begun = cache.position[:, None] >= 0
        has_key = torch.cat([has_begun, torch.ones_like(resets[:, 1:])], dim=1) & ~resets
        ids = torch.cat([cache.ids, ids.masked_fill(~has_key, NO_ID)], dim=1)
        keys = torch.cat([cache.keys.to(k), k], dim=1)
        documents = F.pad(resets.cumsum(1), (cache.ids.shape[1], 0))
        open_ids = ids.masked_fill(documents != documents[:, -1:], NO_ID)
        after = PointerCache(
            keys[:, -self.reach :],
            open_ids[:, -self.reach :],
            packed[:, -1:].to(gate.dtype),
            cache.position + hidden.shape[1],
        )
        return Candidates(q, gate, keys, ids, documents, self.reach), after

    def prefill_state(self, batch: int) -> PointerCache:
        return self._empty_cache(batch, 0)

    def initial_state(self, batch: int) -> PointerCache:
        return self._empty_cache(batch, self.reach)

    def _empty_cache(self, batch: int, entries: int) -> PointerCache:
        return PointerCache(
            zeros_beside(self.gate_bias, batch, entries, self.dim),
            zeros_beside(self.gate_bias, batch, entries, dtype=torch.int64) + NO_ID,
            zeros_beside(self.gate_bias, batch, 1, self.columns),
            zeros_beside(self.gate_bias, batch, dtype=torch.int64) - 1,
        )

    def for_steps(self, cache: PointerCache | PointerRing, steps: int) -> PointerRing:
        """`cache`, which has read a token or more, with room for so many steps of one token.

        A ring that is shorter than the reach has not yet gone round, so it can grow at its end.
        """
        entries = cache.ids.shape[1]
        if isinstance(cache, PointerRing):
            mask, offset = cache.mask, cache.offset
        else:
            mask = cache.keys.new_zeros(cache.ids.shape).masked_fill(cache.ids == NO_ID, -math.inf)
            offset = entries - cache.position
        room = min(steps, self.reach - entries)
        return PointerRing(
            F.pad(cache.keys, (0, 0, 0, room)),
            F.pad(cache.ids.clamp(min=0), (0, room)),
            cache.last.clone(memory_format=torch.contiguous_format),
            cache.position.clone(),
            F.pad(mask, (0, room), value=-math.inf),
            offset.clone(),
        )


def ids_of(inputs: Tensor) -> Tensor:
    """`[B, T]`: the tokens themselves, or `NO_ID` for embeddings `[B, T, width]`."""
    if inputs.is_floating_point():
        return torch.full(inputs.shape[:2], NO_ID, device=inputs.device)
    return inputs


class Candidates(NamedTuple):
    """What the positions of a piece of text may copy. Its own entries follow those of the cache."""

    queries: Tensor  # [B, T, dim]
    gate: Tensor  # [B, T]
    keys: Tensor  # [B, entries, dim]
    ids: Tensor  # [B, entries]
    documents: Tensor  # [B, entries]: a number that the entries of one document share
    reach: int

    def mixed(self, logits: Tensor, positions: Tensor | None = None) -> Tensor:
        """The mixture's log-probabilities, from the `logits` at `positions` `[B, K]`, or at all."""
        positions = self._all_positions() if positions is None else positions.to(self.ids.device)
        blocks = zip(logits.split(QUERY_BLOCK, 1), positions.split(QUERY_BLOCK, 1), strict=True)
        parts = []
        for block in blocks:
            if torch.is_grad_enabled():  # it would save several tensors of the logits' size
                parts.append(checkpoint(self._mixed_block, *block, use_reentrant=False))
            else:
                parts.append(self._mixed_block(*block))
        return torch.cat(parts, dim=1)

    def _mixed_block(self, logits: Tensor, positions: Tensor) -> Tensor:
        scores, ids = self._scores(positions)
        gate = self.gate.gather(1, positions)
        log_shares = torch.cat([gate[..., None], scores], dim=2).log_softmax(2)
        generated = logits.to(gate.device).log_softmax(2, dtype=gate.dtype) + log_shares[..., :1]
        copied = _log_sum_by_id(log_shares[..., 1:].exp(), ids.clamp(min=0), logits.shape[2])
        return torch.logaddexp(generated, copied).to(logits)

    def sums(self, targets: Tensor) -> PointerSums:
        over_all, over_matching = [], []
        for positions in self._all_positions().split(QUERY_BLOCK, 1):
            scores, ids = self._scores(positions)
            matches = ids[:, None] == targets.gather(1, positions)[..., None]
            over_all.append(scores.logsumexp(2))
            over_matching.append(scores.masked_fill(~matches, -math.inf).logsumexp(2))
        return PointerSums(self.gate, torch.cat(over_all, 1), torch.cat(over_matching, 1))

    def _all_positions(self) -> Tensor:
        return torch.arange(self.gate.shape[1], device=self.gate.device).expand_as(self.gate)

    def _scores(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`[B, K, N]` for the N entries near `positions`, with -inf where unseen; and their ids."""
        entries = self.ids.shape[1]
        own = positions + entries - self.gate.shape[1]
        first, stop = 0, entries
        if entries > self.reach + QUERY_BLOCK and own.numel():  # only then is it worth a wait
            first, stop = max(int(own.min()) - self.reach + 1, 0), int(own.max()) + 1
        keys, ids = self.keys[:, first:stop], self.ids[:, first:stop]
        age = own[..., None] - torch.arange(first, stop, device=own.device)
        same_document = (
            self.documents[:, None, first:stop] == self.documents.gather(1, own)[..., None]
        )
        is_seen = (age >= 0) & (age < self.reach) & same_document & (ids != NO_ID)[:, None]
        queries = self.queries.take_along_dim(positions[..., None], dim=1)
        with torch.autocast(keys.device.type, enabled=False):  # 16 bits would round the scores
            scores = queries @ keys.mT * score_scale(keys.shape[2])
        return scores.masked_fill(~is_seen, -math.inf), ids


class StepCandidates(NamedTuple):
    """Like `Candidates`, for one decoding step. It is good until the next step changes the ring."""

    gate: Tensor  # [B, 1]
    scores: Tensor  # [B, 1, entries]
    ids: Tensor  # [B, entries]
    ops: Ops

    def mixed(self, logits: Tensor, positions: Tensor | None = None) -> Tensor:
        """A step has one position, so there is none to choose."""
        return self.ops.step_mixture(logits, self.gate, self.scores, self.ids)


def _log_sum_by_id(shares: Tensor, ids: Tensor, classes: int) -> Tensor:
    """`[B, K, classes]`, from the `shares` `[B, K, N]` of the entries with `ids` `[B, N]`."""
    batch, positions, _ = shares.shape
    rows = (ids + classes * torch.arange(batch, device=ids.device)[:, None]).flatten()
    sums = shares.new_zeros(batch * classes, positions)
    # index_put is the deterministic scatter-add on CUDA, and index_add on a CPU.
    if shares.is_cuda:
        sums.index_put_((rows,), shares.mT.flatten(0, 1), accumulate=True)
    else:
        sums.index_add_(0, rows, shares.mT.flatten(0, 1))
    sums = sums.view(batch, classes, positions).mT
    least = torch.finfo(sums.dtype).tiny  # the logarithm of 0 would give a gradient of NaN
    return sums.clamp(min=least).log().masked_fill(sums < least, -math.inf)
