"""Training in fp8: the layers that take the place of a model's own, and the scales of their casts.

Weights keep their names and stay fp32. Without gradients, as in validation, the layers run in bf16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from ..kernels import Ops
from ..kernels.fp8 import E4M3, E5M2, Written
from .classifier import Classifier
from .language_model import LanguageModel
from .layers import AddRMSNorm, SwiGLUMLP
from .mixers.attention import Attention
from .mixers.heads import Heads
from .mixers.pooled_index import IndexedHeads
from .mixers.pooled_means import PooledHeads
from .mixers.recurrence import Recurrence


class Kind(NamedTuple):
    dtype: torch.dtype
    headroom: float  # how far a peak may grow in one step before it saturates
    guess: float  # the peak until one is seen; with zero weights, that takes a step


ACTIVATION, WEIGHT, GRADIENT = Kind(E4M3, 2, 16.0), Kind(E4M3, 4, 2**-4), Kind(E5M2, 64, 2**-4)
LINEAR = (ACTIVATION, WEIGHT, GRADIENT)
ONLY_PROJECT_THEIR_INPUT = (Recurrence, Attention, IndexedHeads)  # so their norm can cast it
MEMORY = 0.9  # an old peak counts for this much less with each step
CASTING_OPS = ("scan", "norm", "swiglu", "loss")
CALIBRATION_PASSES = 2  # in the first, a poor guess can distort the peaks after it


class Fp8Norm(nn.Module):
    def __init__(self, layer: AddRMSNorm, site: Tensor) -> None:
        super().__init__()
        self.weight, self.ops, self.site = layer.weight, layer.ops, site

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor | Written, Tensor]:
        if not torch.is_grad_enabled():
            return self.ops.add_rms_norm(x, residual, self.weight)
        return self.ops.fp8_norm(x, residual, self.weight, self.site)


class Fp8Linear(nn.Module):
    def __init__(self, layer: nn.Linear, ops: Ops, sites: list[Tensor]) -> None:
        super().__init__()
        self.weight, self.packed_parts = layer.weight, layer.packed_parts
        self.ops, self.sites = ops, sites

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return nn.functional.linear(x, self.weight)
        return self.ops.fp8_linear(x, self.weight, self.sites)


class Fp8Recurrence(nn.Module):
    def __init__(self, layer: Recurrence, sites: list[Tensor]) -> None:
        super().__init__()
        self.gate_bias, self.project, self.out = layer.gate_bias, layer.project, layer.out
        self.ops, self.sites = layer.ops, sites

    initial_state = Recurrence.initial_state

    def forward(self, x: Any, resets: Tensor | None, state: Tensor | None) -> tuple[Tensor, Any]:
        if not torch.is_grad_enabled():
            return Recurrence.forward(self, x, resets, state)  # type: ignore[arg-type]
        assert state is None, "training starts each row afresh"
        weights = self.project.weight, self.gate_bias, self.out.weight
        return self.ops.fp8_recurrence(x, *weights, resets, self.sites), None


class Fp8MLP(nn.Module):
    def __init__(self, layer: SwiGLUMLP, sites: list[Tensor]) -> None:
        super().__init__()
        self.up, self.down, self.ops, self.sites = layer.up, layer.down, layer.ops, sites

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.ops.swiglu_mlp(x, self.up.weight, self.down.weight)
        return self.ops.fp8_mlp(x, self.up.weight, self.down.weight, self.sites)


class Fp8Score:
    def __init__(self, ops: Ops, sites: list[Tensor]) -> None:
        self.ops, self.sites = ops, sites

    def __call__(self, x: Tensor, weight: Tensor, target: Tensor, *, reduction: str) -> Tensor:
        if reduction != "sum" or not torch.is_grad_enabled():
            return self.ops.linear_cross_entropy(x, weight, target, reduction=reduction)
        return self.ops.fp8_loss(x, weight, target, self.sites)


class Fp8Scales:
    """Puts `model`'s matmuls in fp8, but for a plugin's mixer and a task's small head.

    A fused cast cannot wait for its tensor's peak, so its scale follows the peaks of earlier steps.
    """

    def __init__(self, model: LanguageModel, device: torch.device) -> None:
        self.backends, self.device = model.ops.backends, device
        self.sites: list[Tensor] = []
        self.kinds: list[Kind] = []
        self._convert(model)
        columns = [(torch.finfo(kind.dtype).max, *kind[1:]) for kind in self.kinds]
        self.limits, self.headroom, self.guesses = torch.tensor(columns, device=device).T
        self.overflows = torch.zeros((), dtype=torch.int64, device=device)  # casts that saturated
        self.is_delayed = any(self.backends[op] != "eager" for op in CASTING_OPS)
        self.is_calibrated = False
        self._follow(torch.zeros_like(self.limits))

    def _convert(self, model: LanguageModel) -> None:
        for block in model.blocks:
            for name, layer in list(block.named_children()):
                first = len(self.sites)  # the site of the layer's input
                if isinstance(layer, SwiGLUMLP) and name == "mlp":
                    block.mlp = Fp8MLP(layer, self._new_sites(*LINEAR, *LINEAR, ACTIVATION))
                elif type(layer) is Recurrence:
                    block.add_module(name, Fp8Recurrence(layer, self._new_sites(*LINEAR, *LINEAR)))
                elif isinstance(layer, Recurrence | Heads | PooledHeads):
                    for own, child in list(layer.named_children()):
                        if type(child) is nn.Linear:
                            sites = self._new_sites(*LINEAR)
                            layer.add_module(own, Fp8Linear(child, model.ops, sites))
                if name == "mlp" or type(layer) in ONLY_PROJECT_THEIR_INPUT:
                    norm = getattr(block, f"{name}_norm")
                    block.add_module(f"{name}_norm", Fp8Norm(norm, self.sites[first]))
        if not isinstance(model, Classifier):
            model._score = Fp8Score(model.ops, self._new_sites(*LINEAR))

    def _new_sites(self, *kinds: Kind) -> list[Tensor]:
        """Tensors of their own: `torch.compile` handles changes to views of one table poorly."""
        self.kinds += kinds
        self.sites += [torch.zeros(2, device=self.device) for _ in kinds]
        return self.sites[-len(kinds) :]

    def _follow(self, expected: Tensor) -> None:
        """Sets the scales for `expected` peaks. Powers of 2 add no rounding of their own."""
        self.expected = expected
        room = self.limits / self.headroom / torch.where(expected > 0, expected, self.guesses)
        self.scales = room.log2().floor().clamp(-40, 40).exp2()
        table = torch.stack([self.scales, torch.zeros_like(self.scales)], dim=1)
        torch._foreach_copy_(self.sites, table.unbind())

    def _peaks(self, ranks: int) -> Tensor:
        peaks = torch.stack(self.sites)[:, 1].contiguous()
        if ranks > 1:
            distributed.all_reduce(peaks, distributed.ReduceOp.MAX)
        return peaks

    def calibrate(self, passes: Callable[[], object], ranks: int = 1) -> None:
        """Takes the scales from trial `passes` alone."""
        self._follow(torch.zeros_like(self.limits))
        for _ in range(CALIBRATION_PASSES if self.is_delayed else 0):
            passes()
            self._follow(self._peaks(ranks))
        self.is_calibrated = True

    def update(self, ranks: int = 1) -> None:
        """After a step's passes. Every rank calls it, and gets the same scales."""
        if self.is_delayed:
            peaks = self._peaks(ranks)
            self.overflows += (peaks * self.scales > self.limits).sum()
            self._follow(peaks.maximum(MEMORY * self.expected))

    def state_dict(self) -> dict[str, Any]:
        return {"expected": self.expected, "overflows": self.overflows, "kernels": self.backends}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.overflows.copy_(stored["overflows"])
        if stored["kernels"] == self.backends:  # eager casts leave no peaks
            self._follow(stored["expected"].to(self.device))
            self.is_calibrated = True
