"""Between sharded tensors and whole ones, which are all that a checkpoint holds.

Every rank must make the same calls. A tensor that is not sharded passes through unchanged.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn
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
    """Sharded tensors go, one at a time, to the first rank's CPU. The others keep only shapes."""

    def gather(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        return tensor.full_tensor().to("cpu" if distributed.get_rank() == 0 else "meta", copy=True)

    return map_tensors(gather, nested)


def load_gathered(module: nn.Module, weights: Record) -> None:
    """The reverse of `gathered`: the first rank sends each of the others its parts."""
    for name, own in module.state_dict().items():
        stored = weights[name]
        if isinstance(own, DTensor):
            stored = torch.empty_like(stored, device=own.device) if stored.is_meta else stored
            stored = distribute_tensor(stored, own.device_mesh, own.placements, src_data_rank=0)
        own.copy_(stored)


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
