"""GPU time as the sum of kernel times, which leaves out the host and its launches."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ...training.profiling import kernel_times

CALLS_PER_ROUND = 4


def seconds_per_call(call: Callable[[], Any], device: torch.device, rounds: int) -> float:
    """The median over `rounds`, after a warm-up. Without a GPU it is wall time."""
    call()
    return statistics.median(_round(call, device) for _ in range(rounds))


def _round(call: Callable[[], Any], device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(CALLS_PER_ROUND):
            call()
        torch.cuda.synchronize()
    return sum(seconds for _, _, seconds in kernel_times(profiler, True)) / CALLS_PER_ROUND


def copy_bandwidth(device: torch.device, rounds: int) -> float:
    """Bytes read plus bytes written per second, by a copy far larger than the cache."""
    source = torch.randn(2**27, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds_per_call(lambda: target.copy_(source), device, rounds)


def matmul_seconds(
    sizes: tuple[int, int, int], device: torch.device, dtype: torch.dtype, rounds: int
) -> float:
    """The three bare matmuls of a linear layer, forward and backward, on random numbers."""
    rows, inputs, outputs = sizes
    x, weight = (torch.randn(each, inputs, device=device, dtype=dtype) for each in (rows, outputs))
    weight /= inputs**0.5

    def matmuls() -> None:
        y = x @ weight.T
        torch.mm(y, weight)
        torch.mm(y.T, x)

    return seconds_per_call(matmuls, device, rounds)
