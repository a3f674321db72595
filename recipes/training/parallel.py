"""How ranks share a step. Each is left with the loss and the gradients of the whole batch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, distributed, nn

from ..base.errors import UserError
from ..base.formats import Record
from ..config.settings import Settings
from ..tasks.objective import Objective


def is_distributed(fabric: Fabric) -> bool:
    return isinstance(fabric.strategy, DDPStrategy)


class Replicas:
    """One device, or DDP, which reduces the gradients during the last backward pass of a step."""

    def __init__(self, fabric: Fabric, objective: Objective) -> None:
        self.fabric, self.objective = fabric, objective
        self.loss_scale = fabric.world_size  # since the ranks take a mean
        self.module = self._set_up()

    def _set_up(self) -> nn.Module:
        return self.fabric.setup_module(self.objective)

    def accumulating(self, more_follow: bool) -> AbstractContextManager[Any]:
        return self.fabric.no_backward_sync(self.module, more_follow)  # type: ignore[arg-type]

    def reduce(self, loss: Tensor) -> Tensor:
        if is_distributed(self.fabric):  # Fabric's own all_reduce would wait for the GPU
            distributed.all_reduce(loss)
        return loss


class GraphedReplicas(Replicas):
    """DDP's hooks do not run in the replay of a CUDA graph, so one all-reduce follows it."""

    def _set_up(self) -> nn.Module:
        self.loss_scale = 1  # these take a sum
        self.replayed: list[Tensor] = []  # the gradients as the graph writes them
        return self.objective.to(self.fabric.device)

    def accumulating(self, more_follow: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def reduce(self, loss: Tensor) -> Tensor:
        if not self.replayed:
            self._flatten()
        distributed.all_reduce(torch.cat(self.replayed, out=self.flat))
        return super().reduce(loss)

    def _flatten(self) -> None:
        """From here on, the optimisers read their gradients straight from the reduced buffer."""
        grads = {w: w.grad for w in self.objective.parameters() if w.grad is not None}
        self.replayed = [grad.view(-1) for grad in grads.values()]
        self.flat = torch.cat(self.replayed)
        for weight, part in zip(grads, self.flat.split([*map(len, self.replayed)]), strict=True):
            weight.grad = part.view_as(weight)


class Shards(Replicas):
    """FSDP: a rank holds a part of each weight, and gathers a block's only while that runs."""

    def _set_up(self) -> nn.Module:
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        mesh = distributed.init_device_mesh(self.fabric.device.type, (self.fabric.world_size,))
        for module in (*self.objective.model.blocks, self.objective):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        register_fsdp_forward_method(self.objective, "count")
        self.objective.is_sharded = True
        return self.objective

    def accumulating(self, more_follow: bool) -> AbstractContextManager[Any]:
        return nullcontext()  # to put off the reduction, a rank would keep whole gradients


def parallel_for(settings: Settings, fabric: Fabric, objective: Objective) -> Replicas:
    if settings.trainer.shards:
        return Shards(fabric, objective)
    is_graphed = settings.cuda_graphs and is_distributed(fabric)
    return (GraphedReplicas if is_graphed else Replicas)(fabric, objective)


def require_agreement(fabric: Fabric, facts: Record, remedy: str) -> None:
    """Raises on every rank, unless all have the same `facts`."""
    everyone = [facts] * fabric.world_size
    if fabric.world_size > 1:
        distributed.all_gather_object(everyone, facts)
    for rank, theirs in enumerate(everyone):
        if differing := [name for name in facts if theirs[name] != everyone[0][name]]:
            raise UserError(f"ranks 0 and {rank} differ in {', '.join(differing)}: {remedy}")
