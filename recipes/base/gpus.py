"""The GPUs that gatefuse knows by name, with figures from their makers' data sheets."""

import re
from typing import NamedTuple

from .errors import UserError


class Gpu(NamedTuple):
    name: str  # as torch gives it
    tflops: float  # dense, in 16 bits with fp32 accumulation
    gigabytes: float
    precision: str  # the fastest that gatefuse trains in


GPUS = [  # a short name means the first that it fits
    Gpu("NVIDIA H100 80GB HBM3", 989, 80, "fp8"),
    Gpu("NVIDIA H100 NVL", 835, 94, "fp8"),
    Gpu("NVIDIA H100 PCIe", 756, 80, "fp8"),
    Gpu("NVIDIA H200", 989, 141, "fp8"),
    Gpu("NVIDIA H200 NVL", 835, 141, "fp8"),
    Gpu("NVIDIA GH200 120GB", 989, 96, "fp8"),
    Gpu("NVIDIA GH200 480GB", 989, 96, "fp8"),
    Gpu("NVIDIA GH200 144G HBM3e", 989, 144, "fp8"),
    Gpu("NVIDIA B200", 2250, 180, "fp8"),
    Gpu("NVIDIA A100-SXM4-80GB", 312, 80, "bf16"),
    Gpu("NVIDIA A100-SXM4-40GB", 312, 40, "bf16"),
    Gpu("NVIDIA A100-PCIE-40GB", 312, 40, "bf16"),
    Gpu("NVIDIA A100 80GB PCIe", 312, 80, "bf16"),
    Gpu("NVIDIA L40S", 362, 48, "fp8"),
    Gpu("NVIDIA L4", 121, 24, "fp8"),
    Gpu("NVIDIA A10", 125, 24, "bf16"),
    Gpu("NVIDIA A10G", 70, 24, "bf16"),
    Gpu("Tesla T4", 65, 16, "fp16"),
    Gpu("NVIDIA GeForce RTX 3090", 71, 24, "bf16"),
    Gpu("NVIDIA GeForce RTX 4090", 165, 24, "fp8"),
    Gpu("NVIDIA GeForce RTX 5090", 209.5, 32, "fp8"),
    Gpu("AMD Instinct MI300X", 1307, 192, "bf16"),
]
BY_NAME = {gpu.name: gpu for gpu in GPUS}


def called(name: str) -> Gpu:
    """By any words of its name, such as `H100`, `rtx-4090` or `A100 40GB`."""
    wanted = _words(name)
    for gpu in GPUS:
        if wanted and wanted <= _words(gpu.name):
            return gpu
    raise UserError(f"plan.gpu must be a part of one of {', '.join(BY_NAME)}; got {name!r}")


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower()))
