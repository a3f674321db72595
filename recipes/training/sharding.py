"""Between sharded tensors and whole ones, which are all that a checkpoint holds.

Every rank must make the same calls. A tensor that is not sharded passes through unchanged.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ...models.states import map_tensors
from ..base.formats import Record


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def joined(weights: list[Tensor], rows: Tensor) -> Tensor:
    """From a stack of this rank's rows of each of `weights` to the stack of all their rows."""
    first = weights[0]
    if not isinstance(first, DTensor):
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


def gathered(nested: Any) -> Any:
    """Sharded tensors go to the CPU, one at a time, since a device may not hold them all."""
    return map_tensors(lambda x: x.full_tensor().cpu() if isinstance(x, DTensor) else x, nested)


def sharded_like(weight: Tensor, nested: Any) -> Any:
    """This rank's part of each tensor of the shape of `weight`. Every rank has them whole."""

    def own_part(tensor: Tensor) -> Tensor:
        if not isinstance(weight, DTensor) or tensor.shape != weight.shape:
            return tensor
        return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)

    return map_tensors(own_part, nested)


def load_weights(module: nn.Module, weights: Record) -> None:
    own = weights | module.state_dict()
    module.load_state_dict({k: sharded_like(own[k], w) for k, w in weights.items()})
