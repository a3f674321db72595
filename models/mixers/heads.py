"""What attention heads share: their projections, the key shift, the QK norm and the KV cache.

Each key takes in a share of the one before it, so that one layer can find what followed a token.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import Ops, eager
from ..config import ModelConfig
from ..layers import fp8_sites, initialised, linear, output_std
from ..promises import only_projects, traceable
from ..states import zeros_beside

QUERY_BLOCK = 512  # queries that share a dense mask


class KVCache(NamedTuple):
    """It grows with the text, up to the tokens that the heads can reach."""

    position: Tensor  # [B], tokens of the current document so far
    last_key: Any  # [B, heads, dim], before the shift; None for heads that have no shift
    keys: Tensor  # [B, cached, heads, dim], like values; the newest last
    values: Tensor


class StaticKVCache(KVCache):
    """It keeps its size, as a CUDA graph needs: each new token pushes the oldest entry out."""


class CachedHeads(nn.Module):
    """Causal attention of any kind, on a whole sequence or from a KV cache."""

    def __init__(self, reach: int | None) -> None:
        """`reach` is the most tokens before its own that a query may read; None for all."""
        super().__init__()
        self.reach = reach

    def most_keys(self, seq_len: int) -> int:
        """That one query reads."""
        raise NotImplementedError

    def mean_keys(self, seq_len: int) -> float:
        """That a causal query sees, in a sequence of one document."""
        most = min(self.most_keys(seq_len), seq_len)
        return most - most * (most - 1) / (2 * seq_len)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, resets: Tensor) -> Tensor:
        """Over whole sequences `[B, T, heads, dim]`."""
        raise NotImplementedError

    def attend_last(self, q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor) -> Tensor:
        """`q` is of the last tokens of `k`. `doc_start` is of every key, and may be negative."""
        raise NotImplementedError

    def prefill_state(self, batch: int) -> KVCache:
        raise NotImplementedError

    def attend_with_cache(
        self, q: Tensor, k: Tensor, v: Tensor, resets: Tensor, starts: Tensor, cache: KVCache
    ) -> tuple[Tensor, KVCache]:
        """Of the tokens after those in `cache`. `starts` are their `document_starts`."""
        length, cached = q.shape[1], cache.keys.shape[1]
        before = cache.position[:, None]
        if cached:
            k, v = torch.cat([cache.keys.to(k), k], 1), torch.cat([cache.values.to(v), v], 1)
            doc_start = cached + torch.cat([-before.expand(-1, cached), starts], 1)
            y = self.attend_in_blocks(q, k, v, doc_start)
        else:
            y = self.attend(q, k, v, resets)
        kept = cached if isinstance(cache, StaticKVCache) else self._within_reach(cached + length)
        k, v = k[:, cached + length - kept :], v[:, cached + length - kept :]
        return y, type(cache)(length - starts[:, -1], cache.last_key, k, v)

    def attend_in_blocks(self, q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor) -> Tensor:
        """`attend_last` on blocks of queries, each with only the keys that it reaches."""
        parts = []
        stop = k.shape[1] - q.shape[1]
        for block in q.split(QUERY_BLOCK, dim=1):
            first = stop - self._within_reach(stop)
            stop += block.shape[1]
            keys = slice(first, stop)
            parts.append(
                self.attend_last(block, k[:, keys], v[:, keys], doc_start[:, keys] - first)
            )
        return torch.cat(parts, dim=1)

    def _within_reach(self, tokens: int) -> int:
        return tokens if self.reach is None else min(tokens, self.reach)

    def with_room(self, cache: KVCache, tokens: int) -> StaticKVCache:
        """`cache` at a fixed size, at which so many more tokens push out nothing of use."""
        cached = cache.keys.shape[1]
        padding = (0, 0, 0, 0, self._within_reach(cached + tokens) - cached, 0)
        keys, values = F.pad(cache.keys, padding), F.pad(cache.values, padding)
        return StaticKVCache(cache.position, cache.last_key, keys, values)

    def for_steps(self, cache: Any, steps: int) -> Any:
        """`cache` as so many decoding steps of one token take it. They may change it in place."""
        return self.with_room(cache, steps)

    def initial_state(self, batch: int) -> KVCache:
        cache = self.prefill_state(batch)
        return cache if self.reach is None else self.with_room(cache, self.reach)


class Heads(CachedHeads):
    """With the key shift and the QK norm, and as wide as the model."""

    rope = False

    def __init__(self, config: ModelConfig, ops: Ops, reach: int | None) -> None:
        super().__init__(reach)
        self.ops = ops
        self.width = config.width
        self.head_dim = config.pooled_head_dim
        self.project = linear(config.width, config.width, parts=3)  # q, k and v
        self.out = linear(config.width, config.width, output_std(config))
        self.key_shift = nn.Parameter(torch.full((config.width,), 0.5))
        initialised(self, config, output=self.out)

    def flops(self, seq_len: int) -> float:
        return 6 * (4 * self.width**2 + 2 * self.width * self.mean_keys(seq_len))

    @traceable
    @only_projects("project")
    def forward(
        self, x: Tensor, resets: Tensor | None = None, state: KVCache | None = None
    ) -> tuple[Tensor, KVCache | None]:
        if resets is None:
            resets = zeros_beside(self.key_shift, *x.shape[:2], dtype=torch.bool)
        if state is None:
            y = self.attend(*self._normed_heads(x, resets), resets)
        else:
            y, state = self._extend(self._packed(x), resets, state)
        return self.out(y.flatten(2)), state

    def _packed(self, x: Tensor) -> Tensor:
        return self.project(x).unflatten(2, (3, -1, self.head_dim))

    def _normed_heads(self, x: Tensor, resets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sites = fp8_sites(self.project)
        if sites:  # the same as below, but the norm writes its gradient in fp8
            weights = self.project.weight, self.key_shift
            options = self.head_dim, self.rope
            return self.ops.fp8_qk_norm(x, *weights, resets, *options, sites.of_matmul())
        return self.ops.qk_norm(self._packed(x), self.key_shift, resets, self.rope)

    def _extend(self, packed: Tensor, resets: Tensor, cache: KVCache) -> tuple[Tensor, KVCache]:
        time = torch.arange(packed.shape[1], device=packed.device)
        starts = document_starts(resets, cache.position[:, None])
        q, k, v = eager.qk_norm(
            packed, self.key_shift, resets, self.rope, time - starts, cache.last_key
        )
        y, cache = self.attend_with_cache(q, k, v, resets, starts, cache)
        return y, cache._replace(last_key=packed[:, -1, 1])

    def prefill_state(self, batch: int) -> KVCache:
        heads = self.width // self.head_dim
        position = zeros_beside(self.key_shift, batch, dtype=torch.int64)
        last_key = zeros_beside(self.key_shift, batch, heads, self.head_dim)
        empty = zeros_beside(self.key_shift, batch, 0, heads, self.head_dim)
        return KVCache(position, last_key, empty, empty)


def document_starts(resets: Tensor, before: Tensor | int = 0) -> Tensor:
    """`[B, T]`: where each token's document starts. `before` of its tokens come before."""
    time = torch.arange(resets.shape[1], device=resets.device)
    return torch.where(resets, time, -before).cummax(1).values
