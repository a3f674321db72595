"""The precisions that a model runs in. Its weights are fp32 in all of them."""

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """With no cache: each weight is cast once anyway, and a CUDA graph must hold its casts."""
    return torch.autocast(device.type, dtype, enabled=dtype.itemsize == 2, cache_enabled=False)
