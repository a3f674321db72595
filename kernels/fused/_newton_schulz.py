"""Muon's Newton-Schulz iteration on a stack of matrices.

    G = X·Xᵀ,  F = b·G + c·G·G,  X = a·X + F·X        (transposed, for a tall X)

G and F are symmetric, so only the tiles on and below the diagonal are computed, and each is stored
twice. The sums are epilogues, where `baddbmm` would first copy its addend. So is the first
division of X by its norm.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._muon import NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, norms
from ._device_functions import block_offsets, dot, load, store, upcast
from ._launch import INTERPRETED, cdiv, is_hopper, launch, next_power_of_2, strided

BLOCK_K, NUM_WARPS, NUM_STAGES = 128 if INTERPRETED else 64, 4, 3
MAX_BLOCK = 128


@triton.jit
def _matrix(stack: tl.tuple, index: tl.tensor) -> tl.tuple:
    return stack[0] + index * stack[1], stack[2], stack[3]


@triton.jit
def stacked_matmul_kernel(
    a: tl.tuple,  # [n, rows, depth]
    b: tl.tuple,  # [n, depth, columns]
    addend: tl.tuple,
    norm: tl.tensor,  # [n]; if given, it divides the result, twice if that is SYMMETRIC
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
    if norm is not None:
        inverse = 1 / upcast(tl.load(norm + index), tl.float32)
        acc *= inverse * inverse if SYMMETRIC else inverse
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
    norm: Tensor | None = None,
) -> Tensor:
    (count, rows, depth), columns = a.shape, b.shape[2]
    block = next_power_of_2(min(rows, columns), 64, MAX_BLOCK if is_hopper(a.device) else 64)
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
        norm=norm,
        out=strided(out),
        rows=rows,
        columns=columns,
        depth=depth,
        tiles=tiles,
        alpha=alpha,
        beta=beta,
        SYMMETRIC=symmetric,
        BLOCK=block,
        BLOCK_K=BLOCK_K,
        num_warps=NUM_WARPS,
        num_stages=NUM_STAGES,
    )
    return out


def orthogonalised(stack: Tensor) -> Tensor:
    (a, b, c), tall = NEWTON_SCHULZ, stack.shape[1] > stack.shape[2]
    x = stack
    for norm in (norms(stack), *[None] * (NEWTON_SCHULZ_STEPS - 1)):
        wide = x.mT if tall else x
        gram = _matmul(wide, wide.mT, symmetric=True, norm=norm)
        factor = _matmul(gram, gram.mT, gram, alpha=c, beta=b, symmetric=True)
        left, right = (x, factor) if tall else (factor, x)
        x = _matmul(left, right, x, beta=a, norm=norm)
    return x
