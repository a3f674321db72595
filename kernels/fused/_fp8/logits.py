"""The logits' gradient, written in fp8 by the epilogue of the matmul that makes the logits.

    P = exp(logits - shift),  z = Σ P,  loss = shift + log z - logit[target],  dlogits = P/z

e5m2 holds P well only if `shift` is near the row's log-sum-exp, which is not known yet. So a short
pass over the first classes gives a lower bound, the main pass uses it, and a third redoes only the
blocks of rows whose z came out too large. A poor bound costs time, and never accuracy.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...fp8 import E5M2, Operand
from .._cross_entropy import has_gradient, mask_losses
from .._device_functions import (
    INF,
    LOG2_E,
    block_offsets,
    dot,
    downcast,
    exp,
    finite_or_zero,
    online_softmax_update,
    split_columns,
    upcast,
)
from .._launch import cdiv, launch
from .._loss_epilogue import target_logits_of
from .._mixture import Mixture, mix
from .cast import empty_operand, store_both

# Two programs fit on an SM, so that one's epilogue overlaps the other's main loop.
BLOCK_M, BLOCK_N, BLOCK_K, NUM_WARPS, NUM_STAGES = 128, 128, 128, 4, 3
SUBTILE = 64
MANY_CLASSES = 2**15
FEW_TILES, MANY_TILES = 3, 12  # of one program, below and above that many classes
SETTLE_BLOCK_M = 32
SAMPLED = 16  # one class in so many gives the bound
# P is stored times SCALE, so a probability of 2^-24 is still there, and z·SCALE is within range.
SCALE, MAX_Z = 2.0**7, 2.0**8
LOG_SCALE = tl.constexpr(math.log(SCALE))


@triton.jit(do_not_specialize=["rows"])
def fp8_exp_matmul_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    unit: tl.tensor,  # of their product
    target: tl.tensor,
    shifts: tl.tensor,  # [rows]
    stale: tl.tensor,  # [rows]; if given, blocks with no stale row are left as they are
    p: tl.tensor_descriptor,  # out, if given, like p_columns; 0 for the target
    p_columns: tl.tensor_descriptor,
    partials: tl.tensor,  # out: [groups of tiles, rows], the log-sum-exp of the other classes
    rows: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SUBTILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    # Rows vary fastest: the chunk of x stays in the L2 cache while the weight streams past once.
    row_tiles = (rows + BLOCK_M - 1) // BLOCK_M
    off_m, group = tl.program_id(0) % row_tiles * BLOCK_M, tl.program_id(0) // row_tiles
    row = off_m + tl.arange(0, BLOCK_M)
    if stale is not None:
        if tl.max(tl.load(stale + row, row < rows, other=0)) == 0:
            return
    shift = tl.load(shifts + row, row < rows, other=0.0) - LOG_SCALE
    label = tl.load(target + row, row < rows, other=0).to(tl.int32)
    gain, first = tl.load(unit) * LOG2_E, group * TILES * BLOCK_N
    total, largest = tl.zeros((BLOCK_M,), tl.float32), tl.full((BLOCK_M,), -INF, tl.float32)
    for off_n in tl.range(
        first, tl.minimum(first + TILES * BLOCK_N, classes), BLOCK_N, flatten=True
    ):
        logits = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
        for block in range((width + BLOCK_K - 1) // BLOCK_K):
            k = block * BLOCK_K
            logits = dot(x.load([off_m, k]), weight.load([off_n, k]).T, logits)
        subtiles = split_columns(logits, BLOCK_N // SUBTILE)
        for i in tl.static_range(BLOCK_N // SUBTILE):
            start, column = off_n + i * SUBTILE, tl.arange(0, SUBTILE)[None, :]
            other = (column != (label - start)[:, None]) & (column < classes - start)
            exponent = tl.where(other, subtiles[i] * gain - (shift * LOG2_E)[:, None], -INF)
            block_p = tl.exp2(exponent)
            if p is not None:
                store_both(p, p_columns, off_m, start, block_p)
            total += tl.sum(block_p, axis=1)
            largest = tl.maximum(largest, tl.max(exponent, axis=1))
    # Where even fp32 overflows, the largest logit is a bound that is close enough.
    log_total = tl.where(total == INF, largest / LOG2_E, tl.log(total))
    tl.store(partials + group * rows + row, shift + log_total, row < rows)


@triton.jit(do_not_specialize=["rows", "groups"])
def fp8_settle_loss_kernel(
    partials: tl.tensor,
    target: tl.tensor,
    target_logits: tl.tensor,
    shifts: tl.tensor,  # raised to the log-sum-exp in the rows that `stale` marks
    stale: tl.tensor,  # out
    outputs: tl.tuple,  # or, after the last pass: losses, row_scale, and P's layouts with strides
    mixture: tl.tuple,  # or None
    rows: tl.tensor,
    classes: tl.tensor,
    groups: tl.tensor,
    max_log_z: tl.tensor,
    IGNORED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = block_offsets(tl.program_id(0), BLOCK_M)
    largest, total = tl.full((BLOCK_M,), -INF, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for block in range((groups + BLOCK_N - 1) // BLOCK_N):
        group = block_offsets(block, BLOCK_N)[None, :]
        mask = (row < rows)[:, None] & (group < groups)
        parts = tl.load(partials + group * rows + row[:, None], mask, other=-INF)
        largest, total = online_softmax_update(largest, total, parts)
    target_logit = tl.load(target_logits + row, row < rows, other=0.0)
    shift = tl.load(shifts + row, row < rows, other=0.0)
    log_others = finite_or_zero(largest) + tl.log(total)
    lse = tl.maximum(log_others, target_logit) + tl.log(1 + exp(-tl.abs(log_others - target_logit)))
    if outputs is None:
        tl.store(stale + row, (lse - shift > max_log_z).to(tl.int32), row < rows)
        tl.store(shifts + row, lse, (row < rows) & (lse - shift > max_log_z))
    else:
        losses, row_scale, p, p_stride, p_columns, p_columns_stride = outputs
        label = tl.load(target + row, row < rows, other=-1)
        valid = has_gradient(label, classes, IGNORED)
        loss = mask_losses(lse - target_logit, label, classes, IGNORED)
        scale = exp(shift - lse)
        if mixture is not None:
            loss, share = mix(loss, mixture, row, rows, label == IGNORED)
            scale *= share
        tl.store(losses + row, loss, row < rows)
        others = exp(log_others - shift + LOG_SCALE)
        entry = downcast(-others, p.dtype.element_ty)
        tl.store(p + row * p_stride + label, entry, valid)
        tl.store(p_columns + label * p_columns_stride + row, entry, valid)
        # The target's entry outweighs the rest, so the row's scale makes up for its rounding.
        rounding = tl.where(others > 2.0**-14, -others / upcast(entry, tl.float32), 1.0)
        tl.store(row_scale + row, tl.where(valid, rounding * scale, 0.0), row < rows)


def logits_gradient(
    x: Tensor,
    weight: Tensor,
    unit: Tensor,
    target: Tensor,
    classes: int,
    ignore_index: int,
    losses: Tensor,
    row_scale: Tensor,
    mixture: Mixture | None,
) -> Operand:
    """Returns P, and fills `losses` and `row_scale`. The logits' gradient is P times the latter."""
    rows = len(target)
    tiles = MANY_TILES if classes > MANY_CLASSES else FEW_TILES
    target_logits = target_logits_of(x, weight, target, classes) * unit
    shifts, stale = target_logits.clone(), torch.empty_like(target, dtype=torch.int32)
    partials = shifts.new_empty(cdiv(classes, tiles * BLOCK_N), rows)
    p = empty_operand(x, rows, classes, E5M2)
    p.unit.fill_(1 / SCALE)
    shared = {"target": target, "shifts": shifts, "partials": partials, "rows": rows}
    p_rows = TensorDescriptor.from_tensor(p.rows, [BLOCK_M, SUBTILE])
    p_columns = TensorDescriptor.from_tensor(p.columns, [SUBTILE, BLOCK_M])

    def exponentiate(groups: int, stores: bool, only: Tensor | None = None) -> None:
        launch(
            fp8_exp_matmul_kernel,
            cdiv(rows, BLOCK_M) * groups,
            x.device,
            x=TensorDescriptor.from_tensor(x, [BLOCK_M, BLOCK_K]),
            weight=TensorDescriptor.from_tensor(weight, [BLOCK_N, BLOCK_K]),
            unit=unit,
            stale=only,
            p=p_rows if stores else None,
            p_columns=p_columns if stores else None,
            **shared,
            classes=classes,
            width=x.shape[1],
            BLOCK_M=BLOCK_M,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
            SUBTILE=SUBTILE,
            TILES=tiles,
            num_warps=NUM_WARPS,
            num_stages=NUM_STAGES,
        )

    def settle(groups: int, max_z: float, outputs: tuple[Tensor | int, ...] | None = None) -> None:
        launch(
            fp8_settle_loss_kernel,
            cdiv(rows, SETTLE_BLOCK_M),
            x.device,
            target_logits=target_logits,
            stale=stale,
            outputs=outputs,
            mixture=None if outputs is None else mixture,
            **shared,
            classes=classes,
            groups=groups,
            max_log_z=math.log(max_z),
            IGNORED=ignore_index,
            BLOCK_M=SETTLE_BLOCK_M,
            BLOCK_N=64,
        )

    groups = len(partials)
    sampled = cdiv(groups, SAMPLED)
    exponentiate(sampled, stores=False)
    settle(sampled, 1.0)
    exponentiate(groups, stores=True)
    settle(groups, MAX_Z)
    exponentiate(groups, stores=True, only=stale)
    settle(groups, MAX_Z, (losses, row_scale, p.rows, len(p.columns), p.columns, len(p.rows)))
    return p
