"""An ablation in the terminal, in `report.html` and in `throughput.png`."""

import itertools
from pathlib import Path

from matplotlib.axes import Axes

from ...base.formats import Record
from ...base.ownership import claim
from ...base.terminal import say
from ...reporting import plots
from ...reporting.page import Command, write_page, write_png
from ...reporting.tables import show
from .arms import REFERENCE, is_candidate
from .results import find_record
from .tables import GIB, ablation_tables, answer, saving_text, speedup_text


def _loss_plots(results: Record) -> list[Axes]:
    names = (
        REFERENCE,
        results["parity"]["twin"],
        *(a["name"] for a in results["arms"] if is_candidate(a["name"])),
    )
    runs = {name: run for name in names if (run := find_record(results, name))}
    if not runs:
        return []
    steps = {name: range(1, len(run["losses"]) + 1) for name, run in runs.items()}
    by_step = {name: (steps[name], run["losses"]) for name, run in runs.items()}
    by_time = {
        name: (list(itertools.accumulate(run["step_seconds"])), run["losses"])
        for name, run in runs.items()
    }
    interpreted = any(run["execution"] == "interpreter" for run in runs.values())
    clock = "seconds, with fused interpreted" if interpreted else "seconds, compilation included"
    found = [
        plots.lines("Training loss by step", "step", "nats", by_step),
        plots.lines("Training loss by wall time", clock, "nats", by_time),
    ]
    if results["parity"]["twin"] and REFERENCE in runs and len(runs) > 1:
        eager = runs.pop(REFERENCE)["losses"]
        gaps = {
            name: (steps[name], [a - b for a, b in zip(run["losses"], eager, strict=True)])
            for name, run in runs.items()
        }
        found.append(plots.lines("Loss minus eager's", "step", "nats", gaps))
    return found


def _throughput(title: str, arms: list[Record]) -> Axes:
    rows = []
    for arm in arms:
        thousands = arm["tokens_per_second"] / 1e3
        speedup = f"  ({speedup_text(arm, 'speedup')})" if arm["speedup"] else ""
        rows.append((arm["name"], thousands, f"{thousands:,.0f}k{speedup}"))
    return plots.bars(title, "thousand tokens a second", rows)


def _saving_plots(savings: list[Record]) -> list[Axes]:
    times = [(s["op"], 1e3 * s["seconds"], saving_text(s)) for s in savings]
    sizes = [(s["op"], s["memory_bytes"] / GIB) for s in savings if s["memory_bytes"] is not None]
    found = [plots.bars("Time that each kernel saves", "ms a step", times)] if times else []
    if sizes:
        rows = [(op, size, f"{size:.1f}") for op, size in sizes]
        found.append(plots.bars("Memory that each kernel saves", "GiB at the peak", rows))
    return found


def report(results: Record, folder: Path) -> None:
    figures, tables = _loss_plots(results), ablation_tables(results)
    timed = [a for a in results["arms"] if a.get("execution") == "gpu" and a["tokens_per_second"]]
    if timed:
        sizes = [(arm["name"], arm["peak_memory_bytes"] / GIB) for arm in timed]
        memory = plots.bars("Peak memory", "GiB", [(n, size, f"{size:.1f}") for n, size in sizes])
        figures += [_throughput("Throughput", timed), memory, *_saving_plots(results["per_op"])]
        main = [arm for arm in timed if arm["name"] in plots.FIXED] or timed
        title = f"Training speed on {results['device']}"
        write_png(claim(folder, "throughput.png"), _throughput(title, main))
    versions = ", ".join(f"{name} {each}" for name, each in results["versions"].items() if each)
    made = f"{results['created']}; {versions}"
    opening = [answer(results), Command(results["command"])]
    write_page(
        claim(folder, "report.html"), "Fused against eager", [*opening, *tables, *figures, made]
    )
    for table in tables:
        show(table)
    say(f"\n{answer(results)}", "bold")
    say(f"The results and report.html are in {folder}")
