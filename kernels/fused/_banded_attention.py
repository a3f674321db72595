"""The pooled heads' masked softmax, with the matmuls on both sides of it.

Forward    p = softmax([0, q·Kᵀ/√d - slope·age]) over the empty slot and the visible ones,  y = p·V
Backward   ds = p·(dy·Vᵀ - Σ dy·y)/√d,  dq = ds·K,  dK = dsᵀ·q,  dV = pᵀ·dy

The scores are never stored: it moves 2 tensors of the size of `q` forward, and 6 backward. One
backward kernel computes dq and another dK and dV, so that neither needs atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import contract
from ._device_functions import INF, dot, downcast, exp, head_dims, load_rows, store_rows
from ._launch import acc_dtype_of, cdiv, custom_op, launch, next_power_of_2, strided

MAX_HEAD_DIM = 256  # a program holds whole heads
# BLOCK_M, BLOCK_N, num_warps, num_stages, for 16-bit inputs with head_dim <= 64
FORWARD_CONFIG = (128, 32, 8, 3)
DQ_CONFIG = (64, 32, 4, 3)
DKDV_CONFIG = (32, 64, 4, 3)


@triton.jit
def _program(count: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """This program's `(batch, head)`, and the first of its BLOCK queries or keys."""
    blocks = (count + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)
    return (program // heads // blocks, program % heads), program // heads % blocks * BLOCK


@triton.jit
def _slope(
    head: tl.tensor, heads: tl.tensor, RECENCY: tl.constexpr, ACC_DTYPE: tl.constexpr
) -> tl.tensor:
    return tl.exp2(-8 * head.to(ACC_DTYPE) / heads) * RECENCY


@triton.jit
def _scores(
    qk: tl.tensor, bounds: tl.tuple, offs_n: tl.tensor, slope: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Scaled scores with the recency bias, and `-inf` where a query does not see the key."""
    first, stop, token, mask = bounds
    begin, end = tl.load(first + token, mask, other=0), tl.load(stop + token, mask, other=0)
    offs_n = offs_n.to(tl.int32)
    ages = (end - 1).to(slope.dtype) - offs_n.to(slope.dtype)
    return tl.where((offs_n >= begin) & (offs_n < end), qk * HEAD_DIM**-0.5 - slope * ages, -INF)


@triton.jit(do_not_specialize=["length", "slots"])
def banded_attention_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    first: tl.tensor,  # [B, T], like stop
    stop: tl.tensor,
    y: tl.tuple,  # out; an input in the backward pass
    lse: tl.tensor,  # [B, heads, T]; out; an input in the backward pass
    d_y: tl.tuple,  # None in the forward pass, like the two below
    d_queries: tl.tuple,  # out
    delta: tl.tensor,  # out: [B, heads, T], Σ dy·y
    length: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    WINDOW: tl.constexpr,
    RECENCY: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    batch_head, start_m = _program(length, heads, BLOCK_M)
    offs_m, dims = start_m + tl.arange(0, BLOCK_M), head_dims(HEAD_DIM, BLOCK_D)
    token = batch_head[0] * length + offs_m
    lse_offs = (batch_head[0] * heads + batch_head[1]) * length + offs_m
    q = load_rows(queries, batch_head, offs_m, offs_m < length, dims)
    row_max = tl.full((BLOCK_M,), 0, ACC_DTYPE)  # the empty slot
    row_sum = tl.full((BLOCK_M,), 1, ACC_DTYPE)
    if d_y is not None:
        grad_out = load_rows(d_y, batch_head, offs_m, offs_m < length, dims)
        row_lse = tl.load(lse + lse_offs, offs_m < length, other=0.0)
        output = load_rows(y, batch_head, offs_m, offs_m < length, dims)
        row_delta = tl.sum(grad_out.to(ACC_DTYPE) * output.to(ACC_DTYPE), axis=1)
        tl.store(delta + lse_offs, row_delta, offs_m < length)

    acc = tl.full((BLOCK_M, BLOCK_D), 0, ACC_DTYPE)
    zeros = tl.full((BLOCK_M, BLOCK_N), 0, ACC_DTYPE)
    slope = _slope(batch_head[1], heads, RECENCY, ACC_DTYPE)
    for start_n in range(start_m // CHUNK, (start_m + BLOCK_M - 1) // CHUNK + WINDOW + 1, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        k = load_rows(keys, batch_head, offs_n, offs_n < slots, dims)
        v = load_rows(values, batch_head, offs_n, offs_n < slots, dims)
        bounds = (first, stop, token[:, None], (offs_m < length)[:, None])
        scores = _scores(dot(q, k.T, zeros), bounds, offs_n[None, :], slope, HEAD_DIM)
        if d_y is None:
            new_max = tl.maximum(row_max, tl.max(scores, axis=1))
            p, alpha = exp(scores - new_max[:, None]), exp(row_max - new_max)
            row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, axis=1)
            acc = dot(downcast(p, v.dtype), v, acc * alpha[:, None])
        else:
            p = exp(scores - row_lse[:, None])
            d_scores = p * (dot(grad_out, v.T, zeros) - row_delta[:, None])
            acc = dot(downcast(d_scores, k.dtype), k, acc)

    if d_y is None:
        store_rows(y, batch_head, offs_m, offs_m < length, dims, acc * (1 / row_sum)[:, None])
        tl.store(lse + lse_offs, row_max + tl.log(row_sum), offs_m < length)
    else:
        store_rows(d_queries, batch_head, offs_m, offs_m < length, dims, acc * HEAD_DIM**-0.5)


@triton.jit(do_not_specialize=["length", "slots"])
def banded_attention_dkdv_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    lse: tl.tensor,
    d_y: tl.tuple,
    delta: tl.tensor,
    d_keys: tl.tuple,  # out
    d_values: tl.tuple,  # out
    length: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    WINDOW: tl.constexpr,
    RECENCY: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    batch_head, start_n = _program(slots, heads, BLOCK_N)
    offs_n, dims = start_n + tl.arange(0, BLOCK_N), head_dims(HEAD_DIM, BLOCK_D)
    k = load_rows(keys, batch_head, offs_n, offs_n < slots, dims)
    v = load_rows(values, batch_head, offs_n, offs_n < slots, dims)
    d_k, d_v = tl.full((BLOCK_N, BLOCK_D), 0, ACC_DTYPE), tl.full((BLOCK_N, BLOCK_D), 0, ACC_DTYPE)
    zeros = tl.full((BLOCK_N, BLOCK_M), 0, ACC_DTYPE)
    slope = _slope(batch_head[1], heads, RECENCY, ACC_DTYPE)
    end = tl.minimum((start_n + BLOCK_N) * CHUNK, length)
    for start_m in range(tl.maximum(start_n - WINDOW, 0) * CHUNK, end, BLOCK_M):
        offs_m = start_m + tl.arange(0, BLOCK_M)
        q = load_rows(queries, batch_head, offs_m, offs_m < length, dims)
        grad_out = load_rows(d_y, batch_head, offs_m, offs_m < length, dims)
        mask, token = (offs_m < length)[None, :], batch_head[0] * length + offs_m[None, :]
        lse_offs = (batch_head[0] * heads + batch_head[1]) * length + offs_m[None, :]
        bounds = (first, stop, token, mask)
        scores = _scores(dot(k, q.T, zeros), bounds, offs_n[:, None], slope, HEAD_DIM)
        p = exp(scores - tl.load(lse + lse_offs, mask, other=0.0))
        d_scores = p * (dot(v, grad_out.T, zeros) - tl.load(delta + lse_offs, mask, other=0.0))
        d_v = dot(downcast(p, v.dtype), grad_out, d_v)
        d_k = dot(downcast(d_scores, k.dtype), q, d_k)
    store_rows(d_keys, batch_head, offs_n, offs_n < slots, dims, d_k * HEAD_DIM**-0.5)
    store_rows(d_values, batch_head, offs_n, offs_n < slots, dims, d_v)


def _run(
    kernel: Any,
    config: tuple[int, int, int, int],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, int, int, float],
    **arguments: Any,
) -> None:
    queries, memory, first, stop, chunk, window, recency = inputs
    (batch, length, heads, head_dim), slots = queries.shape, memory.shape[1]
    if queries.itemsize > 2 or head_dim > 64:
        block = 32 if head_dim * queries.itemsize <= 256 else 16  # fits 64 KiB of shared memory
        config = (block, block, 4, 1)
    block_m, block_n, warps, stages = config
    blocks = cdiv(length, block_m) if kernel is banded_attention_kernel else cdiv(slots, block_n)
    launch(
        kernel,
        batch * blocks * heads,
        queries.device,
        queries=strided(queries),
        keys=strided(memory[:, :, 0]),
        values=strided(memory[:, :, 1]),
        first=first.contiguous(),
        stop=stop.contiguous(),
        **arguments,
        length=length,
        slots=slots,
        heads=heads,
        CHUNK=chunk,
        WINDOW=window,
        RECENCY=recency,
        HEAD_DIM=head_dim,
        ACC_DTYPE=acc_dtype_of(queries.dtype),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_D=next_power_of_2(head_dim, 16, MAX_HEAD_DIM),
        num_warps=warps,
        num_stages=stages,
    )


def _outputs(queries: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _head_dim = queries.shape
    acc_dtype = contract.accumulator(queries.dtype)
    return queries.new_empty(queries.shape), queries.new_empty(
        (batch, heads, length), dtype=acc_dtype
    )


def _gradients(queries: Tensor, memory: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return queries.new_empty(queries.shape), memory.new_empty(memory.shape)


@custom_op
def _banded_attention(
    queries: Tensor,
    memory: Tensor,
    first: Tensor,
    stop: Tensor,
    chunk: int,
    window: int,
    recency: float,
) -> tuple[Tensor, Tensor]:
    y, lse = _outputs(queries)
    inputs = (queries, memory, first, stop, chunk, window, recency)
    unused = dict.fromkeys(("d_y", "d_queries", "delta"))
    _run(banded_attention_kernel, FORWARD_CONFIG, inputs, y=strided(y), lse=lse, **unused)
    return y, lse


@custom_op
def _banded_attention_backward(
    queries: Tensor,
    memory: Tensor,
    first: Tensor,
    stop: Tensor,
    y: Tensor,
    lse: Tensor,
    chunk: int,
    window: int,
    recency: float,
    d_y: Tensor,
) -> tuple[Tensor, Tensor]:
    d_queries, d_memory = _gradients(queries, memory)
    inputs = (queries, memory, first, stop, chunk, window, recency)
    shared = {
        "lse": lse,
        "delta": torch.empty_like(lse),
        "d_y": strided(d_y),
    }
    _run(
        banded_attention_kernel,
        DQ_CONFIG,
        inputs,
        y=strided(y),
        d_queries=strided(d_queries),
        **shared,
    )
    d_keys, d_values = map(strided, d_memory.unbind(2))
    _run(
        banded_attention_dkdv_kernel,
        DKDV_CONFIG,
        inputs,
        d_keys=d_keys,
        d_values=d_values,
        **shared,
    )
    return d_queries, d_memory


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.chunk, ctx.window, ctx.recency = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_y: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _banded_attention_backward(
        *ctx.saved_tensors, ctx.chunk, ctx.window, ctx.recency, d_y
    )
    return *gradients, None, None, None, None, None


_banded_attention.register_fake(_outputs)
_banded_attention_backward.register_fake(_gradients)
_banded_attention.register_autograd(_backward, setup_context=_setup_context)


def banded_attention(
    queries: Tensor,
    memory: Tensor,
    first: Tensor,
    stop: Tensor,
    chunk: int,
    window: int,
    recency: float,
) -> Tensor:
    """See `eager.banded_attention`."""
    if queries.shape[3] > MAX_HEAD_DIM:
        raise ValueError(f"head_dim must be at most {MAX_HEAD_DIM}, got {queries.shape[3]}")
    dtype = contract.autocast_dtype(queries)
    tensors = (queries.to(dtype), memory.to(dtype), first.int(), stop.int())
    return _banded_attention(*tensors, chunk, window, recency)[0]
