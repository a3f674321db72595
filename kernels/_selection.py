"""The set of ops that a model is handed, each taken from the backend chosen for it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor

from . import eager
from .plugins import BUILT_IN, PLUGINS, SWITCHES, Functions, built_around, offering

OP_NAMES = tuple(SWITCHES)
COMPOSITES = {
    "scan": ["packed_scan", "fp8_recurrence", "step_recurrence"],
    "swiglu": ["swiglu_mlp", "fp8_mlp"],
    "loss": ["mixture_loss", "fp8_loss"],
    "softmax": ["dense_attention", "step_attention"],
    "pointer": ["pointer_norm", "step_pointer", "step_mixture"],
    "norm": [
        "embed",
        "qk_norm",
        "rope_norm",
        "fp8_qk_norm",
        "fp8_norm",
        "fp8_linear",
        "step_linear",
    ],
    "optimizer": [
        "copy_all",
        "norm_and_clip",
        "adamw_step",
        "nesterov",
        "orthogonalised",
        "descend",
        "descend_orthogonally",
    ],
}


@dataclass(frozen=True)
class Ops:
    """What layers call: every public function by its name. Build one with `select`."""

    backends: dict[str, str]
    gated_scan: Callable[..., tuple[Tensor, Tensor]]
    linear_scan: Callable[..., tuple[Tensor, Tensor]]
    swiglu: Callable[..., Tensor]
    linear_cross_entropy: Callable[..., Tensor]
    cross_entropy: Callable[..., Tensor]
    pooled_attention: Callable[..., Tensor]
    softmax: Callable[..., Tensor]
    log_softmax: Callable[..., Tensor]
    pointer_logsumexp: Callable[..., tuple[Tensor, Tensor]]
    segment_mean: Callable[..., Tensor]
    mean_pool: Callable[..., Tensor]
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]]
    # The composites, which are not a stable interface.
    embed: Callable[..., tuple[Tensor, Tensor]]
    packed_scan: Callable[..., tuple[Tensor, Tensor]]
    swiglu_mlp: Callable[..., Tensor]
    mixture_loss: Callable[..., Tensor]
    qk_norm: Callable[..., tuple[Tensor, Tensor, Tensor]]
    pointer_norm: Callable[..., tuple[Tensor, Tensor, Tensor]]
    rope_norm: Callable[..., tuple[Tensor, Tensor, Tensor]]
    dense_attention: Callable[..., Tensor]
    step_linear: Callable[..., Tensor]
    step_recurrence: Callable[..., Tensor]
    step_attention: Callable[..., Tensor]
    step_pointer: Callable[..., Tensor]
    step_mixture: Callable[..., Tensor]
    fp8_norm: Callable[..., tuple[Any, Tensor]]
    fp8_linear: Callable[..., Tensor]
    fp8_recurrence: Callable[..., Tensor]
    fp8_qk_norm: Callable[..., tuple[Tensor, Tensor, Tensor]]
    fp8_mlp: Callable[..., Tensor]
    fp8_loss: Callable[..., Tensor]
    copy_all: Callable[..., None]
    norm_and_clip: Callable[..., tuple[Tensor, Tensor]]
    adamw_step: Callable[..., None]
    nesterov: Callable[..., Tensor]
    orthogonalised: Callable[..., Tensor]
    descend: Callable[..., None]
    descend_orthogonally: Callable[..., None]

    @property
    def are_built_in(self) -> bool:
        return all(backend in BUILT_IN for backend in self.backends.values())

    def compile_ahead(self, forward_and_backward: Callable[[], object]) -> None:
        """Shorten the first real call of `forward_and_backward`. See `fused.compile_ahead`.

        It does nothing with a plugin's backend, which would run on values that nothing computed.
        """
        if "fused" in self.backends.values() and self.are_built_in:
            _module("fused").compile_ahead(forward_and_backward)


def _module(backend: str) -> ModuleType:
    return importlib.import_module(".fused", __package__) if backend == "fused" else eager


def select(default: str = "eager", **overrides: str) -> Ops:
    """Take every op from `default`, except those named: `select("fused", scan="eager")`.

    An override may name a backend from `register_backend`. What it lacks comes from `default`.
    """
    for switch in overrides:
        if switch not in SWITCHES:
            raise ValueError(f"unknown op {switch!r}: expected one of {', '.join(OP_NAMES)}")
    for switch, backend in {"default": default, **overrides}.items():
        known = [*BUILT_IN, *offering(switch)]
        if backend not in known:
            raise ValueError(f"{switch} must be {' or '.join(map(repr, known))}, got {backend!r}")

    backends = {switch: overrides.get(switch, default) for switch in SWITCHES}
    functions: Functions = {}
    for switch, backend in backends.items():
        module = _module(backend if backend in BUILT_IN else default)
        names = [*SWITCHES[switch], *COMPOSITES.get(switch, ())]
        functions |= {name: getattr(module, name) for name in names}
        own = PLUGINS.get(backend, {})
        functions |= built_around({name: own[name] for name in names if name in own})
    return Ops(backends, **functions)
