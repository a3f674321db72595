"""A small gated recurrent language model on fused Triton kernels."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .recipes.api import run
    from .recipes.base.errors import UserError
    from .recipes.config.plugins import register_optimizer
    from .recipes.inference.loading import load

__all__ = ["UserError", "__version__", "load", "register_optimizer", "run"]
__version__ = "0.2.0"

# Without symbolic links, as on Windows, git checks each one out as a file that names its target.
if Path(__path__[0], "kernels").is_file():
    __path__.append(str(Path(__path__[0]).parents[1]))

# Imported on first use, so that `gatefuse.kernels` needs only torch and Triton.
_MODULES = {
    "UserError": "base.errors",
    "load": "inference.loading",
    "register_optimizer": "config.plugins",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".recipes.{_MODULES[name]}", __name__), name)
