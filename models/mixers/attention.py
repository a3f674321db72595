"""Causal attention within the document, over all of it or a sliding window, with RoPE.

Training on a GPU runs `flex_attention`. Everything else runs SDPA with a dense mask, which is
the specification and compiles nothing.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import Ops, flex
from ..config import ModelConfig
from .heads import Heads, document_starts
from .registry import register_mixer


class Attention(Heads):
    rope = True

    def __init__(self, config: ModelConfig, ops: Ops, window: int | None) -> None:
        super().__init__(config, ops, reach=window and window - 1)
        self.window, self.scale = window, config.attention_scale / self.head_dim**0.5

    def attend(self, q: Tensor, k: Tensor, v: Tensor, resets: Tensor) -> Tensor:
        if not flex.suits(q):
            return self.attend_in_blocks(q, k, v, document_starts(resets))
        # The window is a tensor, so that one compilation serves every layer.
        window = resets.new_full((), self.window or q.shape[1], dtype=torch.int32)
        attend = _attend if torch.compiler.is_compiling() else _compiled_attend()
        return attend(q, k, v, resets, window, self.scale)

    def attend_last(self, q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor) -> Tensor:
        key, queries = torch.arange(k.shape[1], device=q.device), slice(-q.shape[1], None)
        age = key[queries, None] - key
        visible = (
            (age >= 0) & (age < (self.window or len(key))) & (key >= doc_start[:, queries, None])
        )
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, visible[:, None], scale=self.scale)
        return y.transpose(1, 2)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, resets: Tensor, window: Tensor, scale: float
) -> Tensor:
    time = torch.arange(q.shape[1], device=q.device)
    first = document_starts(resets).maximum(time - window + 1).int()
    return flex.attend(q, k, v, flex.block_mask(first, first), flex.HOPPER_TILES, scale)


@functools.cache
def _compiled_attend() -> Callable[..., Tensor]:
    """Made on first use, since `torch.compile` takes seconds to import."""
    return torch.compile(_attend, dynamic=False)


@register_mixer("attention")
def _whole_document(config: ModelConfig, *, ops: Ops) -> Attention:
    return Attention(config, ops, None)


@register_mixer("window")
def _sliding_window(config: ModelConfig, *, ops: Ops) -> Attention:
    return Attention(config, ops, config.attention_window)
