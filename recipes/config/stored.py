"""Settings from a file or from a stored run, as overrides that go before the typed ones."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import MISSING, OmegaConf

from ..base import migrate, ownership
from ..base.errors import UserError, reason
from ..base.machine import user_path
from ..base.terminal import warn
from .arguments import OPEN_KEYS, by_key, key_of, literal, within
from .compose import options_of
from .mixtures import with_source_keys
from .settings import BUDGETS, GROUPS, PRESETS, SECTIONS, TRAINING_RECIPES, Settings

MACHINE = ("kernels", "trainer", "precision", "cuda_graphs", "train.micro_batch_size", "cache_dir")
FIXED = ("recipe", "model", "optimizer", "finetune", "seed", "train.batch_size", "train.seq_len")
TOKENS = ("data", "tokenizer")  # these may change, such as a path, while the tokens do not
OTHER_RECIPES = (
    "prepare",
    "generate",
    "evaluate",
    "predict",
    "ablate",
    "bench",
    "compare",
    "dashboard",
)

NEVER_TAKEN = ("run_dir", "cache_dir", "config", "plugins")

Values = dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class StoredRun:
    values: Values
    typed: list[str]
    has_checkpoint: bool


def flatten(settings: dict[str, Any]) -> Values:
    flat: Values = {}
    for name, value in settings.items():
        nested = name in SECTIONS and isinstance(value, dict)
        flat |= {f"{name}.{key}": each for key, each in value.items()} if nested else {name: value}
    return flat


def _schema(kind: Any) -> Any:
    return OmegaConf.to_container(OmegaConf.structured(kind))


DEFAULTS = flatten(_schema(Settings) | {"model": _schema(SECTIONS["model"])})


def read_values(path: Path) -> Values:
    """Those of a run are upgraded to the current keys."""
    content = read_yaml(path)
    is_a_runs = path.name in ownership.written(path.parent)
    return flatten(migrate.settings(content) if is_a_runs else content)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        place = getattr(error, "problem_mark", None)
        line = f", line {place.line + 1}" if place else ""
        raise UserError(f"cannot read {path}{line}: {reason(error)}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold keys and values, as a run's config.yaml does")
    return {str(name): value for name, value in content.items()}


def _overrides(values: Values, typed: dict[str, str], kept: set[str]) -> list[str]:
    """`values`, less the keys of each typed group, unless they are `kept`."""
    replaced = [group for group in GROUPS if group in typed]
    for preset, sections in PRESETS.items():
        own = values.get(preset, DEFAULTS[preset])
        if own != MISSING and typed.get(preset, own) != own:
            replaced += sections
    if any(typed.get(key, "null") != "null" for key in BUDGETS):
        replaced += BUDGETS
    choices = {key: value for key, value in values.items() if key in (*GROUPS, *PRESETS)}
    return [
        *(f"{group}={option}" for group, option in choices.items() if group not in typed),
        *(
            f"{'++' * (key not in DEFAULTS or within(key, *OPEN_KEYS))}{key}={literal(value)}"
            for key, value in values.items()
            if key not in choices and (key in kept or not within(key, *replaced))
        ),
    ]


def from_file(file: str, typed: list[str]) -> list[str]:
    """The overrides that `config=FILE` stands for."""
    values = read_values(path := user_path(file))
    fixed_keys = {key for key in values if not within(key, *OPEN_KEYS)}
    is_a_runs = path.name in ownership.written(path.parent)  # which may have keys added with `+`
    if not is_a_runs and (unknown := sorted(fixed_keys - {*DEFAULTS, *GROUPS})):
        raise UserError(f"{file}: unknown key {unknown[0]}; --help lists the keys")
    if values.get("plugins") and "plugins" not in by_key(typed):
        warn(f"{file} names plugins, which run code and so must be typed: give plugins=[...]")
    shared = {key: values[key] for key in values if key not in NEVER_TAKEN}
    return _overrides(shared, by_key(typed), set())


def from_run(run: StoredRun, typed: list[str]) -> tuple[list[str], list[str]]:
    """The overrides that `run` hands on, and all that counts as typed for it from now on."""
    now, stored = by_key(typed), DEFAULTS | run.values
    restates = any(within(key, *FIXED, *TOKENS, *PRESETS, "checkpoint", "config") for key in now)
    if restates and not (run.has_checkpoint and now.get("recipe") in (None, *TRAINING_RECIPES)):
        return [], typed
    earlier = run.typed
    then = by_key(earlier)

    def is_repeated(key: str) -> bool:
        if within(key, *MACHINE):
            return not restates and not (within(key, "kernels") and "kernels" in now)
        return key not in ("config", "plugins")

    def is_what_its_group_meant(key: str) -> bool:
        """Whether the stored value is the one that the typed option gave when the run began."""
        group, _, _ = key.partition(".")
        if group not in now:
            return False
        was_typed = any(within(each, key) for each in then)
        return then.get(group) == now[group] and not was_typed

    values = {key: stored[key] for key in stored if not within(key, *MACHINE, *NEVER_TAKEN)}
    for preset in PRESETS:
        if values[preset] not in options_of(preset):  # it came from a folder of the user's
            del values[preset]
    inherited = _overrides(values, now, set(filter(is_what_its_group_meant, values)))
    repeated = [each for each in earlier if key_of(each) not in now and is_repeated(key_of(each))]
    machine = [each for each in repeated if within(key_of(each), *MACHINE)]
    return [*inherited, *machine], [*repeated, *typed]


def _is_one_model(earlier: str | None, now: str | None) -> bool:
    """However its path is spelled, and be it given as a run or as that run's `model/`."""
    first, second = (user_path(each or "").resolve() for each in (earlier, now))
    return bool(earlier) and (first in (second, second / "model") or second == first / "model")


def changes_since(stored: dict[str, Any], settings: Settings, same_tokens: bool) -> Values:
    """Each changed key with its old and new value. Raises if the run would not be the same run."""
    before = with_source_keys(DEFAULTS | flatten(stored))
    now = with_source_keys(flatten(settings.as_dict()))
    unremarkable = (*NEVER_TAKEN, "experiment", "architecture", "wandb", *OTHER_RECIPES)
    changes = {
        key: [before.get(key), now.get(key)]
        for key in now | {key: None for key in before if within(key, "data.sources")}
        if before.get(key) != now.get(key)
        and not within(key, *unremarkable)
        and not (settings.checkpoint and within(key, "tokenizer"))  # it comes with that
    }
    fixed = FIXED if same_tokens else FIXED + TOKENS
    refused = [
        f"{key} ({old} to {new})" for key, (old, new) in changes.items() if within(key, *fixed)
    ]
    if not same_tokens and not any(within(key, *TOKENS) for key in changes):
        refused.append("the data or the tokenizer: the tokens differ")
    if (
        "checkpoint" in changes
        and settings.checkpoint
        and not _is_one_model(*changes["checkpoint"])
    ):
        refused.append("checkpoint ({} to {})".format(*changes["checkpoint"]))
    if now["train.steps"] < before["train.steps"]:
        refused.append(f"train.steps downwards ({before['train.steps']} to {now['train.steps']})")
    if refused:
        raise UserError(
            f"{settings.run_dir} holds a run, and a resume cannot change {', '.join(refused)}. "
            f"To start a new run from it, give another run_dir and checkpoint={settings.run_dir}"
        )
    return changes
