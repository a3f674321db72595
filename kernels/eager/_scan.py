"""The first-order scan, in chunks that run in parallel."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import contract

_CHUNK = 8


def linear_scan(
    a: Tensor, b: Tensor, state: Tensor | None = None, *, resets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`c[t] = a[t]·c[t-1] + b[t]` over `[B, T, D]`; returns `c` and the final state.

    `state` `[B, D]` is `c[-1]`, zeros by default. Where `resets` `[B, T]` is true, `c[t-1]`
    counts as zero. The final state is fp32, or fp64 for fp64 input.
    """
    contract.check_scan(state, resets, a=a, b=b)
    dtype = contract.promoted(a, b)
    acc_dtype = contract.accumulator(dtype)
    c, final_state = _scan(a.to(acc_dtype), b.to(acc_dtype), state, resets)
    return c.to(dtype), final_state


def gated_scan(
    gate: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    *,
    resets: Tensor | None = None,
    logits: bool = False,
    gate_bias: Tensor | None = None,
    out_gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear_scan` with `a = 1 - g` and `b = g·value`, times `silu(out_gate)` if given.

    `g` is `gate`, or `sigmoid(gate + gate_bias)` with `logits=True`.
    """
    contract.check_scan(state, resets, gate=gate, value=value)
    contract.check_gates(gate, logits, gate_bias, out_gate)
    dtype = contract.promoted(gate, value, out_gate)
    g = gate.to(contract.accumulator(dtype))  # in bf16, 1 - 0.001 is 1
    if logits:
        g = torch.sigmoid(g if gate_bias is None else g + gate_bias.to(g.dtype))
    c, final_state = _scan(1 - g, g * value, state, resets)
    y = c.to(dtype)
    if out_gate is not None:
        y = y * F.silu(out_gate)
    return y, final_state


def packed_scan(
    packed: Tensor,
    gate_bias: Tensor,
    state: Tensor | None,
    resets: Tensor | None,
    activation: str,
    state_shift: Tensor | None,
    scan: Callable[..., tuple[Tensor, Tensor]] = gated_scan,
) -> tuple[Tensor, Tensor]:
    """The `activation` of the output gate is "silu", or "sigmoid", which is doubled.

    With `state_shift` `[D]`, the output takes in that share of the state before each token.
    """
    gate, value, out_gate = packed.chunk(3, dim=-1)
    options = {"resets": resets, "logits": True, "gate_bias": gate_bias}
    if activation == "silu" and state_shift is None:
        return scan(gate, value, state, **options, out_gate=out_gate)
    c, final_state = scan(gate, value, state, **options)
    if state_shift is not None:
        first = c.new_zeros(len(c), c.shape[2]) if state is None else state.to(c.dtype)
        before = torch.cat([first[:, None], c], dim=1)[:, :-1]
        if resets is not None:
            before = before.masked_fill(resets[..., None], 0)
        c = torch.lerp(c, before, state_shift.to(c.dtype))
    factor = F.silu(out_gate) if activation == "silu" else 2 * torch.sigmoid(out_gate)
    return c * factor, final_state


def _scan(
    a: Tensor, b: Tensor, state: Tensor | None, resets: Tensor | None
) -> tuple[Tensor, Tensor]:
    batch, length, width = b.shape
    state = b.new_zeros(batch, width) if state is None else state.to(b.dtype)
    if length == 0:
        return a * b, state.clone()
    if resets is not None:
        a = torch.where(resets[..., None], 0.0, a)
    c = _parallel_scan(a, b, state)
    return c, c[:, -1].clone()


def _parallel_scan(a: Tensor, b: Tensor, state: Tensor) -> Tensor:
    """Reduce each chunk to one step, scan those steps, then scan all chunks in parallel."""
    length = b.shape[1]
    size = min(_CHUNK, length)
    if padding := -length % size:
        a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, 0, 0, padding))
    a_steps = a.unflatten(1, (-1, size)).unbind(2)
    b_steps = b.unflatten(1, (-1, size)).unbind(2)

    c = state[:, None]
    if length > size:
        chunk_a, chunk_b = a_steps[0], b_steps[0]
        for a_t, b_t in zip(a_steps[1:], b_steps[1:], strict=True):
            chunk_a, chunk_b = a_t * chunk_a, torch.addcmul(b_t, a_t, chunk_b)
        c = torch.cat([c, _parallel_scan(chunk_a, chunk_b, state)[:, :-1]], dim=1)

    steps = []
    for a_t, b_t in zip(a_steps, b_steps, strict=True):
        c = torch.addcmul(b_t, a_t, c)
        steps.append(c)
    c = torch.stack(steps, dim=2).flatten(1, 2)
    return c[:, :length] if padding else c
