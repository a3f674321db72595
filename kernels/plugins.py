"""Other people's kernels: their registry, and the unfused composites that call them."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import contract, eager
from .registry import Registry

BUILT_IN = ("fused", "eager")
SWITCHES: dict[str, tuple[str, ...]] = {
    "scan": ("gated_scan", "linear_scan"),
    "swiglu": ("swiglu",),
    "loss": ("linear_cross_entropy", "cross_entropy"),
    "softmax": ("pooled_attention", "softmax", "log_softmax"),
    "pointer": ("pointer_logsumexp",),
    "pool": ("segment_mean", "mean_pool"),
    "norm": ("add_rms_norm",),
    "optimizer": (),  # it has no public function, so no plugin can offer one
}

Functions = dict[str, Callable[..., Any]]
PLUGINS = Registry[Functions]("backend", {})


def register_backend(name: str, **functions: Callable[..., Any]) -> None:
    """Offer your own forms of public ops, each under its name and with its signature.

    After `register_backend("mine", swiglu=f)`, `kernels.swiglu=mine` and
    `select("fused", swiglu="mine")` run `f` wherever the model has a SwiGLU.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise ValueError(f"a backend's name must be of letters, digits and _, got {name!r}")
    if name in (*BUILT_IN, "auto"):
        raise ValueError(f"the backend name {name!r} is taken: choose another")
    if not functions:
        raise ValueError(f"backend {name!r} has no function: give one, as in swiglu=my_swiglu")
    for op, function in functions.items():
        if op not in eager.__all__:
            raise ValueError(f"backend {name!r}: {op!r} is none of {', '.join(eager.__all__)}")
        if not callable(function):
            raise TypeError(f"backend {name!r}: {op} must be a function, got {function!r}")
    PLUGINS.add(name, functions, next(iter(functions.values())))


def offering(switch: str) -> list[str]:
    """The registered backends that have a function of `switch`."""
    return [name for name, own in PLUGINS.items() if own.keys() & SWITCHES.get(switch, ())]


def built_around(own: Functions) -> Functions:
    """A plugin's functions `own`, and an unfused form of each op that must call one of them."""
    built = dict(own)
    if "linear_scan" in built:
        built.setdefault("gated_scan", functools.partial(_on_linear_scan, own["linear_scan"]))
    if "gated_scan" in built:
        built["packed_scan"] = functools.partial(eager.packed_scan, scan=built["gated_scan"])
        scan = built["packed_scan"]
        built["fp8_recurrence"] = functools.partial(eager.fp8_recurrence, scan=scan)
    if "add_rms_norm" in built:
        built["fp8_norm"] = functools.partial(eager.fp8_norm, norm=own["add_rms_norm"])
    if "swiglu" in built:
        built["swiglu_mlp"] = functools.partial(eager.swiglu_mlp, activation=own["swiglu"])
        built["fp8_mlp"] = functools.partial(eager.fp8_mlp, activation=own["swiglu"])
    if "linear_cross_entropy" in built:
        built["fp8_loss"] = functools.partial(_without_sites, own["linear_cross_entropy"])
    if "cross_entropy" in built:
        built.setdefault("fp8_loss", functools.partial(eager.fp8_loss, loss=own["cross_entropy"]))
        built.setdefault(
            "linear_cross_entropy", functools.partial(_on_logits, own["cross_entropy"])
        )
    if "linear_cross_entropy" in built:
        loss = built["linear_cross_entropy"]
        built["mixture_loss"] = functools.partial(eager.mixture_loss, loss=loss)
    return built


def _on_linear_scan(
    scan: Callable[..., tuple[Tensor, Tensor]],
    gate: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    *,
    resets: Tensor | None = None,
    logits: bool = False,
    gate_bias: Tensor | None = None,
    out_gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    g = gate.to(contract.accumulator(value.dtype))
    if logits:
        g = torch.sigmoid(g if gate_bias is None else g + gate_bias)
    c, state = scan(1 - g, g * value, state, resets=resets)
    y = c.to(value.dtype)
    if out_gate is not None:
        y = y * F.silu(out_gate)
    return y, state


def _without_sites(
    loss: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    sites: Any,
    other: Tensor | None = None,
) -> Tensor:
    """A plugin's loss that holds its own matmul keeps it out of fp8."""
    if other is None:
        return loss(x, weight, target, reduction="sum")
    return eager.mixture_loss(x, weight, target, other, loss)


def _on_logits(
    loss: Callable[..., Tensor], x: Tensor, weight: Tensor, target: Tensor, **options: Any
) -> Tensor:
    return loss(F.linear(x, weight), target, **options)
