"""What attention heads do between their projection and their softmax.

Forward    k' = k + shift·(k[t-1] - k),  then for x in q and k':  y = rope(x·r),  r = 1/rms(x)
Backward   g = rope⁻¹(dy),  dx = r·(g - x·r·mean(g·x·r)),
           dk = (1 - shift)·dk' + shift·dk'[t+1],  dshift = Σ dk'·(k[t-1] - k)

It moves 4 tensors of the size of `q` forward. Backward it moves 8, and writes the projection's
whole gradient, that of `v` too. A block is `[tokens, head_dim / 2, 2]`: RoPE's pairs of channels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import contract
from ..tokens import QK_EPS, rope_table
from ._column_sum import column_sum
from ._device_functions import (
    block_offsets,
    fp8_for_two_stores,
    load_rows,
    locate,
    record_peak,
    store_rows,
    upcast,
)
from ._launch import (
    acc_dtype_of,
    cdiv,
    custom_op,
    launch,
    next_power_of_2,
    register_limit,
    rows_per_block,
    strided,
)

BLOCK_SIZE = 2048
FP8_BLOCK_SIZE, FP8_NUM_WARPS, FP8_MAXNREG = 4096, 8, 128  # the transposed copy wants more tokens
EPS = tl.constexpr(QK_EPS)


@triton.jit
def _block(
    length: tl.tensor,
    heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """A program's place, which the functions below take, and its tokens."""
    batch_head, block = locate(tl.program_id(0), (length + BLOCK_M - 1) // BLOCK_M, heads)
    low, high = block_offsets(0, BLOCK_D), block_offsets(0, BLOCK_D) + (HEAD_DIM + 1) // 2
    halves = (low, (low < (HEAD_DIM + 1) // 2)[None, :]), (high, (high < HEAD_DIM)[None, :])
    return (batch_head, halves, length), block * BLOCK_M + tl.arange(0, BLOCK_M)


@triton.jit
def _load(tensor: tl.tuple, place: tl.tuple, time: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    batch_head, halves, length = place
    mask = (time >= 0) & (time < length)
    low = load_rows(tensor, batch_head, time, mask, halves[0])
    return upcast(tl.join(low, load_rows(tensor, batch_head, time, mask, halves[1])), DTYPE)


@triton.jit
def _store(tensor: tl.tuple, place: tl.tuple, time: tl.tensor, block: tl.tensor) -> None:
    batch_head, halves, length = place
    low, high = block.split()
    store_rows(tensor, batch_head, time, time < length, halves[0], low)
    store_rows(tensor, batch_head, time, time < length, halves[1], high)


@triton.jit
def _store_fp8(
    by_rows: tl.tuple, by_columns: tl.tuple, place: tl.tuple, time: tl.tensor, scaled: tl.tensor
) -> None:
    """Both tensors are given as bytes, and 16 must divide the length."""
    bits = fp8_for_two_stores(scaled, tl.float8e5).to(tl.uint8, bitcast=True)
    batch_head, halves, length = place
    _store(by_rows, place, time, bits)
    # Rounding tells the compiler that it may store 16 tokens at a time.
    _store(by_columns, (batch_head, halves, length // 16 * 16), time, bits)


@triton.jit
def _unless_reset(x: tl.tensor, resets: tl.tuple, place: tl.tuple, time: tl.tensor) -> tl.tensor:
    pointer = resets[0] + place[0][0] * resets[1] + time.to(tl.int64) * resets[2]
    return tl.where(tl.load(pointer, time < place[2], other=1)[:, None, None], 0.0, x)


@triton.jit
def _rotated(
    x: tl.tensor, rope: tl.tuple, place: tl.tuple, time: tl.tensor, SIGN: tl.constexpr
) -> tl.tensor:
    if rope is not None:
        cos, sin = _load(rope, place, time, x.dtype).split()
        low, high = x.split()
        x = tl.join(low * cos - SIGN * high * sin, high * cos + SIGN * low * sin)
    return x


@triton.jit
def _head_mean(x: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.sum(x, axis=2), axis=1)[:, None, None] / HEAD_DIM


@triton.jit
def _norm_backward(x: tl.tensor, grad_out: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    rstd = tl.rsqrt(_head_mean(x * x, HEAD_DIM) + EPS)
    return rstd * (grad_out - x * (rstd * rstd * _head_mean(grad_out * x, HEAD_DIM)))


@triton.jit(do_not_specialize=["length"])
def qk_norm_forward_kernel(
    queries: tl.tuple,  # [B, T, heads, head_dim], like every tuple but resets
    keys: tl.tuple,
    key_shift: tl.tuple,  # broadcast
    resets: tl.tuple,  # [B, T]
    rope: tl.tuple,  # broadcast: cosines and then sines; or None
    out_queries: tl.tuple,
    out_keys: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    place, time = _block(length, heads, HEAD_DIM, BLOCK_M, BLOCK_D)
    q, k = _load(queries, place, time, ACC_DTYPE), _load(keys, place, time, ACC_DTYPE)
    before = _unless_reset(_load(keys, place, time - 1, ACC_DTYPE), resets, place, time)
    k += _load(key_shift, place, tl.arange(0, 1), ACC_DTYPE) * (before - k)
    q *= tl.rsqrt(_head_mean(q * q, HEAD_DIM) + EPS)
    k *= tl.rsqrt(_head_mean(k * k, HEAD_DIM) + EPS)
    q, k = _rotated(q, rope, place, time, 1), _rotated(k, rope, place, time, 1)
    _store(out_queries, place, time, q)
    _store(out_keys, place, time, k)


@triton.jit(do_not_specialize=["length"])
def qk_norm_backward_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    key_shift: tl.tuple,
    resets: tl.tuple,
    rope: tl.tuple,
    grad_out: tl.tuple,  # of q, k and v
    d_packed: tl.tuple,  # out: likewise
    d_key_shift: tl.tuple,  # out: [B, blocks, heads, head_dim], to be summed
    d_transposed: tl.tuple,  # out: d_packed with tokens contiguous, if that is in fp8
    site: tl.tensor,
    unit: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    place, time = _block(length, heads, HEAD_DIM, BLOCK_M, BLOCK_D)
    q, k = _load(queries, place, time, ACC_DTYPE), _load(keys, place, time, ACC_DTYPE)
    d_q = _rotated(_load(grad_out[0], place, time, ACC_DTYPE), rope, place, time, -1)
    d_k = _rotated(_load(grad_out[1], place, time, ACC_DTYPE), rope, place, time, -1)
    d_next = _rotated(_load(grad_out[1], place, time + 1, ACC_DTYPE), rope, place, time + 1, -1)
    d_v = _load(grad_out[2], place, time, ACC_DTYPE)
    shift = _load(key_shift, place, tl.arange(0, 1), ACC_DTYPE)
    step = _unless_reset(_load(keys, place, time - 1, ACC_DTYPE), resets, place, time) - k
    after = _load(keys, place, time + 1, ACC_DTYPE)

    d_k = _norm_backward(k + shift * step, d_k, HEAD_DIM)
    d_next = _norm_backward(after + shift * (k - after), d_next, HEAD_DIM)
    d_next = _unless_reset(d_next, resets, place, time + 1)
    gradients = _norm_backward(q, d_q, HEAD_DIM), d_k + shift * (d_next - d_k), d_v
    if site is None:
        for i in tl.static_range(3):
            _store(d_packed[i], place, time, gradients[i])
    else:
        scale, peak = tl.load(site), tl.full(d_v.shape, 0, ACC_DTYPE)
        for i in tl.static_range(3):
            _store_fp8(d_packed[i], d_transposed[i], place, time, gradients[i] * scale)
            peak = tl.maximum(peak, tl.abs(gradients[i]))
        record_peak(site, unit, tl.max(peak))
    block = tl.min(time, axis=0, keep_dims=True) // BLOCK_M
    _store(d_key_shift, place, block, tl.sum(d_k * step, axis=0, keep_dims=True))


def _launch_arguments(
    packed: Tensor, key_shift: Tensor, resets: Tensor, rope: Tensor | None, block_size: int
) -> tuple[int, dict[str, Any]]:
    """The number of blocks in a sequence, and the arguments that both kernels share."""
    q, k, _ = packed.unbind(2)
    _, length, heads, head_dim = q.shape
    block_d = next_power_of_2(cdiv(head_dim, 2), 8, 2**30)
    block_m = rows_per_block(block_size, 2 * block_d)
    return cdiv(length, block_m), {
        "queries": strided(q),
        "keys": strided(k),
        "key_shift": strided(key_shift.reshape(heads, head_dim).expand_as(q)),
        "resets": strided(resets),
        "rope": None if rope is None else strided(rope[:, None].expand_as(q)),
        "length": length,
        "heads": heads,
        "HEAD_DIM": head_dim,
        "ACC_DTYPE": acc_dtype_of(q.dtype),
        "BLOCK_M": block_m,
        "BLOCK_D": block_d,
    }


def _outputs(packed: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = packed[:, :, 0].shape
    return packed.new_empty(shape), packed.new_empty(shape)


@custom_op
def normed_qk(
    packed: Tensor, key_shift: Tensor, resets: Tensor, rope: Tensor | None
) -> tuple[Tensor, Tensor]:
    q, k = _outputs(packed)
    blocks, shared = _launch_arguments(packed, key_shift, resets, rope, BLOCK_SIZE)
    outputs = {"out_queries": strided(q), "out_keys": strided(k)}
    launch(qk_norm_forward_kernel, len(q) * blocks * q.shape[2], q.device, **outputs, **shared)
    return q, k


def _gradients(packed: Tensor, key_shift: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = contract.accumulator(packed.dtype)
    return packed.new_empty(packed.shape), key_shift.new_empty(key_shift.shape, dtype=dtype)


def _parts(packed: Tensor | None) -> tuple[Any, ...] | None:
    return None if packed is None else tuple(map(strided, packed.unbind(2)))


def launch_backward(
    packed: Tensor,
    key_shift: Tensor,
    resets: Tensor,
    rope: Tensor | None,
    grad_out: list[Tensor],
    *,
    d_packed: Tensor,
    d_key_shift: Tensor,
    d_transposed: Tensor | None = None,  # with the two below, for a gradient in fp8
    site: Tensor | None = None,
    unit: Tensor | None = None,
) -> None:
    block_size, num_warps = (BLOCK_SIZE, 4) if site is None else (FP8_BLOCK_SIZE, FP8_NUM_WARPS)
    blocks, shared = _launch_arguments(packed, key_shift, resets, rope, block_size)
    batch, _, _, heads, head_dim = packed.shape
    partials = d_key_shift.new_empty(batch, blocks, heads, head_dim)
    launch(
        qk_norm_backward_kernel,
        batch * blocks * heads,
        packed.device,
        grad_out=tuple(map(strided, grad_out)),
        d_packed=_parts(d_packed),
        d_key_shift=strided(partials),
        d_transposed=_parts(d_transposed),
        site=site,
        unit=unit,
        num_warps=num_warps,
        **register_limit(None if site is None else FP8_MAXNREG, packed.device),
        **shared,
    )
    column_sum(partials.view(batch * blocks, heads * head_dim), out=d_key_shift)


@custom_op
def _qk_norm_backward(
    packed: Tensor, key_shift: Tensor, resets: Tensor, rope: Tensor | None, grad_out: list[Tensor]
) -> tuple[Tensor, Tensor]:
    d_packed, d_key_shift = _gradients(packed, key_shift)
    inputs = (packed, key_shift, resets, rope, grad_out)
    launch_backward(*inputs, d_packed=d_packed, d_key_shift=d_key_shift)
    return d_packed, d_key_shift


normed_qk.register_fake(_outputs)
_qk_norm_backward.register_fake(_gradients)


class _QKNorm(torch.autograd.Function):
    """`v` is a view of the input, which a registered op may not return."""

    @staticmethod
    def forward(
        ctx: Any, packed: Tensor, key_shift: Tensor, resets: Tensor, rope: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(packed, key_shift, resets, rope)
        q, k = normed_qk(packed, key_shift, resets, rope)
        return q, k, packed[:, :, 2]

    @staticmethod
    def backward(ctx: Any, *grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return *_qk_norm_backward(*ctx.saved_tensors, list(grad_out)), None, None


def qk_norm(
    packed: Tensor, key_shift: Tensor, resets: Tensor, rope: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """See `eager.qk_norm`."""
    time = torch.arange(packed.shape[1], device=packed.device)
    return _QKNorm.apply(packed, key_shift, resets, rope_table(time, packed) if rope else None)
