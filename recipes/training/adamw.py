"""torch's AdamW, with its step taken by the chosen kernels."""

from typing import Any

import torch
from torch import Tensor

from ...kernels import Ops
from .sending import sent
from .sharding import local


class AdamW(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], ops: Ops, **options: Any) -> None:
        # With `fused`, the step counts stay on the device, and so does a GradScaler's verdict.
        super().__init__(groups, fused=True, **options)
        self.ops = ops
        device = self.param_groups[0]["params"][0].device
        self.rates = torch.zeros(len(self.param_groups), device=device)  # which a graph can read
        self.send_rates()

    def send_rates(self) -> None:
        """Makes a change of the groups' `lr` take effect."""
        rates = torch.tensor([group["lr"] for group in self.param_groups])
        self.rates.copy_(sent(rates, self.rates.device))

    @torch.no_grad()
    def step(self, clip: Tensor) -> None:  # type: ignore[override]
        for group, rate in zip(self.param_groups, self.rates, strict=True):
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
                rate,
                clip,
                getattr(self, "found_inf", None),
                beta1=beta1,
                beta2=beta2,
                eps=group["eps"],
                weight_decay=group["weight_decay"],
            )

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), device=weight.device)
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
        return state
