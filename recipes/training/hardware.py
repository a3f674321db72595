"""The device: its name, its peak throughput and its peak memory."""

import platform

import torch

# Dense 16-bit TFLOP/s with fp32 accumulation, from the makers' data sheets, by full device name.
PEAK_TFLOPS = {
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA GH200 120GB": 989,
    "NVIDIA GH200 480GB": 989,
    "NVIDIA GH200 144G HBM3e": 989,
    "NVIDIA B200": 2250,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA L40S": 362,
    "NVIDIA L4": 121,
    "NVIDIA A10": 125,
    "NVIDIA A10G": 70,
    "Tesla T4": 65,
    "NVIDIA GeForce RTX 3090": 71,
    "NVIDIA GeForce RTX 4090": 165,
    "NVIDIA GeForce RTX 5090": 209.5,
    "AMD Instinct MI300X": 1307,
}


def device_name(device: torch.device | str) -> str:
    kind = torch.device(device).type
    if kind == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{kind.upper()} ({platform.machine()})"


def peak_flops(name: str, precision: str | None) -> float | None:
    """None for a device that is not listed, and for fp32, whose peak is another."""
    return PEAK_TFLOPS[name] * 1e12 if name in PEAK_TFLOPS and precision != "fp32" else None


def peak_memory(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
