"""A comparison in the terminal, in `comparison.html` and in wandb."""

from pathlib import Path

import numpy as np

from ...base.formats import Record
from ...base.ownership import claim
from ...config.settings import WandbSettings
from ...reporting import plots
from ...reporting.page import present
from ...reporting.scores import PEAK_MEMORY, SCORES, STEPS, THROUGHPUT, VAL_LOSS
from ...reporting.tables import Column, Table, tabulate
from ...reporting.tracking import Tracker
from .groups import Run
from .ranking import UNITS

RANKING = (Column("name", "Group"), Column("rank", "Rank"), Column("runs", "Runs"), VAL_LOSS)
GAP = (Column("range", "Range"), Column("behind_best", "Behind", "{:+.4f}", resolved="resolved"))
PACE = (STEPS, Column("steady_seconds", "Seconds", "{:.1f}"), THROUGHPUT)
SIZE = (Column("parameters", "Parameters"), PEAK_MEMORY)


def _table(comparison: Record) -> Table:
    rows = []
    sources: set[str] = set()
    for group in comparison["groups"]:
        losses = {f"Loss on {name}": loss for name, loss in group["val_loss_by_source"].items()}
        sources |= losses.keys()
        row = group | losses | {"runs": len(group["runs"])}
        if row["runs"] > 1 and group["val_loss_range"]:
            row["range"] = "{:.4f} to {:.4f}".format(*group["val_loss_range"])
        rows.append(row)
    by_source = [Column(heading, heading, "{:.4f}") for heading in sorted(sources)]
    unit = UNITS.get(comparison["ranked_by"])
    notes = [f"Figures are means over a group's runs. Behind is in {unit}."] if unit else []
    return tabulate("Comparison", rows, (*RANKING, *GAP, *by_source, *SCORES, *PACE, *SIZE), notes)


def _mean_curve(runs: list[Run], axis: str, metric: str) -> plots.Curve:
    """The runs may have taken different steps, so they are aligned by the share of their steps."""
    logs = [[row for row in run.metrics if row.get(metric) is not None] for run in runs]
    logs = [rows for rows in logs if rows]
    if not logs:
        return [], []
    shares = [[row["step"] / rows[-1]["step"] for row in rows] for rows in logs]

    def mean(key: str) -> list[float]:
        curves = [[row[key] for row in rows] for rows in logs]
        aligned = [np.interp(shares[0], x, y) for x, y in zip(shares, curves, strict=True)]
        return np.mean(aligned, axis=0).tolist()

    return mean(axis), mean(metric)


def report(
    comparison: Record, runs: dict[str, list[Run]], folder: Path, wandb: WandbSettings
) -> None:
    groups = {group["name"]: group for group in comparison["groups"]}
    score = comparison["ranked_by"] or "val_loss"
    details: list[plots.Plot | Table] = []
    for unit, axis in {"tokens": "train/tokens", "seconds": "perf/steady_seconds"}.items():
        metric = score.replace("val_", "val/")
        curves = {name: _mean_curve(runs[name], axis, metric) for name in groups}
        title = f"Validation loss against {unit}"
        details.append(plots.lines(title, f"{unit} of training", UNITS[score], curves))
    if keys := comparison["groups"][0]["settings"]:
        rows = [[key, *(str(group["settings"][key]) for group in groups.values())] for key in keys]
        details.append(Table("Every setting that differs", ["Key", *groups], rows))

    page, table = claim(folder, "comparison.html"), _table(comparison)
    present(page, "Comparison", comparison["answer"], comparison["command"], [table], details)
    with Tracker(wandb, folder, name=f"comparison {folder.name}", job_type="comparison") as tracker:
        tracker.log_table("comparison", table)
        losses = {f"val_loss/{name}": group["val_loss"] for name, group in groups.items()}
        tracker.summarise({"answer": comparison["answer"], **losses})
