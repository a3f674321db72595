"""Rates and speedups from step times, and whether a difference stands out from their spread."""

import statistics

from ...base.formats import Record
from ...training.timing import after_warmup
from .arms import CANDIDATE, COMPILED_REFERENCE, OPS, REFERENCE, without

AGREEMENT = 0.02  # how near two identical arms must come on a GPU


def timed(record: Record, timing_steps: int, step_tokens: int) -> Record:
    """`record` with its rate over the first steps, which all arms run, so that none is warmer."""
    rates = [step_tokens / each for each in after_warmup(record["step_seconds"][:timing_steps])]
    whole_run = record["tokens_per_second"]
    if len(rates) < 2:
        return record | {"whole_run_tokens_per_second": whole_run, "spread": None}
    median = statistics.median(rates)
    return record | {
        "tokens_per_second": median,
        "spread": _spread(rates),
        "mfu": record["mfu"] and record["mfu"] * median / whole_run,
        "whole_run_tokens_per_second": whole_run,
    }


def _spread(rates: list[float]) -> float:
    lower, median, upper = statistics.quantiles(rates, n=4, method="inclusive")
    return (upper - lower) / median


def _comparable(*records: Record | None) -> bool:
    return all(r and r.get("execution") == "gpu" and r["spread"] is not None for r in records)


def _ratio(record: Record, baseline: Record | None) -> tuple[float | None, bool | None]:
    """The ratio of rates, and whether it is further from 1 than the two spreads together."""
    if baseline is None or not _comparable(record, baseline):
        return None, None
    ratio = record["tokens_per_second"] / baseline["tokens_per_second"]
    return ratio, record is baseline or abs(ratio - 1) > record["spread"] + baseline["spread"]


def with_speedups(records: dict[str, Record]) -> list[Record]:
    arms = [dict(record) for record in records.values()]
    for key, baseline in {
        "speedup": REFERENCE,
        "speedup_over_compiled": COMPILED_REFERENCE,
    }.items():
        for arm in arms:
            arm[key], arm[f"{key}_resolved"] = _ratio(records[arm["name"]], records.get(baseline))
    return arms


def per_op_savings(records: dict[str, Record], step_tokens: int) -> list[Record]:
    """What each fused op saves a step, measured by taking it away from the others."""
    savings = []
    for op in OPS:
        if _comparable(records.get(CANDIDATE), records.get(without(op))):
            fused, other = records[CANDIDATE], records[without(op)]
            seconds = [step_tokens / each["tokens_per_second"] for each in (other, fused)]
            same_passes = other["micro_batch_size"] == fused["micro_batch_size"]
            memory = other["peak_memory_bytes"] - fused["peak_memory_bytes"]
            saving = {
                "op": op,
                "seconds": seconds[0] - seconds[1],
                "resolved": _ratio(other, fused)[1],
            }
            savings.append(saving | {"memory_bytes": memory if same_passes else None})
    return savings


def repeats(records: dict[str, Record]) -> list[Record]:
    """How far each repeated arm is from its first run."""
    found = []
    for name, record in records.items():
        first, repeated, _ = name.partition("#")
        if repeated and (ratio := _ratio(record, records[first])[0]) is not None:
            gap = ratio - 1
            found.append({"name": name, "difference": gap, "agrees": abs(gap) <= AGREEMENT})
    return found
