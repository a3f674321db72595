"""Causal attention within the document, over all of it or a sliding window, with RoPE.

Training on a GPU runs `ops.dense_attention`. Everything else runs SDPA with a dense mask, which
is the specification and compiles nothing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import Ops, flex
from ...kernels.steps import OpenKVCache
from ...kernels.tokens import rope_frequencies
from ..config import ModelConfig
from .heads import CachedHeads, Heads, KVCache, document_starts
from .open_cache import PLAIN_NORMS, opened


class DenseHeads(CachedHeads):
    """A base class of heads that see every key within their window, or else their document.

    A subclass is built from the config, the ops and the window.
    """

    ops: Ops
    window: int | None
    scale: float  # of the scores

    @classmethod
    def over_the_document(cls: Any, config: ModelConfig, *, ops: Ops) -> "DenseHeads":
        return cls(config, ops, None)

    @classmethod
    def over_a_window(cls: Any, config: ModelConfig, *, ops: Ops) -> "DenseHeads":
        return cls(config, ops, config.attention_window)

    def most_keys(self, seq_len: int) -> int:
        return self.window or seq_len

    def attend(self, q: Tensor, k: Tensor, v: Tensor, resets: Tensor) -> Tensor:
        if not flex.suits(q):
            return self.attend_in_blocks(q, k, v, document_starts(resets))
        return self.ops.dense_attention(q, k, v, resets, self.window, self.scale)

    def attend_last(self, q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor) -> Tensor:
        return attend_with_mask(q, k, v, doc_start, self.window, self.scale)


class Attention(DenseHeads, Heads):
    rope = True

    def __init__(self, config: ModelConfig, ops: Ops, window: int | None) -> None:
        super().__init__(config, ops, reach=None if window is None else window - 1)
        self.window = window
        self.scale = config.attention_scale / self.head_dim**0.5

    def _extend(self, packed: Tensor, resets: Tensor, cache: Any) -> tuple[Tensor, Any]:
        if not isinstance(cache, OpenKVCache):
            return super()._extend(packed, resets, cache)
        return self.step(packed.flatten(2, 3), resets, cache), cache

    def step(self, packed: Tensor, resets: Tensor, cache: OpenKVCache) -> Tensor:
        """From one token's projection `[B, 1, all heads, dim]` to the input of `out`."""
        own = {"scale": self.scale, "key_shift": self.key_shift, "norms": PLAIN_NORMS}
        return self.ops.step_attention(packed, resets, cache, local=self.window, **own)

    def for_steps(self, cache: KVCache | OpenKVCache, steps: int) -> OpenKVCache:
        return opened(cache, self.reach, steps)._replace(frequencies=rope_frequencies(cache.keys))


def attend_with_mask(
    q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor, window: int | None, scale: float
) -> Tensor:
    """`attend_last` by SDPA. Neighbouring heads of `q` may share one of `k` and `v`."""
    key = torch.arange(k.shape[1], device=q.device)
    queries = slice(-q.shape[1], None)
    age = key[queries, None] - key
    visible = (age >= 0) & (age < (window or len(key))) & (key >= doc_start[:, queries, None])
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    if q.shape[1] == k.shape[1]:
        y = F.scaled_dot_product_attention(q, k, v, visible[:, None], scale=scale)
        return y.transpose(1, 2)
    # A group's heads go in as more queries of one head, so no key or value is copied.
    group = q.shape[1] // k.shape[1]
    stacked = q.unflatten(1, (-1, group)).flatten(2, 3)
    mask = visible.repeat(1, group, 1)[:, None]
    y = F.scaled_dot_product_attention(stacked, k, v, mask, scale=scale)
    return y.unflatten(2, (group, -1)).flatten(1, 2).transpose(1, 2)
