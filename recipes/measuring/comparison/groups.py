"""Finds finished runs, and groups those that differ only in their seed."""

import glob
import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base import migrate
from ...base.atomic import JsonLines
from ...base.errors import UserError, reason
from ...base.formats import Record, digest, read_json
from ...base.machine import user_path
from ...base.terminal import warn
from ...config.arguments import by_key, within
from ...config.mixtures import with_source_keys
from ...config.settings import BUDGETS
from ...config.stored import DEFAULTS, NEVER_TAKEN, OTHER_RECIPES
from ...folders.run import RunFolder

IRRELEVANT = ("seed", "wandb", "train.keep_checkpoints", *NEVER_TAKEN, *OTHER_RECIPES)
# A name takes these first, as the group that the user would type, since they imply other keys.
CHOICES = {
    "architecture": "architecture",
    "experiment": "experiment",
    "kernels.default": "kernels",
    "optimizer.name": "optimizer",
    "tokenizer.kind": "tokenizer",
}
MEANS = ("val_bits_per_byte", "val_accuracy", "val_micro_f1", "val_rmse", "val_spearman")
PACE = ("tokens_per_second", "steady_seconds", "steps")


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: Record  # by dotted key, less what sets no group apart
    typed: set[str]  # the keys of its command-line overrides
    seed: int
    parameters: int
    summary: Record
    metrics: list[Record]

    @classmethod
    def read(cls, folder: RunFolder) -> "Run":
        stored = folder.stored_run()
        summary = read_json(folder / "summary.json", "summary")
        try:
            assert stored is not None
            values = DEFAULTS | stored.values
            metrics = [migrate.metrics_row(row) for row in JsonLines(folder / "metrics.jsonl")]
            float(summary["val_loss"] or 0)  # raises here, and not in the middle of a ranking
            parameters = summary["parameters"]
            fingerprint, device = summary["data_fingerprint"], summary["device"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"cannot read the run in {folder}: {reason(error)}") from None
        settings = with_source_keys({k: values[k] for k in DEFAULTS if not within(k, *IRRELEVANT)})
        if any(settings[key] for key in BUDGETS[1:]):
            settings["train.steps"] = None  # the budget counts in the unit that was given
        # The same settings on other data or another GPU make another experiment.
        settings |= {"data_fingerprint": fingerprint[:8], "device": device}
        typed = set(by_key(stored.typed))
        return cls(folder.path, settings, typed, values["seed"], parameters, summary, metrics)


def find_runs(entries: list[str]) -> list[Run]:
    """The finished runs in or under each entry, once each. An ablation's variants are not."""
    found: dict[Path, Run] = {}
    for entry in entries:
        named = user_path(entry)
        matches = [named] if named.exists() else map(Path, glob.glob(str(named)))  # noqa: PTH207
        logs = [log for top in sorted(matches) for log in sorted(top.rglob("metrics.jsonl"))]
        stored = filter(RunFolder.stored_run, (RunFolder(log.parent) for log in logs))
        trained = [each for each in stored if each.checkpoints() or (each / "model").exists()]
        if not trained:
            raise UserError(f"compare.runs: {entry} holds no training run")
        for folder in trained:
            if folder.is_unfinished() or not (folder / "summary.json").exists():
                warn(f"{folder} has not finished, and is left out")
            else:
                found.setdefault(folder.path.resolve(), Run.read(folder))
    if not found:
        raise UserError("compare.runs: none of these runs has finished")
    return sorted(found.values(), key=lambda run: run.folder)


def grouped(runs: list[Run]) -> dict[str, list[Run]]:
    """By name: the overrides that differ, and as few other keys as tell all the groups apart."""
    by_settings = defaultdict(list)
    for run in runs:
        by_settings[digest(run.settings)].append(run)
    groups = list(by_settings.values())

    def name(group: list[Run], keys: list[str]) -> str:
        settings = group[0].settings
        return " ".join(f"{CHOICES.get(key, key)}={_text(settings.get(key))}" for key in keys)

    def told_apart(keys: list[str]) -> int:
        return len({name(group, keys) for group in groups})

    differing = differing_keys(runs)
    typed = [key for key in differing if any(key in run.typed for run in runs)]
    named: list[str] = []
    for key in dict.fromkeys([*CHOICES, *typed, *differing]):
        if key in typed or told_apart([*named, key]) > told_apart(named):
            named.append(key)
    return {name(group, named) or "all runs": group for group in groups}


def differing_keys(runs: list[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({digest(run.settings.get(key)) for run in runs}) > 1]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def describe(name: str, runs: list[Run], keys: list[str]) -> Record:
    """An entry of `groups` in `comparison.json`."""

    def values(key: str) -> list[float]:
        return [run.summary[key] for run in runs if run.summary.get(key) is not None]

    entry: Record = {
        "name": name,
        "runs": [str(run.folder) for run in runs],
        "seeds": sorted({run.seed for run in runs}),
        "settings": {key: runs[0].settings.get(key) for key in keys},
    }
    for key in ("val_loss", *MEANS, *PACE):
        entry[key] = statistics.fmean(values(key)) if values(key) else None
    for key in ("val_loss", "val_bits_per_byte"):
        entry[f"{key}_range"] = [min(values(key)), max(values(key))] if values(key) else None
    sources = [run.summary.get("val_loss_by_source") or {} for run in runs]
    entry["val_loss_by_source"] = {
        name: statistics.fmean(each[name] for each in sources)
        for name, loss in sources[0].items()
        if loss is not None
    }
    memory = max(values("peak_memory_bytes"), default=None)
    return entry | {"parameters": runs[0].parameters, "peak_memory_bytes": memory}
