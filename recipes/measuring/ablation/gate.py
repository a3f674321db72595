"""`ablate.baseline`: fails an ablation whose speedups have fallen since a stored one."""

from ...base.errors import UserError
from ...base.formats import Record
from ...base.machine import user_path
from .arms import COMPILED_REFERENCE, REFERENCE, Arm
from .results import read_results
from .speed import AGREEMENT

RATIOS = {"speedup": REFERENCE, "speedup_over_compiled": COMPILED_REFERENCE}


def read_baseline(given: str, conditions: Record, arms: list[Arm]) -> Record:
    """Before any arm runs, so that a gate which could not judge is refused at once."""
    path = user_path(given)
    path = path / "results.json" if path.is_dir() else path
    baseline = read_results(path)
    if not {"workload_key", "workload", "device", "arms"} <= baseline.keys():
        raise UserError(f"ablate.baseline: {path} does not hold the results of an ablation")
    differing = [
        key for key, own in conditions["workload"].items() if baseline["workload"].get(key) != own
    ]
    differing += ["device"] * (baseline["device"] != conditions["device"])
    if differing:
        raise UserError(
            f"ablate.baseline: {path} differs in {', '.join(differing)}, so its speedups say "
            "nothing here: repeat its command on its card, or store a new baseline"
        )
    if not _shared_ratios(baseline, [arm.name for arm in arms]):
        raise UserError(
            f"ablate.baseline: {path} has no speedup that these arms measure. Both need a GPU, "
            f"the arm {REFERENCE} or {COMPILED_REFERENCE}, and one more in common"
        )
    return baseline | {"path": str(path)}


def _shared_ratios(baseline: Record, names: list[str]) -> list[tuple[str, str]]:
    return [
        (arm["name"], ratio)
        for arm in baseline["arms"]
        for ratio, reference in RATIOS.items()
        if arm.get(ratio) and arm["name"] != reference and {arm["name"], reference} <= set(names)
    ]


def judge(results: Record, baseline: Record) -> Record:
    """The noise of a ratio is the spread of its two arms, in whichever run that is larger."""
    now, then = ({arm["name"]: arm for arm in each["arms"]} for each in (results, baseline))
    checks = []
    for name, ratio in _shared_ratios(baseline, list(now)):
        spreads = [
            sum(run[arm].get("spread") or 0 for arm in (name, RATIOS[ratio])) for run in (now, then)
        ]
        value, before, noise = now[name][ratio], then[name][ratio], max(*spreads, AGREEMENT)
        passed = value is not None and value >= before * (1 - noise)
        figures = {"value": value, "baseline": before, "noise": noise, "passed": passed}
        checks.append({"name": f"{name} over {RATIOS[ratio]}", **figures})
    return {
        "passed": all(c["passed"] for c in checks),
        "baseline": baseline["path"],
        "checks": checks,
    }
