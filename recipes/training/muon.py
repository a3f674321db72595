"""Muon on stacks of matrices of one shape, with each part of a packed projection on its own."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, distributed

from ...kernels import Ops
from ...models.cuda_graph import CudaGraph
from .sharding import joined, local, own_rows


class Muon(torch.optim.Optimizer):
    """Its state is that of torch's Muon. `parts` says how many matrices a weight packs in its rows.

    `gain` gives the factor on the rate for a matrix's rows and columns. With `graphs`, the
    gradients must stay in place, as a CUDA graph's do.
    """

    def __init__(
        self,
        parts: dict[Tensor, int],
        gain: Callable[[int, int], float],
        ops: Ops,
        graphs: bool,
        **options: Any,
    ) -> None:
        super().__init__(list(parts), options)
        self.parts, self.gain, self.ops = parts, gain, ops
        self.lr, self.clip = (torch.zeros((), device=next(iter(parts)).device) for _ in range(2))
        self.is_compiled = ops.backends["optimizer"] != "fused"
        self.update = CudaGraph(self._update) if graphs else self._update

    @torch.no_grad()
    def step(self, clip: Tensor) -> None:  # type: ignore[override]
        if not self.is_compiled:
            self.ops.compile_ahead(self._update)
            self.is_compiled = True
        self.lr.fill_(self.param_groups[0]["lr"])
        self.clip.copy_(clip)
        self.update()

    def _update(self) -> None:
        (group,) = self.param_groups
        kept = 1 - self.lr * group["weight_decay"]
        for shape, weights in self._stacks():
            for weight in (weight for weight in weights if not self.state[weight]):
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            grads = [local(cast(Tensor, weight.grad)) for weight in weights]
            momenta = [local(self.state[weight]["momentum_buffer"]) for weight in weights]
            updates = self.ops.nesterov(grads, momenta, self.clip, group["momentum"])
            directions = self._directions(updates, weights, shape)
            self.ops.descend([*map(local, weights)], directions, self.lr * self.gain(*shape), kept)

    def _stacks(self) -> list[tuple[tuple[int, int], list[Tensor]]]:
        """The weights that have a gradient, by the shape of the matrices that they pack."""
        stacks = defaultdict(list)
        for weight, count in self.parts.items():
            if weight.grad is not None:
                stacks[len(weight) // count, weight.shape[1]].append(weight)
        return list(stacks.items())

    def _directions(self, updates: Tensor, weights: list[Tensor], shape: tuple[int, int]) -> Tensor:
        return self.ops.orthogonalised(updates.view(-1, *shape)).view_as(updates)


class DistributedMuon(Muon):
    """Each rank orthogonalises a share of a stack, and sends it to the others."""

    def _stacks(self) -> list[tuple[tuple[int, int], list[Tensor]]]:
        """Of sharded weights, a rank can afford to hold only a few whole."""
        stacks, size = super()._stacks(), distributed.get_world_size()
        if all(local(weight) is weight for weight in self.parts):
            return stacks
        return [(shape, ws[n : n + size]) for shape, ws in stacks for n in range(0, len(ws), size)]

    def _directions(self, updates: Tensor, weights: list[Tensor], shape: tuple[int, int]) -> Tensor:
        stack = joined(weights, updates).view(-1, *shape)
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        shares = stack.new_zeros(ranks, -(-len(stack) // ranks), *shape)
        own = stack[rank * shares.shape[1] :][: shares.shape[1]]
        shares[rank, : len(own)] = self.ops.orthogonalised(own)
        distributed.all_gather(list(shares), shares[rank].clone())
        return own_rows(weights, shares.flatten(0, 1)[: len(stack)].flatten(0, 1))
