"""A comparison in the terminal, in `comparison.html` and in wandb."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from ...base.formats import Record
from ...base.ownership import claim
from ...base.terminal import say
from ...config.settings import WandbSettings
from ...reporting import plots
from ...reporting.page import Command, write_page
from ...reporting.tables import ABSENT, Table, number, show
from ...reporting.tracking import Tracker
from .groups import Run
from .ranking import UNITS

COLUMNS: dict[str, tuple[str, str, float]] = {  # by key: the heading, the format and the unit
    "val_bits_per_byte": ("Bits/byte", "{:.4f}", 1),
    "val_accuracy": ("Accuracy", "{:.2%}", 1),
    "val_micro_f1": ("Micro F1", "{:.4f}", 1),
    "val_rmse": ("RMSE", "{:.4g}", 1),
    "val_spearman": ("Spearman", "{:.4f}", 1),
    "steps": ("Steps", "{:,.0f}", 1),
    "steady_seconds": ("Seconds", "{:.1f}", 1),
    "tokens_per_second": ("Tokens/s", "{:,.0f}", 1),
    "parameters": ("Parameters", "{:,.0f}", 1),
    "peak_memory_bytes": ("Peak GiB", "{:.2f}", 2**30),
}


def _table(comparison: Record) -> Table:
    groups, rows = comparison["groups"], []
    shown = {key: column for key, column in COLUMNS.items() if any(g[key] for g in groups)}
    sources = sorted({name for group in groups for name in group["val_loss_by_source"]})
    for group in groups:
        behind = number(group["behind_best"], "{:+.4f}") + " unresolved" * (
            group["resolved"] is False
        )
        several = len(group["runs"]) > 1 and group["val_loss_range"]
        spread = "{:.4f} to {:.4f}".format(*several) if several else ABSENT
        cells = [number(group["rank"], "{:.0f}"), str(len(group["runs"]))]
        cells += [number(group["val_loss"], "{:.4f}"), spread, behind]
        cells += [number(group["val_loss_by_source"].get(name), "{:.4f}") for name in sources]
        rows.append([group["name"], *cells, *(number(group[k], *c[1:]) for k, c in shown.items())])
    header = [
        "Group",
        "Rank",
        "Runs",
        "Val loss",
        "Range",
        "Behind",
        *(f"Loss on {name}" for name in sources),
        *(c[0] for c in shown.values()),
    ]
    unit = UNITS.get(comparison["ranked_by"])
    notes = [f"Figures are means over a group's runs. Behind is in {unit}."] if unit else []
    return Table("Comparison", header, rows, notes)


def _curve(runs: list[Run], axis: str, metric: str) -> tuple[list[float], list[float]]:
    """The mean over `runs`. They may have taken different steps, so they meet by their share."""
    points, shares = [], None
    for run in runs:
        if rows := [row for row in run.metrics if row.get(metric) is not None]:
            own = np.array([row["step"] / rows[-1]["step"] for row in rows])
            shares = own if shares is None else shares
            x = [row[axis] for row in rows]
            points.append([np.interp(shares, own, each) for each in (x, [r[metric] for r in rows])])
    mean = np.mean(points, axis=0) if points else np.empty((2, 0))
    return mean[0].tolist(), mean[1].tolist()


def loss_plots(comparison: Record, groups: dict[str, list[Run]]) -> list[Axes]:
    key = comparison["ranked_by"] or "val_loss"
    metric = key.replace("val_", "val/")
    axes = {"tokens": "train/tokens", "seconds": "perf/steady_seconds"}
    return [
        plots.lines(
            f"Held-out loss against {name}",
            f"{name} of training",
            UNITS[key],
            {g["name"]: _curve(groups[g["name"]], axis, metric) for g in comparison["groups"]},
        )
        for name, axis in axes.items()
    ]


def report(
    comparison: Record, groups: dict[str, list[Run]], folder: Path, wandb: WandbSettings
) -> None:
    table, figures = _table(comparison), loss_plots(comparison, groups)
    keys = list(comparison["groups"][0]["settings"])
    rows = [[key, *(str(g["settings"][key]) for g in comparison["groups"])] for key in keys]
    settings = Table("Every setting that differs", ["Key", *(row[0] for row in table.rows)], rows)
    parts = [comparison["answer"], Command(comparison["command"]), table, *figures]
    write_page(claim(folder, "comparison.html"), "Comparison", parts + [settings] * bool(keys))
    show(table)
    say(f"\n{comparison['answer']}", "bold")
    say(f"comparison.json and comparison.html are in {folder}")
    with Tracker(wandb, folder, name=f"comparison {folder.name}", job_type="comparison") as tracker:
        tracker.log_table("comparison", table)
        losses = {f"val_loss/{group['name']}": group["val_loss"] for group in comparison["groups"]}
        tracker.summarise({"answer": comparison["answer"], **losses})
