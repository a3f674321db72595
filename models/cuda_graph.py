"""CUDA graphs, which replay hundreds of kernels at the cost of one launch."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

Result = TypeVar("Result")


class CudaGraph(Generic[Result]):
    """`function`, run as it is on the first call, and as a graph on each later one.

    A replay reads and writes the same memory every time, so it overwrites the last result.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function, self.calls = function, 0
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self, *inputs: Tensor) -> Result:
        self.calls += 1
        if self.calls == 1:  # compiles the kernels, which a capture cannot do
            return self.function(*inputs)
        if self.calls == 2:
            self.inputs = [each.clone() for each in inputs]
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self.result = self.function(*self.inputs)
        for static, each in zip(self.inputs, inputs, strict=True):
            static.copy_(each)
        self.graph.replay()
        return self.result


def graphed_backward(
    backward: Callable[[Tensor], Tensor], model: nn.Module, batch: Tensor
) -> CudaGraph[Tensor]:
    """`backward(batch)` returns the loss and leaves gradients, which each replay overwrites."""
    graph = CudaGraph(backward)
    graph(batch)
    model.zero_grad()
    return graph
