"""The arithmetic that a training step does for each token, for MFU."""

from torch import nn

from .language_model import LanguageModel
from .roles import roles_of


def flops_per_token(model: LanguageModel, seq_len: int, classes: int | None = None) -> float:
    """In a step that scores so many `classes`, or else all."""
    layers = sum(_of_layer(layer, seq_len) for layer in model.all_layers())
    return model.head_flops(seq_len, classes) + layers


def _of_layer(layer: nn.Module, seq_len: int) -> float:
    """A frozen weight has no backward pass, which is two thirds of the work."""
    if hasattr(layer, "flops"):
        is_trained = any(weight.requires_grad for weight in layer.parameters())
        return layer.flops(seq_len) / (1 if is_trained else 3)  # type: ignore[operator]
    roles = roles_of(layer)
    return sum(
        (6 if weight.requires_grad else 2) * weight.numel()
        for name, weight in layer.named_parameters()
        if roles[name] in ("matrix", "head")
    )
