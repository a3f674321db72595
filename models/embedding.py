"""The embedding, its norm and a tied head's rows as one op, which writes their gradient once."""

import torch
from torch import Tensor, nn

from ..kernels.contract import autocast_dtype
from .layers import has_hooks
from .trunk import Trunk


def trains_plain_embedding(model: Trunk) -> bool:
    """Whether the op may take the modules' place: they have no adapter, hook, patch or option."""
    table, norm = model.embedding, model.embedding_norm
    if any(has_hooks(module) or "forward" in vars(module) for module in (table, norm)):
        return False
    if type(table) is not nn.Embedding or type(norm) not in (nn.RMSNorm, nn.Identity):
        return False
    if isinstance(norm, nn.RMSNorm) and (norm.elementwise_affine or norm.eps is None):
        return False
    options = table.padding_idx is not None, table.max_norm, table.scale_grad_by_freq, table.sparse
    return not any(options) and table.weight.requires_grad and torch.is_grad_enabled()


def embed(model: Trunk, tokens: Tensor, classes: Tensor | None) -> tuple[Tensor, Tensor]:
    """The start of the residual stream, and the embedding's rows `classes`, or else all of them."""
    weight = model.embedding.weight
    in_bf16 = autocast_dtype(weight) == torch.bfloat16 and not model.sizes.residual_in_fp32
    dtype = torch.bfloat16 if in_bf16 and weight.dtype == torch.float32 else weight.dtype
    eps = getattr(model.embedding_norm, "eps", None)
    return model.ops.embed(tokens, weight, classes, eps, dtype)
