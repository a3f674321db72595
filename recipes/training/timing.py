"""Time on the device's own clock, which can be read without leaving the GPU idle."""

import time
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch

WARMUP_STEPS = 5  # of each process: they compile, and fill the allocator's pools

T = TypeVar("T")


def after_warmup(steps: Sequence[T]) -> Sequence[T]:
    """A run of few steps gives up only its first half, and a run of one step has no throughput."""
    return steps[min(WARMUP_STEPS, max(len(steps) // 2, 1)) :]


class Pace(NamedTuple):
    """So many steps that are alike. A figure that is not known is None."""

    steps: int
    seconds: float | None  # of each
    seconds_at_peak: float | None  # what the arithmetic of each takes at the devices' peak


def throughput(paces: list[Pace], step_tokens: int) -> float | None:
    """Tokens a second, over all of `paces` that were timed."""
    steps = sum(pace.steps for pace in paces if pace.seconds)
    seconds = sum(pace.steps * pace.seconds for pace in paces if pace.seconds)
    return steps * step_tokens / seconds if steps else None


def mfu(paces: list[Pace]) -> float | None:
    at_peak = taken = 0.0
    for steps, seconds, seconds_at_peak in paces:
        if seconds and seconds_at_peak:
            at_peak += steps * seconds_at_peak
            taken += steps * seconds
    return at_peak / taken if taken else None


class Timestamp:
    def __init__(self, device: torch.device) -> None:
        if device.type == "mps":
            torch.mps.synchronize()
        self.host_time = time.perf_counter()
        self.event = None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record()

    def wait(self) -> None:
        """Until the device has reached this point."""
        if self.event is not None:
            self.event.synchronize()

    def seconds_since(self, earlier: "Timestamp") -> float:
        """Waits until the device has reached this point, and no further."""
        if self.event is None or earlier.event is None:
            return self.host_time - earlier.host_time
        self.wait()
        return earlier.event.elapsed_time(self.event) / 1000
