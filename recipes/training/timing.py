"""Time on the device's own clock, which can be read without leaving the GPU idle."""

import time
from collections.abc import Sequence

import torch

WARMUP_STEPS = 5  # of each process: they compile, and fill the allocator's pools


def after_warmup(seconds: Sequence[float]) -> Sequence[float]:
    """A run of few steps gives up only its first half, and a run of one step has no throughput."""
    return seconds[min(WARMUP_STEPS, max(len(seconds) // 2, 1)) :]


class Timestamp:
    def __init__(self, device: torch.device) -> None:
        if device.type == "mps":
            torch.mps.synchronize()
        self.host_time = time.perf_counter()
        self.event = None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record()

    def seconds_since(self, earlier: "Timestamp") -> float:
        """Waits until the device has reached this point, and no further."""
        if self.event is None or earlier.event is None:
            return self.host_time - earlier.host_time
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000
