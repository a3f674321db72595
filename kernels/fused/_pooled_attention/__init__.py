"""Attention over a sliding window and over a few chunks, chosen by their mean key.

| Module | Job |
|---|---|
| `ops.py` | The formulas, the order of the kernels, and the registered ops |
| `top_k.py` | The chunks' mean keys, and each query's choice |
| `buckets.py` | A counting sort of the (query, chunk) pairs by chunk |
| `chunks.py` | Attention to the chosen chunks, one program for each chunk |
| `window.py` | Sliding-window flash attention, which also merges in the chunks' results |
| `tiling.py` | Block sizes, and the indexing that the kernels share |
"""

from .ops import attend_chunks, choose_chunks, pooled_attention

__all__ = ["attend_chunks", "choose_chunks", "pooled_attention"]
