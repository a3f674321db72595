"""Between sharded tensors and whole ones, which are all that a checkpoint holds.

Every rank must make the same calls. A tensor that is not sharded passes through unchanged.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ..base.formats import Record


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def joined(weights: list[Tensor], rows: Tensor) -> Tensor:
    """From a stack of this rank's rows of each of `weights` to the stack of all their rows."""
    if not isinstance(first := weights[0], DTensor):
        return rows
    parts = zip(rows.split([len(local(weight)) for weight in weights]), weights, strict=True)
    layout = first.device_mesh, first.placements
    shards = (
        DTensor.from_local(own, *layout, shape=w.shape, stride=w.stride()) for own, w in parts
    )
    return torch.cat([shard.full_tensor() for shard in shards])


def own_rows(weights: list[Tensor], rows: Tensor) -> Tensor:
    """The reverse of `joined`."""
    if not isinstance(weights[0], DTensor):
        return rows
    parts = zip(weights, rows.split([len(weight) for weight in weights]), strict=True)
    return torch.cat([local(sharded_like(weight, part)) for weight, part in parts])


def gathered(state: Any) -> Any:
    """On the CPU, a tensor at a time, since a device may not hold them all."""
    return tree_map_only(DTensor, lambda tensor: tensor.full_tensor().cpu(), state)


def sharded_like(weight: Tensor, tensor: Tensor) -> Tensor:
    """This rank's part of a `tensor` that every rank has whole."""
    if not isinstance(weight, DTensor) or tensor.shape != weight.shape:
        return tensor
    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)


def load_weights(module: nn.Module, weights: Record) -> None:
    own = weights | module.state_dict()
    module.load_state_dict({k: sharded_like(own[k], w) for k, w in weights.items()})


def load_optimizer(optimizer: Optimizer, stored: Record) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = {
        number: {name: sharded_like(weights[number], tensor) for name, tensor in own.items()}
        for number, own in stored["state"].items()
    }
    optimizer.load_state_dict(stored | {"state": state})
