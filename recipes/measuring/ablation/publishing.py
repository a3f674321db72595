"""The summary run of an ablation in wandb. `dashboard.py` charts these names."""

from pathlib import Path

from ...base.formats import Record
from ...config.settings import WandbSettings
from ...reporting.tracking import Tracker
from .tables import GIB, arms_table, revision


def labels_of(conditions: Record) -> Record:
    """Configuration that every run of an ablation carries. Charts group by `series`."""
    kept = ("commit", "dirty", "device", "workload_key")
    series = f"{conditions['workload_key']} · {conditions['device']} · {revision(conditions)}"
    return {key: conditions[key] for key in kept} | {"series": series}


def summary_metrics(results: Record) -> dict[str, float]:
    metrics = {"parity/passed": results["parity"]["passed"]}
    metrics["gate/passed"] = (results.get("gate") or {}).get("passed")
    for arm in results["arms"]:
        memory = arm.get("peak_memory_bytes")
        timed = arm.get("execution") != "interpreter"
        metrics |= {
            f"speedup/{arm['name']}": arm["speedup"],
            f"speedup_over_compiled/{arm['name']}": arm["speedup_over_compiled"],
            f"tokens_per_second/{arm['name']}": arm.get("tokens_per_second") if timed else None,
            f"peak_memory_gib/{arm['name']}": memory and memory / GIB,
        }
    for saving in results["per_op"]:
        memory = saving["memory_bytes"]
        metrics[f"saved_ms/{saving['op']}"] = 1e3 * saving["seconds"]
        metrics[f"saved_gib/{saving['op']}"] = memory and memory / GIB
    return {name: float(value) for name, value in metrics.items() if value is not None}


def publish(results: Record, settings: WandbSettings, folder: Path) -> None:
    name, labels = f"summary {revision(results)}", labels_of(results)
    with Tracker(settings, folder, name=name, job_type="summary", config=labels) as tracker:
        tracker.log(summary_metrics(results))
        tracker.log_table("results", arms_table(results))
