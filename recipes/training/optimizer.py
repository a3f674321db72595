"""The optimisers, and their learning rate as a pure function of the step."""

import math
from typing import Any

import torch
from torch import nn

from ..config.settings import OptimizerSettings
from .muon import GraphedMuon


def build_optimizers(
    model: nn.Module, settings: OptimizerSettings, graphs: bool
) -> list[torch.optim.Optimizer]:
    """AdamW; or Muon for the blocks' matrices, scaled so that AdamW's learning rate suits it."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for_muon = [
        trained.pop(name)
        for name, weight in list(trained.items())
        if settings.name == "muon" and weight.ndim == 2 and name.startswith("blocks.")
    ]
    groups: list[dict[str, Any]] = [
        {"params": [w for w in trained.values() if w.ndim > 1]},
        {"params": [w for w in trained.values() if w.ndim <= 1], "weight_decay": 0.0},
    ]
    shared: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    adamw = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), fused=True, **shared)
    if not for_muon:
        return [adamw]
    shared |= {"momentum": settings.momentum, "adjust_lr_fn": "match_rms_adamw"}
    return [adamw, (GraphedMuon if graphs else torch.optim.Muon)(for_muon, **shared)]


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
