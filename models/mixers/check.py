"""The three properties of a mixer, checked on random input."""

import copy
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import Ops, select
from ..config import ModelConfig
from .registry import factory_of

TOLERANCE = 1e-4  # of the largest output, in fp32


@torch.no_grad()
def randomise_zeros(module: nn.Module) -> None:
    """A weight that starts at zero hides the gradients before it, and any leak through it."""
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        if not weight.any():
            std = 0.5 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5
            weight.copy_(std * torch.randn(weight.shape, generator=generator))


def check_mixer(
    mixer: str | Callable[..., nn.Module] | nn.Module,
    config: ModelConfig | None = None,
    *,
    ops: Ops | None = None,
    device: str | torch.device = "cpu",
    length: int = 150,
    **options: Any,
) -> list[str]:
    """Check a mixer, given by its name, its class or an instance, which is left as it is.

    Raises ValueError if it returns a wrong shape or sees a later token. If a packed document
    differs from the same alone, or a text in pieces from the whole, it warns, and returns the
    warnings' texts.
    """
    config = config or ModelConfig(width=64, layers=2, mlp_width=128, pooled_every=0)
    name = mixer if isinstance(mixer, str) else getattr(mixer, "__name__", type(mixer).__name__)
    on_gpu = torch.device(device).type == "cuda"
    with torch.random.fork_rng([device] * on_gpu), torch.no_grad():
        torch.manual_seed(0)
        if isinstance(mixer, nn.Module):
            module = copy.deepcopy(mixer)
        else:
            factory = factory_of(mixer) if isinstance(mixer, str) else mixer
            options = config.mixer_options.get(name, {}) | options
            module = factory(config, ops=ops or select(), **options)
        randomise_zeros(module.to(device))
        probe = _Probe(name, module, torch.randn(2, max(length, 8), config.width).to(device))
        for training in (True, False):
            module.train(training)
            probe.check_causal()
        faults = [fault for fault in (probe.packing_fault(), probe.state_fault()) if fault]
    for fault in faults:
        warnings.warn(fault, stacklevel=2)
    return faults


class _Probe:
    def __init__(self, name: str, module: nn.Module, x: Tensor) -> None:
        self.name, self.module, self.x, length = name, module, x, x.shape[1]
        self.bounds = sorted({0, length // 5, length // 5 + 1, length // 2 + 3, length})
        self.resets = torch.zeros_like(x[..., 0], dtype=torch.bool)
        self.resets[0, self.bounds[:-1]] = self.resets[1, 0] = True

    def call(self, x: Tensor, resets: Tensor | None, state: Any = None) -> tuple[Tensor, Any]:
        torch.manual_seed(0)  # for dropout
        result = self.module(x.clone(), resets, state)
        y = result[0] if isinstance(result, tuple | list) and len(result) == 2 else None
        if not isinstance(y, Tensor) or y.shape != x.shape:
            got = f"y of shape {list(y.shape)}" if isinstance(y, Tensor) else type(result).__name__
            raise ValueError(
                f"mixer {self.name!r} must return (y, state), where y has the shape of x, "
                f"{list(x.shape)}; it returned {got}"
            )
        if not y.isfinite().all():
            raise ValueError(f"mixer {self.name!r} returns values that are not finite")
        return y, result[1]

    def check_causal(self) -> None:
        length, whole = self.x.shape[1], self.call(self.x, self.resets)[0]
        for cut in sorted({1, 2, 3, *range(5, length, length // 6 | 1), length - 1}):
            x, resets = self.x.clone(), self.resets.clone()
            x[:, cut:], resets[:, cut] = 1 - 3 * x[:, cut:], ~resets[:, cut]
            for changed in (self.call(x, self.resets)[0], self.call(self.x, resets)[0]):
                if _differ(changed[:, :cut], whole[:, :cut], whole):
                    raise ValueError(
                        f"mixer {self.name!r} sees a later token, so its loss would mean nothing: "
                        f"a change from position {cut} on moved an earlier output. Make it causal"
                    )

    def packing_fault(self) -> str | None:
        whole = self.call(self.x, self.resets)[0]
        for start, end in itertools.pairwise(self.bounds):
            alone = self.call(self.x[:1, start:end], self.resets[:1, start:end])[0]
            if _differ(alone, whole[:1, start:end], whole):
                return (
                    f"mixer {self.name!r} gives a packed document other outputs than it gives the "
                    "same alone: let nothing pass a token where `resets` is true"
                )
        return None

    def state_fault(self) -> str | None:
        if (initial_state := getattr(self.module, "initial_state", None)) is None:
            return None
        whole, state, length = self.call(self.x, self.resets)[0], initial_state(2), self.x.shape[1]
        for start, end in itertools.pairwise(sorted({0, 1, 2, self.bounds[1], length - 3, length})):
            y, state = self.call(self.x[:, start:end], self.resets[:, start:end], state)
            if _differ(y, whole[:, start:end], whole):
                return (
                    f"mixer {self.name!r} gives a text in pieces other outputs than it gives the "
                    "whole, so generation will be wrong: mend its state, or remove initial_state"
                )
        return None


def _differ(got: Tensor, wanted: Tensor, whole: Tensor) -> bool:
    return bool((got - wanted).abs().max() > TOLERANCE * whole.abs().max())
