"""Any number of labels a text: a yes or a no for each, scored by F1.

A target is a bit for each label, packed into as many planes of the batch as that takes.
"""

from __future__ import annotations

import json
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import models
from ..base.errors import UserError
from ..base.formats import Record
from ..config.task import TaskSpec
from ..data.mixture import Data
from ..data.tokens.token_files import Split
from .labelled import Labelled, training_splits
from .packing import PackedRows
from .task import IGNORED

if TYPE_CHECKING:
    from torch import Tensor

    from ...kernels import Ops
    from .objective import Objective

BITS = 63  # of a plane, which leaves its sign to mark what is ignored
MAX_LABELS = 4096  # static shapes give every token of a batch a logit for each


class MultiLabel(Labelled):
    name, outputs, main_score = "multilabel", ("labels", "embeddings"), "val_micro_f1"

    @classmethod
    def of(cls, data: Data, pairs: bool) -> MultiLabel:
        labels = sorted(cls().class_counts(training_splits(data)))
        if not 0 < len(labels) <= MAX_LABELS:
            raise UserError(
                f"{data.name} has {len(labels):,} labels to train on, and multilabel takes 1 to "
                f"{MAX_LABELS:,}: check data.label_column and data.label_separator"
            )
        return cls(TaskSpec(cls.name, labels, pairs))

    def classes_of(self, label: str) -> list[str]:
        return json.loads(label)

    def targets(self, split: Split) -> np.ndarray:
        """Labels that training lacks get the bits after its own."""
        number = {label: index for index, label in enumerate(self.labels + self.unseen(split))}
        planes = np.zeros((len(split.label_names), -(-len(number) // BITS)), np.int64)
        for row, label in zip(planes, split.label_names, strict=True):
            for plane, bit in (divmod(number[name], BITS) for name in self.classes_of(label)):
                row[plane] |= 1 << bit
        return planes

    def loss_targets(self, rows: Tensor) -> Tensor:
        flags = _flags(rows[:, 1:].mT)[..., : len(self.labels)]
        return flags.float().masked_fill(rows[:, 1, :, None] == IGNORED, float("nan"))

    def model(self, config: models.ModelConfig, vocab_size: int, ops: Ops) -> models.Classifier:
        from ...models.classifier import MultiLabelClassifier

        return MultiLabelClassifier(config, vocab_size, len(self.labels), ops=ops)

    def count(self, objective: Objective, batch: Tensor) -> dict[Any, Any]:
        """A label that the model lacks is always missed, and has no loss."""
        from torch.nn.functional import binary_cross_entropy_with_logits

        logits, planes = self.read(objective, batch)
        wanted = _flags(planes)
        known = wanted[:, : len(self.labels)].float()
        nats = binary_cross_entropy_with_logits(logits, known, reduction="sum")
        true, predicted = (
            [tuple(np.flatnonzero(row).tolist()) for row in flags.cpu().numpy()]
            for flags in (wanted, logits > 0)
        )
        return {"nats": float(nats)} | Counter(zip(true, predicted, strict=True))

    def scores(self, counts: Counter[Any], rows: PackedRows) -> Record:
        import torch
        from torchmetrics.functional.classification import multilabel_f1_score

        nats, pairs = counts.pop("nats"), list(counts.elements())
        occurring = sorted({label for pair in pairs for labels in pair for label in labels})
        true, predicted = (
            torch.from_numpy(np.array([np.isin(occurring, labels) for labels in side])).int()
            for side in zip(*pairs, strict=True)
        )

        def f1(average: Any) -> float | None:
            options: Record = {"average": average, "validate_args": False}  # it wants two labels
            size = len(occurring)
            return float(multilabel_f1_score(predicted, true, size, **options)) if size else None

        return {
            "val_loss": nats / len(pairs),
            "val_micro_f1": f1("micro"),
            "val_macro_f1": f1("macro"),
        }

    def predictions(self, outputs: Tensor) -> list[Record]:
        chances = [dict(zip(self.labels, row, strict=True)) for row in outputs.sigmoid().tolist()]
        return [{"labels": [k for k in p if p[k] > 0.5], "probabilities": p} for p in chances]


def _flags(planes: Tensor) -> Tensor:
    """From `[..., planes]` to `[..., planes × BITS]`."""
    import torch

    masks = 1 << torch.arange(BITS, device=planes.device)
    return (planes[..., None] & masks).flatten(-2) != 0
