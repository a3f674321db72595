"""Host code that all kernels share: op registration, device properties and launching."""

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
from torch.autograd import forward_ad
from torch.library import CustomOpDef

INTERPRETED: bool = triton.knobs.runtime.interpret
_compiled: ContextVar[set[Any] | None] = ContextVar("compiled", default=None)  # see compile_ahead


def custom_op(function: Callable[..., Any], mutates: tuple[str, ...] = ()) -> CustomOpDef:
    """Register `function` with torch, in a namespace that a copy of this folder does not share."""
    name = f"{__package__.replace('.', '_')}::{function.__name__.lstrip('_')}"
    return torch.library.custom_op(name, function, mutates_args=mutates)


def mutating_op(*arguments: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    return functools.partial(custom_op, mutates=arguments)


def refuse_second_derivative() -> None:
    """For a backward pass on saved results, which autograd would take for constants."""
    if torch.is_grad_enabled():
        raise NotImplementedError("fused kernels have no second derivative: use eager ones")


def launch(kernel: Any, num_programs: int, device: torch.device, /, **arguments: Any) -> None:
    """Run `kernel` on `device`. The grid has one axis: the other two end at 65,535."""
    if device.type != "cuda" and not INTERPRETED:
        raise RuntimeError(
            f"fused kernels need tensors on a GPU, got {device}: use the eager kernels, or set "
            "TRITON_INTERPRET=1 before Triton is imported to run them in its interpreter"
        )
    if forward_ad._current_level >= 0:  # a registered op would drop its tangents in silence
        raise NotImplementedError("fused kernels have no forward-mode derivative: use eager ones")
    if num_programs == 0:
        return
    if INTERPRETED:
        with _interpreting():
            kernel[(num_programs,)](**arguments)
        return
    arguments["enable_fp_fusion"] = True  # Triton 3.9 warns without it; 3.10 is to default to False
    compiled = _compiled.get()
    with torch.cuda.device(device):
        if compiled is None:
            kernel[(num_programs,)](**arguments)
        else:
            compiled.add(kernel.warmup(**arguments, grid=(num_programs,)))


def compile_ahead(forward_and_backward: Callable[[], object]) -> None:
    """Compile, in parallel, the kernels that `forward_and_backward` would launch on this GPU.

    It is called with no kernel running, so it must keep nothing that it computes.
    """
    if INTERPRETED:
        return
    compiled: set[Any] = set()
    device = torch.cuda.current_device()
    token = _compiled.set(compiled)
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        try:
            # Autograd's own threads would see neither Triton's mode nor ours.
            with triton.AsyncCompileMode(pool), torch.autograd.set_multithreading_enabled(False):
                forward_and_backward()
        finally:
            _compiled.reset(token)
        kernels = [each.result() if hasattr(each, "result") else each for each in compiled]
        # Triton 3.6 builds each launcher with a C compiler. Fill its disk cache and discard the
        # results: launchers share a module name, so concurrent loads can return the wrong one.
        launcher = triton.runtime.driver.active.launcher_cls
        list(pool.map(lambda kernel: launcher(kernel.src, kernel.metadata), kernels))


def _interpreting() -> AbstractContextManager[Any]:
    import numpy  # the interpreter's own dependency

    def major_minor(version: str) -> tuple[int, ...]:
        return tuple(int(part) for part in version.split(".")[:2])

    if major_minor(triton.__version__) < (3, 7) and major_minor(numpy.__version__) >= (2, 4):
        raise RuntimeError(
            f"the interpreter of Triton {triton.__version__} cannot run loops with NumPy "
            f"{numpy.__version__}: install 'numpy<2.4', or a torch with Triton 3.7.1 or later"
        )
    return numpy.errstate(all="ignore")  # kernels make infinities on purpose, or mask them away


@functools.cache
def num_sms(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # the interpreter runs programs one by one, so fewer are faster
    return torch.cuda.get_device_properties(device).multi_processor_count


def is_hopper(device: torch.device) -> bool:
    """Whether to take the paths tuned for Hopper, such as TMA matmuls. The interpreter does.

    It has no cache, since `torch.compile` traces it and would warn of one.
    """
    if device.type != "cuda":
        return INTERPRETED
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9


def register_limit(maxnreg: int | None, device: torch.device) -> dict[str, int]:
    """The launch option for a limit that was tuned on Hopper. Other GPUs get none."""
    return {"maxnreg": maxnreg} if maxnreg and is_hopper(device) else {}


@functools.cache
def is_turing(device: torch.device) -> bool:
    """Turing or older. Triton then multiplies in fp32: 16-bit tiles take twice the memory."""
    on_nvidia = device.type == "cuda" and torch.version.hip is None
    return on_nvidia and torch.cuda.get_device_capability(device)[0] < 8


@functools.cache
def has_fast_memory(device: torch.device) -> bool:
    """Over 4 TB/s, as an H200 has. Streaming kernels then want more loads in flight."""
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    gpu = torch.cuda.get_device_properties(device)
    transfers_per_second = 2 * 1e3 * gpu.memory_clock_rate  # in kHz, with two transfers a cycle
    return transfers_per_second * gpu.memory_bus_width / 8 > 4e12


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int, minimum: int, maximum: int) -> int:
    """The smallest power of 2 that is at least `size`, clamped to `[minimum, maximum]`."""
    return min(max(1 << max(size - 1, 0).bit_length(), minimum), maximum)


def rows_per_block(block: int, block_n: int) -> int:
    """BLOCK_M for `block` elements. It is larger in the interpreter, whose cost is per program."""
    rows = max(block // block_n, 1)
    if INTERPRETED and block_n < block:
        return 8 * rows
    return rows


def acc_dtype_of(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor as kernels take it: `(pointer, *strides)`."""
    return None if tensor is None else (tensor, *tensor.stride())


def as_rows(tensor: Tensor) -> Tensor:
    """`[..., width]` as `[rows, width]`: a view if the strides allow it, or else a copy."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
