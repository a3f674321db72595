"""The decoding state: for each block, an entry for each layer. An entry is tensors, nested."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

BlockState = tuple[Any, ...]
State = list[BlockState]


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """`nested` with `function` applied to each tensor in its tuples, lists and dicts."""
    if isinstance(nested, Tensor):
        return function(nested)
    if isinstance(nested, dict):
        return {key: map_tensors(function, each) for key, each in nested.items()}
    if isinstance(nested, tuple | list):
        parts = [map_tensors(function, each) for each in nested]
        is_named_tuple = hasattr(nested, "_fields")
        return type(nested)(*parts) if is_named_tuple else type(nested)(parts)
    return nested


def tensors_of(nested: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, nested)
    return found


def zeros_beside(weight: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """For an initial state. In transformers, `weight` may have few bits, or be offloaded."""
    dtype = dtype or torch.promote_types(weight.dtype, torch.float32)
    return torch.zeros(shape, dtype=dtype, device="cpu" if weight.is_meta else weight.device)
