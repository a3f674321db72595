"""`results.json`: the conditions of an ablation, its variants, and what follows from them."""

import time
from dataclasses import asdict
from pathlib import Path

from ...base import machine
from ...base.errors import UserError
from ...base.formats import VERSIONS, Record, digest, read_json
from ...base.ownership import claim
from ...base.terminal import say
from ...config.arguments import shell_command
from ...config.plugins import source_digests
from ...config.settings import SECTIONS
from ...training import hardware
from ...training.job import Job
from . import parity, speed
from .arms import UNLISTED, Arm, is_all_eager

TRAIN_KEYS = ["steps", "seq_len", "batch_size", "micro_batch_size"]
TRAIN_KEYS += ["log_every", "validate_every", "validation_tokens"]
SAMPLING_KEYS = ["sampled_classes", "full_softmax_fraction"]
REQUIRED = {"created", "commit", "device", "arms", "unlisted", "per_op", "parity"}


def conditions_of(job: Job) -> Record:
    """What variants must share to be compared. The workload key omits the code and the GPU."""
    settings = job.settings
    train_keys = TRAIN_KEYS + SAMPLING_KEYS if settings.train.sampled_classes else TRAIN_KEYS
    workload = {
        "model": asdict(settings.model),
        "optimizer": asdict(settings.optimizer),
        "train": {key: getattr(settings.train, key) for key in train_keys},
        "timing_steps": settings.ablate.timing_steps,
        "precision": settings.precision,
        "cuda_graphs": settings.cuda_graphs,
        "activation_checkpointing": settings.activation_checkpointing,
        "finetune": asdict(settings.finetune) if settings.training_recipe == "finetune" else None,
        "seed": settings.seed,
        "data_fingerprint": job.corpus.fingerprint,
        "vocab_size": job.corpus.tokenizer.vocab_size,
        "start": job.start and job.start.digest(),
    }
    return {
        **machine.source_state(),
        "source_digest": machine.source_digest(),
        "plugins": source_digests(settings),
        "device": hardware.device_name(settings.device),
        "versions": machine.versions(),
        "train": asdict(settings.train),  # with the keys that change no speed
        "workload_key": _workload_key(settings.experiment, workload),
        "workload": workload,
    }


def _workload_key(experiment: str, workload: Record) -> str:
    return f"{experiment}-{digest(workload)[:8]}"


def read_results(path: Path) -> Record:
    """A key that the workload lacks takes its default, so a history outlasts a new setting."""
    results = read_json(path, "results")
    mistake = UserError(f"{path} does not hold the results of an ablation")
    if not REQUIRED.issubset(results):
        raise mistake
    try:
        workload = dict(results["workload"])
        for name in ("model", "optimizer", "finetune"):
            if workload[name] is not None:
                workload[name] = asdict(SECTIONS[name](**workload[name]))
        experiment = results["workload_key"].rpartition("-")[0]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise mistake from None
    return results | {"workload": workload, "workload_key": _workload_key(experiment, workload)}


def earlier_records(path: Path, conditions: Record) -> dict[str, Record]:
    """The finished runs of an earlier ablation under the same conditions. Others are set aside."""
    if not path.exists():
        return {}
    earlier = read_results(path)
    if differing := [key for key, value in conditions.items() if earlier.get(key) != value]:
        kept = path.replace(claim(path.parent, f"results-{digest(earlier)[:8]}.json"))
        say(f"Starting over ({', '.join(differing)} changed); the old results are {kept}")
        return {}
    return finished_runs(earlier)


def require_same_code(record: Record, conditions: Record) -> None:
    """Each variant's process reads the code anew."""
    code = ("source_digest", "plugins", "versions")
    if record["status"] == "ok" and any(record[key] != conditions[key] for key in code):
        raise UserError(
            f"the code changed before {record['name']} ran, so the variants cannot be compared: "
            "start the ablation again, and leave gatefuse and the plugins as they are until it ends"
        )


def assemble(job: Job, conditions: Record, arms: list[Arm], records: dict[str, Record]) -> Record:
    """Variants that have not run yet are left out, so this also serves between two of them."""
    names = [arm.name for arm in arms if arm.name not in UNLISTED]
    listed = {name: records[name] for name in names if name in records}
    return {
        "format_version": VERSIONS["results"],
        "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "command": shell_command(job.settings),
        **conditions,
        "arms": speed.with_speedups(listed),
        "per_op": speed.per_op_savings(listed, job.step_tokens),
        "repeats": speed.repeats(listed),
        "parity": parity.verdict(arms, records, str(job.settings.precision)),
        "unlisted": [record for name, record in records.items() if name not in listed],
    }


def unfinished_variants(results: Record) -> list[str]:
    return [arm["name"] for arm in results["arms"] if arm["status"] != "ok"]


def has_failed(results: Record) -> bool:
    """An incomplete verdict fails too, unless no variant has a kernel to judge."""
    passed = results["parity"]["passed"]
    if passed is None:
        passed = all(is_all_eager(arm["name"]) for arm in results["arms"])
    has_slowed = results["gate"] is not None and not results["gate"]["passed"]
    return not passed or has_slowed or bool(unfinished_variants(results))


def finished_runs(results: Record) -> dict[str, Record]:
    """By name, be it a variant or the noise baseline."""
    records = [*results["arms"], *results["unlisted"]]
    return {record["name"]: record for record in records if record["status"] == "ok"}


def revision(results: Record) -> str:
    """The commit, flagged if dirty, or after an install a hash of the code; and the plugins'."""
    if results["commit"] is None:
        own = f"source {results['source_digest'][:7]}"
    else:
        own = results["commit"][:7] + ("-dirty" if results["dirty"] else "")
    return f"{own}, plugins {digest(results['plugins'])[:7]}" if results.get("plugins") else own
