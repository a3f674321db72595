"""Causal attention through torch's `flex_attention`, which skips the blocks that no query sees."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .tokens import document_bounds

BLOCK = 128  # of the block mask
# For heads of 64 on Hopper these tiles take 0.59 ms with a window of 256, and 1.25 ms without, at
# 16×2048×12. torch's own take 0.70 and 1.39, and `varlen_attn` 0.83 and 1.64.
FORWARD_TILES = {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_warps": 4, "fwd_num_stages": 3}
HOPPER_TILES = {
    **FORWARD_TILES,
    "bwd_BLOCK_M1": 32,
    "bwd_BLOCK_N1": 128,
    "bwd_BLOCK_M2": 128,
    "bwd_BLOCK_N2": 32,
    "bwd_num_warps": 4,
    "bwd_num_stages": 3,
}

Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of batch, head, query and key


def suits(q: Tensor) -> bool:
    """Whether it has kernels for `q` `[B, T, heads, dim]`, and training will repay compiling."""
    trains = q.requires_grad and q.shape[1] >= BLOCK
    return trains and q.is_cuda and q.itemsize == 2 and q.shape[3] in (16, 32, 64, 128)


def block_mask(near: Tensor, far: Tensor, chosen: Predicate | None = None) -> BlockMask:
    """Query `t` sees the keys from `near[b, t]` to `t`, and those `chosen` from `far[b, t]` on.

    Neither bound falls along a sequence.
    """
    length = near.shape[1]
    blocks = torch.arange((length + BLOCK - 1) // BLOCK, device=near.device)
    starts, ends = blocks * BLOCK, (blocks * BLOCK + BLOCK - 1).clamp(max=length - 1)
    seen = (ends >= far[:, starts, None]) & (blocks <= blocks[:, None])
    whole = (starts >= near[:, ends, None]) & (blocks < blocks[:, None])

    def listed(kind: Tensor) -> tuple[Tensor, Tensor]:
        kind = kind[:, None].int()
        return kind.sum(3).int(), kind.argsort(dim=3, descending=True, stable=True).int()

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_near = (key <= query) & (key >= near[batch, query])
        return is_near if chosen is None else is_near | chosen(batch, head, query, key)

    lists = (*listed(seen & ~whole), *listed(whole))
    return BlockMask.from_kv_blocks(*lists, BLOCK, visible, seq_lengths=(length, length))


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, tiles: dict[str, Any], scale: float | None
) -> Tensor:
    """Over `[B, T, heads, dim]`. `k` and `v` may have fewer heads. It needs `torch.compile`."""
    hopper = not torch.version.hip and torch.cuda.get_device_capability(q.device)[0] == 9
    options: Any = tiles if hopper and q.shape[3] == 64 else None
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    is_grouped = q.shape[1] != k.shape[1]
    y: Any = flex_attention(
        q, k, v, block_mask=mask, scale=scale, enable_gqa=is_grouped, kernel_options=options
    )
    return y.transpose(1, 2)


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, resets: Tensor, window: int | None, scale: float
) -> Tensor:
    """Each query sees the last `window` tokens of its document, or else all. See `suits`.

    Neighbouring heads of `q` may share one of `k` and `v`. This is a composite, and not public.
    """
    # The window is a tensor, so that one compilation serves every layer.
    size = resets.new_full((), window or q.shape[1], dtype=torch.int32)
    function = _in_window if torch.compiler.is_compiling() else _compiled_in_window()
    return function(q, k, v, document_bounds(resets, q)[0], size, scale)


def _in_window(
    q: Tensor, k: Tensor, v: Tensor, doc_start: Tensor, window: Tensor, scale: float
) -> Tensor:
    time = torch.arange(q.shape[1], device=q.device)
    first = doc_start.maximum(time - window + 1).int()
    return attend(q, k, v, block_mask(first, first), HOPPER_TILES, scale)


@functools.cache
def _compiled_in_window() -> Callable[..., Tensor]:
    """Made on first use, since `torch.compile` takes seconds to import."""
    return torch.compile(_in_window, dynamic=False)
