"""Past ablations on one page: for each workload and card, the figures from commit to commit."""

from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes

from ...base.errors import UserError
from ...base.formats import Record
from ...base.terminal import warn
from ...reporting import plots
from ...reporting.page import write_page
from ...reporting.tables import Table, number
from .arms import CANDIDATE, OPS
from .publishing import summary_metrics
from .results import find_record, read_results
from .tables import revision

CHARTS = {  # the prefix of the metrics, their title and the names after the prefix
    "speedup": ("Speedup over eager", plots.FIXED),
    "tokens_per_second": ("Tokens a second", plots.FIXED),
    "peak_memory_gib": ("Peak GiB", plots.FIXED),
    "saved_ms": ("ms a step that each kernel saves", OPS),
}
COLUMNS = {
    "× eager": ("speedup", "{:.2f}×"),
    "× compiled": ("speedup_over_compiled", "{:.2f}×"),
    "Tokens/s": ("tokens_per_second", "{:,.0f}"),
    "Peak GiB": ("peak_memory_gib", "{:.1f}"),
}


def past_results(folder: Path) -> list[Record]:
    """Oldest first. A file that cannot be read is named, and passed over."""
    found = []
    for path in sorted([*folder.rglob("results.json"), *folder.rglob("results-*.json")]):
        try:
            results = read_results(path)
            _row(results)
            found.append(results)
        except UserError as error:
            warn(str(error))
        except (KeyError, TypeError):
            warn(f"{path} does not hold the results of an ablation")
    return sorted(found, key=lambda results: results["created"])


def _row(results: Record) -> list[str]:
    metrics, fused = summary_metrics(results), find_record(results, CANDIDATE) or {}
    return [
        revision(results),
        results["created"],
        *(number(metrics.get(f"{prefix}/{CANDIDATE}"), form) for prefix, form in COLUMNS.values()),
        number(fused.get("val_loss"), "{:.4f}"),
        results["parity"]["reason"].partition(":")[0],
    ]


def _charts(series: list[Record]) -> list[Axes]:
    metrics, charts = [summary_metrics(results) for results in series], []
    for prefix, (title, names) in CHARTS.items():
        lines = {}
        for name in names:
            key = f"{prefix}/{name}"
            if known := [index for index, each in enumerate(metrics) if key in each]:
                lines[name] = (known, [metrics[index][key] for index in known])
        if lines:
            charts.append(axes := plots.lines(title, "", "", lines))
            labels = [revision(results) for results in series]
            axes.set_xticks(range(len(series)), labels, rotation=30, ha="right", parse_math=False)
            axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    curves = {
        f"{index}. {revision(results)}": (range(1, len(fused["losses"]) + 1), fused["losses"])
        for index, results in enumerate(series, start=1)
        if (fused := find_record(results, CANDIDATE)) and index > len(series) - len(plots.OTHERS)
    }
    if curves:
        charts.append(plots.lines("Training loss of fused", "step", "nats", curves))
    return charts


def write_history(history: list[Record], path: Path) -> None:
    groups = defaultdict(list)
    for results in history:
        groups[f"{results['workload_key']} on {results['device']}"].append(results)
    parts: list[Table | Axes] = []
    for title, series in groups.items():
        header = ("Commit", "Run at", *COLUMNS, "Val loss", "Parity")
        parts += [Table(title, header, [_row(results) for results in series]), *_charts(series)]
    write_page(path, "The fused arm from commit to commit", parts)
