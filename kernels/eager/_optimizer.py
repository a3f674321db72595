"""The optimiser step in plain PyTorch, in place on lists of tensors. It may overwrite gradients.

Every argument that changes from step to step is a scalar tensor, since a CUDA graph would freeze a
number. `clip` is the factor on the gradients that clips their norm.
"""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from .._muon import ITERATIONS, MIN_NORM


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """The `sources` have one dtype, and the `targets` one."""
    torch._foreach_copy_(targets, sources)


def norm_and_clip(grads: list[Tensor], limit: float | None) -> tuple[Tensor, Tensor]:
    """The norm of all `grads`, and the factor that brings it within `limit`."""
    norm = torch.nn.utils.get_total_norm(grads)
    return norm, torch.ones_like(norm) if limit is None else (limit / (norm + 1e-6)).clamp(max=1)


def adamw_step(
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    lr: Tensor,
    clip: Tensor,
    skip: Tensor | None,
    **options: float,
) -> None:
    """torch's AdamW, with `beta1`, `beta2`, `eps` and `weight_decay`, unless `skip` is 1."""
    torch._foreach_mul_(grads, clip)
    plain = {"fused": True, "amsgrad": False, "maximize": False, "found_inf": skip}
    adamw(weights, grads, means, squares, [], steps, lr=lr, **plain, **options)  # type: ignore[arg-type]


def nesterov(grads: list[Tensor], momenta: list[Tensor], clip: Tensor, momentum: float) -> Tensor:
    """Updates `momenta`, and returns the Nesterov updates, stacked by rows in bf16."""
    torch._foreach_mul_(grads, clip)
    torch._foreach_lerp_(momenta, grads, 1 - momentum)
    torch._foreach_lerp_(grads, momenta, momentum)
    return torch.cat(grads).bfloat16()


def orthogonalised(stack: Tensor, iteration: str) -> Tensor:
    """`[n, rows, columns]` in bf16, with all but its smallest singular values moved to about 1."""
    tall = stack.shape[1] > stack.shape[2]
    x = stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=MIN_NORM)
    for number, (a, b, c) in enumerate(ITERATIONS[iteration].steps):
        gram = x.mT @ x if tall else x @ x.mT
        if number == 0 and ITERATIONS[iteration].tight_norm:
            norm = gram.float().norm(dim=(1, 2), keepdim=True).clamp(min=MIN_NORM)
            x, gram = (x / norm.sqrt()).to(x.dtype), (gram / norm).to(x.dtype)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x


def descend(weights: list[Tensor], directions: Tensor, lr: Tensor, kept: Tensor) -> None:
    """`weight = kept·weight - lr·direction`, where `directions` is stacked by rows."""
    torch._foreach_mul_(weights, kept)
    rows = [len(weight) for weight in weights]
    for weight, direction in zip(weights, directions.split(rows), strict=True):
        weight.addcmul_(direction, lr, value=-1)  # rounds once, as torch's Muon does


def descend_orthogonally(
    weights: list[Tensor], stack: Tensor, iteration: str, lr: Tensor, kept: Tensor
) -> None:
    descend(weights, orthogonalised(stack, iteration).flatten(0, 1), lr, kept)
