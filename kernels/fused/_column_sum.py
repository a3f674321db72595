"""The sum of the partial gradients that programs leave, in a fixed order.

`torch.sum` takes 8 µs on a thousand rows, which is 3% of a step of `mini` over all its layers.
"""

import triton
import triton.language as tl
from torch import Tensor

from ._device_functions import block_offsets, load
from ._launch import INTERPRETED, cdiv, launch, strided

BLOCK_M, BLOCK_N, NUM_WARPS = (64, 512, 8) if INTERPRETED else (1024, 8, 8)


@triton.jit(do_not_specialize=["rows"])
def column_sum_kernel(
    partials: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    column = block_offsets(tl.program_id(0), BLOCK_N)
    acc = tl.full((BLOCK_M, BLOCK_N), 0, out.dtype.element_ty)
    for block in range((rows + BLOCK_M - 1) // BLOCK_M):
        row = block_offsets(block, BLOCK_M)
        acc += load(partials, row, column, (row < rows)[:, None] & (column < width), acc.dtype)
    tl.store(out + column, tl.sum(acc, axis=0), column < width)


def column_sum(partials: Tensor, *, out: Tensor) -> None:
    rows, width = partials.shape
    launch(
        column_sum_kernel,
        cdiv(width, BLOCK_N),
        out.device,
        partials=strided(partials),
        out=out,
        rows=rows,
        width=width,
        BLOCK_M=BLOCK_M,
        BLOCK_N=BLOCK_N,
        num_warps=NUM_WARPS,
    )
