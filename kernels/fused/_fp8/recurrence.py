"""The recurrence in fp8: a projection, the packed scan, and a projection back.

The scan writes its output, and the gradient of its input, in fp8 alone. A thread holds consecutive
steps, so the transposed layout needs no exchange. Sizes that need padding get casts of their own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _eager_fp8
from ...contract import autocast_dtype
from ...fp8 import (
    E4M3,
    E5M2,
    MULTIPLE,
    Operand,
    Written,
    input_gradient,
    project,
    weight_gradient,
    written,
)
from .._column_sum import column_sum
from .._launch import launch, mutating_op, refuse_second_derivative
from .._scan.kernels import scan_backward_kernel, scan_forward_kernel
from .._scan.ops import STEPS, as_sequence, packed_scan, prepare, scan_outputs
from .cast import empty_operand, fp8_cast, fp8_linear


def _sequences(operand: Operand, like: Tensor, site: Tensor) -> list[tuple[Any, ...]]:
    """Each part of `operand` that has the shape of `like`, as an output of the kernels."""
    rows = operand.rows.view(*like.shape[:2], -1).split(like.shape[2], dim=2)
    pairs = zip(map(as_sequence, rows), operand.columns.split(like.shape[2]), strict=True)
    return [(*(own or ()), columns, columns.stride(0), site) for own, columns in pairs]


def _outputs(packed: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    final_state, checkpoints = scan_outputs([packed], fp8=True)[1:]
    y = empty_operand(packed, packed.shape[:2].numel(), packed.shape[2] // 3, E4M3)
    return final_state, checkpoints, *y


@mutating_op("site")
def _fp8_scan(
    packed: Tensor, gate_bias: Tensor, resets: Tensor | None, site: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    final_state, checkpoints, *y = outputs = _outputs(packed)
    programs, shared = prepare([packed], gate_bias, resets, "logits", fp8=True)
    launch(
        scan_forward_kernel,
        programs,
        packed.device,
        state=None,
        y=_sequences(Operand(*y), packed.chunk(3, dim=2)[0], site)[0],
        unit=y[2],
        final_state=final_state,
        checkpoints=checkpoints,
        **shared,
    )
    return outputs


def _gradients(packed: Tensor, gate_bias: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_packed = empty_operand(packed, packed.shape[:2].numel(), packed.shape[2], E5M2)
    return gate_bias.new_empty(gate_bias.shape, dtype=torch.float32), *d_packed


@mutating_op("site")
def _fp8_scan_backward(
    packed: Tensor,
    gate_bias: Tensor,
    resets: Tensor | None,
    checkpoints: Tensor,
    d_y: Tensor,
    site: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_bias, *d_packed = outputs = _gradients(packed, gate_bias)
    programs, shared = prepare([packed], gate_bias, resets, "logits", d_y, fp8=True)
    partials = d_bias.new_empty(len(d_y) * shared["splits"], len(d_bias))
    d_gate, d_value, d_out_gate = _sequences(Operand(*d_packed), d_y, site)
    launch(
        scan_backward_kernel,
        programs,
        d_y.device,
        checkpoints=checkpoints,
        d_y=as_sequence(d_y),
        d_final_state=None,
        d_gate=d_gate,
        d_value=d_value,
        d_out_gate=d_out_gate,
        d_bias=partials,
        d_state=None,
        unit=d_packed[2],
        **shared,
    )
    column_sum(partials, out=d_bias)
    return outputs


_fp8_scan.register_fake(_outputs)
_fp8_scan_backward.register_fake(_gradients)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w_in: Tensor, bias: Tensor, w_out: Tensor, resets: Any, *more: Tensor
    ) -> Tensor:
        x8, dtype = Operand(*more[:3]), autocast_dtype(x)
        in_site, ctx.packed_site, y_site, out_site, ctx.output_site = more[3:]
        in8, out8 = fp8_cast(w_in, E4M3, in_site), fp8_cast(w_out, E4M3, out_site)
        packed = project(x8, in8, dtype).unflatten(0, x.shape[:2])
        _, checkpoints, *y = _fp8_scan(packed, bias, resets, y_site)
        scanned = packed, bias, resets, checkpoints
        ctx.save_for_backward(*scanned, *x8[1:], *in8[1:], *y[1:], *out8[1:])
        return project(Operand(*y), out8, dtype).view(x.shape)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved, shape, dtype = ctx.saved_tensors, d_output.shape, d_output.dtype
        scanned, x, w_in, y, w_out = saved[:4], saved[4:6], saved[6:8], saved[8:10], saved[10:]
        g = fp8_cast(d_output.flatten(0, 1), E5M2, ctx.output_site)
        d_y = input_gradient(g, w_out, dtype).view(shape)
        d_bias, *parts = _fp8_scan_backward(*scanned, d_y, ctx.packed_site)
        d_packed = Operand(*parts)
        d_x = input_gradient(d_packed, w_in, dtype).view(shape)
        return d_x, weight_gradient(d_packed, x), d_bias, weight_gradient(g, y), *[None] * 9


def fp8_recurrence(
    x: Tensor | Written,
    w_in: Tensor,
    gate_bias: Tensor,
    w_out: Tensor,
    resets: Tensor | None,
    sites: Sequence[Tensor],
) -> Tensor:
    node, x8 = x = written(x, fp8_cast, sites[0])
    (batch, length, width), weights = node.shape, (w_in, gate_bias, w_out)
    if length % STEPS or batch * length % MULTIPLE or width % MULTIPLE:
        return _eager_fp8.fp8_recurrence(x, *weights, resets, sites, packed_scan, fp8_linear)
    return _Recurrence.apply(node, *weights, resets, *x8, *sites[1:])
