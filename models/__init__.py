"""The language model and its layers, as ordinary `torch.nn` modules. Start at `trunk.py`."""

from . import fused_step as fused_step  # before any plugin, so that it can tell a patched layer
from .check import check_mixer, check_mlp
from .classifier import Classifier
from .config import ModelConfig
from .context import Context
from .language_model import LanguageModel
from .layers import AddRMSNorm, SwiGLUMLP
from .mixers.pooled_means import PooledHeads
from .mixers.recurrence import Recurrence
from .registry import register_mixer, register_mlp
from .roles import set_role

__all__ = [
    "AddRMSNorm",
    "Classifier",
    "Context",
    "LanguageModel",
    "ModelConfig",
    "PooledHeads",
    "Recurrence",
    "SwiGLUMLP",
    "check_mixer",
    "check_mlp",
    "register_mixer",
    "register_mlp",
    "set_role",
]
