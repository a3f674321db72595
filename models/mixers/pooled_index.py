"""Pooled heads as an index: a query reads its near tokens, and the chunks whose mean key suits it.

A chunk's mean is too blurred to be read, but it says well where to look. That is MoBA's idea
(Lu et al., 2025); here the reach is bounded, and chunks count from each document's start.
"""

from typing import Any

from torch import Tensor

from ...kernels import Ops, eager
from ...kernels.steps import OpenKVCache, chunk_means
from ...kernels.tokens import chunk_reach
from ..config import ModelConfig
from .heads import Heads, KVCache
from .open_cache import PLAIN_NORMS, opened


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
        return self.step(packed.flatten(2, 3), resets, cache), cache

    def step(self, packed: Tensor, resets: Tensor, cache: OpenKVCache) -> Tensor:
        """From one token's projection `[B, 1, all heads, dim]` to the input of `out`."""
        own = {"scale": self.head_dim**-0.5, "key_shift": self.key_shift, "norms": PLAIN_NORMS}
        return self.ops.step_attention(packed, resets, cache, **own, **self.options)

    def for_steps(self, cache: KVCache | OpenKVCache, steps: int) -> OpenKVCache:
        cache = opened(cache, self.reach, steps)
        if not self.options["top"]:
            return cache
        position, filled = cache.counts.unbind(1)
        means = chunk_means(cache.keys, filled - position, self.options["chunk_size"])
        return cache._replace(means=means)
