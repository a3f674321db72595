"""A progress bar on a terminal, and plain lines in a log file. Both show the time left."""

from datetime import timedelta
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
LINES = 20  # in a log file, besides those of validations
LONGEST_SILENCE = 600  # seconds, after which a log file gets the next row too
PACE_SECONDS = 3600  # the time left goes by the pace of so long, with validation and saving


class ProgressBar(Progress):
    def __init__(self, step: int, last_step: int) -> None:
        columns = (BarColumn(24), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
        hidden = not console.is_terminal
        super().__init__(
            *columns,
            console=console,
            disable=hidden,
            refresh_per_second=4,
            speed_estimate_period=PACE_SECONDS,
        )
        self.last_step = last_step
        self.printed = -1  # the last of the log file's lines
        self.printed_at = self.get_time()
        self.latest: dict[str, Any] = {}
        self.task = self.add_task("first step", total=last_step, completed=step)

    def end_at(self, last_step: int) -> None:
        self.last_step = last_step
        self.tasks[0].total = last_step  # `update` would forget the pace

    def show(self, step: int, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            self.latest |= dict.fromkeys(TRAINING_LOSSES) | row
        self.update(self.task, completed=step, description=_describe(self.latest) or None)
        if self.disable:
            for row in rows:
                self._print(row)

    def _print(self, row: dict[str, Any]) -> None:
        line, now = row["step"] * LINES // self.last_step, self.get_time()
        if line > self.printed or "val/loss" in row or now - self.printed_at >= LONGEST_SILENCE:
            self.printed, self.printed_at = line, now
            seconds = self.tasks[0].time_remaining
            left = f"  {timedelta(seconds=seconds)} left" if seconds else ""
            say(f"step {row['step']}/{self.last_step}  {_describe(row)}{left}")


def _describe(row: dict[str, Any]) -> str:
    known = [name for name in FORMS if row.get(name) is not None]
    return "  ".join(FORMS[name].format(row[name]) for name in known)
