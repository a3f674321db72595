"""Facts about this machine and this checkout. None of them needs a CUDA context, or Triton."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import platformdirs
import torch

from ... import __version__
from .errors import NO_COMPILER, reason

ROOT = Path(__file__).resolve().parents[2]


def has_gpu() -> bool:
    """Unlike `is_available`, this counts a GPU whose driver is too old for torch."""
    return torch.cuda.device_count() > 0


def driver_problem() -> str | None:
    """Why torch cannot use the GPU that is here, in its own words."""
    try:
        if has_gpu():
            torch.cuda.init()
    except RuntimeError as error:
        return reason(error).partition(". ")[0]
    return None


def torch_has_kernels() -> bool:
    """Machine code runs on the later GPUs of its generation, and PTX on all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    gpu = torch.cuda.get_device_capability()
    return not built or any(  # a build for AMD has other names
        (int(major), int(minor)) <= gpu and (kind == "compute" or int(major) == gpu[0])
        for kind, major, minor in built
    )


def torch_for_gpu() -> str:
    """How to install a build that has kernels for this GPU. Those for CUDA 13 begin at 7.5."""
    cuda = "cu126" if torch.cuda.get_device_capability() < (7, 5) else "cu130"
    return f"pip install torch==2.13.0+{cuda} --index-url https://download.pytorch.org/whl/{cuda}"


def gpu_precision() -> str:
    """The GPU's best 16-bit type."""
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def has_fp8() -> bool:
    """AMD's gfx942 has fp8 in other formats than ours."""
    return not torch.version.hip and torch.cuda.get_device_capability() >= (8, 9)


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def triton_problem() -> str | None:
    """Why Triton could not compile for a GPU."""
    if not has_triton():
        return "Triton is not installed"
    if has_gpu() and torch.cuda.get_device_capability() < (7, 0):
        return "Triton needs a GPU of compute capability 7.0 or more"
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return None if has_compiler else NO_COMPILER


def triton_interprets() -> bool:
    """Triton decides that once, from its variable, when it is first imported."""
    triton = sys.modules.get("triton")
    compiles = triton is not None and isinstance(triton.language.cdiv, triton.JITFunction)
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
    return platformdirs.user_cache_path("gatefuse", appauthor=False)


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
