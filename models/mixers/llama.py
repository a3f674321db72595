"""The attention of Llama, Mistral and Qwen: RoPE, and query heads that share keys and values."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...kernels import Ops, flex
from ...kernels.contract import accumulator
from ..config import ModelConfig
from ..layers import initialised, linear, output_std
from ..promises import only_projects, traceable
from ..rope import Rope, rotated
from ..states import zeros_beside
from .attention import attend_with_flex, attend_with_mask
from .heads import CachedHeads, KVCache, document_starts


class Norms(NamedTuple):
    """Qwen3's RMS norm on each head's query and key."""

    q_gain: Tensor
    k_gain: Tensor
    eps: float


class LlamaAttention(CachedHeads):
    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__(reach=None if window is None else window - 1)
        self.window = window
        self.head_dim = config.pooled_head_dim
        self.query_heads, self.kv_heads = config.head_counts()
        self.scale = config.attention_scale / self.head_dim**0.5
        self.rope = Rope(self.head_dim, config.rope_theta, dict(config.rope_scaling))
        self.eps = config.norm_eps

        # q, k and v. Muon takes parts of one size, so q counts as several.
        parts = self.query_heads // self.kv_heads + 2
        part = self.kv_heads * self.head_dim
        self.project = linear(config.width, part, parts=parts, bias=config.qkv_bias)
        inner = self.query_heads * self.head_dim
        self.out = linear(inner, config.width, output_std(config), bias=config.out_bias)
        self.q_gain = nn.Parameter(torch.ones(self.head_dim)) if config.qk_norm else None
        self.k_gain = nn.Parameter(torch.ones(self.head_dim)) if config.qk_norm else None
        initialised(self, config, output=self.out)

    @classmethod
    def over_the_document(cls, config: ModelConfig, *, ops: Ops) -> "LlamaAttention":
        return cls(config, None)

    @classmethod
    def over_a_window(cls, config: ModelConfig, *, ops: Ops) -> "LlamaAttention":
        return cls(config, config.attention_window)

    def most_keys(self, seq_len: int) -> int:
        return self.window or seq_len

    def flops(self, seq_len: int) -> float:
        weights = self.project.weight.numel() + self.out.weight.numel()
        return 6 * (weights + 2 * self.query_heads * self.head_dim * self.mean_keys(seq_len))

    @traceable
    @only_projects("project")
    def forward(
        self, x: Tensor, resets: Tensor | None = None, state: KVCache | None = None
    ) -> tuple[Tensor, KVCache | None]:
        packed = self.project(x).unflatten(2, (-1, self.head_dim))
        if resets is None:
            resets = packed.new_zeros(packed.shape[:2], dtype=torch.bool)
        time = torch.arange(packed.shape[1], device=packed.device)
        norms = None
        if self.q_gain is not None and self.k_gain is not None:
            norms = Norms(self.q_gain, self.k_gain, self.eps)

        if state is not None:
            starts = document_starts(resets, state.position[:, None])
            q, k, v = _split(packed, self.kv_heads, norms, self.rope.table(time - starts))
            y, state = self.attend_with_cache(q, k, v, resets, starts, state)
        elif flex.suits(packed):
            # RoPE is relative, so the index in the sequence serves every document.
            window = resets.new_full((), self.window or len(time), dtype=torch.int32)
            attend = _attend if torch.compiler.is_compiling() else _compiled_attend()
            table = self.rope.table(time)
            y = attend(packed, self.kv_heads, norms, table, resets, window, self.scale)
        else:
            y = self.attend(*_split(packed, self.kv_heads, norms, self.rope.table(time)), resets)
        return self.out(y.flatten(2)), state

    def attend(self, q: Tensor, k: Tensor, v: Tensor, resets: Tensor) -> Tensor:
        return self.attend_in_blocks(q, k, v, document_starts(resets))

    def attend_last(self, q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor) -> Tensor:
        return attend_with_mask(q, k, v, doc_start, self.window, self.scale)

    def prefill_state(self, batch: int) -> KVCache:
        weight = self.out.weight
        position = zeros_beside(weight, batch, dtype=torch.int64)
        empty = zeros_beside(weight, batch, 0, self.kv_heads, self.head_dim, dtype=torch.float32)
        return KVCache(position, None, empty, empty)


def _split(
    packed: Tensor, kv_heads: int, norms: Norms | None, table: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """`q`, `k` and `v` out of `packed` `[B, T, all their heads, dim]`, ready for attention."""
    q, k, v = packed.split([packed.shape[2] - 2 * kv_heads, kv_heads, kv_heads], dim=2)
    q, k = q.to(accumulator(v.dtype)), k.to(accumulator(v.dtype))
    if norms is not None:
        q, k = (x * (x.square().mean(3, keepdim=True) + norms.eps).rsqrt() for x in (q, k))
        q, k = q * norms.q_gain, k * norms.k_gain
    return rotated(q, *table).to(v.dtype), rotated(k, *table).to(v.dtype), v


def _attend(
    packed: Tensor,
    kv_heads: int,
    norms: Norms | None,
    table: tuple[Tensor, Tensor],
    resets: Tensor,
    window: Tensor,
    scale: float,
) -> Tensor:
    """The norms and RoPE are compiled with the attention, so that they are fused."""
    return attend_with_flex(*_split(packed, kv_heads, norms, table), resets, window, scale)


@functools.cache
def _compiled_attend() -> Callable[..., Tensor]:
    return torch.compile(_attend, dynamic=False)
