"""The parity verdict. Its thresholds are fixed here, and no setting moves them.

Loss curves alone prove little: a scan gradient half as large again moves the final loss less
than a change of seed. So the gradients are judged first, each against eager's own rounding error.
"""

import math
import statistics
from dataclasses import asdict, dataclass

from ...base.formats import Record
from .arms import CANDIDATE, REFERENCE, Arm

GRADIENT_FACTOR = 2  # times eager's error
CURVE_FACTOR = 3  # times the twin's gap, which is a single draw of a chaotic process


@dataclass(frozen=True)
class Floors:
    """What always passes, since eager's own error can be near zero by chance."""

    loss: float  # relative
    gradient: float  # relative
    curve: float  # nats, the mean gap between training losses
    validation: float  # nats


FLOORS_16, FLOORS_32 = Floors(1e-3, 1e-3, 0.01, 0.02), Floors(1e-6, 1e-5, 1e-4, 1e-4)


def _check(name: str, got: float | None, eager: float | None, factor: int, floor: float) -> Record:
    """Stored results hold null where a value was not finite; that fails."""
    got, eager = (math.nan if each is None else each for each in (got, eager))
    limit = max(factor * eager, floor)
    return {"name": name, "value": got, "eager": eager, "limit": limit, "passed": got <= limit}


def _gradient_checks(record: Record, floors: Floors) -> list[Record]:
    """Per stage: the loss, and the parameter that is nearest to its limit or furthest past it."""
    checks = []
    for stage, errors in record["gradients"].items():
        where = f"{record['name']}, {stage}"
        loss, *gradients = (
            _check(
                f"{where}: {name if name == 'loss' else f'worst gradient ({name})'}",
                error,
                errors["eager"][name],
                GRADIENT_FACTOR,
                floors.loss if name == "loss" else floors.gradient,
            )
            for name, error in errors["arm"].items()
        )
        checks += [loss, max(gradients, key=lambda c: (not c["passed"], c["value"] / c["limit"]))]
    return checks


def _curve_checks(fused: Record, eager: Record, twin: Record, floors: Floors) -> list[Record]:
    def mean_gap(record: Record) -> float:
        pairs = zip(record["losses"], eager["losses"], strict=True)
        return statistics.fmean(abs(a - b) for a, b in pairs)

    mean_gaps = (mean_gap(fused), mean_gap(twin))
    gap, twin_gap = (abs(record["val_loss"] - eager["val_loss"]) for record in (fused, twin))
    return [
        _check("training loss: mean gap to eager", *mean_gaps, CURVE_FACTOR, floors.curve),
        _check("validation loss: gap to eager", gap, twin_gap, CURVE_FACTOR, floors.validation),
    ]


def verdict(
    arms: list[Arm], records: dict[str, Record], twin: str | None, precision: str
) -> Record:
    """`passed` is null where nothing failed, but the arms chosen leave a part unchecked."""
    floors = FLOORS_32 if precision == "fp32" else FLOORS_16
    done = {name: record for name, record in records.items() if record["status"] == "ok"}
    curves = [CANDIDATE, REFERENCE, twin] if twin else []
    needed = curves or [arm.name for arm in arms if arm.name == CANDIDATE]
    missing = [name for name in needed if name not in done]

    checks = []
    for arm in arms:
        if arm.checks_gradients and arm.name in done:
            checks += _gradient_checks(done[arm.name], floors)
    if twin and not missing:
        checks += _curve_checks(done[CANDIDATE], done[REFERENCE], done[twin], floors)

    failed = [check["name"] for check in checks if not check["passed"]]
    passed: bool | None
    if failed:
        passed, reason = False, f"failed: {'; '.join(failed)}"
    elif missing:
        passed, reason = False, f"failed: it needs {' and '.join(missing)}, which did not finish"
    elif not twin:
        passed, reason = None, f"incomplete: it needs the arms {REFERENCE} and {CANDIDATE}"
    else:
        passed, reason = True, "passed"
    limits = {"gradient_factor": GRADIENT_FACTOR, "curve_factor": CURVE_FACTOR, **asdict(floors)}
    outcome = {"passed": passed, "reason": reason, "checks": checks}
    return outcome | {"thresholds": limits, "twin": twin}
