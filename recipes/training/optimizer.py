"""The optimisers, and their learning rate as a pure function of the step."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import Ops
from ..config.settings import OptimizerSettings
from .adamw import AdamW
from .muon import DistributedMuon, Muon
from .sharding import whole

GAINS = {  # on Muon's rate. The second is torch's `match_rms_adamw`, so that AdamW's rate suits it
    "tuned": lambda rows, columns: max(1, rows / columns) ** 0.5,
    "muon": lambda rows, columns: 0.2 * max(rows, columns) ** 0.5,
}


def build_optimizers(
    model: nn.Module, settings: OptimizerSettings, ops: Ops, graphs: bool, is_shared: bool = False
) -> list[AdamW | Muon]:
    """AdamW; or Muon for the blocks' matrices, and AdamW for the rest.

    A group's rate is the scheduled one, times its `lr_scale` if it has one. Each `step` takes the
    factor that clips the gradients. With `is_shared`, the ranks share Muon's work.
    """
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for_muon = {
        name: trained.pop(name)
        for name, weight in list(trained.items())
        if settings.name != "adamw" and weight.ndim == 2 and name.startswith("blocks.")
    }
    matrices: dict[str, Any] = {"params": [w for w in trained.values() if w.ndim > 1]}
    vectors: dict[str, Any] = {
        "params": [w for w in trained.values() if w.ndim <= 1],
        "weight_decay": 0.0,
    }
    if settings.name == "tuned":
        matrices["weight_decay"], vectors["lr_scale"] = 0.0, settings.vector_lr_scale
    shared: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    betas = (settings.beta1, settings.beta2)
    adamw = AdamW([matrices, vectors], ops, betas=betas, **shared)
    if not for_muon:
        return [adamw]
    shared["momentum"] = settings.momentum
    parts: dict[Tensor, int] = dict.fromkeys(for_muon.values(), 1)
    if settings.name == "tuned":
        shared["lr_scale"] = settings.matrix_lr_scale
        parts = {weight: _parts(model, name) for name, weight in for_muon.items()}
    kind = DistributedMuon if is_shared else Muon
    return [adamw, kind(parts, GAINS[settings.name], ops, graphs, **shared)]


def norm_and_clip(model: nn.Module, limit: float | None) -> tuple[Tensor, Tensor]:
    """The gradient's norm, and the factor that brings it within `limit`."""
    grads = [weight.grad for weight in model.parameters() if weight.grad is not None]
    norm = whole(torch.nn.utils.get_total_norm(grads))
    return norm, torch.ones_like(norm) if limit is None else (limit / (norm + 1e-6)).clamp(max=1)


def _parts(model: nn.Module, weight: str) -> int:
    return getattr(model.get_submodule(weight.rpartition(".")[0]), "packed_parts", 1)


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The rate of step `step` of `steps`, counted from 1."""
    warmup = round(settings.warmup_fraction * steps)
    if step <= warmup:
        return settings.lr * step / warmup
    if settings.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        height = min((steps - step) / max(settings.decay_fraction * steps, 1), 1)
    return settings.lr * (settings.final_lr_fraction + (1 - settings.final_lr_fraction) * height)
