"""From the host to a device, with neither waiting for the other."""

import functools

import torch
from torch import Tensor


@functools.cache
def _stream_for_copies(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The copy runs beside the work that is queued, which is usually a whole step."""
    if device.type != "cuda":
        return tensor.to(device)
    copies, work = _stream_for_copies(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copies):
        arrived = tensor.pin_memory().to(device, non_blocking=True)
    work.wait_stream(copies)
    arrived.record_stream(work)
    return arrived
