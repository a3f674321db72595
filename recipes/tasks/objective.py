"""A task's model with its precision: the loss of a batch, and the scores of held-out rows."""

import itertools
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from ...models import LanguageModel
from ...models.fp8 import Fp8Scales
from ...models.generation import Decoder
from ...models.language_model import has_plugins
from ...models.precision import autocast
from ..base.formats import Record
from .mixing import MixedRows
from .task import IGNORED, Rows, Task


class Objective(nn.Module):
    def __init__(
        self, task: Task, model: LanguageModel, end_of_text: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.task, self.model, self.end_of_text, self.dtype = task, model, end_of_text, dtype
        self.is_sharded = False  # then a pass needs every rank, and `forward` or `count`
        self.decoder = Decoder(model, end_of_text, dtype)
        self.fp8: Fp8Scales | None = None

    @property
    def device(self) -> torch.device:
        return self.model.embedding.weight.device

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.dtype)

    def losses(self, rows: Tensor, reduction: str) -> Tensor:
        tokens, targets = rows[:, 0].contiguous(), self.task.loss_targets(rows)
        with self.autocast():
            return self.model.loss(tokens, targets, tokens == self.end_of_text, reduction)

    def forward(self, micro_batch: Tensor, batch: Tensor) -> Tensor:
        """What `micro_batch` adds to the mean loss of `batch`, where all targets weigh alike."""
        return self.losses(micro_batch, "sum") / (batch[:, 1] != IGNORED).sum().clamp(min=1)

    def count(self, batch: np.ndarray) -> dict[Any, Any]:
        return self.task.count(self, torch.from_numpy(batch).to(self.device))

    def compile_kernels(self, rows: Tensor) -> None:
        # A plugin's code would run on values that nothing has computed.
        if has_plugins(self.model) or self.is_sharded:
            return
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        self.model.ops.compile_ahead(lambda: torch.autograd.grad(self.losses(rows, "sum"), weights))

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
        counts, was_training = Counter[Any](), self.model.training
        self.model.eval()
        with torch.compiler.set_stance("force_eager"):  # too few batches to repay compiling
            pace = rows.batches(size, 0, world_size) if self.is_sharded else []  # rank 0 has most
            for batch, spare in itertools.zip_longest(rows.batches(size, rank, world_size), pace):
                found = self.count(spare if batch is None else batch)
                counts.update({} if batch is None else found)
        self.model.train(was_training)
        if world_size > 1:
            shares, own, counts = [counts] * world_size, counts, Counter()
            distributed.all_gather_object(shares, own)
            for share in shares:
                counts.update(share)
        return self.task.scores(counts, rows)
