"""The set of ops that a model is handed, each taken from the backend chosen for it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from torch import Tensor

from . import eager

OP_NAMES = ("scan", "swiglu", "loss", "softmax", "pool", "norm")
BACKENDS = ("fused", "eager")


@dataclass(frozen=True)
class Ops:
    """What the layers call. Build one with `select`; the fields are not a stable interface."""

    backends: dict[str, str]
    packed_scan: Callable[..., tuple[Tensor, Tensor]]
    swiglu_mlp: Callable[..., Tensor]
    linear_cross_entropy: Callable[..., Tensor]
    banded_attention: Callable[..., Tensor]
    segment_mean: Callable[..., Tensor]
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]]

    def compile_ahead(self, passes: Callable[[], object]) -> None:
        """Shorten the first real call of `passes`. See `fused.compile_ahead`."""
        if "fused" in self.backends.values():
            _fused().compile_ahead(passes)


def _fused() -> ModuleType:
    return importlib.import_module(".fused", __package__)


def select(default: str = "eager", **overrides: str) -> Ops:
    """Take every op from `default`, except those named: `select("fused", scan="eager")`."""
    for name in overrides:
        if name not in OP_NAMES:
            raise ValueError(f"unknown op {name!r}: expected one of {', '.join(OP_NAMES)}")
    for name, backend in {"default": default, **overrides}.items():
        if backend not in BACKENDS:
            raise ValueError(f"{name} must be 'fused' or 'eager', got {backend!r}")
    backends = {name: overrides.get(name, default) for name in OP_NAMES}
    source = {name: _fused() if each == "fused" else eager for name, each in backends.items()}
    return Ops(
        backends=backends,
        packed_scan=source["scan"].packed_scan,
        swiglu_mlp=source["swiglu"].swiglu_mlp,
        linear_cross_entropy=source["loss"].linear_cross_entropy,
        banded_attention=source["softmax"].banded_attention,
        segment_mean=source["pool"].segment_mean,
        add_rms_norm=source["norm"].add_rms_norm,
    )
