"""torch's AdamW, with its step taken by the chosen kernels."""

from typing import Any

import torch
from torch import Tensor

from ...kernels import Ops
from .sharding import local

STATE = ("exp_avg", "exp_avg_sq", "step")


class AdamW(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], ops: Ops, **options: Any) -> None:
        # With `fused`, the step counts stay on the device, and so does a GradScaler's verdict.
        super().__init__(groups, fused=True, **options)
        self.ops = ops

    @torch.no_grad()
    def step(self, clip: Tensor) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            for weight in (weight for weight in weights if not self.state[weight]):
                moments = {name: torch.zeros_like(weight) for name in STATE[:2]}
                self.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
            self.ops.adamw_step(
                [local(weight) for weight in weights],
                [local(weight.grad) for weight in weights],
                *([local(self.state[weight][name]) for weight in weights] for name in STATE),
                clip,
                getattr(self, "found_inf", None),
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in ("lr", "eps", "weight_decay")},
            )
