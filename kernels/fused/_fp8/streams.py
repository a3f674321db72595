"""A layer's last three matmuls of the backward pass, side by side in a CUDA graph.

A weight's gradient has few tiles and a long sum, so alone it leaves SMs idle.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

BESIDE: tuple[int, ...] = ()


@functools.cache
def _branch(device: int) -> torch.cuda.Stream:
    """One for all layers, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def gradients(*parts: Callable[[], Tensor]) -> list[Tensor]:
    in_graph = not torch.compiler.is_compiling() and torch.cuda.is_initialized()
    if not (BESIDE and in_graph and torch.cuda.is_current_stream_capturing()):
        return [part() for part in parts]
    trunk, branch = torch.cuda.current_stream(), _branch(torch.cuda.current_device())
    branch.wait_stream(trunk)
    try:
        with torch.cuda.stream(branch):
            beside = {index: parts[index]() for index in BESIDE}
        return [beside[index] if index in beside else part() for index, part in enumerate(parts)]
    finally:
        trunk.wait_stream(branch)
