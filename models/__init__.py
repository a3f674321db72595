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
    from .mixers.check import check_mixer
    from .mixers.pooled_means import PooledHeads
    from .mixers.recurrence import Recurrence
    from .mixers.registry import register_mixer

__all__ = [
    "AddRMSNorm",
    "Classifier",
    "LanguageModel",
    "ModelConfig",
    "PooledHeads",
    "Recurrence",
    "SwiGLUMLP",
    "check_mixer",
    "register_mixer",
]
_MODULES = {
    "AddRMSNorm": ".layers",
    "Classifier": ".classifier",
    "LanguageModel": ".language_model",
    "PooledHeads": ".mixers.pooled_means",
    "Recurrence": ".mixers.recurrence",
    "SwiGLUMLP": ".layers",
    "check_mixer": ".mixers.check",
    "register_mixer": ".mixers.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
