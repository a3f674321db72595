"""What a model folder or a checkpoint says of the task that its model was trained for."""

from dataclasses import dataclass, field

from ..base.formats import Record

HEADS = ("classify", "multilabel", "regress")  # the tasks that read a text through a linear head
FINETUNING_TASKS = (*HEADS, "chat")


@dataclass(frozen=True)
class TaskSpec:
    name: str = "pretrain"
    labels: list[str] = field(default_factory=list)  # one for each output of a classifier
    pairs: bool = False  # whether it reads two texts
    scale: tuple[float, float] = (0.0, 1.0)  # regress: the mean and the deviation of its numbers

    @classmethod
    def from_stored(cls, stored: Record) -> "TaskSpec":
        if stored["task"] not in (cls.name, *FINETUNING_TASKS):
            raise ValueError(f"there is no task {stored['task']!r}")
        labels = [str(label) for label in stored["labels"]]
        mean, deviation = map(float, stored["scale"])
        return cls(stored["task"], labels, bool(stored["pairs"]), (mean, deviation))

    def to_stored(self) -> Record:
        scale = list(self.scale)
        return {"task": self.name, "labels": self.labels, "pairs": self.pairs, "scale": scale}

    @property
    def has_head(self) -> bool:
        return self.name in HEADS
