"""Muon on stacks of matrices of one shape, with each part of a packed projection on its own."""

from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor

from ...models.cuda_graph import CudaGraph

# The quintic of Jordan et al. (2024), which torch's Muon uses too.
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def orthogonalised(stack: Tensor) -> Tensor:
    """`[n, rows, columns]` with every singular value moved to about 1, in bf16."""
    (a, b, c), tall = NEWTON_SCHULZ, stack.shape[1] > stack.shape[2]
    x = (stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).bfloat16()
    for _ in range(ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x


def stacks_of(parts: dict[Tensor, int]) -> dict[tuple[int, int], list[Tensor]]:
    """The weights by the shape of the matrices that they pack."""
    stacks = defaultdict(list)
    for weight, count in parts.items():
        stacks[len(weight) // count, weight.shape[1]].append(weight)
    return stacks


class StackedMuon(torch.optim.Optimizer):
    """`parts` says how many matrices each weight packs along its rows.

    With `graphs`, the gradients must stay in place, as a CUDA graph's do.
    """

    def __init__(self, parts: dict[Tensor, int], graphs: bool, **options: Any) -> None:
        super().__init__(list(parts), options)
        self.parts, self.lr = parts, next(iter(parts)).new_zeros(())
        self.update = CudaGraph(self._update) if graphs else self._update

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self.lr.fill_(self.param_groups[0]["lr"])  # a graph would freeze a number
        self.update()

    def _update(self) -> None:
        (group,) = self.param_groups
        trained = {weight: parts for weight, parts in self.parts.items() if weight.grad is not None}
        for (rows, columns), weights in stacks_of(trained).items():
            grads = torch.cat([cast(Tensor, weight.grad) for weight in weights])
            # One buffer for the stack, kept under its first weight.
            state = self.state[weights[0]]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(grads)
            momentum = state["momentum_buffer"].lerp_(grads, 1 - group["momentum"])
            nesterov = grads.lerp_(momentum, group["momentum"])
            directions = orthogonalised(nesterov.view(-1, rows, columns)).view_as(grads)
            steps = torch.mul(directions, self.lr[None] * max(1, rows / columns) ** 0.5, out=grads)
            torch._foreach_mul_(weights, 1 - self.lr * group["weight_decay"])
            torch._foreach_sub_(weights, steps.split([len(weight) for weight in weights]))
