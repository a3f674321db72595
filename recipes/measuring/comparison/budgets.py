"""The budget at which a ranking holds, and what the runs' curves say of the other budgets."""

from collections.abc import Iterator

import numpy as np

from .groups import Group
from .ranking import Ranking, rank
from .runs import Run
from .scoring import Score

AXES = {"steps": "step", "tokens": "train/tokens", "seconds": "perf/steady_seconds"}


def shared_budgets(groups: list[Group]) -> dict[str, float]:
    """By unit, those that every run has had."""
    first, *others = (_budgets(run) for group in groups for run in group.runs)
    return {unit: n for unit, n in first.items() if n and all(o[unit] == n for o in others)}


def _budgets(run: Run) -> dict[str, float | None]:
    settings, steps = run.settings, run.summary["steps"]
    tokens = steps * settings["train.batch_size"] * settings["train.seq_len"]
    is_timed = settings["train.seconds"] or settings["train.hours"]
    return {
        "seconds": settings["train.seconds"],
        "hours": settings["train.hours"],
        "epochs": settings["train.epochs"],
        "steps": None if is_timed else steps,
        "tokens": None if is_timed else settings["train.tokens"] or tokens,
    }


def at_other_budgets(groups: list[Group], score: Score) -> Iterator[tuple[str, float, Ranking]]:
    """For each unit in which the runs differ: the most that all have reached, and their order."""
    runs = [run for group in groups for run in group.runs]
    left_out = set(shared_budgets(groups))
    if any(run.summary.get("execution") == "interpreter" for run in runs):
        left_out.add("seconds")
    for unit, axis in AXES.items():
        curves = {run.folder: _curve(run, axis, score) for run in runs}
        if unit in left_out or not all(x for x, _ in curves.values()):
            continue
        budget = min(x[-1] for x, _ in curves.values())
        if all(x[0] <= budget for x, _ in curves.values()):  # none is read before it begins
            read = {folder: float(np.interp(budget, x, y)) for folder, (x, y) in curves.items()}
            scores = {g.name: g.by_seed(lambda run: read[run.folder]) for g in groups}  # noqa: B023
            yield unit, budget, rank(scores, score.higher_is_better)


def _curve(run: Run, axis: str, score: Score) -> tuple[list[float], list[float]]:
    rows = [row for row in run.metrics if row.get(score.metric) is not None]
    return [row[axis] for row in rows], [row[score.metric] for row in rows]
