"""The language model and its layers, as ordinary `torch.nn` modules.

The modules are imported on first use, so that a configuration can be checked without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .config import ModelConfig

if TYPE_CHECKING:
    from .classifier import Classifier
    from .language_model import LanguageModel
    from .layers import AddRMSNorm, SwiGLUMLP
    from .mixers.pooled_means import PooledHeads
    from .mixers.recurrence import Recurrence

__all__ = [
    "AddRMSNorm",
    "Classifier",
    "LanguageModel",
    "ModelConfig",
    "PooledHeads",
    "Recurrence",
    "SwiGLUMLP",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".classifier" if name == "Classifier" else ".language_model"
    return getattr(importlib.import_module(module, __name__), name)
