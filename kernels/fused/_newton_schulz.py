"""Muon's Newton-Schulz iteration on a stack of matrices.

    G = X·Xᵀ,  F = b·G + c·G·G,  X = a·X + F·X        (transposed, for a tall X)

G and F are symmetric, so only the tiles on and below the diagonal are computed, and each is stored
twice. The sums are epilogues, where `baddbmm` would first copy its addend.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._muon import NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, normalised
from ._device_functions import block_offsets, dot, load, store
from ._launch import INTERPRETED, cdiv, is_hopper, launch, next_power_of_2, strided

NUM_STAGES = 3


@triton.jit
def _matrix(stack: tl.tuple, index: tl.tensor) -> tl.tuple:
    return stack[0] + index * stack[1], stack[2], stack[3]


@triton.jit
def stacked_matmul_kernel(
    a: tl.tuple,  # [n, rows, depth]
    b: tl.tuple,  # [n, depth, columns]
    addend: tl.tuple,
    out: tl.tuple,  # alpha·a·b + beta·addend
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    tiles: tl.tensor,  # of one matrix
    alpha: tl.tensor,
    beta: tl.tensor,
    SYMMETRIC: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    index, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    if SYMMETRIC:  # tile = m·(m + 1)/2 + n; 2 in place of 1 keeps the root clear of whole numbers
        tile_m = ((tl.sqrt((8 * tile + 2).to(tl.float32)) - 1) / 2).to(tl.int32)
        tile_n = tile - tile_m * (tile_m + 1) // 2
    else:
        tile_m, tile_n = tile // tl.cdiv(columns, BLOCK), tile % tl.cdiv(columns, BLOCK)
    row, column = block_offsets(tile_m, BLOCK), block_offsets(tile_n, BLOCK)
    in_rows, in_columns = (row < rows)[:, None], (column < columns)[None, :]
    acc = tl.full((BLOCK, BLOCK), 0, tl.float32)
    for block in range(tl.cdiv(depth, BLOCK_K)):
        k = block_offsets(block, BLOCK_K)
        left = load(_matrix(a, index), row, k, in_rows & (k < depth)[None, :], tl.bfloat16)
        right = load(_matrix(b, index), k, column, (k < depth)[:, None] & in_columns, tl.bfloat16)
        acc = dot(left, right, acc)
    mask = in_rows & in_columns
    if addend is not None:
        acc = alpha * acc + beta * load(_matrix(addend, index), row, column, mask, tl.float32)
    result = _matrix(out, index)
    store(result, row, column, mask, acc)
    if SYMMETRIC and tile_m != tile_n:
        store((result[0], result[2], result[1]), row, column, mask, acc)


def _matmul(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    symmetric: bool = False,
) -> Tensor:
    (count, rows, depth), columns = a.shape, b.shape[2]
    block = next_power_of_2(min(rows, columns), 64, 128 if is_hopper(a.device) else 64)
    tiles_m = cdiv(rows, block)
    tiles = tiles_m * (tiles_m + 1) // 2 if symmetric else tiles_m * cdiv(columns, block)
    out = a.new_empty(count, rows, columns)
    launch(
        stacked_matmul_kernel,
        count * tiles,
        a.device,
        a=strided(a),
        b=strided(b),
        addend=strided(addend),
        out=strided(out),
        rows=rows,
        columns=columns,
        depth=depth,
        tiles=tiles,
        alpha=alpha,
        beta=beta,
        SYMMETRIC=symmetric,
        BLOCK=block,
        BLOCK_K=128 if INTERPRETED else 64,
        num_warps=4,
        num_stages=NUM_STAGES,
    )
    return out


def orthogonalised(stack: Tensor) -> Tensor:
    (a, b, c), tall = NEWTON_SCHULZ, stack.shape[1] > stack.shape[2]
    x = normalised(stack)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = _matmul(x.mT, x, symmetric=True) if tall else _matmul(x, x.mT, symmetric=True)
        factor = _matmul(gram, gram.mT, gram, alpha=c, beta=b, symmetric=True)
        x = _matmul(x, factor, x, beta=a) if tall else _matmul(factor, x, x, beta=a)
    return x
