"""Host code for matmuls: cuBLAS with an fp32 result, and operands aligned for TMA."""

import torch
from torch import Tensor


def matmul_accumulate(a: Tensor, b: Tensor, *, out: Tensor, accumulate: bool = False) -> Tensor:
    """`out = a @ b`, or `out += a @ b`, with no rounding to the operands' dtype."""
    beta = 1 if accumulate else 0
    if a.is_cuda and a.dtype != out.dtype:
        return torch.addmm(out, a, b, out_dtype=out.dtype, beta=beta, out=out)
    return torch.addmm(out, a.to(out.dtype), b.to(out.dtype), beta=beta, out=out)


def tma_aligned(matrix: Tensor) -> Tensor:
    """`matrix` with contiguous, 16-byte aligned rows, as TMA needs. It is copied if necessary."""
    offsets = (matrix.data_ptr(), matrix.stride(0) * matrix.itemsize)
    fits = matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]
    if fits and all(offset % 16 == 0 for offset in offsets):
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)
