"""The host side that all kernels share: registration, device facts and the launch itself."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import CustomOpDef

INTERPRETED: bool = triton.knobs.runtime.interpret
_builds: ContextVar[set[Any] | None] = ContextVar("builds", default=None)  # see compile_ahead


def custom_op(function: Callable[..., Any]) -> CustomOpDef:
    """Register `function` with torch, in a namespace that a copy of this folder does not share."""
    name = f"{__package__.replace('.', '_')}::{function.__name__.lstrip('_')}"
    return torch.library.custom_op(name, function, mutates_args=())


def launch(kernel: Any, programs: int, device: torch.device, /, **arguments: Any) -> None:
    """Run `kernel` on `device`. The grid has one axis: the other two end at 65,535."""
    if device.type != "cuda" and not INTERPRETED:
        raise RuntimeError(
            f"fused kernels need tensors on a GPU, got {device}: use the eager kernels, or set "
            "TRITON_INTERPRET=1 before Triton is imported to run them in its interpreter"
        )
    if programs == 0:
        return
    if INTERPRETED:
        with _interpreting():
            kernel[(programs,)](**arguments)
        return
    arguments["enable_fp_fusion"] = True  # Triton 3.9 warns without it; 3.10 is to default to False
    with torch.cuda.device(device):
        if (builds := _builds.get()) is None:
            kernel[(programs,)](**arguments)
        else:
            builds.add(kernel.warmup(**arguments, grid=(programs,)))


def compile_ahead(passes: Callable[[], object]) -> None:
    """Compile the kernels that `passes` would launch on the current GPU, side by side.

    `passes` is called with no kernel running, so it must keep nothing that it computes.
    """
    if INTERPRETED:
        return
    builds: set[Any] = set()
    device, token = torch.cuda.current_device(), _builds.set(builds)
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        try:
            # Autograd's own threads would see neither Triton's mode nor ours.
            with triton.AsyncCompileMode(pool), torch.autograd.set_multithreading_enabled(False):
                passes()
        finally:
            _builds.reset(token)
        kernels = [each.result() if hasattr(each, "result") else each for each in builds]
        # Triton 3.6 has a C compiler build each launcher. These only fill its cache on disk: they
        # share a module name, so threads that load them at once can get each other's.
        launcher = triton.runtime.driver.active.launcher_cls
        list(pool.map(lambda kernel: launcher(kernel.src, kernel.metadata), kernels))


def _interpreting() -> AbstractContextManager[Any]:
    import numpy  # the interpreter's own dependency

    def release(version: str) -> tuple[int, ...]:
        return tuple(int(part) for part in version.split(".")[:2])

    if release(triton.__version__) < (3, 7) and release(numpy.__version__) >= (2, 4):
        raise RuntimeError(
            f"the interpreter of Triton {triton.__version__} cannot run loops with NumPy "
            f"{numpy.__version__}: install 'numpy<2.4', or a torch with Triton 3.7.1 or later"
        )
    return numpy.errstate(all="ignore")  # kernels make infinities on purpose, or mask them away


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # the interpreter runs one program at a time, and pays for each
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def has_hopper_matmul(device: torch.device) -> bool:
    """Whether to use the matmuls that are tiled for Hopper's copy engine and shared memory."""
    if device.type != "cuda":
        return INTERPRETED
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int, least: int, most: int) -> int:
    """The smallest power of two that covers `size`, kept between `least` and `most`."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)


def block_rows(block: int, columns: int) -> int:
    """Rows in a block of `block` elements. The interpreter pays per program, so it gets more."""
    return max(block // columns, 1) * (8 if INTERPRETED and columns < block else 1)


def compute_type(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor as kernels take it: `(pointer, *strides)`."""
    return None if tensor is None else (tensor, *tensor.stride())


def as_rows(tensor: Tensor) -> Tensor:
    """`[..., width]` as `[rows, width]`: a view, unless no one stride walks the leading axes."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
