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


def side_by_side(parts: list[Callable[[], Result]]) -> list[Result]:
    """Runs independent `parts`. In a capture each gets a branch, so small kernels fill the card."""
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return [part() for part in parts]
    trunk, branches = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in parts]
    results = []
    for branch in branches:
        branch.wait_stream(trunk)
    try:
        for branch, part in zip(branches, parts, strict=True):
            with torch.cuda.stream(branch):
                results.append(part())
    finally:  # a capture that ends with an open branch raises an error that hides the first
        for branch in branches:
            trunk.wait_stream(branch)
    return results


def graphed_backward(
    backward: Callable[[Tensor], Tensor], model: nn.Module, batch: Tensor
) -> CudaGraph[Tensor]:
    """`backward(batch)` returns the loss and leaves gradients, which each replay overwrites."""
    graph = CudaGraph(backward)
    graph(batch)
    model.zero_grad()
    return graph
