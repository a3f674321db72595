"""Facts about this machine and this checkout, found without importing torch."""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from ... import __version__
from .errors import NO_COMPILER

ROOT = Path(__file__).resolve().parents[2]
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # the CUDA driver's numbers for these attributes


def _torch_folder() -> Path:
    torch = importlib.util.find_spec("torch")
    return Path(torch.origin).parent if torch and torch.origin else Path()


@functools.cache
def _cuda_driver() -> tuple[int, int, int] | None:
    """The driver's major CUDA version and its first GPU's capability, if torch is for CUDA."""
    if not any(_torch_folder().glob("lib/*torch_cuda.*")):
        return None
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, 0)
    )
    return None if failed else (version.value // 1000, major.value, minor.value)


def gpu_precision() -> str | None:
    """The best 16-bit type of the GPU, or None if the installed build of torch can use none."""
    if any(_torch_folder().glob("lib/*torch_hip.*")):
        return "bf16" if os.access("/dev/kfd", os.R_OK | os.W_OK) else None
    return None if (driver := _cuda_driver()) is None else "bf16" if driver[1] >= 8 else "fp16"


def has_fp8() -> bool:
    """AMD's gfx942 has fp8 in other formats than ours."""
    return (driver := _cuda_driver()) is not None and driver[1:] >= (8, 9)


def driver_problem() -> str | None:
    """A driver runs every build of its own major version of CUDA, and of earlier ones."""
    if driver := _cuda_driver():
        needed = runpy.run_path(str(_torch_folder() / "version.py"))["cuda"]
        if driver[0] < int(needed.partition(".")[0]):
            return f"torch is built for CUDA {needed}, and the GPU's driver is for CUDA {driver[0]}"
    return None


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def triton_problem() -> str | None:
    """Why Triton could not compile for a GPU."""
    if not has_triton():
        return "Triton is not installed"
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return None if has_compiler else NO_COMPILER


def has_gpu() -> bool:
    return gpu_precision() is not None


def triton_interprets() -> bool:
    """Triton decides that once, from its variable, when it is first imported."""
    language = sys.modules.get("triton.language")
    compiles = language and isinstance(language.cdiv, sys.modules["triton"].JITFunction)
    return os.environ.get("TRITON_INTERPRET") == "1" and not compiles


def torchrun_layout() -> tuple[int, int] | None:
    """The devices per node and the nodes, if `torchrun` started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    return devices, int(os.environ["WORLD_SIZE"]) // devices


def is_first_rank() -> bool:
    return not torchrun_layout() or os.environ["RANK"] == "0"


def user_path(given: str | Path) -> Path:
    """`Path.expanduser` raises for a file called `~draft.txt`."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gatefuse"


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"gatefuse": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "lightning"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found


def source_digest() -> str:
    """A hash of the code, which tells apart what a commit cannot: edits and installs."""
    digest = hashlib.sha256()
    for folder in ("kernels", "models", "recipes"):
        for file in sorted((ROOT / folder).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def source_state() -> dict[str, Any]:
    """The commit of gatefuse's own checkout and whether it has changes; nulls after an install."""

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(ROOT), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        if (ROOT / ".git").exists():
            changes = git("status", "--porcelain", "--untracked-files=no")
            return {"commit": git("rev-parse", "HEAD"), "dirty": bool(changes)}
    except (OSError, subprocess.CalledProcessError):
        pass
    return {"commit": None, "dirty": None}
