"""The parity verdict. Its tolerances are fixed here, and no setting moves them.

Loss curves alone prove little: a scan gradient half as large again moves the final loss less
than a change of seed. So the gradients are judged first, each against eager's own rounding error.
"""

import math
import statistics

from ...base.formats import Record
from .arms import CANDIDATE, REFERENCE, Arm, is_candidate, noise_baseline

GRADIENT_FACTOR = 2  # times eager's error
# The error of a scalar is one random number a batch. Of two right kernels, one has twice the
# other's error over 8 batches once in 30 checks, and five times it once in 14,000.
SCALAR_FACTOR = 5
MAX_SCALAR_SIZE = 4  # a parameter of so few values is judged as a scalar
CURVE_FACTOR = 3  # times the noise baseline's gap, which is a single draw of a chaotic process
LAST_STEPS = 5  # whose gaps also show how far the noise baseline ends from eager
MAX_BATCHES = 8  # over which errors are pooled, while they are between these shares of a tolerance
CLEAR_PASS, CLEAR_FAILURE = 0.75, 4
# The least tolerances, since eager's own error can be near zero by chance. The first two are
# relative errors, and the last two are gaps in nats.
FLOORS = {
    "fp32": {"loss": 1e-6, "gradient": 1e-5, "curve": 1e-4, "validation": 1e-4},
    "bf16": {"loss": 1e-3, "gradient": 1e-3, "curve": 0.01, "validation": 0.02},
    "fp16": {"loss": 1e-3, "gradient": 1e-3, "curve": 0.01, "validation": 0.02},
    "fp8": {"loss": 2e-3, "gradient": 2e-3, "curve": 0.02, "validation": 0.04},
}


def _check(value: float | None, eager: float | None, factor: int, floor: float) -> Record:
    """Stored results hold null where a value was not finite; that fails."""
    value, eager = (math.nan if each is None else each for each in (value, eager))
    tolerance = max(factor * eager, floor)
    return {"value": value, "eager": eager, "limit": tolerance, "passed": value <= tolerance}


def _error_check(name: str, errors: Record, arm: str, precision: str) -> Record:
    floor = FLOORS[precision]["loss" if name == "loss" else "gradient"]
    factor = SCALAR_FACTOR if name in errors["scalars"] else GRADIENT_FACTOR
    return _check(errors[arm][name], errors["eager"][name], factor, floor)


def shares_of_tolerance(errors: Record, arm: str, precision: str) -> dict[str, float]:
    """`arm`'s error in the loss and in each gradient, as a share of its tolerance. Over 1 fails."""
    checks = {name: _error_check(name, errors, arm, precision) for name in errors[arm]}
    shares = {name: check["value"] / check["limit"] for name, check in checks.items()}
    return {name: math.inf if math.isnan(share) else share for name, share in shares.items()}


def is_clear(errors: Record, precision: str) -> bool:
    """Whether the batches so far settle a stage.

    Failing takes four of them, unless the error is gross. A scalar alone fails only on the last.
    """
    shares = shares_of_tolerance(errors, "arm", precision)
    failure = CLEAR_FAILURE if errors["batches"] < 4 else CLEAR_FAILURE / 2
    fails = any(share > failure for name, share in shares.items() if name not in errors["scalars"])
    return fails or max(shares.values()) <= CLEAR_PASS


def _gradient_checks(arm: Record, precision: str) -> list[Record]:
    """Per stage: the loss, and the parameter whose error is the largest share of its tolerance."""
    checks = []
    for stage, errors in arm["gradients"].items():
        shares = shares_of_tolerance(errors, "arm", precision)
        worst = max((name for name in shares if name != "loss"), key=shares.__getitem__)
        for name, title in {"loss": "loss", worst: f"worst gradient ({worst})"}.items():
            check = _error_check(name, errors, "arm", precision)
            check["batches"] = errors["batches"]
            check["at_fault"] = [] if check["passed"] else errors["at_fault"]
            checks.append({"name": f"{arm['name']}, {stage}: {title}", **check})
    return checks


def _curve_checks(arm: Record, eager: Record, noise: Record, precision: str) -> list[Record]:
    def training_gaps(record: Record) -> list[float]:
        pairs = zip(record["losses"], eager["losses"], strict=True)
        return [abs(own - eagers) for own, eagers in pairs]

    def validation_gap(record: Record) -> float:
        return abs((record["val_loss"] or 0) - (eager["val_loss"] or 0))

    floors = FLOORS[precision]
    own, usual = (statistics.fmean(training_gaps(record)) for record in (arm, noise))
    training = _check(own, usual, CURVE_FACTOR, floors["curve"])
    # Two runs that are far apart can have the same validation loss by chance.
    final_noise = max(validation_gap(noise), *training_gaps(noise)[-LAST_STEPS:])
    final = _check(validation_gap(arm), final_noise, CURVE_FACTOR, floors["validation"])
    whose = "" if arm["name"] == CANDIDATE else f"{arm['name']}, "
    return [
        {"name": f"{whose}training loss: mean gap to eager", **training},
        {"name": f"{whose}validation loss: gap to eager", **final},
    ]


def verdict(arms: list[Arm], records: dict[str, Record], precision: str) -> Record:
    """`passed` is null where nothing failed, but the variants chosen leave a part unchecked."""
    noise = noise_baseline([arm.name for arm in arms], precision)
    candidates = [arm.name for arm in arms if is_candidate(arm.name)]
    done = {name: record for name, record in records.items() if record["status"] == "ok"}
    needed = [*candidates, REFERENCE, noise] if noise else candidates
    missing = [name for name in needed if name not in done]

    checks = []
    for arm in arms:
        if arm.checks_gradients and arm.name in done:
            checks += _gradient_checks(done[arm.name], precision)
    for name in candidates:
        if noise and {name, REFERENCE, noise} <= done.keys():
            checks += _curve_checks(done[name], done[REFERENCE], done[noise], precision)

    passed: bool | None
    if failed := [check["name"] for check in checks if not check["passed"]]:
        ops = ", ".join(dict.fromkeys(op for check in checks for op in check.get("at_fault", [])))
        blame = f"the op at fault is {ops}" if ops else "no single op's gradient is at fault"
        passed, reason = False, f"failed: {blame}; {'; '.join(failed)}"
    elif missing:
        passed, reason = False, f"failed: it needs {' and '.join(missing)}, which did not finish"
    elif not noise:
        passed, reason = None, f"incomplete: it needs the variants {REFERENCE} and {CANDIDATE}"
    else:
        passed, reason = True, "passed"
    factors = {"gradient_factor": GRADIENT_FACTOR, "curve_factor": CURVE_FACTOR}
    factors["scalar_factor"] = SCALAR_FACTOR
    outcome = {"passed": passed, "reason": reason, "checks": checks}
    return outcome | {"thresholds": factors | FLOORS[precision], "twin": noise}
