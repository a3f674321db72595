"""Importing this lets transformers' `Auto` classes load a gatefuse model folder.

An export holds a copy of the modules below and of all that they import, so they keep to relative
imports, and need no library that transformers does not need.
"""

import transformers

from . import checkout  # noqa: F401  (first, before transformers looks for `kernels`)
from .causal_lm import GatefuseForCausalLM
from .classifier import GatefuseForSequenceClassification
from .config import GatefuseConfig
from .loading import load
from .model import GatefuseModel
from .tokenizer import GatefuseTokenizer

__all__ = [
    "GatefuseConfig",
    "GatefuseForCausalLM",
    "GatefuseForSequenceClassification",
    "GatefuseModel",
    "GatefuseTokenizer",
    "load",
]

transformers.AutoConfig.register(GatefuseConfig.model_type, GatefuseConfig)
transformers.AutoModel.register(GatefuseConfig, GatefuseModel)
transformers.AutoModelForCausalLM.register(GatefuseConfig, GatefuseForCausalLM)
transformers.AutoModelForSequenceClassification.register(
    GatefuseConfig, GatefuseForSequenceClassification
)
transformers.AutoTokenizer.register(GatefuseConfig, GatefuseTokenizer)
