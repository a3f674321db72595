"""The attention of Llama, Mistral and Qwen: RoPE, and query heads that share keys and values."""

import torch
from torch import Tensor, nn

from ...kernels import Ops
from ...kernels.rotary import Norm
from ...kernels.steps import OpenKVCache
from ..config import ModelConfig
from ..layers import initialised, linear, output_std
from ..promises import only_projects, traceable
from ..rope import Rope
from ..states import zeros_beside
from .attention import DenseHeads
from .heads import KVCache, document_starts
from .open_cache import opened


class LlamaAttention(DenseHeads):
    def __init__(self, config: ModelConfig, ops: Ops, window: int | None) -> None:
        super().__init__(reach=None if window is None else window - 1)
        self.ops = ops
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

    def flops(self, seq_len: int) -> float:
        weights = self.project.weight.numel() + self.out.weight.numel()
        return 6 * (weights + 2 * self.query_heads * self.head_dim * self.mean_keys(seq_len))

    @traceable
    @only_projects("project")
    def forward(
        self, x: Tensor, resets: Tensor | None = None, state: KVCache | OpenKVCache | None = None
    ) -> tuple[Tensor, KVCache | OpenKVCache | None]:
        packed = self.project(x).unflatten(2, (-1, self.head_dim))
        if resets is None:
            resets = packed.new_zeros(packed.shape[:2], dtype=torch.bool)
        time = torch.arange(packed.shape[1], device=packed.device)
        if state is None:
            # RoPE is relative, so the index in the sequence serves every document.
            y = self.attend(*self._split(packed, time[None]), resets)
        elif isinstance(state, OpenKVCache):
            y = self.step(packed, resets, state)
        else:
            starts = document_starts(resets, state.position[:, None])
            q, k, v = self._split(packed, time - starts)
            y, state = self.attend_with_cache(q, k, v, resets, starts, state)
        return self.out(y.flatten(2)), state

    def _split(self, packed: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        table = self.rope.table(positions)
        return self.ops.rope_norm(packed, self.kv_heads, table, self.q_gain, self.k_gain, self.eps)

    def step(self, packed: Tensor, resets: Tensor, cache: OpenKVCache) -> Tensor:
        """From one token's projection `[B, 1, all heads, dim]` to the input of `out`."""
        norms = None
        if self.q_gain is not None:
            norms = Norm(self.q_gain, self.eps), Norm(self.k_gain, self.eps)
        own = {"scale": self.scale, "norms": norms, "rope_scale": self.rope.magnitude}
        return self.ops.step_attention(packed, resets, cache, local=self.window, **own)

    def for_steps(self, cache: KVCache | OpenKVCache, steps: int) -> OpenKVCache:
        frequencies = self.rope.frequencies(cache.keys.device)
        return opened(cache, self.reach, steps)._replace(frequencies=frequencies)

    def prefill_state(self, batch: int) -> KVCache:
        weight = self.out.weight
        position = zeros_beside(weight, batch, dtype=torch.int64)
        empty = zeros_beside(weight, batch, 0, self.kv_heads, self.head_dim, dtype=torch.float32)
        return KVCache(position, None, empty, empty)
