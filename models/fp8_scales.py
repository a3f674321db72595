"""Training in fp8: puts a model's matmuls in 8 bits, and keeps the scales of their casts."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from ..kernels.fp8 import E4M3, E5M2
from .fp8 import Fp8Linear, Sites
from .trunk import Trunk


class Kind(NamedTuple):
    dtype: torch.dtype
    headroom: float  # how far a peak may grow in one step before it saturates
    guess: float  # the peak until one is seen; with zero weights, that takes a step


KINDS = {  # by the field of `Sites`
    "input": Kind(E4M3, headroom=2, guess=16.0),
    "weight": Kind(E4M3, headroom=4, guess=2**-4),
    "gradient": Kind(E5M2, headroom=64, guess=2**-4),
    "output": Kind(E4M3, headroom=2, guess=16.0),
}
MEMORY = 0.9  # an old peak counts for this much less with each step
CASTING_OPS = ("scan", "norm", "swiglu", "loss")
CALIBRATION_PASSES = 2  # in the first, a poor guess can distort the peaks after it


def matmuls_of(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each `nn.Linear` or module with `fp8_sites`, unless it or an owner has `fp8 = False`."""
    kept_out = {
        inner
        for module in model.modules()
        if getattr(module, "fp8", True) is False
        for inner in module.modules()
    }
    for name, module in model.named_modules():
        if module not in kept_out and (type(module) is nn.Linear or hasattr(module, "fp8_sites")):
            yield name, module


class Fp8Scales:
    """A fused cast cannot wait for its tensor's peak, so its scale follows earlier steps' peaks.

    `only` names the matmuls to put in fp8. By default that is all of them.
    """

    def __init__(
        self, model: Trunk, device: torch.device, only: Collection[str] | None = None
    ) -> None:
        self.device = device
        self.backends = {op: model.ops.backends[op] for op in CASTING_OPS}
        self.matmuls: dict[str, Sites] = {}
        for name, module in matmuls_of(model):
            if only is not None and name not in only:
                continue
            if type(module) is nn.Linear:
                module.__class__ = Fp8Linear  # in place, so it keeps its hooks and its owners
                vars(module)["ops"] = model.ops
            # Tensors of their own: `torch.compile` handles changes to views of one table poorly.
            sites = Sites(**{field: torch.zeros(2, device=device) for field in KINDS})
            self.matmuls[name] = vars(module)["fp8_sites"] = sites
        self.sites = [site for sites in self.matmuls.values() for site in sites]

        kinds = [KINDS[field] for _ in self.matmuls for field in Sites._fields]
        self.largest = torch.tensor([torch.finfo(kind.dtype).max for kind in kinds], device=device)
        self.headroom = torch.tensor([kind.headroom for kind in kinds], device=device)
        self.guesses = torch.tensor([kind.guess for kind in kinds], device=device)
        self.overflows = torch.zeros((), dtype=torch.int64, device=device)  # casts that saturated
        self.is_delayed = any(backend != "eager" for backend in self.backends.values())
        self.is_calibrated = False
        self.expected, self.scales = torch.zeros_like(self.largest), torch.zeros_like(self.largest)
        self._follow(self.expected)

    def _follow(self, expected: Tensor) -> None:
        """Sets the scales for `expected` peaks. Powers of 2 add no rounding of their own."""
        self.expected.copy_(expected)  # in place, as the replay of a CUDA graph needs
        room = self.largest / self.headroom / torch.where(expected > 0, expected, self.guesses)
        torch.exp2(room.log2().floor().clamp(-40, 40), out=self.scales)
        table = torch.stack([self.scales, torch.zeros_like(self.scales)], dim=1)
        torch._foreach_copy_(self.sites, table.unbind())

    def _peaks(self, ranks: int) -> Tensor:
        peaks = torch.stack(self.sites)[:, 1].contiguous()
        if ranks > 1:
            distributed.all_reduce(peaks, distributed.ReduceOp.MAX)
        return peaks

    def calibrate(self, passes: Callable[[], object], ranks: int = 1) -> None:
        """Takes the scales from trial `passes` alone."""
        self._follow(torch.zeros_like(self.largest))
        if self.is_delayed:
            for _ in range(CALIBRATION_PASSES):
                passes()
                self._follow(self._peaks(ranks))
        self.is_calibrated = True

    def update(self, ranks: int = 1) -> None:
        """After a step's forward and backward. Every rank calls it, and gets the same scales."""
        if self.is_delayed:
            peaks = self._peaks(ranks)
            self.overflows += (peaks * self.scales > self.largest).sum()
            # A layer that has not run, such as an idle expert, keeps its scales.
            faded = peaks.maximum(MEMORY * self.expected)
            self._follow(torch.where(peaks > 0, faded, self.expected))

    def state_dict(self) -> dict[str, Any]:
        table = self.expected.view(len(self.matmuls), -1).tolist()
        peaks = {
            name: dict(zip(Sites._fields, own, strict=True))
            for name, own in zip(self.matmuls, table, strict=True)
        }
        return {"peaks": peaks, "overflows": int(self.overflows), "kernels": self.backends}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.overflows.fill_(stored["overflows"])
        # Eager casts leave no peaks, so other kernels start with a calibration.
        if all(stored["kernels"][op] == backend for op, backend in self.backends.items()):
            peaks = [
                stored["peaks"][name][field] for name in self.matmuls for field in Sites._fields
            ]
            self._follow(torch.tensor(peaks, device=self.device))
            self.is_calibrated = True
