"""Plot a logged metric of several runs, one curve for each folder.

    python benchmarks/curves.py loss.png --title 'Muon and AdamW' runs/muon runs/adamw

A folder that holds several runs, as a sweep over seeds does, gives their mean.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from gatefuse.recipes.reporting import plots
from gatefuse.recipes.reporting.page import write_png


def mean_curve(folder: Path, metric: str, as_share: bool) -> tuple[list[float], list[float]]:
    values = defaultdict(list)
    for file in folder.rglob("metrics.jsonl"):
        for row in map(json.loads, file.read_text(encoding="utf-8").splitlines()):
            if metric in row:
                values[row["step"]].append(row[metric])
    if not values:
        sys.exit(f"error: no run under {folder} has logged {metric}")
    steps = sorted(values)
    unit = steps[-1] if as_share else 1
    return [step / unit for step in steps], [statistics.fmean(values[step]) for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a PNG file")
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--metric", default="val/loss")
    parser.add_argument("--title", default="")
    parser.add_argument("--share", action="store_true", help="stretch all runs to one length")
    given = parser.parse_args()
    curves = {each.name: mean_curve(each, given.metric, given.share) for each in given.folders}
    x_label = "share of the run" if given.share else "step"
    write_png(given.output, plots.lines(given.title, x_label, given.metric, curves))


if __name__ == "__main__":
    main()
