"""A decoding step of the copy pointer. `steps.py` says what its two ops compute.

The scores take one launch, with a program for each block of entries. The mixture takes two, with a
program for each block of classes: the first sums, and the second normalises.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import steps
from ..tokens import score_scale
from ._device_functions import (
    INF,
    block_offsets,
    exp,
    finite_or_zero,
    load,
    upcast,
)
from ._launch import cdiv, launch, next_power_of_2, rows_per_block, strided
from ._overlap import overlap_options, wait_for_inputs

BLOCK_SIZE = 4096  # of keys
CLASS_BLOCK, ENTRY_BLOCK = 1024, 2048
FIXED_POINT = tl.constexpr(steps.FIXED_POINT)


@triton.jit
def _locate(blocks: tl.tensor) -> tl.tuple:
    """A program's sequence and block."""
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks


@triton.jit
def _of_sequence(tensor: tl.tuple, batch: tl.tensor) -> tl.tensor:
    return tl.load(tensor[0] + batch * tensor[1])


@triton.jit
def _at(matrix: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix[0] + row * matrix[1] + column * matrix[2]


@triton.jit(do_not_specialize=["entries"])
def step_pointer_kernel(
    q: tl.tuple,  # [B, DIM], like k
    k: tl.tuple,
    new_ids: tl.tuple,  # [B, 1], like resets
    resets: tl.tuple,
    position: tl.tuple,
    offset: tl.tuple,
    keys: tl.tuple,  # changed in place, like the next two
    ids: tl.tuple,
    mask: tl.tuple,
    scores: tl.tuple,  # out
    entries: tl.tensor,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = keys[0].dtype.element_ty
    batch, block = _locate((entries + BLOCK_N - 1) // BLOCK_N)
    entry, channel = block_offsets(block, BLOCK_N), block_offsets(0, BLOCK_D)
    exists, in_dim = entry < entries, channel < DIM
    own_keys = keys[0] + batch * keys[1], keys[2], keys[3]
    wait_for_inputs(OVERLAP)

    slot = (_of_sequence(position, batch) + _of_sequence(offset, batch)) % entries
    query = upcast(tl.load(_at(q, batch, channel), in_dim, other=0.0), DTYPE)
    key = upcast(tl.load(_at(k, batch, channel), in_dim, other=0.0), DTYPE)
    old = load(own_keys, entry, channel, exists[:, None] & in_dim[None, :], DTYPE)
    is_new = entry == slot
    hidden = tl.where(is_new, 0.0, tl.load(_at(mask, batch, entry), exists))
    hidden = tl.where(_of_sequence(resets, batch), -INF, hidden)
    score = tl.where(is_new, tl.sum(key * query, axis=0), tl.sum(old * query[None, :], axis=1))
    score = score * SCALE + hidden
    if slot // BLOCK_N == block:
        tl.store(_at(own_keys, slot, channel), key, in_dim)
    tl.store(_at(ids, batch, entry), _of_sequence(new_ids, batch), is_new)
    tl.store(_at(mask, batch, entry), hidden, exists)
    tl.store(_at(scores, batch, entry), score, exists)


@triton.jit(do_not_specialize=["entries"])
def step_copies_kernel(
    logits: tl.tuple,
    gate: tl.tuple,
    scores: tl.tuple,
    ids: tl.tuple,
    copied: tl.tensor,  # out: [B, classes], each class's share of the copies, in fixed point
    sums: tl.tensor,  # out: [B, blocks + 1]: each block's log-sum-exp, then the softmax's log-share
    classes: tl.tensor,
    entries: tl.tensor,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    blocks = (classes + BLOCK_C - 1) // BLOCK_C
    batch, block = _locate(blocks)
    own = block_offsets(block, BLOCK_C)
    wait_for_inputs(OVERLAP)

    tl.store(copied + batch * classes + own, 0, own < classes)
    gate_score = _of_sequence(gate, batch)
    x = upcast(tl.load(_at(logits, batch, own), own < classes, other=-INF), gate_score.dtype)
    largest, total = gate_score, tl.full((), 1, gate_score.dtype)
    for start in range(0, entries, BLOCK_N):
        entry = start + tl.arange(0, BLOCK_N)
        score = tl.load(_at(scores, batch, entry), entry < entries, other=-INF)
        raised = tl.maximum(largest, tl.max(score, axis=0))
        total = total * exp(largest - raised) + tl.sum(exp(score - raised), axis=0)
        largest = raised
    shift = finite_or_zero(tl.max(x, axis=0))
    own_sums = sums + batch * (blocks + 1)
    tl.store(own_sums + block, shift + tl.log(tl.sum(exp(x - shift), axis=0)))
    tl.store(own_sums + blocks, gate_score - largest - tl.log(total), block == 0)

    tl.debug_barrier()  # the zeros are written, and only this program adds to them
    for start in range(0, entries, BLOCK_N):
        entry = start + tl.arange(0, BLOCK_N)
        score = tl.load(_at(scores, batch, entry), entry < entries, other=-INF)
        id_ = tl.load(_at(ids, batch, entry), entry < entries, other=0)
        share = (exp(score - largest) * (FIXED_POINT / total)).to(tl.int64)
        is_own = (id_ >= block * BLOCK_C) & (id_ < tl.minimum((block + 1) * BLOCK_C, classes))
        tl.atomic_add(copied + batch * classes + id_, share, is_own & (share > 0), sem="relaxed")


@triton.jit
def step_mixture_kernel(
    logits: tl.tuple,
    copied: tl.tensor,
    sums: tl.tensor,
    mixture: tl.tensor,  # out
    classes: tl.tensor,
    BLOCK_C: tl.constexpr,
    BLOCK_SUMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    blocks = (classes + BLOCK_C - 1) // BLOCK_C
    batch, block = _locate(blocks)
    own, each = block_offsets(block, BLOCK_C), tl.arange(0, BLOCK_SUMS)
    own_sums = sums + batch * (blocks + 1)
    wait_for_inputs(OVERLAP)

    parts = tl.load(own_sums + each, each < blocks, other=-INF)
    x = upcast(tl.load(_at(logits, batch, own), own < classes), parts.dtype)
    shares = tl.load(copied + batch * classes + own, own < classes).to(parts.dtype)
    log_share = tl.load(own_sums + blocks)
    shift = tl.max(parts, axis=0)
    generated = x - shift - tl.log(tl.sum(exp(parts - shift), axis=0)) + log_share
    log_copied = tl.log(shares * (1 / FIXED_POINT))
    larger = finite_or_zero(tl.maximum(generated, log_copied))
    mixed = larger + tl.log(exp(generated - larger) + exp(log_copied - larger))
    tl.store(mixture + batch * classes + own, mixed, own < classes)


def step_pointer(
    q: Tensor, k: Tensor, ids: Tensor, resets: Tensor, ring: steps.PointerRing
) -> Tensor:
    batch, entries, dim = ring.keys.shape
    scores = ring.keys.new_empty(batch, 1, entries)
    block_d = next_power_of_2(dim, 16, 2**30)
    block_n = rows_per_block(BLOCK_SIZE, block_d)
    launch(
        step_pointer_kernel,
        batch * cdiv(entries, block_n),
        q.device,
        q=strided(q[:, 0]),
        k=strided(k[:, 0]),
        new_ids=strided(ids),
        resets=strided(resets),
        position=strided(ring.position),
        offset=strided(ring.offset),
        keys=strided(ring.keys),
        ids=strided(ring.ids),
        mask=strided(ring.mask),
        scores=strided(scores[:, 0]),
        entries=entries,
        SCALE=score_scale(dim),
        DIM=dim,
        BLOCK_N=block_n,
        BLOCK_D=block_d,
        **overlap_options(q.device),
    )
    return scores


def step_mixture(logits: Tensor, gate: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
    batch, _, classes = logits.shape
    blocks = cdiv(classes, CLASS_BLOCK)
    mixture = gate.new_empty(logits.shape)
    shared = {
        "logits": strided(logits[:, 0]),
        "copied": ids.new_empty(batch, classes, dtype=torch.int64),
        "sums": gate.new_empty(batch, blocks + 1),
        "classes": classes,
        "BLOCK_C": CLASS_BLOCK,
        **overlap_options(logits.device),
    }
    launch(
        step_copies_kernel,
        batch * blocks,
        logits.device,
        gate=strided(gate),
        scores=strided(scores[:, 0]),
        ids=strided(ids),
        entries=ids.shape[1],
        BLOCK_N=ENTRY_BLOCK,
        num_warps=8,
        **shared,
    )
    own = {"mixture": mixture, "BLOCK_SUMS": next_power_of_2(blocks, 2, 2**30)}
    launch(step_mixture_kernel, batch * blocks, logits.device, **own, **shared)
    return mixture
