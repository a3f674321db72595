"""Plot a logged metric of several runs, one curve for each folder.

    python benchmarks/curves.py loss.png --seconds runs/gated runs/transformer

A folder that holds several runs, as a sweep over seeds does, gives their mean.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from gatefuse.recipes.reporting import plots

AXES = {"step": "step", "share": "share of the run", "seconds": "seconds of steady training"}


def mean_curve(folder: Path, metric: str, axis: str) -> tuple[list[float], list[float]]:
    rows = defaultdict(list)
    for file in folder.rglob("metrics.jsonl"):
        for row in map(json.loads, file.read_text(encoding="utf-8").splitlines()):
            if metric in row:
                rows[row["step"]].append(row)

    def means(key: str) -> list[float]:
        if not rows or any(key not in row for each in rows.values() for row in each):
            sys.exit(f"error: the runs under {folder} have not logged {key}")
        return [statistics.fmean(row[key] for row in rows[step]) for step in sorted(rows)]

    y = means(metric)
    x = means("perf/steady_seconds" if axis == "seconds" else "step")
    if axis == "share":
        x = [step / x[-1] for step in x]
    return x, y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a PNG file")
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--metric", default="val/loss")
    parser.add_argument("--title", default="")
    parser.set_defaults(axis="step")
    for axis in ("share", "seconds"):
        parser.add_argument(
            f"--{axis}", dest="axis", action="store_const", const=axis, help=f"x: {AXES[axis]}"
        )
    given = parser.parse_args()
    curves = {each.name: mean_curve(each, given.metric, given.axis) for each in given.folders}
    plots.lines(given.title, AXES[given.axis], given.metric, curves).write_png(given.output)


if __name__ == "__main__":
    main()
