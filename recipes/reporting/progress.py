"""A progress bar on a terminal, and about twenty plain lines in a log file."""

from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ..base.terminal import console, say

FORMS = {
    "train/loss": "loss {:.4f}",
    "train/sampled_loss": "sampled loss {:.4f}",
    "val/loss": "val {:.4f}",
    "val/accuracy": "accuracy {:.1%}",
    "val/micro_f1": "F1 {:.3f}",
    "val/rmse": "RMSE {:.4g}",
    "perf/tokens_per_second": "{:,.0f} tokens/s",
}
TRAINING_LOSSES = ("train/loss", "train/sampled_loss")  # a row has one, which outdates the other
LINES = 20


class ProgressBar(Progress):
    def __init__(self, step: int, last_step: int) -> None:
        columns = (BarColumn(24), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
        hidden = not console.is_terminal
        super().__init__(*columns, console=console, disable=hidden, refresh_per_second=4)
        self.last_step = last_step
        self.printed = -1  # the last of the log file's lines
        self.latest: dict[str, Any] = {}
        self.task = self.add_task("first step", total=last_step, completed=step)

    def show(self, step: int, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            self.latest |= dict.fromkeys(TRAINING_LOSSES) | row
            line = row["step"] * LINES // self.last_step
            if self.disable and (line > self.printed or "val/loss" in row):
                self.printed = line
                say(f"step {row['step']}/{self.last_step}  {_describe(row)}")
        self.update(self.task, completed=step, description=_describe(self.latest) or None)


def _describe(row: dict[str, Any]) -> str:
    known = [name for name in FORMS if row.get(name) is not None]
    return "  ".join(FORMS[name].format(row[name]) for name in known)
