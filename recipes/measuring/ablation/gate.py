"""`ablate.baseline`: fails an ablation whose speedups have fallen since a stored one."""

from ...base.errors import UserError
from ...base.formats import Record
from ...base.machine import user_path
from .arms import COMPILED_REFERENCE, REFERENCE, Arm
from .results import read_results
from .speed import AGREEMENT, SPEEDUPS


def read_baseline(given: str, conditions: Record, arms: list[Arm]) -> Record:
    """Before any variant runs, so that a gate which could not judge is refused at once."""
    path = user_path(given)
    path = path / "results.json" if path.is_dir() else path
    baseline = read_results(path)
    now, then = (each["workload"] | {"device": each["device"]} for each in (conditions, baseline))
    if differing := [key for key in now if then.get(key) != now[key]]:
        raise UserError(
            f"ablate.baseline: {path} differs in {', '.join(differing)}, so its speedups say "
            "nothing here: repeat its command on its GPU, or store a new baseline"
        )
    if not _shared_speedups(baseline, {arm.name for arm in arms}):
        raise UserError(
            f"ablate.baseline: {path} has no speedup that these variants measure. Both need a GPU, "
            f"the variant {REFERENCE} or {COMPILED_REFERENCE}, and one more in common"
        )
    return baseline | {"path": str(path)}


def _shared_speedups(baseline: Record, names: set[str]) -> list[tuple[str, str]]:
    """The variant and the key of each of the baseline's speedups that `names` measure too."""
    return [
        (arm["name"], key)
        for arm in baseline["arms"]
        for key, reference in SPEEDUPS.items()
        if arm.get(key) and arm["name"] != reference and {arm["name"], reference} <= names
    ]


def judge(results: Record, baseline: Record) -> Record:
    """A speedup's noise is the spread of its two variants, in whichever ablation that is larger."""
    now, then = ({arm["name"]: arm for arm in each["arms"]} for each in (results, baseline))
    checks = []
    for name, key in _shared_speedups(baseline, set(now)):
        pair = (name, SPEEDUPS[key])
        spreads = [sum(arms[each].get("spread") or 0 for each in pair) for arms in (now, then)]
        noise = max(*spreads, AGREEMENT)
        value, before = now[name][key], then[name][key]
        passed = value is not None and value >= before * (1 - noise)
        figures = {"value": value, "baseline": before, "noise": noise, "passed": passed}
        checks.append({"name": " over ".join(pair), **figures})
    passed = all(check["passed"] for check in checks)
    return {"passed": passed, "baseline": baseline["path"], "checks": checks}
