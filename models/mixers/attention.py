"""Causal attention within the document, over all of it or a sliding window, with RoPE.

Training on a GPU runs `flex_attention`, compiled together with the key shift, the norms and RoPE.
Everything else runs SDPA with a dense mask, which is the specification and compiles nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ...kernels import Ops
from ..config import ModelConfig
from .heads import Heads, document_positions, shifted_and_normed
from .registry import register_mixer

ROPE_BASE = 1e4
BLOCK = 128  # of flex_attention's block mask
QUERY_BLOCK = 1024  # queries that share a dense mask
# For heads of 64 on Hopper these tiles take 0.59 ms with a window of 256, and 1.25 ms without, at
# 16×2048×12. torch's own take 0.70 and 1.39, and `varlen_attn` 0.83 and 1.64.
HOPPER_TILES = {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_warps": 4, "fwd_num_stages": 3}
HOPPER_TILES |= {"bwd_BLOCK_M1": 32, "bwd_BLOCK_N1": 128, "bwd_BLOCK_M2": 128, "bwd_BLOCK_N2": 32}
HOPPER_TILES |= {"bwd_num_warps": 4, "bwd_num_stages": 3}


class KVCache(NamedTuple):
    position: Tensor  # [B], tokens of the current document so far
    last_key: Tensor  # [B, heads, dim], before the shift
    keys: Tensor  # [B, cached, heads, dim], like values; with a window, `cached` is fixed
    values: Tensor


class Attention(Heads):
    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__(config)
        self.window = window

    def initial_state(self, batch: int) -> KVCache:
        like, head = self.key_shift, (self.width // self.head_dim, self.head_dim)
        keys = like.new_zeros(batch, self.window - 1 if self.window else 0, *head)
        position = like.new_zeros(batch, dtype=torch.int64)
        return KVCache(position, like.new_zeros(batch, *head), keys, keys.clone())

    def forward(
        self, x: Tensor, resets: Tensor | None = None, state: KVCache | None = None
    ) -> tuple[Tensor, KVCache | None]:
        packed = self.packed(x)
        resets = x.new_zeros(x.shape[:2], dtype=torch.bool) if resets is None else resets
        trains = state is None and packed.requires_grad and x.shape[1] >= BLOCK
        if trains and x.is_cuda and packed.itemsize == 2 and self.head_dim in (16, 32, 64, 128):
            y = self._flex(packed, resets)
        else:
            y, state = self._dense(packed, resets, state)
        return self.out(y.flatten(2)), state

    def _flex(self, packed: Tensor, resets: Tensor) -> Tensor:
        length, device = packed.shape[1], packed.device
        # RoPE is relative, so one table by the place in the row serves every document.
        rope = _rope_table(torch.arange(length, device=device), self.head_dim, torch.float32)
        window = resets.new_full((), self.window or length, dtype=torch.int32)  # one compilation
        hopper = not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
        tiles = HOPPER_TILES if hopper and self.head_dim == 64 else None
        return _compiled_flex()(packed, self.key_shift, resets, rope, window, tiles)

    def _dense(
        self, packed: Tensor, resets: Tensor, state: KVCache | None
    ) -> tuple[Tensor, KVCache | None]:
        length = packed.shape[1]
        position = document_positions(resets, state.position[:, None] if state else 0)
        q, k, v = shifted_and_normed(
            packed, self.key_shift, resets, state.last_key if state else None
        )
        rope = _rope_table(position, self.head_dim, q.dtype)
        q, k = (_rotate(each, *rope).to(v.dtype) for each in (q, k))
        if state:
            k, v = (
                torch.cat([a.to(b.dtype), b], 1) for a, b in zip(state[2:], (k, v), strict=True)
            )
        cached, parts = k.shape[1] - length, []
        reach = position.clamp(max=self.window - 1) if self.window else position
        for start in range(0, length, QUERY_BLOCK):
            stop = min(start + QUERY_BLOCK, length)
            keys = slice(
                max(cached + start - self.window + 1, 0) if self.window else 0, cached + stop
            )
            time = torch.arange(keys.start, keys.stop, device=q.device)
            age = time[start - stop :, None] - time
            mask = (age >= 0) & (age <= reach[:, None, start:stop, None])
            block = [x.transpose(1, 2) for x in (q[:, start:stop], k[:, keys], v[:, keys])]
            y = F.scaled_dot_product_attention(block[0], block[1], block[2], mask)
            parts.append(y.transpose(1, 2))
        if state:
            kept = slice(length if self.window else 0, None)
            state = KVCache(position[:, -1] + 1, packed[:, -1, 1], k[:, kept], v[:, kept])
        return torch.cat(parts, dim=1), state


def _rope_table(position: Tensor, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    channel = torch.arange(head_dim // 2, device=position.device, dtype=dtype)
    angles = position[..., None, None] * ROPE_BASE ** (channel * (-2 / head_dim))
    return angles.cos(), angles.sin()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # With a flip, inductor fuses this into the norm. With a cat of two halves it does not.
    swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return x * torch.cat([cos, cos], -1) + swapped * torch.cat([-sin, sin], -1)


def block_mask(first: Tensor) -> BlockMask:
    """Query `t` sees the keys from `first[b, t]`, which never falls, to `t`."""
    length = first.shape[1]
    blocks = torch.arange(-(-length // BLOCK), device=first.device)
    starts, ends = blocks * BLOCK, (blocks * BLOCK + BLOCK - 1).clamp(max=length - 1)
    seen = (ends >= first[:, starts, None]) & (blocks <= blocks[:, None])
    whole = (starts >= first[:, ends, None]) & (blocks < blocks[:, None])

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        chosen = chosen[:, None].int()
        return chosen.sum(3).int(), chosen.argsort(dim=3, descending=True, stable=True).int()

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[row, query])

    lists = (*listed(seen & ~whole), *listed(whole))
    return BlockMask.from_kv_blocks(*lists, BLOCK, visible, seq_lengths=(length, length))


def _flex(
    packed: Tensor,
    key_shift: Tensor,
    resets: Tensor,
    rope: tuple[Tensor, Tensor],
    window: Tensor,
    tiles: Any,
) -> Tensor:
    q, k, v = shifted_and_normed(packed, key_shift, resets)
    q, k = (_rotate(each, *rope).to(v.dtype) for each in (q, k))
    time = torch.arange(packed.shape[1], device=packed.device)
    mask = block_mask((time - document_positions(resets).minimum(window - 1)).int())
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return flex_attention(q, k, v, block_mask=mask, kernel_options=tiles).transpose(1, 2)


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    """Made on first use, since `torch.compile` takes seconds to import."""
    return torch.compile(_flex, dynamic=False)


@register_mixer("attention")
def _whole_document(config: ModelConfig, *, ops: Ops) -> Attention:
    return Attention(config, None)


@register_mixer("window")
def _sliding_window(config: ModelConfig, *, ops: Ops) -> Attention:
    return Attention(config, config.attention_window)
