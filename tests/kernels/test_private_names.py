"""The private names of torch and Triton that the kernels use. A release may change any of them."""

import inspect

import pytest
import torch
from torch.autograd import forward_ad
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher
from triton.compiler import CompiledKernel

from comparison import randn
from gatefuse.kernels import fp8, fused


def test_fused_ops_are_refused_inside_forward_mode_and_only_there():
    """`launch` reads `forward_ad._current_level`."""
    x = randn(2, 4)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        fused.swiglu(forward_ad.make_dual(x, torch.ones_like(x)))
    assert fused.swiglu(x).shape == (2, 2)


def test_fp8_matmul_gives_torch_the_arguments_that_it_takes():
    """`fp8.matmul` calls `torch._scaled_mm` on every device but a CPU."""
    a = torch.empty(32, 16, dtype=fp8.E5M2, device="meta")
    b = torch.empty(48, 16, dtype=fp8.E4M3, device="meta")
    unit = torch.ones((), device="meta")
    product = fp8.matmul(a, unit, b, unit, torch.bfloat16, fast=True)
    assert (product.shape, product.dtype) == ((32, 48), torch.bfloat16)
    assert "out" in torch.ops.aten._scaled_mm.overloads()  # which takes no meta tensors


def test_triton_builds_a_launcher_as_compile_ahead_does():
    """`compile_ahead` calls `launcher_cls(kernel.src, kernel.metadata)`, which needs a GPU."""
    assert "self.launcher_cls = CudaLauncher" in inspect.getsource(CudaDriver)
    assert list(inspect.signature(CudaLauncher).parameters) == ["src", "metadata"]
    assert "launcher_cls(self.src, self.metadata)" in inspect.getsource(CompiledKernel)
