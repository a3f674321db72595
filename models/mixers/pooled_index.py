"""Pooled heads as an index: a query reads its near tokens, and the chunks whose mean key suits it.

A chunk's mean is too blurred to be read, but it says well where to look. That is MoBA's idea
(Lu et al., 2025); here the reach is bounded, and chunks count from each document's start.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import Ops, eager
from ...kernels.tokens import chunk_reach
from ..config import ModelConfig
from .heads import Heads, KVCache


class OpenKVCache(NamedTuple):
    """A `KVCache` with free slots after its entries, which steps of one token fill in place."""

    counts: Tensor  # [B, 2]: tokens of the current document so far, and filled slots
    last_key: Tensor
    keys: Tensor
    values: Tensor


class IndexedHeads(Heads):
    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        self.options: dict[str, Any] = {
            "chunk_size": config.pooled_chunk,
            "local": config.pooled_local,
            "top": config.pooled_top,
            "window": config.pooled_window,
        }
        super().__init__(config, ops, reach=chunk_reach(**self.options))
        if config.pooled_recency:  # a plugin's function need not take it
            self.options["recency"] = config.pooled_recency

    @classmethod
    def from_config(cls, config: ModelConfig, *, ops: Ops) -> "IndexedHeads":
        return cls(config, ops)

    def most_keys(self, seq_len: int) -> int:
        return self.options["local"] + self.options["top"] * self.options["chunk_size"]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, resets: Tensor) -> Tensor:
        return self.ops.pooled_attention(q, k, v, resets=resets, **self.options)

    def attend_last(self, q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor) -> Tensor:
        return eager.attend_last(q, k, v, doc_start, **self.options)

    def _extend(self, packed: Tensor, resets: Tensor, cache: Any) -> tuple[Tensor, Any]:
        if not isinstance(cache, OpenKVCache):
            return super()._extend(packed, resets, cache)
        y, counts = self.ops.pooled_step(packed, self.key_shift, resets, cache, **self.options)
        return y, cache._replace(counts=counts)

    def for_steps(self, cache: KVCache | OpenKVCache, steps: int) -> OpenKVCache:
        """An open cache must be full, as it is after the steps that it was made for."""
        position = cache.counts[:, 0] if isinstance(cache, OpenKVCache) else cache.position
        filled = self._within_reach(cache.keys.shape[1])
        padding = (0, 0, 0, 0, filled - cache.keys.shape[1], steps)
        counts = torch.stack([position, torch.full_like(position, filled)], dim=1)
        keys, values = F.pad(cache.keys, padding), F.pad(cache.values, padding)
        return OpenKVCache(counts, cache.last_key.contiguous(), keys, values)
