"""The device: its name, its peak throughput and its peak memory."""

import platform

import torch

from ..base import gpus


def device_name(device: torch.device | str) -> str:
    kind = torch.device(device).type
    if kind == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{kind.upper()} ({platform.machine()})"


def peak_flops(name: str, precision: str | None) -> float | None:
    """None for a device that is not listed, and for fp32, whose peak is another."""
    gpu = gpus.BY_NAME.get(name)
    return gpu.tflops * 1e12 if gpu and precision != "fp32" else None


def peak_memory(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
