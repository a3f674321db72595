"""What the code of a `forward` promises, so that it can be run faster.

A promise is kept on the function. It therefore ends where a subclass or a patch replaces that.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

Forward = TypeVar("Forward", bound=Callable[..., Any])


def traceable(forward: Forward) -> Forward:
    """It never branches or indexes on a computed value.

    So it compiles into one graph, and can be run on unwritten tensors to compile its kernels.
    """
    vars(forward)["traceable"] = True
    return forward


def is_traceable(layer: nn.Module) -> bool:
    return getattr(layer.forward, "traceable", False)


def only_projects(name: str) -> Callable[[Forward], Forward]:
    """It gives its input to its linear layer `name`, and to nothing else.

    So under fp8 the norm before it writes that input in fp8 alone.
    """

    def promise(forward: Forward) -> Forward:
        vars(forward)["projection"] = name
        return forward

    return promise


def input_projection(layer: nn.Module) -> nn.Module | None:
    name = getattr(layer.forward, "projection", None)
    return None if name is None else getattr(layer, name)
