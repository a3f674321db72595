"""Which groups were scored on the same targets, and the score by which they are ranked."""

from dataclasses import dataclass

from ...base.formats import Record
from ...reporting.scores import SCORES, VAL_LOSS
from ...reporting.tables import Column
from .groups import Group
from .runs import Run

LONG_TOKEN = 128  # bytes


@dataclass(frozen=True)
class Score:
    key: str  # in the summary
    unit: str
    higher_is_better: bool = False

    @property
    def metric(self) -> str:
        return self.key.replace("val_", "val/")

    @property
    def column(self) -> Column:
        return next(column for column in (VAL_LOSS, *SCORES) if column.key == self.key)

    def text(self, value: float) -> str:
        return self.column.form.format(value)


LOSS = Score("val_loss", "nats")
BITS_PER_BYTE = Score("val_bits_per_byte", "bits per byte")
# The loss of a task with a head depends on its training labels, such as their scale.
OF_HEADS = {
    "classify": Score("val_accuracy", "in accuracy", higher_is_better=True),
    "multilabel": Score("val_micro_f1", "in micro F1", higher_is_better=True),
    "regress": Score("val_rmse", "in RMSE"),
}


def comparable(groups: list[Group]) -> tuple[list[Group], Score]:
    """The most groups that have a score on the same targets, if they are at least two."""
    scored = [
        group for group in groups if group.figures(OF_HEADS.get(group.runs[0].task, LOSS).key)
    ]

    def like(anchor: Group) -> list[Group]:
        return [group for group in scored if _same_targets(anchor.runs[0], group.runs[0])]

    anchor = max(scored, key=lambda group: len(like(group)), default=None)
    if anchor is None or len(like(anchor)) < 2:
        return [], LOSS
    found, run = like(anchor), anchor.runs[0]
    if run.task in OF_HEADS:
        return found, OF_HEADS[run.task]
    has_one_tokenizer = all(_same_tokenizer(run, group.runs[0]) for group in found)
    return found, LOSS if has_one_tokenizer else BITS_PER_BYTE


def _same_targets(one: Run, other: Run) -> bool:
    if one.task != other.task:
        return False
    own, theirs = _validation(one), _validation(other)
    if not (own and theirs):
        return _inputs_of_validation(one) == _inputs_of_validation(other)
    if own["text"] != theirs["text"]:
        return False
    same_part = own["size"] == theirs["size"]
    if one.task == "pretrain":
        # One cap in bytes ends within a token of one place, unless `data.max_tokens` cut sooner.
        same_cap = _byte_cap(one) is not None and _byte_cap(one) == _byte_cap(other)
        return same_part or (same_cap and abs(own["size"] - theirs["size"]) <= LONG_TOKEN)
    if one.task in OF_HEADS:
        return same_part
    # A chat is scored per token, on what `train.seq_len` leaves of its answers.
    if "targets" in own and "targets" in theirs:
        same_answers = own["targets"] == theirs["targets"]
    else:
        same_answers = one.settings["train.seq_len"] == other.settings["train.seq_len"]
    return same_part and same_answers and _same_tokenizer(one, other)


def _validation(run: Run) -> Record:
    """Empty if the summary does not say what was scored."""
    validation = run.summary.get("validation") or {}
    return validation if validation.get("text") else {}


def _inputs_of_validation(run: Run) -> list[object]:
    """The tokens, and the settings that choose the targets among them."""
    settings = run.settings
    cap = settings["train.validation_tokens"]
    inputs = [run.summary["data_fingerprint"], cap]
    if run.task == "pretrain":
        a_token_is_a_byte = settings["tokenizer.kind"] == "bytes" and not settings["checkpoint"]
        inputs.append(None if a_token_is_a_byte else _byte_cap(run))
        inputs.append(cap and settings["train.validation_part"])
    elif cap or run.task not in OF_HEADS:
        inputs.append(settings["train.seq_len"])
    return inputs


def _byte_cap(run: Run) -> int | None:
    counts_bytes = run.settings["train.validation_unit"] == "bytes"
    return run.settings["train.validation_tokens"] if counts_bytes else None


def _same_tokenizer(one: Run, other: Run) -> bool:
    if _validation(one) and _validation(other):
        return _validation(one)["tokenizer"] == _validation(other)["tokenizer"]
    return one.summary["data_fingerprint"] == other.summary["data_fingerprint"]
