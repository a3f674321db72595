"""The elementwise parts of the optimiser step, each in one pass over many tensors.

Norm       of each block of the gradients, and then of those norms.  4 bytes a weight
AdamW      g = clip·grad,  m += (1 - β1)·(g - m),  v += (1 - β2)·(g² - v),
           w = (1 - lr·decay)·w - lr·m̂/(√v̂ + eps).  28 bytes
Nesterov   m += (1 - μ)·(g - m),  update = g + μ·(m - g), in bf16.  14 bytes
Descent    w = kept·w - lr·direction.  10 bytes

A launch takes its tensors as tuples of pointers. A table of addresses would have to be copied to
the GPU, which the capture of a CUDA graph forbids. Only these kernels change a weight or a state,
so `compile_ahead` can go through a step and leave no trace.
"""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._device_functions import block_offsets, downcast, upcast
from ._launch import INTERPRETED, acc_dtype_of, cdiv, launch

BLOCK_SIZE = 2**13 if INTERPRETED else 2048
NORM_BLOCK_SIZE = 8192  # with one load an element, finding the tensor would cost as much
NUM_WARPS = 4
MAX_TENSORS = 32  # of a kind in one launch, whose arguments may take 4 KiB


@triton.jit
def _locate(
    first_blocks: tl.tuple, sizes: tl.tuple, BLOCK: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Which tensors start at or before this program; its offsets in the last, and their mask."""
    program, first, size = tl.program_id(0), first_blocks[0], sizes[0]
    reached = (True,)
    for i in tl.static_range(1, len(sizes)):
        reached += (program >= first_blocks[i],)  # type: ignore[assignment]
        first, size = (
            tl.where(reached[i], first_blocks[i], first),
            tl.where(reached[i], sizes[i], size),
        )
    offsets = block_offsets(program - first, BLOCK)
    return reached, offsets, offsets < size


@triton.jit
def _pick(pointers: tl.tuple, reached: tl.tuple) -> tl.tensor:
    own = pointers[0]
    for i in tl.static_range(1, len(pointers)):
        if reached[i]:
            own = pointers[i]
    return own


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor, ACC_DTYPE: tl.constexpr) -> tl.tensor:
    return upcast(tl.load(pointer, mask, other=0.0), ACC_DTYPE)


@triton.jit
def _store(pointer: tl.tensor, mask: tl.tensor, block: tl.tensor) -> None:
    tl.store(pointer, downcast(block, pointer.dtype.element_ty), mask)


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """A series near 0, where the subtraction would cancel."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))))
    return tl.where(x > -0.1, series, 1 - tl.exp(x))


@triton.jit
def copy_kernel(
    targets: tl.tuple,
    sources: tl.tuple,
    first_blocks: tl.tuple,
    sizes: tl.tuple,
    ACC_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    reached, offsets, mask = _locate(first_blocks, sizes, BLOCK)
    block = _load(_pick(sources, reached) + offsets, mask, ACC_DTYPE)
    _store(_pick(targets, reached) + offsets, mask, block)


@triton.jit
def squares_kernel(
    grads: tl.tuple,
    sums: tl.tuple,  # out: one for each block of a gradient
    first_blocks: tl.tuple,
    sizes: tl.tuple,
    ACC_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    reached, offsets, mask = _locate(first_blocks, sizes, BLOCK)
    g = _load(_pick(grads, reached) + offsets, mask, ACC_DTYPE)
    block = tl.program_id(0) - _pick(first_blocks, reached)
    tl.store(_pick(sums, reached) + block, tl.sum(g * g))


@triton.jit
def clip_kernel(
    sums: tl.tensor,
    norm: tl.tensor,  # out, like clip
    clip: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    acc = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.cdiv(size, BLOCK)):
        offsets = block_offsets(block, BLOCK)
        acc += tl.load(sums + offsets, offsets < size, other=0.0)
    total = tl.sqrt_rn(tl.sum(acc))
    tl.store(norm, total)
    tl.store(clip, 1.0 if limit is None else tl.minimum(limit / (total + 1e-6), 1.0))


@triton.jit
def count_kernel(
    steps: tl.tuple,
    first_blocks: tl.tuple,
    sizes: tl.tuple,
    skip: tl.tensor,
    ACC_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if skip is not None and tl.load(skip) != 0:
        return
    reached, offsets, mask = _locate(first_blocks, sizes, BLOCK)
    step = _pick(steps, reached) + offsets
    _store(step, mask, _load(step, mask, ACC_DTYPE) + 1)


@triton.jit
def adamw_kernel(
    weights: tl.tuple,
    grads: tl.tuple,
    means: tl.tuple,
    squares: tl.tuple,
    steps: tl.tuple,  # a scalar each, which counts this step
    first_blocks: tl.tuple,
    sizes: tl.tuple,
    clip: tl.tensor,
    skip: tl.tensor,
    lr: tl.tensor,
    decay: tl.tensor,
    eps: tl.tensor,
    shares: tl.tuple,  # 1 - β
    log_betas: tl.tuple,
    ACC_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if skip is not None and tl.load(skip) != 0:
        return
    reached, offsets, mask = _locate(first_blocks, sizes, BLOCK)
    weight = _pick(weights, reached) + offsets
    mean, square = _pick(means, reached) + offsets, _pick(squares, reached) + offsets
    g = _load(_pick(grads, reached) + offsets, mask, ACC_DTYPE)
    w, m = _load(weight, mask, ACC_DTYPE), _load(mean, mask, ACC_DTYPE)
    v = _load(square, mask, ACC_DTYPE)
    step = tl.load(_pick(steps, reached))
    g *= tl.load(clip)
    m += shares[0] * (g - m)
    v += shares[1] * (g * g - v)
    rate = tl.load(lr).to(ACC_DTYPE)
    step_size = rate / _one_minus_exp(step * log_betas[0])
    root = tl.sqrt(v) * tl.rsqrt(_one_minus_exp(step * log_betas[1]))
    _store(weight, mask, (1 - rate * decay) * w - step_size * m / (root + eps))
    _store(mean, mask, m)
    _store(square, mask, v)


@triton.jit
def nesterov_kernel(
    grads: tl.tuple,
    momenta: tl.tuple,
    updates: tl.tuple,  # out
    first_blocks: tl.tuple,
    sizes: tl.tuple,
    clip: tl.tensor,
    share: tl.tensor,  # 1 - μ
    ACC_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    reached, offsets, mask = _locate(first_blocks, sizes, BLOCK)
    momentum = _pick(momenta, reached) + offsets
    m = _load(momentum, mask, ACC_DTYPE)
    g = _load(_pick(grads, reached) + offsets, mask, ACC_DTYPE) * tl.load(clip)
    m += share * (g - m)
    _store(momentum, mask, m)
    _store(_pick(updates, reached) + offsets, mask, m - share * (m - g))


@triton.jit
def descend_kernel(
    weights: tl.tuple,
    directions: tl.tuple,
    first_blocks: tl.tuple,
    sizes: tl.tuple,
    lr: tl.tensor,
    kept: tl.tensor,
    ACC_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    reached, offsets, mask = _locate(first_blocks, sizes, BLOCK)
    weight = _pick(weights, reached) + offsets
    direction = _load(_pick(directions, reached) + offsets, mask, ACC_DTYPE)
    _store(weight, mask, _load(weight, mask, ACC_DTYPE) * tl.load(kept) - direction * tl.load(lr))


def _over_tensors(
    kernel: Any, lists: dict[str, list[Tensor]], block: int = BLOCK_SIZE, **shared: Any
) -> None:
    """Launches `kernel` on the lists' elements. The first list gives the sizes and the dtypes."""
    dense = {name: [each.contiguous() for each in given] for name, given in lists.items()}
    leading = next(iter(lists.values()))
    groups = defaultdict(list)
    for number, each in enumerate(leading):
        if each.numel():  # one size that is no multiple of 16 would narrow all loads of its launch
            groups[each.dtype, each.numel() % 16 == 0].append(number)
    for (dtype, _), alike in groups.items():
        for first in range(0, len(alike), MAX_TENSORS):
            numbers = alike[first : first + MAX_TENSORS]
            sizes = [leading[n].numel() for n in numbers]
            block_counts = [cdiv(size, block) for size in sizes]
            *starts, blocks = itertools.accumulate(block_counts, initial=0)
            launch(
                kernel,
                blocks,
                leading[0].device,
                **{name: tuple(each[n] for n in numbers) for name, each in dense.items()},
                first_blocks=tuple(starts),
                sizes=tuple(sizes),
                **shared,
                ACC_DTYPE=acc_dtype_of(dtype),
                BLOCK=block,
                num_warps=NUM_WARPS,
            )
    for name, given in lists.items():
        for strided, copy in zip(given, dense[name], strict=True):
            if copy is not strided:
                strided.copy_(copy)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """torch's own gives a program 65,536 elements, so a few matrices leave most of a GPU idle."""
    sources = [source.contiguous() for source in sources]
    _over_tensors(copy_kernel, {"targets": targets, "sources": sources})


def norm_and_clip(grads: list[Tensor], limit: float | None) -> tuple[Tensor, Tensor]:
    counts = [cdiv(grad.numel(), NORM_BLOCK_SIZE) for grad in grads]
    sums = grads[0].new_empty(sum(counts), dtype=torch.float32)
    lists = {"grads": grads, "sums": list(sums.split(counts))}
    _over_tensors(squares_kernel, lists, NORM_BLOCK_SIZE)
    norm, clip = sums.new_empty(()), sums.new_empty(())
    launch(
        clip_kernel,
        1,
        sums.device,
        sums=sums,
        norm=norm,
        clip=clip,
        size=len(sums),
        limit=limit,
        BLOCK=NORM_BLOCK_SIZE,
        num_warps=16,
    )
    return norm, clip


def adamw_step(
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    lr: Tensor,
    clip: Tensor,
    skip: Tensor | None,
    **options: float,
) -> None:
    _over_tensors(count_kernel, {"steps": steps}, block=1, skip=skip)
    betas = options["beta1"], options["beta2"]
    _over_tensors(
        adamw_kernel,
        {"weights": weights, "grads": grads, "means": means, "squares": squares, "steps": steps},
        clip=clip,
        skip=skip,
        lr=lr,
        decay=float(options["weight_decay"]),
        eps=options["eps"],
        shares=tuple(1.0 - beta for beta in betas),
        log_betas=tuple(math.log(max(beta, 1e-30)) for beta in betas),
    )


def nesterov(grads: list[Tensor], momenta: list[Tensor], clip: Tensor, momentum: float) -> Tensor:
    rows = [len(grad) for grad in grads]
    stack = grads[0].new_empty((sum(rows), grads[0].shape[1]), dtype=torch.bfloat16)
    lists = {"grads": grads, "momenta": momenta, "updates": list(stack.split(rows))}
    _over_tensors(nesterov_kernel, lists, clip=clip, share=1.0 - momentum)
    return stack


def descend(weights: list[Tensor], directions: Tensor, lr: Tensor, kept: Tensor) -> None:
    parts = list(directions.split([len(weight) for weight in weights]))
    _over_tensors(descend_kernel, {"weights": weights, "directions": parts}, lr=lr, kept=kept)
