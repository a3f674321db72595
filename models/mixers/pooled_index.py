"""Pooled heads as an index: a query reads its near tokens, and the chunks whose mean key suits it.

A chunk's mean is too blurred to be read, but it says well where to look. That is MoBA's idea
(Lu et al., 2025); here the reach is bounded, and chunks count from each document's start.
"""

from typing import Any

from torch import Tensor

from ...kernels import Ops, eager
from ...kernels._tokens import chunk_reach
from ..config import ModelConfig
from .heads import Heads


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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, resets: Tensor) -> Tensor:
        return self.ops.pooled_attention(q, k, v, resets=resets, **self.options)

    def attend_last(self, q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor) -> Tensor:
        choices = eager.choose_chunks(q, k, doc_start, **self.options)
        sizes = (self.options[name] for name in ("chunk_size", "local", "window"))
        bounds = (doc_start, doc_start)  # eager reads only the starts
        return eager.attend_chunks(q, k, v, choices, bounds, *sizes)
