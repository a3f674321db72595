"""Plot a logged metric of several runs, one curve for each folder.

    python benchmarks/curves.py loss.png --seconds runs/gated runs/transformer

A folder that holds several runs, as a sweep over seeds does, gives their mean and their range.
"""

import argparse
import sys
from pathlib import Path

from gatefuse.recipes.base.atomic import JsonLines
from gatefuse.recipes.measuring.comparison.charts import Logs, over_seeds

AXES = {  # the key of each, and its label
    "step": ("step", "step"),
    "share": ("share", "share of the run"),
    "seconds": ("perf/steady_seconds", "seconds of steady training"),
}


def logs_under(folder: Path, metric: str, axis: str) -> Logs:
    logs = []
    for file in sorted(folder.rglob("metrics.jsonl")):
        rows = [row for row in JsonLines(file) if metric in row]
        logs.append([row | {"share": row["step"] / rows[-1]["step"]} for row in rows])
    if not logs or not all(rows and axis in rows[0] for rows in logs):
        sys.exit(f"error: the runs under {folder} have not all logged {metric} and {axis}")
    return logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a PNG file")
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--metric", default="val/loss")
    parser.add_argument("--title", default="")
    parser.set_defaults(axis="step")
    for axis in ("share", "seconds"):
        parser.add_argument(
            f"--{axis}", dest="axis", action="store_const", const=axis, help=f"x: {AXES[axis][1]}"
        )
    given = parser.parse_args()
    axis, label = AXES[given.axis]
    logs = {each.name: logs_under(each, given.metric, axis) for each in given.folders}
    if len(logs) < len(given.folders):  # some have one name
        logs = {str(each): logs_under(each, given.metric, axis) for each in given.folders}
    over_seeds(given.title, label, logs, axis, given.metric).write_png(given.output)


if __name__ == "__main__":
    main()
