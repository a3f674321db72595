"""Every op in two backends with the same signatures: `fused` (Triton) and `eager` (PyTorch).

This folder needs only torch and Triton, and can be copied into another project as it is.
`fused` is imported on first use, so everything else works without Triton.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import eager
from ._selection import OP_NAMES, Ops, select
from .plugins import register_backend

if TYPE_CHECKING:
    from . import fused

__all__ = ["OP_NAMES", "Ops", "eager", "fused", "register_backend", "select"]


def __getattr__(name: str) -> ModuleType:
    if name == "fused":
        return importlib.import_module(".fused", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
