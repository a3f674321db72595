"""Muon on several ranks, which take turns to orthogonalise a matrix and send it to the others."""

from typing import Any, cast

import torch
from torch import Tensor, distributed

from ..base.formats import Record
from .sharding import gathered, sharded_like, whole
from .stacked_muon import StackedMuon, orthogonalised, stacks_of

MOMENTUM = "momentum_buffer"


class DistributedMuon(torch.optim.Optimizer):
    """Takes the steps of `plain`, torch's Muon or ours, and stores its state as that does.

    The weights may be whole or sharded, and the momentum is kept as they are.
    """

    def __init__(self, plain: torch.optim.Optimizer) -> None:
        super().__init__(plain.param_groups, plain.defaults)
        self.weights: list[Tensor] = self.param_groups[0]["params"]
        self.is_stacked = isinstance(plain, StackedMuon)
        self.parts = getattr(plain, "parts", dict.fromkeys(self.weights, 1))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,), rank, ranks = (
            self.param_groups,
            distributed.get_rank(),
            distributed.get_world_size(),
        )
        # Matrices of one size go together, so that no rank waits for a larger one.
        weights = sorted((w for w in self.weights if w.grad is not None), key=lambda w: w.numel())
        for first in range(0, len(weights), ranks):
            turn = weights[first : first + ranks]
            updates = [whole(self._nesterov(weight, group["momentum"])) for weight in turn]
            directions = [torch.empty_like(update, dtype=torch.bfloat16) for update in updates]
            if rank < len(turn):
                stack = updates[rank].unflatten(0, (self.parts[turn[rank]], -1))
                stack = stack if self.is_stacked else stack.bfloat16()  # torch's rounds first
                directions[rank].copy_(orthogonalised(stack).flatten(0, 1))
            for owner, (weight, direction) in enumerate(zip(turn, directions, strict=True)):
                distributed.broadcast(direction, owner)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(sharded_like(weight, direction), alpha=group["lr"] * self._gain(weight))

    def _nesterov(self, weight: Tensor, momentum: float) -> Tensor:
        grad, state = cast(Tensor, weight.grad), self.state[weight]
        if not state:
            state[MOMENTUM] = torch.zeros_like(grad)
        return grad.lerp(state[MOMENTUM].lerp_(grad, 1 - momentum), momentum)

    def _gain(self, weight: Tensor) -> float:
        rows, columns = len(weight) // self.parts[weight], weight.shape[1]
        # The second is torch's `match_rms_adamw`.
        return max(1, rows / columns) ** 0.5 if self.is_stacked else 0.2 * max(rows, columns) ** 0.5

    def _stacks(self) -> list[list[int]]:
        """The numbers of the weights whose momentum is stored together."""
        number = {weight: place for place, weight in enumerate(self.weights)}
        stacks = stacks_of(self.parts).values() if self.is_stacked else [[w] for w in number]
        return [[number[weight] for weight in stack] for stack in stacks]

    def state_dict(self) -> Record:
        own = gathered(super().state_dict())
        stacks = [
            kept for stack in self._stacks() if (kept := [n for n in stack if n in own["state"]])
        ]
        buffers = {s[0]: torch.cat([own["state"][n][MOMENTUM] for n in s]) for s in stacks}
        return own | {"state": {first: {MOMENTUM: buffer} for first, buffer in buffers.items()}}

    def load_state_dict(self, state_dict: Record) -> None:
        state: dict[int, Any] = {}
        for stack in (stack for stack in self._stacks() if stack[0] in state_dict["state"]):
            weights = [self.weights[number] for number in stack]
            buffers = whole(state_dict["state"][stack[0]][MOMENTUM]).split(list(map(len, weights)))
            for number, weight, buffer in zip(stack, weights, buffers, strict=True):
                state[number] = {MOMENTUM: sharded_like(weight, buffer.clone())}
        super().load_state_dict(state_dict | {"state": state})
