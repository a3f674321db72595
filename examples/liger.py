"""A backend of your own: SwiGLU and the norm from Liger-Kernel. It needs a GPU.

pip install liger-kernel
python train.py plugins=[examples/liger.py] kernels.swiglu=liger
"""

import torch
from liger_kernel.transformers.functional import liger_rms_norm, liger_swiglu
from torch import Tensor

from gatefuse.kernels import register_backend


def swiglu(packed: Tensor) -> Tensor:
    # Liger's backward pass writes over its operands, so it must have copies of the halves.
    gate, up = (half.clone(memory_format=torch.contiguous_format) for half in packed.chunk(2, -1))
    return liger_swiglu(gate, up)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    summed = x if residual is None else x + residual
    return liger_rms_norm(summed, weight, eps, casting_mode="gemma", in_place=False), summed


register_backend("liger", swiglu=swiglu, add_rms_norm=add_rms_norm)
