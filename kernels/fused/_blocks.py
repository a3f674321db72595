"""Device functions that the kernels share. A `matrix` is `(pointer, row stride, column stride)`."""

import triton
import triton.language as tl

from . import _launch

INTERPRETED = tl.constexpr(_launch.INTERPRETED)
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def span(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The 64-bit indices of block number `block`."""
    return tl.cast(block, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to nearest even. The interpreter truncates to bf16, so there the bits are rounded."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.bfloat16 and dtype != tl.bfloat16:
        x = x.to(tl.float32)  # the only way out of bf16 that the interpreter knows
    return x.to(dtype)


@triton.jit
def load(
    matrix: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """The block `[row, column]` as `dtype`, with zeros where not `inside`."""
    pointer = matrix[0] + row[:, None] * matrix[1] + column[None, :] * matrix[2]
    return widen(tl.load(pointer, inside, other=0.0), dtype)


@triton.jit
def store(
    matrix: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, block: tl.tensor
) -> None:
    pointer = matrix[0] + row[:, None] * matrix[1] + column[None, :] * matrix[2]
    tl.store(pointer, narrow(block, matrix[0].dtype.element_ty), inside)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which has no bf16 arithmetic
        a, b = a.to(total.dtype), b.to(total.dtype)
    return tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def column_parts(block: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """`block` cut into COUNT blocks from left to right, which moves no data between threads."""
    if COUNT == 1:
        return (block,)
    else:
        halves = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()
        return column_parts(halves[0], COUNT // 2) + column_parts(halves[1], COUNT // 2)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Unlike `tl.exp`, this flushes subnormal results, which saves three instructions of five."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    # A squared reciprocal root is two instructions; a division is about eight.
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def silu_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    gate = sigmoid(x)
    silu = x * gate
    return silu, gate + silu * (1 - gate)


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """A row's maximum as a shift that is safe to subtract, also from a row of `-inf`."""
    return tl.where(peak == -INF, 0.0, peak)


@triton.jit
def update_softmax_sums(
    peak: tl.tensor, total: tl.tensor, scores: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Add a block of columns to each row's running maximum and its sum of `exp(score - peak)`."""
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    shift = finite_or_zero(new_peak)
    return new_peak, total * exp(peak - shift) + tl.sum(exp(scores - shift[:, None]), axis=1)
