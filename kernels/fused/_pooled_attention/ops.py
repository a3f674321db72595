"""One softmax over a query's sliding window and its chosen chunks.

Forward    p = softmax(q·Kᵀ/√d) over the window and the chunks,  y = p·V
Backward   ds = p·(dy·Vᵀ - Σ dy·y)/√d,  dq = ds·K,  dK = dsᵀ·q,  dV = pᵀ·dy

The window alone moves 4 tensors of the size of `q` forward, and 12 backward. The chunks add
`5 + 2·top` forward and `9 + 2·top` backward, where each pair's partial result is written and read
once. Every float is summed by one program in a fixed order, so there are no float atomics.
"""

from typing import Any

import torch
from torch import Tensor

from ... import contract
from ...tokens import document_bounds, max_choices
from .._launch import cdiv, custom_op, launch, strided
from .buckets import sort_pairs
from .chunks import Buckets, chunk_backward, chunk_forward
from .tiling import MAX_HEAD_DIM, launch_arguments
from .top_k import fill_choices
from .window import delta_kernel, window_dkdv_kernel, window_dq_kernel, window_forward_kernel

MAX_PAIRS = 2**30  # for each sequence and head; tokens and pairs are counted in int32


def _choices(q: Tensor, k: Tensor, doc_start: Tensor, top: int, *_: Any) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], top), dtype=torch.int32)


@custom_op
def _choose_chunks(
    q: Tensor,
    k: Tensor,
    doc_start: Tensor,
    top: int,
    chunk_size: int,
    local: int,
    window: int,
    recency: float,
) -> Tensor:
    choices = _choices(q, k, doc_start, top)
    if top and q.numel():
        fill_choices(choices, q, k, doc_start.contiguous(), chunk_size, local, window, recency)
    else:
        choices.fill_(-1)
    return choices


def _launch_window(kernel: Any, name: str, q: Tensor, **tensors: Any) -> None:
    batch, length, heads, _ = q.shape
    arguments = launch_arguments(name, q)
    blocks = cdiv(length, arguments["BLOCK_N" if kernel is window_dkdv_kernel else "BLOCK_M"])
    if kernel is delta_kernel:
        del arguments["BLOCK_N"]
    launch(kernel, batch * blocks * heads, q.device, **tensors, **arguments)


def _window_inputs(q: Tensor, k: Tensor, v: Tensor, local: int) -> dict[str, Any]:
    local = min(local, q.shape[1])
    return {"queries": strided(q), "keys": strided(k), "values": strided(v), "local": local}


def _merge_arguments(choices: Tensor, partials: Tensor | None) -> dict[str, Any]:
    if partials is None:
        return {"choices": None, "TOP": 0, "PARTS": 0}
    _, _, length, top = choices.shape
    return {"choices": choices.contiguous(), "TOP": top, "PARTS": partials.shape[1] // length}


def _outputs(
    q: Tensor, k: Tensor, v: Tensor, choices: Tensor, chunk_size: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, heads, length, top = choices.shape
    return (
        q.new_empty(q.shape),
        q.new_empty((batch, heads, length), dtype=contract.accumulator(q.dtype)),
        choices.new_empty(batch, heads, length * top),
        choices.new_empty(batch, heads, length // chunk_size if top else 0),
    )


@custom_op
def _attend_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    choices: Tensor,
    chunk_size: int,
    local: int,
    window: int,
    doc_start: Tensor,
    doc_end: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`y`, and for the backward pass its log-sum-exp and the pairs sorted into buckets."""
    y, lse, pairs, bucket_ends = _outputs(q, k, v, choices, chunk_size)
    if y.numel() == 0:
        return y, lse.zero_(), pairs.zero_(), bucket_ends.zero_()
    doc_start = doc_start.contiguous()
    partial_y, partial_lse = None, None
    if pairs.numel():
        sort_pairs(
            choices.contiguous(), chunk_size, local, window, pairs=pairs, bucket_ends=bucket_ends
        )
        buckets = Buckets(pairs, bucket_ends, doc_start, chunk_size, local)
        partial_y, partial_lse = chunk_forward(q, k, v, buckets)
    _launch_window(
        window_forward_kernel,
        "window_forward",
        q,
        **_window_inputs(q, k, v, local),
        **_merge_arguments(choices, partial_y),
        doc_start=doc_start,
        partial_y=strided(partial_y),
        partial_lse=partial_lse,
        y=strided(y),
        lse=lse,
    )
    return y, lse, pairs, bucket_ends


def _gradients(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape), q.new_empty(q.shape)


@custom_op
def _attend_chunks_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    choices: Tensor,
    doc_start: Tensor,
    doc_end: Tensor,
    y: Tensor,
    lse: Tensor,
    pairs: Tensor,
    bucket_ends: Tensor,
    chunk_size: int,
    local: int,
    d_y: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    d_q, d_k, d_v = _gradients(q)
    if q.numel() == 0:
        return d_q, d_k, d_v
    doc_start, delta = doc_start.contiguous(), torch.empty_like(lse)
    shared = _window_inputs(q, k, v, local) | {"d_y": strided(d_y), "lse": lse, "delta": delta}

    def window_dq(partial_dq: Tensor | None) -> None:
        _launch_window(
            window_dq_kernel,
            "window_dq",
            q,
            **shared,
            **_merge_arguments(choices, partial_dq),
            doc_start=doc_start,
            partial_dq=strided(partial_dq),
            y=strided(y),
            d_queries=strided(d_q),
        )

    def window_dkdv() -> None:
        outputs = {"d_keys": strided(d_k), "d_values": strided(d_v)}
        _launch_window(
            window_dkdv_kernel, "window_dkdv", q, **shared, doc_end=doc_end.contiguous(), **outputs
        )

    if pairs.numel():
        # dq comes last, so that reading its partial results overlaps with its matmuls.
        _launch_window(delta_kernel, "delta", q, y=strided(y), d_y=strided(d_y), delta=delta)
        window_dkdv()
        buckets = Buckets(pairs, bucket_ends, doc_start, chunk_size, local)
        window_dq(chunk_backward(q, k, v, buckets, d_y, lse, delta, d_k=d_k, d_v=d_v))
    else:
        window_dq(None)  # also computes delta
        window_dkdv()
    return d_q, d_k, d_v


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, choices, ctx.chunk_size, ctx.local, _, doc_start, doc_end = inputs
    y, lse, pairs, bucket_ends = output
    ctx.save_for_backward(q, k, v, choices, doc_start, doc_end, y, lse, pairs, bucket_ends)
    ctx.mark_non_differentiable(lse, pairs, bucket_ends)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_y: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_y is None:
        return (None,) * 9
    d_q, d_k, d_v = _attend_chunks_backward(*ctx.saved_tensors, ctx.chunk_size, ctx.local, d_y)
    return d_q, d_k, d_v, None, None, None, None, None, None


_choose_chunks.register_fake(_choices)
_attend_chunks.register_fake(_outputs)
_attend_chunks_backward.register_fake(_gradients)
_attend_chunks.register_autograd(_backward, setup_context=_setup_context)


def choose_chunks(
    q: Tensor,
    k: Tensor,
    doc_start: Tensor,
    chunk_size: int,
    local: int,
    top: int,
    window: int,
    recency: float = 0.0,
) -> Tensor:
    """See `eager.choose_chunks`."""
    top = max_choices(q.shape[1], chunk_size, local, top, window)
    return _choose_chunks(
        q.detach(), k.detach(), doc_start, top, chunk_size, local, window, recency
    )


def attend_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    choices: Tensor,
    bounds: tuple[Tensor, Tensor],
    chunk_size: int,
    local: int,
    window: int,
) -> Tensor:
    """See `eager.attend_chunks`. `choices` must be ones that `choose_chunks` could return."""
    y, *_ = _attend_chunks(q, k, v, choices, chunk_size, local, window, *bounds)
    return y


def pooled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    resets: Tensor | None = None,
    chunk_size: int = 64,
    local: int = 256,
    top: int = 4,
    window: int = 128,
    recency: float = 0.0,
) -> Tensor:
    """Attention to a sliding window and to chosen chunks. See `eager.pooled_attention`."""
    contract.check_pooled_attention(q, k, v, resets, chunk_size, local, top, window, recency)
    if q.shape[3] > MAX_HEAD_DIM:
        raise ValueError(f"head_dim must be at most {MAX_HEAD_DIM}, got {q.shape[3]}")
    length = q.shape[1]
    pairs = length * max(max_choices(length, chunk_size, local, top, window), 1)
    if pairs > MAX_PAIRS:
        raise ValueError(f"time * top must be at most {MAX_PAIRS}, got {length} * {top}")
    q, k, v = (x.to(contract.autocast_dtype(x)) for x in (q, k, v))
    doc_start, doc_end = document_bounds(resets, q)
    choices = choose_chunks(q, k, doc_start, chunk_size, local, top, window, recency)
    return attend_chunks(q, k, v, choices, (doc_start, doc_end), chunk_size, local, window)
