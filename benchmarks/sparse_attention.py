"""`pooled_attention` beside other attention that reads 512 tokens a query, forward and backward.

    python benchmarks/sparse_attention.py

Needs a GPU and `pip install -e '.[peers]'`. NSA takes 16 query heads or more to a key head, so all
forms get 16 heads of 64. It reads one head's keys where the others read 16, and its heads share one
choice. Its sliding window needs flash-attn, so it chooses 8 chunks where we read 256 tokens and 4.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gatefuse.kernels import eager, fused
from gatefuse.recipes.measuring.ops.timing import seconds_per_call
from gatefuse.recipes.reporting.tables import Table, show

SHAPES = [(16, 2048), (1, 32768)]  # batch size and sequence length
HEADS, HEAD_DIM = 16, 64
ROUNDS = 3


def nsa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from fla.ops.nsa import parallel_nsa

    return parallel_nsa(q, k, v, g_cmp=q.new_ones(q.shape[:3]), block_counts=8, block_size=64)


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


FORMS: dict[str, tuple[Callable[..., Tensor], int]] = {  # each with its heads of keys
    "fused": (fused.pooled_attention, HEADS),
    "flex_attention": (torch.compile(eager.pooled_attention, dynamic=False), HEADS),
    "fla's NSA": (nsa, 1),
    "SDPA over the whole sequence": (dense, HEADS),
}


def milliseconds(name: str, shape: tuple[int, int]) -> float:
    function, key_heads = FORMS[name]
    inputs = [
        torch.randn(*shape, heads, HEAD_DIM, device="cuda", dtype=torch.bfloat16).requires_grad_()
        for heads in (HEADS, key_heads, key_heads)
    ]
    d_y = torch.randn_like(inputs[0])
    return 1e3 * seconds_per_call(
        lambda: torch.autograd.grad(function(*inputs), inputs, d_y), d_y.device, ROUNDS
    )


if __name__ == "__main__":
    rows = [[name, *(f"{milliseconds(name, shape):.2f}" for shape in SHAPES)] for name in FORMS]
    header = ("Form", *(f"{batch}×{length}, ms" for batch, length in SHAPES))
    show(Table(torch.cuda.get_device_name(), header, rows))
