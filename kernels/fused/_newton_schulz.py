"""Muon's Newton-Schulz iteration on a stack of matrices.

    G = X·Xᵀ,  F = a·I + b·G + c·G·G,  X = F·X        (transposed, for a tall X)

G and F are symmetric, so only the tiles on and below the diagonal are computed, and each is stored
twice. The sums, and the first division of X by its norm, are epilogues.

An oblong X takes two steps at a time, since the next G is F·G·F and needs no X. In bf16 that is
about as accurate; five steps at a time diverge.
"""

import functools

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
    out: tl.tuple,  # a·b; or given addend, alpha·a·b + beta·addend + diagonal·I
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    tiles: tl.tensor,  # of one matrix
    alpha: tl.tensor,
    beta: tl.tensor,
    diagonal: tl.tensor,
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
        within = tl.arange(0, BLOCK)
        acc += tl.where(within[:, None] == within[None, :], (tile_m == tile_n) * diagonal, 0.0)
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
    diagonal: float = 0.0,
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
        diagonal=diagonal,
        SYMMETRIC=symmetric,
        BLOCK=block,
        BLOCK_K=BLOCK_K,
        num_warps=NUM_WARPS,
        num_stages=NUM_STAGES,
    )
    return out


def _factor(gram: Tensor) -> Tensor:
    a, b, c = NEWTON_SCHULZ
    return _matmul(gram, gram.mT, gram, alpha=c, beta=b, diagonal=a, symmetric=True)


def orthogonalised(stack: Tensor) -> Tensor:
    (_, rows, columns), product = stack.shape, functools.partial(_matmul, symmetric=True)
    x, norm, tall = stack, norms(stack), rows > columns
    at_a_time = 2 if max(rows, columns) >= 2 * min(rows, columns) else 1
    for done in range(0, NEWTON_SCHULZ_STEPS, at_a_time):
        wide, divisor = x.mT if tall else x, None if done else norm
        factor = _factor(gram := product(wide, wide.mT, norm=divisor))
        if min(at_a_time, NEWTON_SCHULZ_STEPS - done) == 2:
            gram = product(product(factor, gram.mT), factor.mT)
            factor = product(factor, _factor(gram).mT)
        x = _matmul(x, factor, norm=divisor) if tall else _matmul(factor, x, norm=divisor)
    return x
