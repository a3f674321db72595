"""Past ablations on one page: for each workload and GPU, the figures from commit to commit."""

from collections import defaultdict
from pathlib import Path

from ...base.errors import UserError
from ...base.formats import Record
from ...base.terminal import warn
from ...reporting import plots
from ...reporting.page import write_page
from ...reporting.scores import VAL_LOSS
from ...reporting.tables import Column, Table, tabulate
from .arms import CANDIDATE
from .publishing import METRICS, summary_metrics
from .report import SPEED, meaningful
from .results import finished_runs, read_results, revision

WHEN = (Column("commit", "Commit"), Column("created", "Run at"))
COLUMNS = (*WHEN, *SPEED, VAL_LOSS, Column("parity", "Parity"))


def past_results(folder: Path) -> list[Record]:
    """Oldest first. A file that cannot be read is skipped, with a warning."""
    found = []
    for path in sorted([*folder.rglob("results.json"), *folder.rglob("results-*.json")]):
        try:
            found.append(read_results(path))
        except UserError as error:
            warn(str(error))
    return sorted(found, key=lambda results: results["created"])


def _row(results: Record) -> Record:
    fused = meaningful(finished_runs(results).get(CANDIDATE, {}))
    parity = results["parity"]["reason"].partition(":")[0]
    return fused | {"commit": revision(results), "created": results["created"], "parity": parity}


def _charts(series: list[Record]) -> list[plots.Plot]:
    metrics = [summary_metrics(results) for results in series]
    commits = [revision(results) for results in series]
    charts = []
    for prefix, (_, title, names) in METRICS.items():
        curves: dict[str, plots.Curve] = {}
        for name in names:
            key = f"{prefix}/{name}"
            if known := [index for index, each in enumerate(metrics) if key in each]:
                curves[name] = known, [metrics[index][key] for index in known]
        if curves:
            charts.append(plots.lines(title, "", "", curves))
            axes = charts[-1].axes
            axes.set_xticks(range(len(series)), commits, rotation=30, ha="right", parse_math=False)
            axes.axhline(0, color=plots.PALE, lw=0.5)  # so that the scale includes it
    curves = {}
    first = max(len(series) - len(plots.OTHERS), 0)  # the latest, as many as there are colours
    for index in range(first, len(series)):
        if fused := finished_runs(series[index]).get(CANDIDATE):
            curves[f"{index + 1}. {commits[index]}"] = range(1, fused["steps"] + 1), fused["losses"]
    if curves:
        charts.append(plots.lines("Training loss of fused", "step", "nats", curves))
    return charts


def write_history(history: list[Record], path: Path) -> None:
    groups = defaultdict(list)
    for results in history:
        groups[f"{results['workload_key']} on {results['device']}"].append(results)
    parts: list[Table | plots.Plot] = []
    for title, series in groups.items():
        parts += [tabulate(title, [_row(results) for results in series], COLUMNS), *_charts(series)]
    write_page(path, "The fused kernels from commit to commit", parts)
