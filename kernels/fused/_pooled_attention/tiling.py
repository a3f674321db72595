"""Block sizes and indexing for the kernels of `pooled_attention`.

Chunks count from their document's start, so they lie anywhere in a packed sequence. But whole
chunks do not overlap, so the one that starts at token `s` has the slot `s // chunk_size` to itself.
A sequence has `T // chunk_size` slots whatever its documents, and a document's chunks fill
consecutive ones.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._device_functions import load_rows
from .._launch import INTERPRETED, acc_dtype_of, is_turing, next_power_of_2, register_limit

MAX_HEAD_DIM = 256  # a program holds whole heads


class Config(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys, or in `top_k` chunks
    num_warps: int
    num_stages: int
    maxnreg: int | None = None  # with 4 warps, 128 fits 4 programs on an SM and 168 fits 3


# For 16-bit inputs with head_dim <= 64. The chunk kernels load indices and then gather, and Triton
# shares the stages between those two levels: it takes 5 to prefetch the gathers.
CONFIGS = {
    "top_k": Config(128, 32, 4, 1),
    "chunk_forward": Config(64, 64, 4, 5, 128),
    "chunk_backward": Config(64, 64, 4, 5),
    "window_forward": Config(64, 64, 4, 3, 128),
    "window_dq": Config(64, 32, 4, 4),
    "window_dkdv": Config(32, 64, 4, 3),
    "delta": Config(64, 64, 4, 1),
}


def _pick_config(name: str, length: int, block_d: int, itemsize: int) -> Config:
    if INTERPRETED and itemsize > 2 and length >= 128:  # its cost is per tile, whatever the size
        return Config(64, 64, 4, 1)
    if itemsize == 2 and block_d <= 64:
        return CONFIGS[name]
    if itemsize == 2 and block_d == 128:  # dK and dV take twice the registers
        return Config(32 if name in ("chunk_backward", "window_dkdv") else 64, 64, 4, 2)
    block = 32 if block_d * itemsize <= 256 else 16  # fits 64 KiB of shared memory
    return Config(block, block, 4, 1)


def launch_arguments(name: str, q: Tensor) -> dict[str, Any]:
    """The sizes and launch options of the kernel that `name` stands for in CONFIGS."""
    _, length, heads, head_dim = q.shape
    block_d = next_power_of_2(head_dim, 16, MAX_HEAD_DIM)
    itemsize = max(q.itemsize, 4) if is_turing(q.device) else q.itemsize
    config = _pick_config(name, length, block_d, itemsize)
    return register_limit(config.maxnreg, q.device) | {
        "length": length,
        "heads": heads,
        "HEAD_DIM": head_dim,
        "ACC_DTYPE": acc_dtype_of(q.dtype),
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_D": block_d,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }


@triton.jit
def head_offset(batch_head: tl.tuple, heads: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Where one head starts in a contiguous `[B, heads, size]` tensor."""
    return (batch_head[0] * heads + batch_head[1]) * size


@triton.jit
def load_block(
    tensor: tl.tuple,
    batch_head: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    dims: tl.tuple,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """BLOCK rows from `start`, zero from `stop` on. In a loop, only a scalar offset varies."""
    pointer = tensor[0] + tl.cast(start, tl.int64) * tensor[2]
    shifted, rows = (pointer, tensor[1], tensor[2], tensor[3], tensor[4]), tl.arange(0, BLOCK)
    return load_rows(shifted, batch_head, rows, rows < stop - start, dims)


@triton.jit
def chunk_start(doc_start: tl.tensor, slot: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The first token of the chunk in `slot`, which always contains the slot's last token."""
    return slot * CHUNK + tl.load(doc_start + slot * CHUNK + (CHUNK - 1)) % CHUNK
