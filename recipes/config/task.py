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
        labels = list(map(str, stored["labels"]))
        name = stored.get("task") or ("classify" if labels else cls.name)
        if name not in (cls.name, *FINETUNING_TASKS):
            raise ValueError(f"there is no task {name!r}")
        mean, deviation = map(float, stored.get("scale") or cls.scale)
        return cls(name, labels, bool(stored.get("pairs")), (mean, deviation))

    def later_keys(self) -> Record:
        """What must be stored beside `labels`, which was all that release 1 needed."""
        keys: Record = {"pairs": True} if self.pairs else {}
        if self.name not in ("pretrain", "classify"):
            keys["task"] = self.name
        if self.name == "regress":
            keys["scale"] = list(self.scale)
        return keys

    @property
    def has_head(self) -> bool:
        return self.name in HEADS
