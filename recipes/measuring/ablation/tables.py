"""The tables of an ablation."""

from ...base.formats import Record
from ...reporting.tables import ABSENT, Table, number
from .arms import is_candidate
from .speed import AGREEMENT

GIB = 2**30


def revision(results: Record) -> str:
    """The commit, flagged if dirty; after an install, which has none, a hash of the code."""
    if results["commit"] is None:
        return f"source {results['source_digest'][:7]}"
    return results["commit"][:7] + ("-dirty" if results["dirty"] else "")


def speedup_text(arm: Record, key: str) -> str:
    text = number(arm.get(key), "{:.2f}×")
    return f"{text} unresolved" if arm.get(f"{key}_resolved") is False else text


def _as_fast_as(arm: Record, key: str, baseline: str) -> str:
    doubt = " (unresolved)" * (arm.get(f"{key}_resolved") is False)
    return f"{number(arm[key], '{:.2f}×')} as fast as {baseline}{doubt}"


def arms_table(results: Record) -> Table:
    header = ["Arm", "Tokens/s", "Spread", "× eager", "× compiled", "MFU", "Peak GiB"]
    header += ["First step s", "Steps", "Val loss"]
    train = results["workload"]["train"]
    asked = train["micro_batch_size"] or train["batch_size"]
    rows, notes = [], []
    for arm in results["arms"]:
        if arm["status"] != "ok":
            rows.append([arm["name"], arm["status"].replace("_", " "), *[ABSENT] * 8])
            notes.append(f"{arm['name']}: {arm['error']}")
            continue
        timed = arm["execution"] != "interpreter"
        cold, smaller = timed and arm["cold_start"], arm["micro_batch_size"] != asked
        rows.append(
            [
                arm["name"] + (f" (micro-batch {arm['micro_batch_size']})" if smaller else ""),
                number(arm["tokens_per_second"], "{:,.0f}") if timed else "interpreted",
                number(arm["spread"] if timed else None, "{:.1%}"),
                speedup_text(arm, "speedup"),
                speedup_text(arm, "speedup_over_compiled"),
                number(arm["mfu"], "{:.1%}"),
                number(arm["peak_memory_bytes"], "{:.1f}", GIB),
                number(arm["first_step_seconds"] if cold else None, "{:.1f}"),
                str(arm["steps"]),
                number(arm["val_loss"], "{:.4f}"),
            ]
        )
        if smaller:
            notes.append(f"{arm['name']} ran out of memory with {asked} rows a pass.")
    for repeat in results["repeats"]:
        verdict = "within" if repeat["agrees"] else "so these timings are unsteady: outside"
        notes.append(
            f"{repeat['name']} differs from its first run by {repeat['difference']:+z.1%}, "
            f"{verdict} {AGREEMENT:.0%}."
        )
    if any(arm.get("execution") == "interpreter" for arm in results["arms"]):
        notes.append("Without a GPU the fused kernels are interpreted, so there is no speedup.")
    title = f"{results['workload_key']} on {results['device']}, at {revision(results)}"
    return Table(title, header, rows, notes)


def saving_text(saving: Record) -> str:
    return f"{1e3 * saving['seconds']:.2f}{'' if saving['resolved'] else ' unresolved'}"


def _per_op_table(results: Record) -> Table:
    savings = results["per_op"]
    rows = [[s["op"], saving_text(s), number(s["memory_bytes"], "{:.2f}", GIB)] for s in savings]
    note = "Each op is switched to eager alone, so the savings need not add up."
    return Table("What each kernel saves", ("Op", "ms a step", "Peak GiB"), rows, [note])


def _parity_table(results: Record) -> Table:
    parity = results["parity"]
    rows = [
        [
            check["name"],
            *(number(check[key], "{:.1e}") for key in ("value", "eager", "limit")),
            number(check.get("batches"), "{:.0f}"),
            "ok" if check["passed"] else "FAILED",
        ]
        for check in parity["checks"]
    ]
    twin = f"; for the gaps, in nats, it is that of {parity['twin']}" if parity["twin"] else ""
    notes = [f"Eager's own is its relative rounding error{twin}.", f"Parity {parity['reason']}."]
    return Table(
        "Parity", ("Check", "Measured", "Eager's own", "Limit", "Batches", ""), rows, notes
    )


def _gate_table(gate: Record) -> Table:
    forms = {"value": "{:.2f}×", "baseline": "{:.2f}×", "noise": "{:.1%}"}
    rows = [
        [
            c["name"],
            *(number(c[k], form) for k, form in forms.items()),
            "ok" if c["passed"] else "FALLEN",
        ]
        for c in gate["checks"]
    ]
    return Table(f"Against {gate['baseline']}", ("Speedup", "Now", "Before", "Noise", ""), rows)


def ablation_tables(results: Record) -> list[Table]:
    per_op = [_per_op_table(results)] if results["per_op"] else []
    gate = [_gate_table(results["gate"])] if results["gate"] else []
    return [arms_table(results), *per_op, _parity_table(results), *gate]


def answer(results: Record) -> str:
    """The ablation in a sentence."""
    speeds = [
        f"{arm['name']} is {_as_fast_as(arm, 'speedup', 'eager')}"
        + f" and {_as_fast_as(arm, 'speedup_over_compiled', 'compiled eager')}"
        * bool(arm["speedup_over_compiled"])
        for arm in results["arms"]
        if is_candidate(arm["name"]) and arm["speedup"]
    ]
    speed = f"On {results['device']}, {'; '.join(speeds)}" if speeds else "No speedup was measured"
    fallen = [
        check["name"] for check in (results["gate"] or {}).get("checks", []) if not check["passed"]
    ]
    gate = f" The speed gate failed: {', '.join(fallen)}." * bool(fallen)
    return f"Parity {results['parity']['reason'].partition(';')[0]}. {speed}.{gate}"
