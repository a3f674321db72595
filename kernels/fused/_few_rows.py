"""`x·Wᵀ`, with or without SwiGLU after it, for the few rows of a decoding step.

Such a product only reads its weight, so it needs no tensor core, and many small programs beat a
matmul's tiles. It has no backward pass.
"""

import triton
import triton.language as tl
from torch import Tensor

from ._device_functions import block_offsets, load, sigmoid, store
from ._launch import acc_dtype_of, cdiv, custom_op, launch, next_power_of_2, rows_per_block, strided

MAX_ROWS = 2  # each reads the weight again
BLOCK_SIZE, MAX_BLOCK_K = 8192, 2048


@triton.jit
def few_rows_kernel(
    x: tl.tuple,
    weight: tl.tuple,  # [columns, depth]; with SWIGLU, the gate's rows and then as many again
    y: tl.tuple,  # out
    columns: tl.tensor,
    depth: tl.tensor,
    SWIGLU: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    blocks = (columns + BLOCK_N - 1) // BLOCK_N
    row = block_offsets(tl.program_id(0) // blocks, 1)
    column = block_offsets(tl.program_id(0) % blocks, BLOCK_N)
    product, up = tl.full((BLOCK_N,), 0, ACC_DTYPE), tl.full((BLOCK_N,), 0, ACC_DTYPE)
    for block in range((depth + BLOCK_K - 1) // BLOCK_K):
        k = block_offsets(block, BLOCK_K)
        mask = (column < columns)[:, None] & (k < depth)[None, :]
        inputs = load(x, row, k, (k < depth)[None, :], ACC_DTYPE)
        weights = load(weight, column, k, mask, ACC_DTYPE)
        if SWIGLU:
            up += tl.sum(load(weight, columns + column, k, mask, ACC_DTYPE) * inputs, axis=1)
        product += tl.sum(weights * inputs, axis=1)
    if SWIGLU:
        product *= sigmoid(product) * up
    store(y, row, column, (column < columns)[None, :], product[None, :])


def _output(x: Tensor, weight: Tensor, swiglu: bool) -> Tensor:
    columns = weight.shape[0] // 2 if swiglu else weight.shape[0]
    return x.new_empty(x.shape[0], columns)


@custom_op
def few_rows(x: Tensor, weight: Tensor, swiglu: bool) -> Tensor:
    y = _output(x, weight, swiglu)
    block_k = next_power_of_2(x.shape[1], 16, MAX_BLOCK_K)
    block_n = rows_per_block(BLOCK_SIZE // 2 if swiglu else BLOCK_SIZE, block_k)
    launch(
        few_rows_kernel,
        len(y) * cdiv(y.shape[1], block_n),
        x.device,
        x=strided(x),
        weight=strided(weight),
        y=strided(y),
        columns=y.shape[1],
        depth=x.shape[1],
        SWIGLU=swiglu,
        ACC_DTYPE=acc_dtype_of(x.dtype),
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )
    return y


few_rows.register_fake(_output)
