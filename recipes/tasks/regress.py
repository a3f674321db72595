"""Regression: a number a text, scored by RMSE and by Spearman's rank correlation.

The head learns the numbers less their mean and over their deviation, so their scale does not
matter. A target is the bits of that as an fp32.
"""

from __future__ import annotations

import math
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


class Regress(Labelled):
    name, outputs = "regress", ("values", "embeddings")

    @classmethod
    def of(cls, data: Data, pairs: bool) -> Regress:
        values = np.concatenate([_values(split)[split.labels] for split in training_splits(data)])
        if values.min() == values.max():
            raise UserError(
                f"{data.name} has only the number {values[0]:g} to train on: "
                "check data.label_column"
            )
        return cls(TaskSpec(cls.name, [], pairs, (float(values.mean()), float(values.std()))))

    def targets(self, split: Split) -> np.ndarray:
        mean, deviation = self.spec.scale
        return ((_values(split) - mean) / deviation).astype(np.float32).view(np.uint32)[:, None]

    def loss_targets(self, rows: Tensor) -> Tensor:
        planes = rows[:, 1, :, None]
        return _floats(planes).masked_fill(planes == IGNORED, math.nan)

    def model(self, config: models.ModelConfig, vocab_size: int, ops: Ops) -> models.Classifier:
        from ...models.classifier import Regressor

        return Regressor(config, vocab_size, 1, ops=ops)

    def count(self, objective: Objective, batch: Tensor) -> dict[Any, Any]:
        outputs, planes = self.read(objective, batch)
        return Counter(zip(_floats(planes)[:, 0].tolist(), outputs[:, 0].tolist(), strict=True))

    def scores(self, counts: Counter[Any], rows: PackedRows) -> Record:
        import torch
        from torchmetrics.functional.regression import spearman_corrcoef

        true, predicted = torch.tensor(list(counts.elements()), dtype=torch.float64).T
        loss, varies = float((predicted - true).square().mean()), true.min() < true.max()
        return {
            "val_loss": loss,
            "val_rmse": math.sqrt(loss) * self.spec.scale[1],
            "val_spearman": float(spearman_corrcoef(predicted, true)) if varies else None,
        }

    def predictions(self, outputs: Tensor) -> list[Record]:
        mean, deviation = self.spec.scale
        return [{"value": mean + deviation * output} for (output,) in outputs.tolist()]


def _values(split: Split) -> np.ndarray:
    return np.array(split.label_names, np.float64)


def _floats(planes: Tensor) -> Tensor:
    import torch

    return planes.int().view(torch.float32)
