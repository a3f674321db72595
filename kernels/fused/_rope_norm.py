"""What Llama's heads do between their projection and their softmax. See `rotary.rope_norm`.

Forward    y = rope(x·r·gain) for q and k, where r = 1/rms(x); without norms, y = rope(x)
Backward   g = rope⁻¹(dy),  dgain = Σ g·x·r,  dx = r·(g·gain - x·r·mean(g·gain·x·r))

Each pass moves the projection twice, and with norms the backward pass reads q and k once more.
`v` is copied, so that without norms nothing keeps the projection for the backward pass.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..contract import accumulator
from ._column_sum import column_sum
from ._device_functions import block_offsets, load_rows, locate, store_rows, upcast
from ._launch import acc_dtype_of, cdiv, custom_op, launch, next_power_of_2, rows_per_block, strided

BLOCK_SIZE = 2048


@triton.jit
def _place(
    length: tl.tensor,
    heads: tl.tensor,
    HALF: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """A program's head, its block of tokens, and its place, which the functions below take."""
    batch_head, block = locate(tl.program_id(0), (length + BLOCK_M - 1) // BLOCK_M, heads)
    batch, head = batch_head
    time, low = block_offsets(block, BLOCK_M), block_offsets(0, BLOCK_D)
    halves = (low, (low < HALF)[None, :]), (low + HALF, (low < HALF)[None, :])
    return head, block, (batch, time, time < length, halves, tl.full((), 0, ACC_DTYPE))


@triton.jit
def _load_half(tensor: tl.tuple, head: tl.tensor, place: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    batch, time, mask, halves, zero = place
    return upcast(load_rows(tensor, (batch, head), time, mask, halves[SIDE]), zero.dtype)


@triton.jit
def _load(tensor: tl.tuple, head: tl.tensor, place: tl.tuple) -> tl.tuple:
    return _load_half(tensor, head, place, 0), _load_half(tensor, head, place, 1)


@triton.jit
def _store(tensor: tl.tuple, head: tl.tensor, place: tl.tuple, block: tl.tuple) -> None:
    batch, time, mask, halves, _ = place
    store_rows(tensor, (batch, head), time, mask, halves[0], block[0])
    store_rows(tensor, (batch, head), time, mask, halves[1], block[1])


@triton.jit
def _gains(gain: tl.tensor, place: tl.tuple) -> tl.tuple:
    low, high, mask = place[3][0][0], place[3][1][0], place[3][0][1]
    first = upcast(tl.load(gain + low[None, :], mask, other=0.0), place[4].dtype)
    return first, upcast(tl.load(gain + high[None, :], mask, other=0.0), place[4].dtype)


@triton.jit
def _mean(a: tl.tuple, b: tl.tuple, HALF: tl.constexpr) -> tl.tensor:
    return tl.sum(a[0] * b[0] + a[1] * b[1], axis=1, keep_dims=True) / (2 * HALF)


@triton.jit
def _rotated(x: tl.tuple, table: tl.tuple, place: tl.tuple, SIGN: tl.constexpr) -> tl.tuple:
    cos, sin = _load_half(table[0], 0, place, 0), SIGN * _load_half(table[1], 0, place, 0)
    return x[0] * cos - x[1] * sin, x[1] * cos + x[0] * sin


@triton.jit(do_not_specialize=["length"])
def rope_norm_forward_kernel(
    packed: tl.tuple,  # [B, T, heads, 2·HALF], like q, k and v
    table: tl.tuple,  # the cosines and the sines, broadcast
    gains: tl.tuple,  # of q and k; or None
    eps: tl.tensor,
    out: tl.tuple,  # q, k and v
    length: tl.tensor,
    q_heads: tl.tensor,
    kv_heads: tl.tensor,
    HALF: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head, _, place = _place(length, q_heads + 2 * kv_heads, HALF, ACC_DTYPE, BLOCK_M, BLOCK_D)
    x = _load(packed, head, place)
    if head >= q_heads + kv_heads:
        _store(out[2], head - q_heads - kv_heads, place, x)
    for part in tl.static_range(2):
        own = head - part * q_heads
        if (own >= 0) & (own < (kv_heads if part else q_heads)):
            y = x
            if gains is not None:
                gain, r = _gains(gains[part], place), tl.rsqrt(_mean(x, x, HALF) + eps)
                y = x[0] * r * gain[0], x[1] * r * gain[1]
            _store(out[part], own, place, _rotated(y, table, place, 1))


@triton.jit(do_not_specialize=["length"])
def rope_norm_backward_kernel(
    packed: tl.tuple,  # None without norms, like gains and d_gains
    table: tl.tuple,
    gains: tl.tuple,
    eps: tl.tensor,
    grad_out: tl.tuple,  # of q, k and v
    d_packed: tl.tuple,  # out
    d_gains: tl.tuple,  # out: for q and k, [B·blocks·heads, 2·HALF], to be summed
    length: tl.tensor,
    q_heads: tl.tensor,
    kv_heads: tl.tensor,
    HALF: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head, block, place = _place(length, q_heads + 2 * kv_heads, HALF, ACC_DTYPE, BLOCK_M, BLOCK_D)
    if head >= q_heads + kv_heads:
        _store(d_packed, head, place, _load(grad_out[2], head - q_heads - kv_heads, place))
    for part in tl.static_range(2):
        own, heads = head - part * q_heads, kv_heads if part else q_heads
        if (own >= 0) & (own < heads):
            g = _rotated(_load(grad_out[part], own, place), table, place, -1)
            if gains is not None:
                x, gain = _load(packed, head, place), _gains(gains[part], place)
                r = tl.where(place[2][:, None], tl.rsqrt(_mean(x, x, HALF) + eps), 0.0)
                normed = x[0] * r, x[1] * r
                row = (place[0] * ((length + BLOCK_M - 1) // BLOCK_M) + block) * heads + own
                for side in tl.static_range(2):
                    channel, mask = place[3][side]
                    total = tl.sum(g[side] * normed[side], axis=0, keep_dims=True)
                    tl.store(d_gains[part] + row * 2 * HALF + channel[None, :], total, mask)
                g = g[0] * gain[0], g[1] * gain[1]
                along = _mean(g, normed, HALF)
                g = r * (g[0] - normed[0] * along), r * (g[1] - normed[1] * along)
            _store(d_packed, head, place, g)


def _launch_arguments(
    q: Tensor, k: Tensor, table: list[Tensor], gains: list[Tensor], eps: float
) -> tuple[int, dict[str, Any]]:
    """The number of blocks in the batch, and the arguments that both kernels share."""
    batch, length, q_heads, head_dim = q.shape
    block_d = next_power_of_2(head_dim // 2, 8, 2**30)
    block_m = rows_per_block(BLOCK_SIZE, block_d)
    return batch * cdiv(length, block_m), {
        "table": tuple(strided(each[:, :, None].expand(batch, -1, -1, -1)) for each in table),
        "gains": tuple(gain.contiguous() for gain in gains) or None,
        "eps": eps,
        "length": length,
        "q_heads": q_heads,
        "kv_heads": k.shape[2],
        "HALF": head_dim // 2,
        "ACC_DTYPE": acc_dtype_of(q.dtype),
        "BLOCK_M": block_m,
        "BLOCK_D": block_d,
    }


def _outputs(packed: Tensor, kv_heads: int, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = packed.split([packed.shape[2] - 2 * kv_heads, kv_heads, kv_heads], dim=2)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@custom_op
def _rope_norm(
    packed: Tensor, kv_heads: int, table: list[Tensor], gains: list[Tensor], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = _outputs(packed, kv_heads)
    blocks, shared = _launch_arguments(q, k, table, gains, eps)
    own = {"packed": strided(packed), "out": (strided(q), strided(k), strided(v))}
    launch(rope_norm_forward_kernel, blocks * packed.shape[2], packed.device, **own, **shared)
    return q, k, v


def _gradients(grad_out: list[Tensor], gains: list[Tensor], *_: Any) -> list[Tensor]:
    """Of the projection, and then of each gain."""
    q = grad_out[0]
    d_packed = q.new_empty(*q.shape[:2], sum(each.shape[2] for each in grad_out), q.shape[3])
    return [d_packed, *(gain.new_empty(gain.shape, dtype=accumulator(q.dtype)) for gain in gains)]


@custom_op
def _rope_norm_backward(
    grad_out: list[Tensor],
    gains: list[Tensor],
    packed: Tensor | None,
    table: list[Tensor],
    eps: float,
) -> list[Tensor]:
    d_packed, *d_gains = _gradients(grad_out, gains)
    blocks, shared = _launch_arguments(grad_out[0], grad_out[1], table, gains, eps)
    partials = tuple(
        d_gain.new_empty(blocks * grad.shape[2], len(d_gain))
        for d_gain, grad in zip(d_gains, grad_out, strict=False)
    )
    launch(
        rope_norm_backward_kernel,
        blocks * d_packed.shape[2],
        d_packed.device,
        packed=strided(packed),
        grad_out=tuple(map(strided, grad_out)),
        d_packed=strided(d_packed),
        d_gains=partials or None,
        **shared,
    )
    for partial, d_gain in zip(partials, d_gains, strict=True):
        column_sum(partial, out=d_gain)
    return [d_packed, *d_gains]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    packed, _, table, gains, ctx.eps = inputs
    ctx.save_for_backward(packed if gains else None, *table, *gains)


def _backward(ctx: Any, *grad_out: Tensor) -> tuple[Any, ...]:
    packed, cos, sin, *gains = ctx.saved_tensors
    d_packed, *d_gains = _rope_norm_backward(list(grad_out), gains, packed, [cos, sin], ctx.eps)
    return d_packed, None, [None, None], d_gains, None


_rope_norm.register_fake(_outputs)
_rope_norm_backward.register_fake(_gradients)
_rope_norm.register_autograd(_backward, setup_context=_save)


def rope_norm(
    packed: Tensor,
    kv_heads: int,
    table: tuple[Tensor, Tensor],
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    gains = [] if q_gain is None or k_gain is None else [q_gain, k_gain]
    return _rope_norm(packed, kv_heads, list(table), gains, float(eps))
