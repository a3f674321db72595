"""A bench in the terminal, in `bench.md` and in `bench.html`."""

import itertools
from pathlib import Path

from ...base import atomic
from ...base.formats import Record
from ...base.ownership import claim
from ...reporting import plots
from ...reporting.page import present
from ...reporting.tables import Column, Table, tabulate

TOTAL = Column("seconds", "Total ms", "{:.3f}", 1e-3)
SHARE = Column("share_of_floor", "Share of floor", "{:.0%}")
COLUMNS = (
    Column("op", "Op"),
    Column("shape", "Shape"),
    Column("name", "Implementation"),
    Column("forward_seconds", "Forward ms", "{:.3f}", 1e-3),
    TOTAL,
    Column("floor_seconds", "Floor ms", "{:.3f}", 1e-3),
    SHARE,
    Column("memory_bytes", "MiB", unit=2**20),
    Column("error", "Error", "{:.0e}"),
)


def failed_rows(results: Record) -> list[Record]:
    """Of ours and of the user's plugins. A peer's failure is only shown."""
    own = [row for row in results["rows"] if row["name"] in ("fused", *results["plugins"])]
    return [row for row in own if row["status"] != "ok"]


def _table(results: Record) -> Table:
    rows, notes = [], []
    for row in results["rows"]:
        status = "interpreted" if row["status"] == "ok" else row["status"]
        rows.append(row | {"seconds": status} if row.get("seconds") is None else row)
        if "reason" in row:
            notes.append(f"{row['name']} on {row['op']}: {row['reason'][:200]}")
    if results["copy_bytes_per_second"]:
        copy, matmul = results["copy_bytes_per_second"], results["matmul_flops_per_second"]
        notes.append(
            f"A copy moved {copy / 1e12:.2f} TB/s, and large matmuls ran at {matmul / 1e12:.0f} "
            "TFLOP/s. Total is forward plus backward."
        )
    else:
        notes.append("Without a GPU the fused kernels are interpreted: checked, and not timed.")
    title = f"{results['precision']} on {results['device']}"
    return tabulate(title, rows, COLUMNS, list(dict.fromkeys(notes)))


def _answer(results: Record, fused: list[Record]) -> str:
    """The bench in a sentence. `fused` are those of our rows that were timed."""
    if failed := dict.fromkeys(f"{row['name']} {row['op']}" for row in failed_rows(results)):
        return f"These kernels are wrong, or failed to run: {', '.join(failed)}."
    if not fused:
        return "Our kernels give eager's results; without a GPU, the fused ones are not timed."
    ratios = [1 / row["share_of_floor"] for row in fused]
    return (
        f"Our kernels give eager's results, and on {results['device']} the fused ones take "
        f"{min(ratios):.2f} to {max(ratios):.2f} times their floor."
    )


def report(results: Record, folder: Path) -> None:
    timed = [row for row in results["rows"] if row["share_of_floor"]]
    fused = [row | {"name": _workload(row)} for row in timed if row["name"] == "fused"]
    figures = []
    if fused:
        figures.append(plots.bars("The floor, as a share of the fused time", fused, SHARE))
    for workload, group in itertools.groupby(timed, _workload):
        rows = list(group)
        floor = {"name": "floor", "seconds": rows[0]["floor_seconds"]}
        figures.append(plots.bars(workload, [floor, *rows], TOTAL))
    table = _table(results)
    atomic.write_text(claim(folder, "bench.md"), table.markdown())
    page, title = claim(folder, "bench.html"), "Kernels against their floors"
    present(page, title, _answer(results, fused), results["command"], [table], figures)


def _workload(row: Record) -> str:
    return f"{row['op']} {row['shape']}"
