"""How ranks share a step. Each is left with the loss and the gradients of the whole batch."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, distributed, nn

from ...models.promises import is_traceable
from ..base.errors import UserError
from ..base.formats import Record
from ..base.processes import on_stop_signals
from ..config.settings import Settings
from ..tasks.objective import Objective
from .buckets import Buckets


def is_distributed(fabric: Fabric) -> bool:
    return isinstance(fabric.strategy, DDPStrategy)


def group_of_hosts(fabric: Fabric) -> distributed.ProcessGroup | None:
    """For ranks to agree through the host, which leaves the GPU busy. Every rank calls this."""
    return distributed.new_group(backend="gloo") if is_distributed(fabric) else None


class Replicas:
    """One device, or DDP, which reduces the gradients during the last backward pass of a step."""

    def __init__(self, fabric: Fabric, objective: Objective) -> None:
        self.fabric = fabric
        self.objective = objective
        self.loss_scale = fabric.world_size  # since the ranks take a mean
        self.module = self._set_up()

    def _set_up(self) -> nn.Module:
        return self.fabric.setup_module(self.objective)

    def accumulating(self, more_follow: bool) -> AbstractContextManager[Any]:
        return self.fabric.no_backward_sync(self.module, more_follow)  # type: ignore[arg-type]

    def launch_kernels(self) -> None:
        """For `compile_ahead`: any that it runs on the present gradients, which it may take."""

    def reduce(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        if not is_distributed(self.fabric):
            return metrics
        values = torch.stack(list(metrics.values()))
        distributed.all_reduce(values)  # Fabric's own would wait for the GPU
        return dict(zip(metrics, values, strict=True))


class GraphedReplicas(Replicas):
    """DDP's hooks do not run in the replay of a CUDA graph, so `Buckets` take their place."""

    def __init__(self, fabric: Fabric, objective: Objective, dtype: torch.dtype | None) -> None:
        super().__init__(fabric, objective)
        self.loss_scale = 1  # these take a sum
        weights: list[Tensor] = [each for each in objective.parameters() if each.requires_grad]
        self.buckets = Buckets(weights, dtype, objective.model.ops)

    def _set_up(self) -> nn.Module:
        return self.objective.to(self.fabric.device)

    def accumulating(self, more_follow: bool) -> AbstractContextManager[Any]:
        return nullcontext() if more_follow else self.buckets.filling()

    def launch_kernels(self) -> None:
        self.buckets.pack()

    def reduce(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        self.buckets.reduce()
        return super().reduce(metrics)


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


def _touching_every_weight(layer: nn.Module, inputs: Any, output: Any) -> Any:
    """A hook. Ranks must reduce the same gradients, also where one has skipped an expert."""
    trained = [weight for weight in layer.parameters() if weight.requires_grad and weight.numel()]
    if not (trained and torch.is_grad_enabled()):
        return output
    zero = 0 * torch.stack([weight.flatten()[0].float() for weight in trained]).sum()
    return output + zero if isinstance(output, Tensor) else (output[0] + zero, output[1])


def parallel_for(settings: Settings, fabric: Fabric, objective: Objective) -> Replicas:
    for layer in objective.model.all_layers():
        if is_distributed(fabric) and not is_traceable(layer):
            layer.register_forward_hook(_touching_every_weight)
    if settings.trainer.shards:
        return Shards(fabric, objective)
    if settings.cuda_graphs and is_distributed(fabric):
        in_bf16 = settings.autocast == "bf16" and not settings.train.reduce_in_fp32
        return GraphedReplicas(fabric, objective, torch.bfloat16 if in_bf16 else None)
    return Replicas(fabric, objective)


def require_agreement(fabric: Fabric, facts: Record, remedy: str) -> None:
    """Raises on every rank, unless all have the same `facts`."""
    everyone = [facts] * fabric.world_size
    if fabric.world_size > 1:
        distributed.all_gather_object(everyone, facts)
    for rank, theirs in enumerate(everyone):
        differing = [name for name in facts if theirs[name] != everyone[0][name]]
        if differing:
            raise UserError(f"ranks 0 and {rank} differ in {', '.join(differing)}: {remedy}")


@contextmanager
def stop_signal(fabric: Fabric) -> Iterator[Callable[[], int]]:
    """Puts off SIGTERM and Ctrl-C. Yields a function that gives any rank's signal, or 0."""
    received = 0
    hosts = group_of_hosts(fabric)

    def receive(number: int) -> None:
        nonlocal received
        if received == number == signal.SIGINT and hosts is None:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        received = number

    def agreed() -> int:
        if hosts is None:
            return received
        number = torch.tensor(received)
        distributed.all_reduce(number, distributed.ReduceOp.MAX, hosts)
        return int(number)

    with on_stop_signals(receive):
        yield agreed
