"""Throughput and speedups from step times, and whether a difference stands out from the noise."""

import statistics

from ...base.formats import Record
from ...training.timing import after_warmup
from .arms import CANDIDATE, COMPILED_REFERENCE, OPS, REFERENCE, unnumbered, without

AGREEMENT = 0.02  # how near two runs of one variant must come on a GPU
SPEEDUPS = {"speedup": REFERENCE, "speedup_over_compiled": COMPILED_REFERENCE}  # key: over what


def timed(record: Record, timing_steps: int, step_tokens: int) -> Record:
    """Throughput over the first steps, which all variants run, so that none has a warmer GPU."""
    steady = after_warmup(record["step_seconds"][:timing_steps])
    throughputs = [step_tokens / seconds for seconds in steady]
    whole_run = record["tokens_per_second"]
    record = record | {"whole_run_tokens_per_second": whole_run, "spread": None}
    if len(throughputs) > 1:
        median = statistics.median(throughputs)
        record |= {"tokens_per_second": median, "spread": _spread(throughputs)}
    return record


def _spread(throughputs: list[float]) -> float:
    lower, median, upper = statistics.quantiles(throughputs, n=4, method="inclusive")
    return (upper - lower) / median


def _ratio(record: Record, other: Record) -> tuple[float | None, bool | None]:
    """The ratio of throughputs, and whether it is further from 1 than the two spreads together."""
    if any(each.get("execution") != "gpu" or each["spread"] is None for each in (record, other)):
        return None, None
    ratio = record["tokens_per_second"] / other["tokens_per_second"]
    return ratio, record is other or abs(ratio - 1) > record["spread"] + other["spread"]


def with_speedups(records: dict[str, Record]) -> list[Record]:
    arms = {name: dict(record) for name, record in records.items()}
    for arm in arms.values():
        for key, reference in SPEEDUPS.items():
            arm[key], arm[f"{key}_resolved"] = _ratio(arm, arms.get(reference, {}))
    return list(arms.values())


def per_op_savings(records: dict[str, Record], step_tokens: int) -> list[Record]:
    """What each fused op saves a step, measured by taking it away from the others."""
    savings = []
    for op in OPS:
        fused, other = records.get(CANDIDATE, {}), records.get(without(op), {})
        ratio, resolved = _ratio(other, fused)
        if ratio is None:
            continue
        seconds = step_tokens * (1 / other["tokens_per_second"] - 1 / fused["tokens_per_second"])
        memory = None
        if other["micro_batch_size"] == fused["micro_batch_size"]:
            memory = other["peak_memory_bytes"] - fused["peak_memory_bytes"]
        savings.append({"op": op, "seconds": seconds, "resolved": resolved, "memory_bytes": memory})
    return savings


def repeats(records: dict[str, Record]) -> list[Record]:
    """How far each repeat of a variant is from its first run."""
    found = []
    for name, record in records.items():
        ratio, _ = _ratio(record, records[unnumbered(name)])
        if name != unnumbered(name) and ratio is not None:
            gap = ratio - 1
            found.append({"name": name, "difference": gap, "agrees": abs(gap) <= AGREEMENT})
    return found
