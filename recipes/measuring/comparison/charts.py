"""A comparison's plots: means as lines, and the range of the seeds as bands."""

import statistics
from collections.abc import Mapping

import numpy as np

from ...base.formats import Record
from ...reporting import plots
from .budgets import AXES
from .groups import Group
from .scoring import Score
from .sweeps import Sweep, sweeps_of

Logs = list[list[Record]]  # the rows of metrics of several runs


def over_seeds(
    title: str, label: str, logs: Mapping[str, Logs], axis: str, metric: str
) -> plots.Plot:
    """Runs may have taken different steps, so they are aligned by the share of their steps."""
    curves, bands = {}, {}
    for name, own in logs.items():
        logged = [[row for row in log if row.get(metric) is not None] for log in own]
        if logged := [rows for rows in logged if rows]:
            x, y = _aligned(logged, axis), _aligned(logged, metric)
            curves[name] = x.mean(0).tolist(), y.mean(0).tolist()
            bands[name] = y.min(0).tolist(), y.max(0).tolist()
    return plots.lines(title, label, metric, curves, bands)


def _aligned(logs: Logs, key: str) -> np.ndarray:
    """`[runs, points]`, at the points of the run whose first is the latest."""
    shares = [[row["step"] / rows[-1]["step"] for row in rows] for rows in logs]
    pairs = zip(shares, logs, strict=True)
    return np.array([np.interp(max(shares), x, [row[key] for row in rows]) for x, rows in pairs])


def training_plots(groups: list[Group], score: Score) -> list[plots.Plot]:
    logs = {group.name: [run.metrics for run in group.runs] for group in groups}
    heading = score.column.heading
    return [
        over_seeds(
            f"{heading} against {unit}", f"{unit} of training", logs, AXES[unit], score.metric
        )
        for unit in ("tokens", "seconds")
    ]


def sweep_plots(groups: list[Group], score: Score) -> list[plots.Plot]:
    return [_sweep_plot(key, lines, score) for key, lines in sweeps_of(groups).items()]


def _sweep_plot(key: str, lines: dict[str, Sweep], score: Score) -> plots.Plot:
    curves, bands = {}, {}
    for rest, line in lines.items():
        name = rest or "mean over seeds"
        scores = [group.figures(score.key) for group in line.values()]
        curves[name] = list(line), [statistics.fmean(own) for own in scores]
        bands[name] = [min(own) for own in scores], [max(own) for own in scores]
    plot = plots.lines(f"{score.column.heading} against {key}", key, score.metric, curves, bands)
    values = sorted({value for line in lines.values() for value in line})
    if values[0] > 0 and values[-1] >= 4 * values[0]:
        plot.axes.set_xscale("log")
        plot.axes.minorticks_off()
    plot.axes.set_xticks(values, [f"{value:g}" for value in values])
    return plot
