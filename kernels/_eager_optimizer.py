"""The optimiser step in plain PyTorch, in place on lists of tensors. It may overwrite gradients.

Every argument that changes from step to step in Muon is a scalar tensor, since a CUDA graph would
freeze a number. `clip` is the factor on the gradients that clips their norm.
"""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ._muon import MIN_NORM, NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS


def adamw_step(
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    clip: Tensor,
    skip: Tensor | None,
    **options: float,
) -> None:
    """torch's AdamW, with `lr`, `beta1`, `beta2`, `eps` and `weight_decay`, unless `skip` is 1."""
    torch._foreach_mul_(grads, clip)
    plain = {"fused": True, "amsgrad": False, "maximize": False, "found_inf": skip}
    adamw(weights, grads, means, squares, [], steps, **plain, **options)  # type: ignore[arg-type]


def nesterov(grads: list[Tensor], momenta: list[Tensor], clip: Tensor, momentum: float) -> Tensor:
    """Updates `momenta`, and returns the Nesterov updates, stacked by rows in bf16."""
    torch._foreach_mul_(grads, clip)
    torch._foreach_lerp_(momenta, grads, 1 - momentum)
    torch._foreach_lerp_(grads, momenta, momentum)
    return torch.cat(grads).bfloat16()


def orthogonalised(stack: Tensor) -> Tensor:
    """`[n, rows, columns]` in bf16, with every singular value moved to about 1."""
    a, b, c = NEWTON_SCHULZ
    tall = stack.shape[1] > stack.shape[2]
    x = stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=MIN_NORM)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x


def descend(weights: list[Tensor], directions: Tensor, lr: Tensor, kept: Tensor) -> None:
    """`weight = kept·weight - lr·direction`, where `directions` is stacked by rows."""
    torch._foreach_mul_(weights, kept)
    rows = [len(weight) for weight in weights]
    for weight, direction in zip(weights, directions.split(rows), strict=True):
        weight.addcmul_(direction, lr, value=-1)  # rounds once, as torch's Muon does
