"""`profile=true`: a trace of a few steps after warm-up, and their time by kernel."""

import contextlib
from collections.abc import Iterator

import torch
from torch.profiler import ProfilerActivity, profile

from ..base import atomic
from ..base.terminal import say
from ..reporting.tables import Table, show
from .metrics import Metrics
from .state import TrainState
from .timing import WARMUP_STEPS

STEPS, ROWS_SHOWN = 3, 25


def kernel_times(profiler: profile, on_gpu: bool) -> list[tuple[str, int, float]]:
    """Name, calls and seconds of each GPU kernel, or without a GPU of each op; longest first."""
    times = [
        (e.key, e.count, (e.device_time_total if on_gpu else e.self_cpu_time_total) / 1e6)
        for e in profiler.key_averages()
        if (e.device_type.name == "CUDA") == on_gpu and not e.is_user_annotation
    ]
    return sorted(times, key=lambda each: -each[2])


class Profiler:
    def __init__(self, state: TrainState, last_step: int) -> None:
        self.on_gpu = state.job.execution == "gpu"
        last = min(state.step + WARMUP_STEPS + STEPS, last_step)
        self.steps = range(0)
        if state.settings.profile and state.fabric.is_global_zero:
            self.steps = range(max(last - STEPS, state.step) + 1, last + 1)
            self.trace = state.job.folder.claim("trace.json")

    @contextlib.contextmanager
    def tracing(self, step: int, metrics: Metrics) -> Iterator[None]:
        if self.steps and step == self.steps[0]:
            self._synchronize()
            activities = [ProfilerActivity.CPU]
            if self.on_gpu:
                activities.append(ProfilerActivity.CUDA)
            self.profiler = profile(activities=activities, acc_events=True)
            self.profiler.start()
        yield
        if self.steps and step == self.steps[-1]:
            self._synchronize()
            self.profiler.stop()
            self._report()
            metrics.pause_clock()

    def _synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _report(self) -> None:
        with atomic.replacing(self.trace) as draft:
            self.profiler.export_chrome_trace(str(draft))
        times = kernel_times(self.profiler, self.on_gpu)
        steps = len(self.steps)
        total = sum(seconds for _, _, seconds in times)
        rows = [
            (name[:90], f"{calls / steps:.0f}", f"{1e3 * time / steps:.3f}", f"{time / total:.1%}")
            for name, calls, time in times[:ROWS_SHOWN]
        ]
        header = ("Kernel" if self.on_gpu else "Op", "Calls a step", "ms a step", "Share")
        show(Table("Profile", header, [*rows, ("all", "", f"{1e3 * total / steps:.3f}", "100%")]))
        say(f"The trace of steps {self.steps[0]} to {self.steps[-1]} is in {self.trace}")
