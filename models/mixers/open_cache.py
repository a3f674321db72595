"""The KV cache as decoding steps take it: with free slots, so that no step copies it."""

import torch
import torch.nn.functional as F

from ...kernels.rotary import Norm
from ...kernels.steps import OpenKVCache
from ...kernels.tokens import QK_EPS
from .heads import KVCache

PLAIN_NORMS = Norm(None, QK_EPS), Norm(None, QK_EPS)  # those of `qk_norm`


def opened(cache: KVCache | OpenKVCache, reach: int | None, steps: int) -> OpenKVCache:
    """The entries of `cache` within `reach`, and a free slot for each of so many `steps`.

    An open cache must be full, as it is after the steps that it was made for.
    """
    position = cache.counts[:, 0] if isinstance(cache, OpenKVCache) else cache.position
    cached = cache.keys.shape[1]
    filled = cached if reach is None else min(cached, reach)
    padding = (0, 0, 0, 0, filled - cached, steps)
    return OpenKVCache(
        counts=torch.stack([position, torch.full_like(position, filled)], dim=1),
        keys=F.pad(cache.keys, padding),
        values=F.pad(cache.values, padding),
        last_key=None if cache.last_key is None else cache.last_key.clone(),
        means=None,
        frequencies=None,
    )
