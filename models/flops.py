"""The arithmetic that a training step does for each token, for MFU."""

from .classifier import Classifier
from .language_model import LanguageModel


def flops_per_token(model: LanguageModel) -> float:
    """Six per matmul weight that a token passes, or two if it is frozen. Nothing else counts."""
    chunk, has_head = model.config.pooled_chunk, isinstance(model, Classifier)
    return sum(
        (6 if weight.requires_grad else 2) * weight.numel() / (chunk if "key_value" in name else 1)
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and (name.startswith("blocks.") or not has_head)
    )
