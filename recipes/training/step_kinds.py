"""A step scores sampled classes or all of them, and a run may switch between the two at any step.

Each kind has its own shapes, so both are compiled, warmed up and captured in the first step.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from ...models.cuda_graph import CudaGraph
from ...models.fp8_scales import Fp8Scales
from .sending import sent

Result = TypeVar("Result")


class Inputs(NamedTuple):
    batch: Tensor
    classes: Tensor | None = None  # of a sampled softmax

    @classmethod
    def on(cls, device: torch.device, batch: np.ndarray, classes: np.ndarray | None) -> "Inputs":
        """Does not wait for the GPU."""
        arrays = [batch] if classes is None else [batch, classes]
        return cls(*(sent(torch.from_numpy(array), device) for array in arrays))

    @property
    def is_sampled(self) -> bool:
        return self.classes is not None

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self if each is not None]


def examples_of(batch: Tensor, sampled_classes: int | None) -> list[Inputs]:
    """Inputs of each kind of step that is to come, the sampled kind first."""
    if sampled_classes is None:
        return [Inputs(batch)]
    lowest_ids = torch.arange(sampled_classes, device=batch.device)
    return [Inputs(batch.clamp(max=sampled_classes - 1), lowest_ids), Inputs(batch)]


def warm_up(
    backward: Callable[..., object], examples: list[Inputs], model: nn.Module, fp8: Fp8Scales | None
) -> None:
    """Passes that leave no trace, since a resumed run takes them at another step."""
    stored = model.state_dict().keys()
    written = [buffer for name, buffer in model.named_buffers() if name in stored]
    if fp8:
        written += fp8.sites  # each cast notes its peak there
    before = [each.clone() for each in written]
    for inputs in examples:
        backward(*inputs.tensors)
        model.zero_grad()
    for each, value in zip(written, before, strict=True):
        each.copy_(value)


class StepGraphs(Generic[Result]):
    """A CUDA graph of `function` for each of `examples`, all warmed up, in one pool of memory.

    If it leaves gradients, they are read at fixed addresses. Those are the first graph's, and a
    second copies its own there. A replay overwrites what either graph returned before.
    """

    def __init__(
        self, function: Callable[..., Result], examples: list[Inputs], model: nn.Module
    ) -> None:
        first, *others = examples
        owner = CudaGraph(function)
        owner.capture(*first.tensors)
        self.graphs = {first.is_sampled: owner}
        for inputs in others:
            graph = CudaGraph(_into_present_gradients(function, model))
            graph.capture(*inputs.tensors, sharing=owner)
            self.graphs[inputs.is_sampled] = graph

    def replay(self, inputs: Inputs) -> Result:
        return self.graphs[inputs.is_sampled].replay(*inputs.tensors)


def _into_present_gradients(
    function: Callable[..., Result], model: nn.Module
) -> Callable[..., Result]:
    """`function`, made to overwrite the tensors that hold the gradients now."""
    present = {weight: weight.grad for weight in model.parameters() if weight.grad is not None}

    def overwriting(*tensors: Tensor) -> Result:
        model.zero_grad()
        result = function(*tensors)
        own = [cast(Tensor, weight.grad) for weight in present]
        torch._foreach_copy_(list(present.values()), own)
        for weight, gradient in present.items():
            weight.grad = gradient
        return result

    return overwriting if present else function
