"""A task's model with its precision: the loss of a batch, and the scores of held-out data."""

import functools
import itertools
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from ...models import LanguageModel
from ...models.boundaries import ids_and_resets
from ...models.fp8_scales import Fp8Scales
from ...models.generation import Decoder
from ...models.language_model import Losses
from ...models.precision import autocast
from ..base.errors import UserError
from ..base.formats import Record
from ..data.tokens.tokenizer import Tokenizer
from .mixing import MixedRows
from .task import IGNORED, Rows, Task

# The loop's own names under train/.
LOOP_METRICS = {"loss", "sampled_loss", "lr", "grad_norm", "fp8_overflows", "tokens", "epochs"}


def loss_name(is_sampled: bool) -> str:
    """A softmax over fewer classes gives a lower loss, so the two never share a name."""
    return "train/sampled_loss" if is_sampled else "train/loss"


class Objective(nn.Module):
    """With `marks_starts`, a batch marks where documents start, and `end_of_text` does not."""

    def __init__(
        self,
        task: Task,
        model: LanguageModel,
        end_of_text: int,
        dtype: torch.dtype,
        marks_starts: bool = False,
    ) -> None:
        super().__init__()
        self.task = task
        self.model = model
        self.end_of_text = end_of_text
        self.boundary = None if marks_starts else end_of_text
        self.dtype = dtype
        self.is_sharded = False  # then a pass needs every rank, and `forward` or `count`
        self.decoder = Decoder(model, self.boundary, dtype)
        self.fp8: Fp8Scales | None = None

    @classmethod
    def of(
        cls, task: Task, model: LanguageModel, tokenizer: Tokenizer, dtype: torch.dtype
    ) -> "Objective":
        return cls(task, model, tokenizer.end_of_text, dtype, tokenizer.marks_starts)

    @property
    def device(self) -> torch.device:
        return self.model.embedding.weight.device

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.dtype)

    def _terms(self, batch: Tensor, reduction: str, classes: Tensor | None = None) -> Losses:
        tokens, resets = ids_and_resets(batch[:, 0].contiguous(), self.boundary)
        targets = self.task.loss_targets(batch)
        with self.autocast():
            return self.model.losses(tokens, targets, resets, reduction, classes)

    def losses(self, batch: Tensor, reduction: str) -> Tensor:
        """Of the targets alone, with nothing that a layer adds."""
        return self._terms(batch, reduction).task

    def forward(
        self, micro_batch: Tensor, batch: Tensor, classes: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """What `micro_batch` adds to the loss of `batch`, and to each of its metrics.

        With `classes`, which hold every target of `batch`, the softmax is over those alone.
        """
        terms = self._terms(micro_batch, "sum", classes)
        if taken := LOOP_METRICS & terms.added.keys():
            raise UserError(f"add_loss: train/{min(taken)} is gatefuse's own: choose another name")
        share = len(micro_batch) / len(batch)
        losses = {
            loss_name(classes is not None): terms.task / (batch[:, 1] != IGNORED).sum().clamp(min=1)
        }
        losses |= {f"train/{name}": share * value for name, value in terms.added.items()}
        logs = {f"layers/{name}": share * value for name, value in terms.logged.items()}
        total = functools.reduce(torch.add, losses.values())
        return total, {name: value.detach() for name, value in (losses | logs).items()}

    def count(self, batch: np.ndarray) -> dict[Any, Any]:
        return self.task.count(self, torch.from_numpy(batch).to(self.device))

    def set_gradients(self, micro_batch: Tensor, classes: Tensor | None) -> None:
        """To those of the summed loss, with none of the hooks that reduce them over ranks."""
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        self.zero_grad()
        loss = self._terms(micro_batch, "sum", classes).task
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient

    @torch.no_grad()
    def validate(
        self, rows: Rows | MixedRows, size: int, rank: int = 0, world_size: int = 1
    ) -> Record:
        """Every rank calls this, scores its share, and gets the figures of the whole."""
        if isinstance(rows, MixedRows):
            split = (size, rank, world_size)
            return rows.combine(
                {name: self.validate(own, *split) for name, own in rows.sources.items()}
            )
        counts = Counter[Any]()
        was_training = self.model.training
        self.model.eval()
        with torch.compiler.set_stance("force_eager"):  # too few batches to repay compiling
            pace = rows.batches(size, 0, world_size) if self.is_sharded else []  # rank 0 has most
            for batch, spare in itertools.zip_longest(rows.batches(size, rank, world_size), pace):
                if batch is None:
                    self.count(spare)  # only so that the other ranks can gather their weights
                else:
                    counts.update(self.count(batch))
        self.model.train(was_training)
        if world_size > 1:
            shares = [counts] * world_size
            distributed.all_gather_object(shares, counts)
            counts = Counter()
            for share in shares:
                counts.update(share)
        return self.task.scores(counts, rows)
