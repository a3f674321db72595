"""CUDA graphs, which replay hundreds of kernels at the cost of one launch."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class CudaGraph(Generic[Result]):
    """`function`, run as it is on the first call, and as a graph on each later one.

    A replay reads and writes the same memory every time, so it overwrites the last result.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function = function
        self.calls = 0
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self, *inputs: Tensor) -> Result:
        self.calls += 1
        if self.calls == 1:  # compiles the kernels, which a capture cannot do
            return self.function(*inputs)
        if self.calls == 2:
            self.capture(*inputs)
        return self.replay(*inputs)

    def capture(self, *inputs: Tensor, sharing: "CudaGraph[Result] | None" = None) -> None:
        """Runs no kernel. Graphs that never run at once can share their working memory."""
        self.inputs = [each.clone() for each in inputs]
        pool = sharing.graph.pool() if sharing else None
        with torch.cuda.graph(self.graph, pool, capture_error_mode="thread_local"):
            self.result = self.function(*self.inputs)

    def replay(self, *inputs: Tensor) -> Result:
        for static, each in zip(self.inputs, inputs, strict=True):
            static.copy_(each)
        self.graph.replay()
        return self.result


@contextlib.contextmanager
def refusing_to_wait(device: torch.device) -> Iterator[None]:
    """Makes an op that waits for the GPU, which a graph cannot hold, raise a RuntimeError."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@functools.cache
def _branch(trunk: torch.cuda.Stream, number: int) -> torch.cuda.Stream:
    """The same in every capture, since memory that a stream has freed serves only that stream."""
    return torch.cuda.Stream()


def side_by_side(parts: Sequence[Callable[[], Result]]) -> list[Result]:
    """Runs independent `parts`. In a capture each gets a branch, so small kernels fill the GPU."""
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return [part() for part in parts]
    trunk = torch.cuda.current_stream()
    branches = [_branch(trunk, number) for number in range(len(parts))]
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
