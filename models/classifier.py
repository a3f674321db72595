"""The task heads: a linear layer on the mean of each document's final hidden states."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import Ops
from ..kernels.tokens import IGNORED
from .config import ModelConfig
from .language_model import Batch, LanguageModel
from .layers import linear
from .roles import record_roles, set_role


class Classifier(LanguageModel):
    """Takes packed sequences. A document's target stands at its last token, and -100 elsewhere.

    It has no copy pointer and no untied `lm_head`, whatever `config` says.
    """

    def __init__(
        self, config: ModelConfig, vocab_size: int, classes: int, *, ops: Ops | None = None
    ) -> None:
        super().__init__(replace(config, pointer_reach=0), vocab_size, ops=ops)
        self.lm_head = None
        self.head = linear(config.width, classes)
        set_role(self.head.weight, "head")  # type: ignore[arg-type]
        record_roles(self.head)
        for module in (self.head, self.cross_entropy):
            vars(module)["fp8"] = False  # too small to gain from it
        self.label_smoothing = 0.0

    def document_means(self, tokens: Tensor, lasts: Tensor, resets: Tensor | None) -> Tensor:
        """`[B, T, width]`: a document's mean where `lasts` marks its last token, and else zeros."""
        return self._pooled(self.read(tokens, resets).hidden, lasts, resets)

    def _pooled(self, hidden: Tensor, lasts: Tensor, resets: Tensor | None) -> Tensor:
        """Giving every token a segment, empty for most, keeps the shapes static."""
        time = torch.arange(lasts.shape[1], device=lasts.device).expand_as(lasts)
        starts = torch.zeros_like(time) if resets is None else (time * resets).cummax(1).values
        return self.ops.segment_mean(hidden, starts, (time + 1 - starts) * lasts)

    def task_loss(self, hidden: Tensor, batch: Batch, reduction: str) -> Tensor:
        targets, resets = batch.targets, batch.resets
        means = self._pooled(hidden, targets != IGNORED, resets)
        smoothing = {"label_smoothing": self.label_smoothing} if self.label_smoothing else {}
        return self.cross_entropy(means, self.head.weight, targets, reduction, **smoothing)

    def loss_of_guessing(self) -> float:
        return math.log(self.head.out_features)

    def head_flops(self, seq_len: int, classes: int | None = None) -> float:
        return 0  # once a document


class _DenseHead(Classifier):
    """Its targets are `[B, T, outputs]`: a document's at its last token, and NaN at every other."""

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def count_targets(self, targets: Tensor) -> Tensor:
        return (~targets[..., 0].isnan()).sum()

    def task_loss(self, hidden: Tensor, batch: Batch, reduction: str) -> Tensor:
        targets, resets = batch.targets, batch.resets
        lasts = ~targets[..., 0].isnan()
        means = self._pooled(hidden, lasts, resets).to(self.head.weight.dtype)
        with torch.autocast(means.device.type, enabled=False):  # 16 bits would round a prediction
            losses = self.errors(self.head(means), targets.nan_to_num().to(means.dtype)).sum(-1)
        losses = losses * lasts
        if reduction == "none":
            return losses
        return losses.sum() / (lasts.sum() if reduction == "mean" else 1)


class MultiLabelClassifier(_DenseHead):
    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")

    def loss_of_guessing(self) -> float:
        return self.head.out_features * math.log(2)


class Regressor(_DenseHead):
    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square()

    def loss_of_guessing(self) -> float:
        return 1.0  # the targets are standardised
