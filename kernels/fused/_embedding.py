"""The embedding with its norm, and the rows that a tied head reads. One kernel writes dW.

Forward    x = norm(W[ids]),  head = W[classes]
Backward   dW[v] = norm'(Σ dx[t] over the tokens t with id v) + d_head[the place of v in classes]

The norm's backward pass is linear in dx, so it runs once an id. The tokens are sorted by id, and
the sums are taken in two stages, in a fixed order: within blocks of sorted tokens, and then over
the blocks. A head that reads every class has a dense gradient, and the rows are added to that.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import contract, eager
from ._device_functions import INF, block_offsets, dot, downcast, load, store
from ._launch import (
    INTERPRETED,
    acc_dtype_of,
    as_rows,
    cdiv,
    launch,
    next_power_of_2,
    refuse_second_derivative,
    strided,
)

BLOCK_SIZE = 2**15 if INTERPRETED else 2048
MAX_WIDTH = 2**14  # a program holds whole rows
SUM_TILES = {2: (64, 128), 4: (32, 64), 8: (32, 32)}  # tokens and columns, by the bytes of dx


@triton.jit
def _inverse_rms(x: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=1) / width + eps)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def embed_kernel(
    weight: tl.tuple,
    ids: tl.tensor,
    x: tl.tuple,  # out
    places: tl.tensor,  # out: [vocab_size], where each id stands in `ids`
    tokens: tl.tensor,
    vocab_size: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,  # None for no norm
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token, column = block_offsets(tl.program_id(0), BLOCK_M), block_offsets(0, BLOCK_N)
    row = tl.load(ids + token, token < tokens, other=-1).to(tl.int64)
    is_known, in_width = (row >= 0) & (row < vocab_size), (column < width)[None, :]
    block = load(weight, row, column, is_known[:, None] & in_width, ACC_DTYPE)
    if eps is not None:
        block *= _inverse_rms(block, width, eps)
    block = tl.where(is_known[:, None], block, INF - INF)
    store(x, token, column, (token < tokens)[:, None] & in_width, block)
    if places is not None:
        tl.store(places + row, token.to(tl.int32), is_known)


@triton.jit
def _sorted_ids(ids: tl.tensor, order: tl.tensor, place: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    inside = (place >= 0) & (place < tokens)
    return tl.load(ids + tl.load(order + place, inside, other=0), inside, other=-1)


@triton.jit(do_not_specialize=["tokens"])
def sum_by_id_kernel(
    d_x: tl.tuple,
    ids: tl.tensor,
    order: tl.tensor,  # of the tokens, with equal ids together
    sums: tl.tuple,  # out: an id's sum within a block, at its first place in that block
    starts: tl.tensor,  # out: [vocab_size], each id's first place
    stops: tl.tensor,  # out: and one past its last
    tokens: tl.tensor,
    vocab_size: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK_N)
    place = block_offsets(tl.program_id(0) // blocks, BLOCK_M)
    column = block_offsets(tl.program_id(0) % blocks, BLOCK_N)
    mask = (place < tokens)[:, None] & (column < width)[None, :]
    own = _sorted_ids(ids, order, place, tokens)
    is_first = own != _sorted_ids(ids, order, place - 1, tokens)
    is_last = own != _sorted_ids(ids, order, place + 1, tokens)

    token = tl.load(order + place, place < tokens, other=0)
    block = load(d_x, token, column, mask, d_x[0].dtype.element_ty)
    same_id = downcast(tl.where(own[:, None] == own[None, :], 1.0, 0.0), block.dtype)
    total = dot(same_id, block, tl.zeros((BLOCK_M, BLOCK_N), sums[0].dtype.element_ty))
    store(sums, place, column, mask & (is_first | (place % BLOCK_M == 0))[:, None], total)

    if tl.program_id(0) % blocks == 0:
        is_known = (own >= 0) & (own < vocab_size)
        tl.store(starts + own, place.to(tl.int32), is_known & is_first)
        tl.store(stops + own, place.to(tl.int32) + 1, is_known & is_last)


@triton.jit
def embed_backward_kernel(
    weight: tl.tuple,
    sums: tl.tuple,
    starts: tl.tensor,
    stops: tl.tensor,
    d_head: tl.tuple,
    places: tl.tensor,  # [vocab_size]: each id's row of d_head, or -1. None if it has them all
    d_weight: tl.tuple,  # out
    vocab_size: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    IN_PLACE: tl.constexpr,  # d_weight is d_head
    SUM_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row, column = block_offsets(tl.program_id(0), BLOCK_M), block_offsets(0, BLOCK_N)
    start = tl.load(starts + row, row < vocab_size, other=0).to(tl.int64)
    stop = tl.load(stops + row, row < vocab_size, other=0).to(tl.int64)
    mask = (row < vocab_size)[:, None] & (column < width)[None, :]
    occurs = mask & (start < stop)[:, None]

    total = load(sums, start, column, occurs, sums[0].dtype.element_ty)
    further_blocks = tl.max((stop - 1) // SUM_BLOCK - start // SUM_BLOCK).to(tl.int32)
    for block in tl.range(further_blocks, loop_unroll_factor=4):
        place = (start // SUM_BLOCK + 1 + block) * SUM_BLOCK
        total += load(sums, place, column, mask & (place < stop)[:, None], total.dtype)
    if eps is not None:
        x = load(weight, row, column, occurs, total.dtype)
        inverse_rms = _inverse_rms(x, width, eps)
        x *= inverse_rms
        total = inverse_rms * (total - x * (tl.sum(total * x, axis=1) / width)[:, None])

    if IN_PLACE:
        mask = occurs
    if d_head is not None:
        head_row = row
        if places is not None:
            head_row = tl.load(places + row, row < vocab_size, other=-1).to(tl.int64)
        total += load(d_head, head_row, column, mask & (head_row >= 0)[:, None], total.dtype)
    store(d_weight, row, column, mask, total)


def _over_rows(kernel: Any, rows: int, weight: Tensor, **arguments: Any) -> None:
    vocab_size, width = weight.shape
    block_n = next_power_of_2(width, 16, MAX_WIDTH)
    block_m = max(BLOCK_SIZE // block_n, 1)
    launch(
        kernel,
        cdiv(rows, block_m),
        weight.device,
        weight=strided(weight),
        vocab_size=vocab_size,
        width=width,
        **arguments,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=next_power_of_2(block_n // 512, 4, 16),
    )


def _gathered(
    ids: Tensor, weight: Tensor, eps: float | None, dtype: torch.dtype, places: Tensor | None = None
) -> Tensor:
    x = weight.new_empty((*ids.shape, weight.shape[1]), dtype=dtype)
    _over_rows(
        embed_kernel,
        ids.numel(),
        weight,
        ids=ids,
        x=strided(as_rows(x)),
        places=places,
        tokens=ids.numel(),
        eps=eps,
        ACC_DTYPE=acc_dtype_of(weight.dtype),
    )
    return x


def _sums_by_id(d_x: Tensor, ids: Tensor, vocab_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `sums`, `starts` and `stops` of `sum_by_id_kernel`."""
    tokens, width = d_x.shape
    # A radix sort takes a pass for each byte. Ids that wrap around still stay apart.
    keys = ids.to(torch.int16 if vocab_size <= 2**16 else torch.int32)
    sums = d_x.new_empty(d_x.shape, dtype=contract.accumulator(d_x.dtype))
    starts, stops = ids.new_zeros((2, vocab_size), dtype=torch.int32)
    block_m, block_n = SUM_TILES[d_x.itemsize]
    launch(
        sum_by_id_kernel,
        cdiv(tokens, block_m) * cdiv(width, block_n),
        d_x.device,
        d_x=strided(d_x),
        ids=ids,
        order=keys.argsort(stable=True),
        sums=strided(sums),
        starts=starts,
        stops=stops,
        tokens=tokens,
        vocab_size=vocab_size,
        width=width,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    return sums, starts, stops


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ids: Tensor,
        weight: Tensor,
        classes: Tensor | None,
        eps: float | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        head, places = weight, None
        if classes is not None:
            places = classes.new_full((len(weight),), -1, dtype=torch.int32)
            head = _gathered(classes.contiguous(), weight, None, weight.dtype, places)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids, weight, places)
        ctx.eps = eps
        return _gathered(ids, weight, eps, dtype), head

    @staticmethod
    def backward(ctx: Any, d_x: Tensor | None, d_head: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        ids, weight, places = ctx.saved_tensors
        if d_x is None:
            d_x = weight.new_zeros((*ids.shape, weight.shape[1]))
        sums, starts, stops = _sums_by_id(as_rows(d_x), ids.flatten(), len(weight))
        in_place = d_head is not None and places is None and d_head.is_contiguous()
        d_weight = d_head if in_place else weight.new_empty(weight.shape)
        _over_rows(
            embed_backward_kernel,
            len(weight),
            weight,
            sums=strided(sums),
            starts=starts,
            stops=stops,
            d_head=strided(d_head),
            places=places,
            d_weight=strided(d_weight),
            eps=ctx.eps,
            IN_PLACE=in_place,
            SUM_BLOCK=SUM_TILES[d_x.itemsize][0],
        )
        return None, d_weight, None, None, None


def embed(
    ids: Tensor, weight: Tensor, classes: Tensor | None, eps: float | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """An id out of range gives NaN. The backward pass may overwrite the head's gradient."""
    if torch.compiler.is_compiling() or weight.shape[1] > MAX_WIDTH:
        return eager.embed(ids, weight, classes, eps, dtype)
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"token ids must be int32 or int64, got {ids.dtype}")
    return _Embed.apply(ids.contiguous(), weight, classes, eps, dtype)
