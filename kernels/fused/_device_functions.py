"""Device functions that the kernels share. A `matrix` is `(pointer, row stride, column stride)`."""

import triton
import triton.language as tl

from . import _launch

INTERPRETED = tl.constexpr(_launch.INTERPRETED)
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def block_offsets(block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The int64 offsets of block number `block`."""
    return tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _fp8_bits(
    x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, MAX: tl.constexpr
) -> tl.tensor:
    size, dropped = tl.minimum(tl.abs(x), MAX), 23 - MANTISSA
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped
    normal = rounded - ((127 - BIAS) << MANTISSA)
    # Adding 2^23 rounds to a whole number, and leaves it in the low bits.
    subnormal = (size * 2.0 ** (BIAS - 1 + MANTISSA) + 2.0**23).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(x == x, tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal), 0x7F)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def _fp8_value(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.uint8, bitcast=True).to(tl.uint16)
    if x.dtype == tl.float8e5:  # the top half of an fp16
        return (bits << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        return tl.where((bits & 0x7F) == 0x7F, INF - INF, half.to(tl.float32) * 256)


@triton.constexpr_function
def _fp8_ptx(name: str) -> str:
    return f"""{{
        .reg .b16 h<2>;
        .reg .b32 w<2>;
        cvt.rn.satfinite.{name}x2.f32 h0, $2, $1;
        cvt.rn.satfinite.{name}x2.f32 h1, $4, $3;
        cvt.u32.u16 w0, h0;
        cvt.u32.u16 w1, h1;
        prmt.b32 $0, w0, w1, 0x5410;
    }}"""


@triton.jit
def downcast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to nearest even; fp8 saturates. The interpreter does neither, so we make its bits."""
    if INTERPRETED and dtype == tl.float8e4nv:
        return _fp8_bits(x, 3, 7, 448.0).to(dtype, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e5:
        return _fp8_bits(x, 2, 15, 57344.0).to(dtype, bitcast=True)
    elif INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def fp8_for_two_stores(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`downcast` from fp32, in a form that ptxas before 13.3 compiles rightly.

    It drops a converted pair that is both packed into a word and used in some other way.
    """
    if INTERPRETED:
        return downcast(x, dtype)
    else:
        PTX: tl.constexpr = _fp8_ptx("e5m2" if dtype == tl.float8e5 else "e4m3")
        bits = tl.inline_asm_elementwise(PTX, "=r,r,r,r,r", [x], tl.uint8, is_pure=True, pack=4)
        return bits.to(dtype, bitcast=True)


@triton.jit
def upcast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and x.dtype.is_fp8():
        x = _fp8_value(x)
    if x.dtype == tl.bfloat16 and dtype != tl.bfloat16:
        x = x.to(tl.float32)  # the interpreter converts bf16 only to fp32
    return x.to(dtype)


@triton.jit
def load(
    matrix: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """The block `[row, column]` as `dtype`, with zeros where `mask` is false."""
    pointer = matrix[0] + row[:, None] * matrix[1] + column[None, :] * matrix[2]
    return upcast(tl.load(pointer, mask, other=0.0), dtype)


@triton.jit
def store(
    matrix: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor, block: tl.tensor
) -> None:
    pointer = matrix[0] + row[:, None] * matrix[1] + column[None, :] * matrix[2]
    tl.store(pointer, downcast(block, matrix[0].dtype.element_ty), mask)


@triton.jit
def record_peak(site: tl.tensor, unit: tl.tensor, peak: tl.tensor) -> None:
    """Raises an fp8 site's peak, and stores 1/scale. A maximum is the same in any order."""
    bits = (site + 1).to(tl.pointer_type(tl.int32))  # magnitudes sort as their bits do
    tl.atomic_max(bits, peak.to(tl.int32, bitcast=True), sem="relaxed")
    tl.store(unit, 1 / tl.load(site), tl.program_id(0) == 0)


@triton.jit
def locate(program: tl.tensor, blocks: tl.tensor, heads: tl.tensor) -> tuple[tl.tuple, tl.tensor]:
    """A program's `(batch, head)` and block. Heads vary fastest, as they do in memory."""
    batch, head = program // heads // blocks, program % heads
    return (batch.to(tl.int64), head.to(tl.int64)), program // heads % blocks


@triton.jit
def head_dims(HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    """The offsets and the mask of a head's channels, which `load_rows` and `store_rows` take."""
    return block_offsets(0, BLOCK_D), (tl.arange(0, BLOCK_D) < HEAD_DIM)[None, :]


@triton.jit
def _head_matrix(tensor: tl.tuple, batch_head: tl.tuple) -> tl.tuple:
    return tensor[0] + batch_head[0] * tensor[1] + batch_head[1] * tensor[3], tensor[2], tensor[4]


@triton.jit
def load_rows(
    tensor: tl.tuple, batch_head: tl.tuple, rows: tl.tensor, mask: tl.tensor, dims: tl.tuple
) -> tl.tensor:
    """The time steps `rows` of one batch and head, out of a strided `[B, T, heads, head_dim]`."""
    matrix, mask = _head_matrix(tensor, batch_head), mask[:, None] & dims[1]
    return load(matrix, rows.to(tl.int64), dims[0], mask, tensor[0].dtype.element_ty)


@triton.jit
def store_rows(
    tensor: tl.tuple,
    batch_head: tl.tuple,
    rows: tl.tensor,
    mask: tl.tensor,
    dims: tl.tuple,
    block: tl.tensor,
) -> None:
    matrix = _head_matrix(tensor, batch_head)
    store(matrix, rows.to(tl.int64), dims[0], mask[:, None] & dims[1], block)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter has no bf16 or fp8 arithmetic
        a, b = upcast(a, acc.dtype), upcast(b, acc.dtype)
    return tl.dot(a, b, acc, input_precision="ieee", out_dtype=acc.dtype)


@triton.jit
def split_columns(block: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Split `block` into COUNT blocks of columns. No data moves between threads."""
    if COUNT == 1:
        return (block,)
    else:
        halves = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()
        return split_columns(halves[0], COUNT // 2) + split_columns(halves[1], COUNT // 2)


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
def silu_and_grad(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    gate = sigmoid(x)
    silu = x * gate
    return silu, gate + silu * (1 - gate)


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """A row's maximum as a shift that is safe to subtract, also from a row of `-inf`."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def online_softmax_update(
    row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Update each row's running maximum and sum of `exp(score - max)` with a block of scores."""
    new_max = tl.maximum(row_max, tl.max(scores, axis=1))
    shift = finite_or_zero(new_max)
    return new_max, row_sum * exp(row_max - shift) + tl.sum(exp(scores - shift[:, None]), axis=1)
