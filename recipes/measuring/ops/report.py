"""The table and the plots of a bench."""

import itertools
from pathlib import Path

from ...base import atomic
from ...base.formats import Record
from ...base.ownership import claim
from ...reporting import plots
from ...reporting.page import Command, write_page, write_png
from ...reporting.tables import ABSENT, Table, number

HEADER = ["Op", "Shape", "Implementation", "Forward ms", "Total ms", "Floor ms", "Share of floor"]
HEADER += ["MiB", "Error"]
TIMES = ("forward_seconds", "seconds", "floor_seconds")


def bench_table(results: Record) -> Table:
    rows, notes = [], []
    for row in results["rows"]:
        cells = [row["op"], row["shape"], row["name"]]
        if row.get("seconds") is None:
            status = "interpreted" if row["status"] == "ok" else row["status"]
            cells += [ABSENT, status, ABSENT, ABSENT, ABSENT]
        else:
            cells += [number(row[key], "{:.3f}", 1e-3) for key in TIMES]
            cells += [number(row["share_of_floor"], "{:.0%}")]
            cells += [number(row["memory_bytes"], "{:,.0f}", 2**20)]
        rows.append([*cells, number(row.get("error"), "{:.0e}")])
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
    return Table(title, HEADER, rows, list(dict.fromkeys(notes)))


def failed_rows(results: Record) -> list[Record]:
    """Of ours and of the user's plugins. A peer's failure is only shown."""
    own = [row for row in results["rows"] if row["name"] in ("fused", *results["plugins"])]
    return [row for row in own if row["status"] in ("wrong", "failed", "missing")]


def answer(results: Record) -> str:
    """The bench in a sentence."""
    if failed := dict.fromkeys(f"{row['name']} {row['op']}" for row in failed_rows(results)):
        return f"These kernels are wrong, or failed to run: {', '.join(failed)}."
    fused = [row for row in results["rows"] if row["name"] == "fused" and row["share_of_floor"]]
    if not fused:
        return "Every kernel gives eager's results; without a GPU, the fused ones are not timed."
    ratios = [1 / row["share_of_floor"] for row in fused]
    return (
        f"Every kernel gives eager's results, and on {results['device']} the fused ones take "
        f"{min(ratios):.2f} to {max(ratios):.2f} times their floor."
    )


def write_report(results: Record, folder: Path) -> None:
    figures = []
    timed = [row for row in results["rows"] if row.get("share_of_floor")]
    for (op, shape), group in itertools.groupby(timed, lambda row: (row["op"], row["shape"])):
        rows = list(group)
        bars = [("floor", 1e3 * rows[0]["floor_seconds"])]
        bars += [(row["name"], 1e3 * row["seconds"]) for row in rows]
        labelled = [(name, ms, f"{ms:.3f}") for name, ms in bars]
        figures.append(plots.bars(f"{op} {shape}", "ms, forward and backward", labelled))
    if fused := [row for row in timed if row["name"] == "fused"]:
        shares = [
            (f"{r['op']} {r['shape']}", 100 * r["share_of_floor"], f"{r['share_of_floor']:.0%}")
            for r in fused
        ]
        overview = plots.bars("Fused kernels: the floor as a share of their time", "%", shares, 7.5)
        write_png(claim(folder, "share_of_floor.png"), overview)
        figures.insert(0, overview)
    table = bench_table(results)
    atomic.write_text(claim(folder, "bench.md"), table.markdown())
    title = "Kernels against their floors"
    write_page(
        claim(folder, "bench.html"),
        title,
        [answer(results), Command(results["command"]), *figures[:1], table, *figures[1:]],
    )
