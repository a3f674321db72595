"""The optimisers, and their learning rate as a pure function of the step."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..config.settings import OptimizerSettings
from .distributed_muon import DistributedMuon
from .muon import GraphedMuon
from .stacked_muon import StackedMuon


def build_optimizers(
    model: nn.Module, settings: OptimizerSettings, graphs: bool, ranks: int = 1
) -> list[torch.optim.Optimizer]:
    """AdamW; or Muon for the blocks' matrices, and AdamW for the rest.

    A group's rate is the scheduled one, times its `lr_scale` if it has one.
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
    adamw = torch.optim.AdamW([matrices, vectors], betas=betas, fused=True, **shared)
    if not for_muon:
        return [adamw]
    shared["momentum"], graphs = settings.momentum, graphs and ranks == 1
    muon: torch.optim.Optimizer
    if settings.name == "tuned":
        parts: dict[Tensor, int] = {w: _parts(model, name) for name, w in for_muon.items()}
        muon = StackedMuon(parts, graphs, lr_scale=settings.matrix_lr_scale, **shared)
    else:
        shared["adjust_lr_fn"] = "match_rms_adamw"  # so that AdamW's rate suits it
        muon = (GraphedMuon if graphs else torch.optim.Muon)(list(for_muon.values()), **shared)
    return [adamw, DistributedMuon(muon) if ranks > 1 else muon]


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
