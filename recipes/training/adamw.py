"""torch's AdamW, with its step taken by the chosen kernels."""

from typing import Any

import torch
from torch import Tensor

from ...kernels import Ops
from .sharding import local


class AdamW(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], ops: Ops, **options: Any) -> None:
        # With `fused`, the step counts stay on the device, and so does a GradScaler's verdict.
        super().__init__(groups, fused=True, **options)
        self.ops = ops

    @torch.no_grad()
    def step(self, clip: Tensor) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            states = [self._state_of(weight) for weight in weights]
            beta1, beta2 = group["betas"]
            self.ops.adamw_step(
                [local(weight) for weight in weights],
                [local(weight.grad) for weight in weights],
                [local(state["exp_avg"]) for state in states],
                [local(state["exp_avg_sq"]) for state in states],
                [local(state["step"]) for state in states],
                clip,
                getattr(self, "found_inf", None),
                beta1=beta1,
                beta2=beta2,
                **{name: group[name] for name in ("lr", "eps", "weight_decay")},
            )

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), device=weight.device)
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
        return state
