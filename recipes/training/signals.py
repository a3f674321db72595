"""SIGTERM and Ctrl-C wait for the end of the step, on every rank alike."""

import contextlib
import signal
from collections.abc import Callable, Iterator

import torch
from lightning.fabric import Fabric
from torch import distributed

from ..base.processes import on_stop_signals
from .parallel import is_distributed


@contextlib.contextmanager
def stop_signal(fabric: Fabric) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the number of the signal that any rank has received, or 0."""
    received = 0
    # Ranks agree through the host, which leaves the GPU busy.
    hosts = distributed.new_group(backend="gloo") if is_distributed(fabric) else None

    def receive(number: int) -> None:
        nonlocal received
        if received == number == signal.SIGINT and hosts is None:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        received = number

    def agreed() -> int:
        if hosts is None:
            return received
        distributed.all_reduce(number := torch.tensor(received), distributed.ReduceOp.MAX, hosts)
        return int(number)

    with on_stop_signals(receive):
        yield agreed
