"""Muon on stacks of matrices of one shape, with each part of a packed projection on its own."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, distributed

from ...kernels import Ops
from ...models.cuda_graph import CudaGraph, side_by_side
from .sending import sent
from .sharding import joined, local, own_rows


class Stack(NamedTuple):
    shape: tuple[int, int]  # of the matrices that its weights pack
    weights: list[Tensor]


class Muon(torch.optim.Optimizer):
    """Its state is that of torch's Muon. `parts` says how many matrices a weight packs in its rows.

    `gain` gives the factor on the learning rate for a matrix's rows and columns. With `graphs`, it
    captures CUDA graphs of its own, so the gradients must stay in place.
    """

    def __init__(
        self,
        parts: dict[Tensor, int],
        gain: Callable[[int, int], float],
        ops: Ops,
        graphs: bool,
        iteration: str,
        **options: Any,
    ) -> None:
        super().__init__(list(parts), options)
        self.parts = parts
        self.gain = gain
        self.ops = ops
        self.iteration = iteration
        shapes = dict.fromkeys(self._shape(weight) for weight in parts)
        self.scalars = torch.zeros(1 + len(shapes), device=next(iter(parts)).device)
        self.kept, *rates = self.scalars  # which a graph can read
        self.rates = dict(zip(shapes, rates, strict=True))
        self.update = CudaGraph(self._update) if graphs else self._update
        self.send_rates()

    def send_rates(self) -> None:
        """Makes a change of the group's `lr` take effect."""
        (group,) = self.param_groups
        rates = [group["lr"] * self.gain(*shape) for shape in self.rates]
        scalars = torch.tensor([1 - group["lr"] * group["weight_decay"], *rates])
        self.scalars.copy_(sent(scalars, self.scalars.device))

    @torch.no_grad()
    def step(self, clip: Tensor) -> None:  # type: ignore[override]
        self.update(clip)

    @torch.no_grad()
    def step_without_graphs(self, clip: Tensor) -> None:
        self._update(clip)

    def _update(self, clip: Tensor) -> None:
        side_by_side([partial(self._update_stack, stack, clip) for stack in self._stacks()])

    def _update_stack(self, stack: Stack, clip: Tensor) -> None:
        updates = self._updates(stack, clip).view(-1, *stack.shape)
        rate = self.rates[stack.shape]
        self.ops.descend_orthogonally(stack.weights, updates, self.iteration, rate, self.kept)

    def _stacks(self) -> list[Stack]:
        """Of the weights that have a gradient."""
        by_shape = defaultdict(list)
        for weight in self.parts:
            if weight.grad is not None:
                by_shape[self._shape(weight)].append(weight)
        return [Stack(*each) for each in by_shape.items()]

    def _shape(self, weight: Tensor) -> tuple[int, int]:
        return len(weight) // self.parts[weight], weight.shape[1]

    def _updates(self, stack: Stack, clip: Tensor) -> Tensor:
        for weight in stack.weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        grads = [local(cast(Tensor, weight.grad)) for weight in stack.weights]
        momenta = [local(self.state[weight]["momentum_buffer"]) for weight in stack.weights]
        return self.ops.nesterov(grads, momenta, clip, self.param_groups[0]["momentum"])


class DistributedMuon(Muon):
    """Each rank orthogonalises a share of a stack, and sends it to the others."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if isinstance(self.update, CudaGraph):  # the exchange stays outside, between two graphs
            self.update = self._update_around_exchange
            self.before, self.after = CudaGraph(self._own_shares), CudaGraph(self._descend_all)
            self.received: list[Tensor] = []

    def _update_stack(self, stack: Stack, clip: Tensor) -> None:
        """Of sharded weights, a rank can afford to hold only a few whole."""
        is_sharded = local(stack.weights[0]) is not stack.weights[0]
        size = distributed.get_world_size() if is_sharded else len(stack.weights)
        for first in range(0, len(stack.weights), size):
            part = Stack(stack.shape, stack.weights[first : first + size])
            share = self._own_share(part, clip)
            directions = _room_for_all(share)
            distributed.all_gather_into_tensor(directions, share)
            self._descend(part, directions)

    def _own_share(self, stack: Stack, clip: Tensor) -> Tensor:
        """Padded to the size of rank 0's."""
        whole = joined(stack.weights, self._updates(stack, clip)).view(-1, *stack.shape)
        size = -(-len(whole) // distributed.get_world_size())
        own = self.ops.orthogonalised(whole[distributed.get_rank() * size :][:size], self.iteration)
        return own if len(own) == size else F.pad(own, (0, 0, 0, 0, 0, size - len(own)))

    def _descend(self, stack: Stack, directions: Tensor) -> None:
        unpadded = directions.flatten(0, 1)[: sum(len(weight) for weight in stack.weights)]
        rows = own_rows(stack.weights, unpadded)
        self.ops.descend(
            [local(weight) for weight in stack.weights], rows, self.rates[stack.shape], self.kept
        )

    def _update_around_exchange(self, clip: Tensor) -> None:
        shares = self.before(clip)
        self.received = self.received or [_room_for_all(share) for share in shares]
        for directions, share in zip(self.received, shares, strict=True):
            distributed.all_gather_into_tensor(directions, share)
        self.after()

    def _own_shares(self, clip: Tensor) -> list[Tensor]:
        return side_by_side([partial(self._own_share, stack, clip) for stack in self._stacks()])

    def _descend_all(self) -> None:
        for stack, directions in zip(self._stacks(), self.received, strict=True):
            self._descend(stack, directions)


def _room_for_all(share: Tensor) -> Tensor:
    return share.new_empty(distributed.get_world_size() * len(share), *share.shape[1:])
