"""The weights of the best validation so far, for `train.final_model=best`."""

import math

from torch import Tensor

from ...models import LanguageModel
from ...models.states import map_tensors
from ..base.formats import Record
from ..tasks.task import Task
from .sharding import gathered, load_gathered


def _copy_on_host(weight: Tensor) -> Tensor:
    return weight if weight.is_meta else weight.to("cpu", copy=True)


class BestModel:
    """Checkpoints hold it, so a resumed run ends with the model of an unbroken one."""

    def __init__(self, task: Task, model: LanguageModel, wanted: bool) -> None:
        self.task = task
        self.model = model
        self.wanted = wanted
        self.kept: Record | None = None

    def consider(self, step: int, scores: Record) -> None:
        is_best = not self.kept or self._merit(scores) >= self._merit(self.kept["scores"])
        if self.wanted and is_best:
            weights = map_tensors(_copy_on_host, gathered(self.model.state_dict()))
            self.kept = {"step": step, "scores": scores, "weights": weights}

    def _merit(self, scores: Record) -> tuple[float, float]:
        """The task's main score if it has one, and then the loss."""
        loss = scores["val_loss"]
        is_known = loss is not None and math.isfinite(loss)
        return scores.get(self.task.main_score) or 0, -loss if is_known else -math.inf

    def restore(self) -> Record:
        """Puts the weights back in the model, and returns what the summary then says of it."""
        if not (self.wanted and self.kept):
            return {}
        load_gathered(self.model, self.kept["weights"])
        return self.kept["scores"] | {"best_step": self.kept["step"]}
