"""The parity verdict. Its thresholds are fixed here, and no setting moves them.

Loss curves alone prove little: a scan gradient half as large again moves the final loss less
than a change of seed. So the gradients are judged first, each against eager's own rounding error.
"""

import math
import statistics
from dataclasses import asdict, dataclass

from ...base.formats import Record
from .arms import CANDIDATE, REFERENCE, Arm, is_candidate

GRADIENT_FACTOR = 2  # times eager's error
MAX_BATCHES = 8  # over which errors are pooled, while they are between these shares of a limit
CLEAR_PASS, CLEAR_FAILURE = 0.75, 4
CURVE_FACTOR = 3  # times the twin's gap, which is a single draw of a chaotic process


@dataclass(frozen=True)
class Floors:
    """What always passes, since eager's own error can be near zero by chance."""

    loss: float  # relative
    gradient: float  # relative
    curve: float  # nats, the mean gap between training losses
    validation: float  # nats


FLOORS_16, FLOORS_32 = Floors(1e-3, 1e-3, 0.01, 0.02), Floors(1e-6, 1e-5, 1e-4, 1e-4)
FLOORS_8 = Floors(2e-3, 2e-3, 0.02, 0.04)


def _floors(precision: str) -> Floors:
    return {"fp32": FLOORS_32, "fp8": FLOORS_8}.get(precision, FLOORS_16)


def _check(name: str, got: float | None, eager: float | None, factor: int, floor: float) -> Record:
    """Stored results hold null where a value was not finite; that fails."""
    got, eager = (math.nan if each is None else each for each in (got, eager))
    limit = max(factor * eager, floor)
    return {"name": name, "value": got, "eager": eager, "limit": limit, "passed": got <= limit}


def _error_check(name: str, errors: Record, eager: Record, precision: str) -> Record:
    floor = _floors(precision).loss if name == "loss" else _floors(precision).gradient
    return _check(name, errors[name], eager[name], GRADIENT_FACTOR, floor)


def shares_of_limit(errors: Record, eager: Record, precision: str) -> dict[str, float]:
    """For the loss and each gradient. Over 1 fails."""
    checks = (_error_check(name, errors, eager, precision) for name in errors)
    shares = {check["name"]: check["value"] / check["limit"] for check in checks}
    return {name: math.inf if math.isnan(share) else share for name, share in shares.items()}


def is_clear(worst_share: float, batches: int) -> bool:
    """Whether so many batches settle a stage. Failing takes four, unless the error is gross."""
    return not CLEAR_PASS < worst_share <= (CLEAR_FAILURE if batches < 4 else CLEAR_FAILURE / 2)


def _gradient_checks(record: Record, precision: str) -> list[Record]:
    """Per stage: the loss, and the parameter that is nearest to its limit or furthest past it."""
    checks: list[Record] = []
    for stage, errors in record["gradients"].items():
        shares = shares_of_limit(errors["arm"], errors["eager"], precision)
        worst = max((name for name in shares if name != "loss"), key=shares.__getitem__)
        for name, title in {"loss": "loss", worst: f"worst gradient ({worst})"}.items():
            check = _error_check(name, errors["arm"], errors["eager"], precision)
            named = {"name": f"{record['name']}, {stage}: {title}", "batches": errors["batches"]}
            checks.append(
                check | named | {"at_fault": [] if check["passed"] else errors["at_fault"]}
            )
    return checks


def _curve_checks(arm: Record, eager: Record, twin: Record, floors: Floors) -> list[Record]:
    def mean_gap(record: Record) -> float:
        pairs = zip(record["losses"], eager["losses"], strict=True)
        return statistics.fmean(abs(a - b) for a, b in pairs)

    mean_gaps, of = (mean_gap(arm), mean_gap(twin)), f"{arm['name']}, " * (arm["name"] != CANDIDATE)
    gaps = [abs((record["val_loss"] or 0) - (eager["val_loss"] or 0)) for record in (arm, twin)]
    return [
        _check(f"{of}training loss: mean gap to eager", *mean_gaps, CURVE_FACTOR, floors.curve),
        _check(
            f"{of}validation loss: gap to eager", gaps[0], gaps[1], CURVE_FACTOR, floors.validation
        ),
    ]


def verdict(
    arms: list[Arm], records: dict[str, Record], twin: str | None, precision: str
) -> Record:
    """`passed` is null where nothing failed, but the arms chosen leave a part unchecked."""
    floors, candidates = _floors(precision), [arm.name for arm in arms if is_candidate(arm.name)]
    done = {name: record for name, record in records.items() if record["status"] == "ok"}
    needed = [*candidates, REFERENCE, twin] if twin else candidates
    missing = [name for name in needed if name not in done]

    checks = []
    for arm in arms:
        if arm.checks_gradients and arm.name in done:
            checks += _gradient_checks(done[arm.name], precision)
    for name in candidates:
        if twin and {name, REFERENCE, twin} <= done.keys():
            checks += _curve_checks(done[name], done[REFERENCE], done[twin], floors)

    failed = [check["name"] for check in checks if not check["passed"]]
    passed: bool | None
    if failed:
        ops = ", ".join(dict.fromkeys(op for check in checks for op in check.get("at_fault", [])))
        blame = f"the op at fault is {ops}" if ops else "no single op's gradient is at fault"
        passed, reason = False, f"failed: {blame}; {'; '.join(failed)}"
    elif missing:
        passed, reason = False, f"failed: it needs {' and '.join(missing)}, which did not finish"
    elif not twin:
        passed, reason = None, f"incomplete: it needs the arms {REFERENCE} and {CANDIDATE}"
    else:
        passed, reason = True, "passed"
    limits = {"gradient_factor": GRADIENT_FACTOR, "curve_factor": CURVE_FACTOR, **asdict(floors)}
    outcome = {"passed": passed, "reason": reason, "checks": checks}
    return outcome | {"thresholds": limits, "twin": twin}
