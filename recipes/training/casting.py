"""A block's matrices cast to 16 bits in one launch, and their gradients cast back in one.

The values are those of autocast, which takes two launches a matrix. Those are 3% of a step of
`mini`. A whole model in one launch would hold back every gradient until the backward pass ends.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import Ops
from ...models import LanguageModel
from ...models.layers import is_plain
from ...models.promises import is_traceable


def _cast(ops: Ops, tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [each.new_empty(each.shape, dtype=dtype) for each in tensors]
    ops.copy_all(copies, list(tensors))
    return copies


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.ops = ops
        return tuple(_cast(ops, weights, dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_cast(ctx.ops, gradients, torch.float32)


def _linears_of(block: Any) -> list[nn.Module]:
    """Those of built-in layers, which run each one, and under autocast."""
    layers = [layer for layer in block.layers() if is_traceable(layer)]
    linears = [each for layer in layers for each in layer.children() if type(each) is nn.Linear]
    return [each for each in linears if is_plain(each) and each.weight.requires_grad]


@contextlib.contextmanager
def casting_by_block(model: LanguageModel, dtype: torch.dtype) -> Iterator[None]:
    """Around forward passes under autocast to `dtype`. While a block runs, its weights are cast."""

    def lend(linears: list[nn.Module], *_: Any) -> None:
        cast = _CastTogether.apply(model.ops, dtype, *(each.weight for each in linears))
        for linear, weight in zip(linears, cast, strict=True):
            vars(linear)["weight"] = weight  # which hides the parameter

    def take_back(linears: list[nn.Module], *_: Any) -> None:
        for linear in linears:
            vars(linear).pop("weight", None)

    with contextlib.ExitStack() as hooks:
        for block in model.blocks:
            if linears := _linears_of(block):
                before, after = partial(lend, linears), partial(take_back, linears)
                hooks.enter_context(block.register_forward_pre_hook(before))
                hooks.enter_context(block.register_forward_hook(after, always_call=True))
        yield
