"""An ablation in the terminal, in `report.html` and in `throughput.png`."""

import itertools
from pathlib import Path

from ...base.formats import Record
from ...base.ownership import claim
from ...reporting import plots
from ...reporting.page import Parts, present
from ...reporting.scores import MFU, PEAK_MEMORY, STEPS, THROUGHPUT, VAL_LOSS
from ...reporting.tables import Column, Table, tabulate
from .arms import MAIN, REFERENCE, is_candidate
from .results import finished_runs, revision, unfinished_variants
from .speed import AGREEMENT

FILES = ("report.html", "throughput.png")
SPEEDUP = Column("speedup", "× eager", "{:.2f}×", resolved="speedup_resolved")
OVER_COMPILED = Column(
    "speedup_over_compiled", "× compiled", "{:.2f}×", resolved="speedup_over_compiled_resolved"
)
THOUSANDS = Column("tokens_per_second", "thousand tokens per second", "{:,.0f}k", 1e3)
SAVED_TIME = Column("seconds", "ms per step", "{:.2f}", 1e-3, resolved="resolved")
SAVED_MEMORY = Column("memory_bytes", "Peak GiB", "{:.2f}", 2**30)
SPEED = (THROUGHPUT, Column("spread", "Spread", "{:.1%}"), SPEEDUP, OVER_COMPILED, MFU, PEAK_MEMORY)
FIRST_STEP = Column("first_step_seconds", "First step s", "{:.1f}")
PARITY_COLUMNS = (
    Column("name", "Check"),
    Column("value", "Measured", "{:.1e}"),
    Column("eager", "Eager's own", "{:.1e}"),
    Column("limit", "Tolerance", "{:.1e}"),
    Column("batches", "Batches"),
)
GATE_COLUMNS = (
    Column("name", "Speedup"),
    Column("value", "Now", "{:.2f}×"),
    Column("baseline", "Before", "{:.2f}×"),
    Column("noise", "Noise", "{:.1%}"),
)


def meaningful(arm: Record) -> Record:
    """A variant's record, without the timings that say nothing."""
    if arm.get("execution") == "interpreter":
        return arm | {"tokens_per_second": None, "spread": None, "first_step_seconds": None}
    return arm if arm.get("cold_start") else arm | {"first_step_seconds": None}


def arms_table(results: Record) -> Table:
    train = results["workload"]["train"]
    asked = train["micro_batch_size"] or train["batch_size"]
    rows, notes = [dict(meaningful(arm)) for arm in results["arms"]], []
    for row in rows:
        if row["status"] != "ok":
            row["tokens_per_second"] = row["status"].replace("_", " ")
            notes.append(f"{row['name']}: {row['error']}")
        elif row["micro_batch_size"] != asked:
            notes.append(f"{row['name']} ran out of memory with micro-batches of {asked}.")
            row["name"] += f" (micro-batch {row['micro_batch_size']})"
    for repeat in results["repeats"]:
        verdict = "within" if repeat["agrees"] else "so these timings are unsteady: outside"
        notes.append(
            f"{repeat['name']} differs from its first run by {repeat['difference']:+z.1%}, "
            f"{verdict} {AGREEMENT:.0%}."
        )
    if any(row.get("execution") == "interpreter" for row in rows):
        notes.append("Without a GPU the fused kernels are interpreted, and so are not timed.")
    title = f"{results['workload_key']} on {results['device']}, at {revision(results)}"
    columns = (Column("name", "Variant"), *SPEED, FIRST_STEP, STEPS, VAL_LOSS)
    return tabulate(title, rows, columns, notes)


def _checks_table(title: str, verdict: Record, columns: tuple[Column, ...], *notes: str) -> Table:
    rows = [each | {"outcome": "ok" if each["passed"] else "FAILED"} for each in verdict["checks"]]
    return tabulate(title, rows, (*columns, Column("outcome", "")), notes)


def _tables(results: Record) -> list[Table]:
    tables = [arms_table(results)]
    if savings := results["per_op"]:
        columns = (Column("op", "Op"), SAVED_TIME, SAVED_MEMORY)
        note = "Each op is switched to eager alone, so the savings need not add up."
        tables.append(tabulate("What each kernel saves", savings, columns, [note]))
    parity = results["parity"]
    note = "Eager's own is eager's relative error against a higher precision."
    if parity["twin"]:
        note += f" For gaps in loss, it is the gap of the noise baseline, {parity['twin']}."
    outcome = f"Parity {parity['reason']}."
    tables.append(_checks_table("Parity", parity, PARITY_COLUMNS, note, outcome))
    if gate := results["gate"]:
        tables.append(_checks_table(f"Against {gate['baseline']}", gate, GATE_COLUMNS))
    return tables


def answer(results: Record) -> str:
    """The ablation in a sentence or three."""
    speedups = []
    for arm in results["arms"]:
        if is_candidate(arm["name"]) and arm["speedup"]:
            text = f"{arm['name']} is {_as_fast_as(arm, SPEEDUP, 'eager')}"
            if arm["speedup_over_compiled"]:
                text += f" and {_as_fast_as(arm, OVER_COMPILED, 'compiled eager')}"
            speedups.append(text)
    text = f"Parity {results['parity']['reason'].partition(';')[0]}."
    if unfinished := unfinished_variants(results):
        text = f"These variants did not finish: {', '.join(unfinished)}. {text}"
    if speedups:
        text += f" On {results['device']}, {'; '.join(speedups)}."
    else:
        text += " No speedup was measured."
    if results["gate"] and not results["gate"]["passed"]:
        fallen = [check["name"] for check in results["gate"]["checks"] if not check["passed"]]
        text += f" The speed gate failed: {', '.join(fallen)}."
    return text


def _as_fast_as(arm: Record, speedup: Column, reference: str) -> str:
    text = f"{arm[speedup.key]:.2f}× as fast as {reference}"
    return text if arm[speedup.resolved] else f"{text} (unresolved)"


def _loss_plots(results: Record) -> list[plots.Plot]:
    """Of the runs whose curves the verdict compares."""
    runs, noise = finished_runs(results), results["parity"]["twin"]
    candidates = [arm["name"] for arm in results["arms"] if is_candidate(arm["name"])]
    by_step: dict[str, plots.Curve] = {}
    by_time: dict[str, plots.Curve] = {}
    gaps: dict[str, plots.Curve] = {}
    clock = "seconds, compilation included"
    for name in (name for name in (REFERENCE, noise, *candidates) if name in runs):
        losses = runs[name]["losses"]
        steps = range(1, len(losses) + 1)
        by_step[name] = steps, losses
        by_time[name] = list(itertools.accumulate(runs[name]["step_seconds"])), losses
        if runs[name]["execution"] == "interpreter":
            clock = "seconds, with fused interpreted"
        if noise and name != REFERENCE and REFERENCE in runs:
            pairs = zip(losses, runs[REFERENCE]["losses"], strict=True)
            gaps[name] = steps, [own - eagers for own, eagers in pairs]
    charts = [
        ("Training loss by step", "step", by_step),
        ("Training loss by wall time", clock, by_time),
        ("Loss minus eager's", "step", gaps),
    ]
    unit = "nats"
    if results["workload"]["train"].get("sampled_classes"):
        unit = "nats, of a sampled softmax until the last steps"
    return [plots.lines(title, x, unit, curves) for title, x, curves in charts if curves]


def report(results: Record, folder: Path) -> None:
    figures = _loss_plots(results)
    timed = [a for a in results["arms"] if a.get("execution") == "gpu" and a["tokens_per_second"]]
    if timed:
        figures.append(plots.bars("Throughput", timed, THOUSANDS, SPEEDUP))
        figures.append(plots.bars("Peak memory", timed, PEAK_MEMORY))
        main = [arm for arm in timed if arm["name"] in MAIN] or timed
        headline = plots.bars(f"Training speed on {results['device']}", main, THOUSANDS, SPEEDUP)
        headline.write_png(claim(folder, "throughput.png"))
    if savings := [saving | {"name": saving["op"]} for saving in results["per_op"]]:
        figures.append(plots.bars("Time that each kernel saves", savings, SAVED_TIME))
        figures.append(plots.bars("Memory that each kernel saves", savings, SAVED_MEMORY))
    versions = ", ".join(f"{name} {each}" for name, each in results["versions"].items() if each)
    details: Parts = [*figures, f"{results['created']}; {versions}"]
    page, title = claim(folder, "report.html"), "Fused against eager"
    present(page, title, answer(results), results["command"], _tables(results), details)
