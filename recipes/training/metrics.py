"""Times the steps, turns them into rows of metrics, and stops on a loss that is not finite."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...models.flops import flops_per_token
from ..base.errors import UserError
from ..base.formats import Record
from ..tasks.objective import loss_name
from . import hardware
from .job import Job
from .sharding import whole
from .state import Figures, TrainState
from .timing import WARMUP_STEPS, Pace, Timestamp, after_warmup, mfu, throughput

COMPILING_STEPS = 3
LAG = 2  # steps that stay queued on the GPU while the host logs; one short step would not cover it
FAR_ABOVE = 1.5  # times the loss of guessing, or the first loss if that is higher
LAST_STEPS = 9  # whose median is the loss at which a run ends
CLOCKS = ("perf/train_seconds", "perf/steady_seconds")
SCORES = (
    "loss",
    "best_loss",
    "bits_per_byte",
    "accuracy",
    "macro_f1",
    "micro_f1",
    "rmse",
    "spearman",
)


@dataclass(frozen=True)
class Step:
    number: int
    is_sampled: bool  # whether its softmax was, and so its loss
    loss: float
    grad_norm: float
    lr: float
    seconds: float
    seconds_at_peak: float | None  # what its arithmetic takes at the devices' peak, if known
    fp8_overflows: int | None  # so far
    from_layers: dict[str, float]  # their added losses, and what they logged


class Pending(NamedTuple):
    """A step that the GPU may not have finished."""

    number: int
    names: list[str]
    values: Tensor  # on its way to the host
    lr: float
    start: Timestamp
    end: Timestamp

    def finished(self, seconds_at_peak: dict[bool, float]) -> Step:
        seconds = self.end.seconds_since(self.start)  # which waits, also for the values
        values = dict(zip(self.names, self.values.tolist(), strict=True))
        is_sampled = loss_name(is_sampled=True) in values
        loss, grad_norm = values.pop(loss_name(is_sampled)), values.pop("grad_norm")
        overflows = int(values.pop("fp8_overflows")) if "fp8_overflows" in values else None
        times = seconds, seconds_at_peak.get(is_sampled)
        return Step(self.number, is_sampled, loss, grad_norm, self.lr, *times, overflows, values)


def is_due(step: int, every: int, last: int) -> bool:
    return step > 0 and (step % every == 0 or step == last)


def _diverged(fact: str) -> UserError:
    return UserError(
        f"{fact}; earlier checkpoints are kept. Give a lower optimizer.lr and another run_dir"
    )


def _seconds_at_peak(state: TrainState) -> dict[bool, float]:
    """Of a step, by whether it is sampled. Empty if the device's peak is not known."""
    train = state.settings.train
    peak = hardware.peak_flops(hardware.device_name(state.fabric.device), state.settings.precision)
    if not peak:
        return {}
    tokens = state.job.step_tokens / state.fabric.world_size
    return {
        is_sampled: tokens * flops_per_token(state.model, train.seq_len, classes) / peak
        for is_sampled, classes in ((False, None), (True, train.sampled_classes))
    }


class Metrics:
    """A step lasts from the end of the one before, so loading and logging count. Pauses do not."""

    def __init__(self, state: TrainState, last_step: int, stored: Record) -> None:
        self.state = state
        self.device = state.fabric.device
        self.last_step = last_step
        self.previous: Timestamp | None = None
        self.pending: deque[Pending] = deque()
        self.steps: list[Step] = []  # of this process
        self.reported = 0  # how many of them a row has covered
        self.latest: Record = dict.fromkeys(CLOCKS, 0.0) | stored  # of every metric
        self.improved = False  # whether the last validation was the best
        self.seconds_at_peak = _seconds_at_peak(state)

    @property
    def job(self) -> Job:
        return self.state.job

    def start_clock(self) -> None:
        self.previous = self.previous or Timestamp(self.device)

    def pause_clock(self) -> None:
        self.previous = None

    def record(self, figures: Figures) -> None:
        values = figures.values.to("cpu", non_blocking=True, copy=True)
        end = Timestamp(self.device)
        start, number = self.previous or end, self.state.step
        lr = self.state.schedule.at(number)
        self.pending.append(Pending(number, figures.names, values, lr, start, end))
        self.previous = end

    def rows(self, through: int | None) -> list[Record]:
        """The rows that are due. Given a step, this waits for it and pauses the clock."""
        if through is not None:
            self.pause_clock()
        elif self._is_logged(self.state.step - LAG):
            through = self.state.step - LAG
        else:
            return []
        rows = []
        while self.pending and self.pending[0].number <= through:
            step = self.pending.popleft().finished(self.seconds_at_peak)
            self._add(step)
            if self._is_logged(step.number):
                rows.append(self._row(step))
        if through == self.state.step:  # the weights are about to be scored or saved
            norm = torch.nn.utils.get_total_norm(self.state.model.parameters())
            if not whole(norm).isfinite():
                raise _diverged(f"the weights after step {through} are not finite")
        return rows

    def require_no_divergence(self) -> None:
        """At the last step. A run that overfits has a high validation loss alone, and passes."""
        final, is_sampled = self._final_loss()
        guessing = self.state.model.loss_of_guessing()
        validates_badly = (self.latest.get("val/loss") or math.inf) > guessing
        if is_sampled:
            guessing = math.log(self.job.settings.train.sampled_classes)
        if final > FAR_ABOVE * max(guessing, self.latest.get("first_loss", 0)) and validates_badly:
            raise _diverged(
                f"the run has diverged: its loss ends at {final:.4g}, and guessing gives "
                f"{guessing:.4g}"
            )

    def _final_loss(self) -> tuple[float, bool]:
        """With whether it is of a sampled softmax."""
        if not self.steps:
            stored = self.latest["figures"]
            sampled = stored.get("train_sampled_loss")
            return (stored["train_loss"], False) if sampled is None else (sampled, True)
        is_sampled = self.steps[-1].is_sampled
        last = [step.loss for step in self.steps[-LAST_STEPS:] if step.is_sampled == is_sampled]
        return statistics.median(last), is_sampled

    def _is_logged(self, step: int) -> bool:
        train = self.job.settings.train
        return any(is_due(step, n, self.last_step) for n in (train.log_every, train.validate_every))

    def _add(self, step: Step) -> None:
        # Under fp16 an overflowing gradient is routine: the scaler skips that step.
        has_bad_gradient = not (math.isfinite(step.grad_norm) or self.state.scaler.is_enabled())
        if has_bad_gradient or not math.isfinite(step.loss):
            figures = f"loss {step.loss:.4g}, gradient norm {step.grad_norm:.4g}"
            raise _diverged(f"step {step.number} is not finite ({figures})")
        self.steps.append(step)
        self.latest.setdefault("first_loss", step.loss)
        self.latest["perf/train_seconds"] += step.seconds
        # The first steps compile and capture, so they count later, at the pace of the next one.
        late = min(COMPILING_STEPS, self.last_step - self.steps[0].number)
        if len(self.steps) > late:
            counted = late + 1 if len(self.steps) == late + 1 else 1
            self.latest["perf/steady_seconds"] += counted * step.seconds

    def _row(self, step: Step) -> Record:
        timed = self.steps[max(self.reported, WARMUP_STEPS) :]
        self.reported = len(self.steps)
        paces = [Pace(1, each.seconds, each.seconds_at_peak) for each in timed]
        row = {
            "step": step.number,
            loss_name(step.is_sampled): step.loss,
            "train/lr": step.lr,
            "train/grad_norm": step.grad_norm,
            "train/fp8_overflows": step.fp8_overflows,
            **step.from_layers,
            **self.spent_by(step.number),
            "perf/tokens_per_second": throughput(paces, self.job.step_tokens),
            "perf/mfu": mfu(paces),
            "perf/peak_memory_bytes": hardware.peak_memory(self.device),
        }
        return {name: value for name, value in row.items() if value is not None}

    def spent_by(self, step: int) -> Record:
        """The budget in each unit, for the last step that was reported."""
        return {
            "train/tokens": step * self.job.step_tokens,
            "train/epochs": self.job.batches.epochs(step),
            **{clock: self.latest[clock] for clock in CLOCKS},
        }

    def add_scores(self, scores: Record) -> Record:
        """Returns what a validation adds to its row. Only the summary holds a table of scores."""
        before = self.latest.get("val/best_loss")
        best = min(
            (each for each in (scores["val_loss"], before) if each is not None), default=None
        )
        self.improved = best != before
        named = {key.replace("val_", "val/"): value for key, value in scores.items()}
        if by_source := named.pop("val/loss_by_source", None):
            named |= {"by_source": by_source} | {f"val/loss/{n}": v for n, v in by_source.items()}
        self.latest |= named | {"val/best_loss": best}
        if not self.steps:  # the run ends at the step of its checkpoint
            self.latest["figures"] = self.latest["figures"] | self._scores()
        return {key: self.latest[key] for key in (*named, "val/best_loss") if "/" in key}

    def figures(self) -> Record:
        """The measured part of the summary. A process that took no step repeats the stored one."""
        if not self.steps:
            return self.latest["figures"]
        last, paces = self.steps[-1], list(self._paces().values())
        return {
            "steps": last.number,
            "train_loss": None if last.is_sampled else last.loss,
            "train_sampled_loss": last.loss if last.is_sampled else None,
            **self._scores(),
            "fp8_overflows": last.fp8_overflows,
            "tokens_per_second": throughput(paces, self.job.step_tokens),
            "mfu": mfu(paces),
            "peak_memory_bytes": hardware.peak_memory(self.device),
            "first_step_seconds": self.steps[0].seconds,
            "steady_seconds": self.latest["perf/steady_seconds"],
        }

    def _scores(self) -> Record:
        return {
            **{f"val_{name}": self.latest.get(f"val/{name}") for name in SCORES},
            "val_loss_by_source": self.latest.get("by_source"),
            "confusion": self.latest.get("confusion"),
        }

    def _paces(self) -> dict[str, Pace]:
        """Of each kind of step in the whole run. A kind's time is this process's, if it has one."""
        paces = {kind: Pace(*stored) for kind, stored in self.latest.get("paces", {}).items()}
        timed = after_warmup(self.steps)
        for kind, is_sampled in (("full", False), ("sampled", True)):
            pace = paces.get(kind, Pace(0, None, None))
            steps = pace.steps + sum(step.is_sampled == is_sampled for step in self.steps)
            if seconds := [step.seconds for step in timed if step.is_sampled == is_sampled]:
                at_peak = self.seconds_at_peak.get(is_sampled)
                paces[kind] = Pace(steps, statistics.median(seconds), at_peak)
            else:
                paces[kind] = pace._replace(steps=steps)
        return paces

    def state_dict(self) -> Record:
        paces = {kind: list(pace) for kind, pace in self._paces().items()}
        return self.latest | {"figures": self.figures(), "paces": paces}
