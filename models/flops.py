"""The arithmetic that a training step does for each token, for MFU."""

from .classifier import Classifier
from .language_model import LanguageModel
from .mixers.attention import Attention
from .mixers.pooled_index import IndexedHeads


def flops_per_token(model: LanguageModel, seq_len: int) -> float:
    """Six per multiply-add, or two if it is frozen, of the matmul weights and of attention.

    Attention counts the keys that a causal query sees in a row of one document.
    """
    config = model.config
    chunk, has_head = config.pooled_chunk, isinstance(model, Classifier)
    flops = sum(
        (6 if weight.requires_grad else 2) * weight.numel() / (chunk if "key_value" in name else 1)
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and (name.startswith("blocks.") or not has_head)
    )
    chosen = config.pooled_local + config.pooled_top * config.pooled_chunk
    for layer in model.modules():
        if isinstance(layer, Attention | IndexedHeads):
            most = min(layer.window or seq_len if isinstance(layer, Attention) else chosen, seq_len)
            keys = most - most * (most - 1) / (2 * seq_len)
            flops += (6 if layer.key_shift.requires_grad else 2) * 2 * layer.width * keys
    return flops
