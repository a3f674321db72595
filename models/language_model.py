"""The language model: the trunk, with its embedding as the head."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import Ops, select
from .config import ModelConfig
from .fp8 import Sites
from .promises import is_traceable, traceable
from .states import State
from .trunk import Trunk

IGNORED = -100  # a target that is not scored


class Batch(NamedTuple):
    tokens: Tensor
    targets: Tensor
    resets: Tensor | None
    classes: Tensor | None = None  # see `LanguageModel.losses`


class Losses(NamedTuple):
    task: Tensor  # of the targets, reduced as asked; all that validation scores
    added: dict[str, Tensor]  # further terms to train on, each a mean over the tokens
    logged: dict[str, Tensor]


class CrossEntropy(nn.Module):
    """A head's matmul and its loss, as one op."""

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.fp8_sites: Sites | None = None

    @traceable
    def forward(
        self, x: Tensor, weight: Tensor, targets: Tensor, reduction: str, **options: Any
    ) -> Tensor:
        if self.fp8_sites is not None and reduction == "sum" and torch.is_grad_enabled():
            return self.ops.fp8_loss(x, weight, targets, self.fp8_sites.of_matmul())
        return self.ops.linear_cross_entropy(x, weight, targets, reduction=reduction, **options)


class LanguageModel(Trunk):
    def __init__(self, config: ModelConfig, vocab_size: int, *, ops: Ops | None = None) -> None:
        super().__init__()
        self.config = config
        self.add_trunk(config, vocab_size, ops or select())
        self.cross_entropy = CrossEntropy(self.ops)

    def forward(
        self, tokens: Tensor, resets: Tensor | None = None, state: State | None = None
    ) -> tuple[Tensor, State | None]:
        """Final hidden states `[B, T, width]` of `tokens` `[B, T]`, and the state if one came in.

        `resets` `[B, T]` is true where a document starts; nothing crosses such a boundary.
        """
        reading = self.read(tokens, resets, state)
        return reading.hidden, reading.state

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.embedding.weight)

    def task_loss(self, hidden: Tensor, batch: Batch, reduction: str) -> Tensor:
        weight, targets = self.embedding.weight, batch.targets
        if batch.classes is not None:
            weight = weight.index_select(0, batch.classes)
            rows = torch.searchsorted(batch.classes, targets.contiguous())
            targets = torch.where(targets == IGNORED, targets, rows)
        return self.cross_entropy(hidden, weight, targets, reduction)

    def count_targets(self, targets: Tensor) -> Tensor:
        return (targets != IGNORED).sum()

    def losses(
        self,
        tokens: Tensor,
        targets: Tensor,
        resets: Tensor | None = None,
        reduction: str = "mean",
        classes: Tensor | None = None,
    ) -> Losses:
        """The terms of the loss, by name.

        With `classes`, the softmax is over those ids alone. They are sorted and distinct, and
        every target is among them.
        """
        reading = self.read(tokens, resets)
        task = self.task_loss(reading.hidden, Batch(tokens, targets, resets, classes), reduction)
        return Losses(task, reading.report.summed_losses(), reading.report.mean_logs())

    def loss(
        self, tokens: Tensor, targets: Tensor, resets: Tensor | None = None, reduction: str = "mean"
    ) -> Tensor:
        """The cross-entropy of `targets`, of which -100 is ignored.

        In training mode, a mean or a sum includes the terms that the layers add.
        """
        losses = self.losses(tokens, targets, resets, reduction)
        if reduction == "none" or not (self.training and losses.added):
            return losses.task
        weight = self.count_targets(targets) if reduction == "sum" else 1
        return losses.task + weight * sum(losses.added.values())

    def loss_of_guessing(self) -> float:
        return math.log(self.embedding.num_embeddings)

    def head_flops(self, seq_len: int, classes: int | None = None) -> float:
        """Of a token's forward and backward pass, which scores so many `classes`, or else all."""
        scored = (classes or self.embedding.num_embeddings) * self.config.width
        return (6 if self.embedding.weight.requires_grad else 2) * scored

    def compile_layers(self) -> None:
        """Apply `torch.compile` to each layer and to the loss, in place.

        Every layer starts and ends with a matmul, so there is nothing to fuse across layers, and
        each kind is compiled once whatever the depth.
        """
        in_blocks = [module for block in self.blocks for module in block.children()]
        for module in (*in_blocks, self.norm, self.cross_entropy):
            if not isinstance(module, nn.Dropout):
                whole = self.ops.are_built_in and is_traceable(module)
                module.compile(fullgraph=whole, dynamic=False)
