"""From overrides to frozen settings: Hydra composes them, and this machine decides each `auto`."""

import contextlib
import difflib
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, get_args, get_origin

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ..base import machine
from ..base.errors import UserError, reason
from ..base.machine import user_path
from .arguments import by_key, check_groups, key_of, listed, new_run_dir
from .checks import check
from .hardware import for_this_machine
from .mixtures import with_resolved_sources
from .settings import (
    BUDGETS,
    SECTIONS,
    KernelSettings,
    Settings,
    TrainerSettings,
    TrainSettings,
    WandbSettings,
)

CONFIGS, VERSION_BASE = "gatefuse.configs", "1.3"
CADENCES = ("train.validate_every", "train.validations")


def register_schema() -> None:
    """OmegaConf takes a frozen class for one that no override may change, so this unlocks it."""
    schema = OmegaConf.structured(Settings)
    for node in (schema, *dict(schema.items_ex(resolve=False)).values()):
        if isinstance(node, DictConfig):
            OmegaConf.set_readonly(node, False)
    ConfigStore.instance().store("gatefuse_settings", schema)


@contextlib.contextmanager
def own_hydra() -> Iterator[None]:
    """Hydra on our configs. The caller may be a Hydra program too, and gets its own back."""
    register_schema()
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module(CONFIGS, version_base=VERSION_BASE):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


def options_of(group: str) -> list[str]:
    return GlobalHydra.instance().config_loader().get_group_options(group)


def on_gpu(overrides: list[str]) -> bool:
    accelerator = by_key(overrides).get("trainer.accelerator", "").strip("'")
    return accelerator != "cpu" and machine.has_gpu()


def default_choices(overrides: list[str]) -> list[str]:
    """The options that depend on the machine, or on another key."""
    check_groups(overrides)
    given = by_key(overrides)
    experiment = given.get("experiment", "quick" if on_gpu(overrides) else "cpu")
    choices = {"experiment": experiment}
    if experiment == "cpu" and given.get("checkpoint", "null") != "null":
        choices["optimizer"] = "adamw"  # this experiment's own rate would wreck a trained model
    return [f"{group}={option}" for group, option in choices.items() if group not in given]


def compose(overrides: list[str], name: str) -> DictConfig:
    return hydra.compose(name, [*default_choices(overrides), *overrides])


def resolve(config: DictConfig, typed: list[str], command: list[str]) -> Settings:
    """The checked settings, with what each `auto` and each absent folder means on this machine."""
    settings = _frozen(config)
    settings = replace(
        settings, data=with_resolved_sources(settings.data), train=_as_typed(settings.train, typed)
    )
    if settings.recipe == "prepare":  # it takes a GPU run's command on a machine that has none
        settings = replace(
            settings, trainer=TrainerSettings("cpu"), kernels=KernelSettings("eager")
        )
    trainer, wandb = settings.trainer, settings.wandb
    if layout := machine.torchrun_layout():
        trainer = replace(trainer, devices=layout[0], num_nodes=layout[1])
    check(settings := replace(settings, trainer=trainer))
    is_default = wandb.project == WandbSettings.project and "wandb.project" not in by_key(typed)
    return replace(
        for_this_machine(settings),
        wandb=replace(wandb, project_is_default=is_default),
        run_dir=str(user_path(settings.run_dir or new_run_dir(settings.recipe))),
        cache_dir=str(user_path(settings.cache_dir or machine.default_cache_dir())),
        plugins=listed(settings.plugins),
        typed=tuple(typed),
        command=tuple(command),
    )


def _frozen(config: DictConfig) -> Settings:
    """Keys that were added with `+` become `extras`."""
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    extras = {}

    def build(kind: Any, given: dict[str, Any], prefix: str) -> Any:
        known = {field.name: field.type for field in fields(kind) if not field.metadata}
        for key in given.keys() & known:
            _check_container(prefix + key, known[key], given[key])
        extras.update({prefix + key: given[key] for key in given if key not in known})
        return kind(**{key: given[key] for key in given if key in known})

    for name in SECTIONS:
        if name not in values or OmegaConf.is_interpolation(config, name):
            raise UserError(f"{name} cannot be deleted or given a value: write {name}.KEY=VALUE")
    try:
        values |= {name: build(kind, values[name], f"{name}.") for name, kind in SECTIONS.items()}
    except ValueError as error:  # the model's sizes check themselves
        raise UserError(str(error)) from None
    return replace(build(Settings, values, ""), extras=extras)


def _check_container(key: str, annotation: Any, value: Any) -> None:
    """OmegaConf does not check what an interpolation gives to a list or a dict."""
    for container in {dict, list} & set(map(get_origin, (annotation, *get_args(annotation)))):
        if not isinstance(value, container) and (value is not None or container is dict):
            raise UserError(f"{key} must be a {container.__name__}; got {value!r}")


def _as_typed(train: TrainSettings, typed: list[str]) -> TrainSettings:
    """Of keys that say one thing in different units, the last one typed beats the defaults."""
    given = [key_of(each) for each in typed if not each.endswith("=null")]
    unset: set[str] = set()
    for rivals, with_default in ((BUDGETS, ["train.min_steps"]), (CADENCES, [])):
        if chosen := [key for key in given if key in rivals]:
            unset |= {*rivals[1:], *(set(with_default) - set(given))} - {chosen[-1]}
    return replace(train, **{key.removeprefix("train."): None for key in unset})  # type: ignore[arg-type]


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns Hydra's errors into one line with the key, and what it could have been."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from None


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return f"{group} must be one of {', '.join(error.options)}; got {option!r}"
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read {error.override!r}: write KEY=VALUE, and quote a value with signs in it"
        )
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.full_key:
        group, dot, name = cause.full_key.rpartition(".")
        known = getattr(cause.object_type, "__dataclass_fields__", {})
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"did you mean {group}{dot}{close[0]}?" if close else "--help lists the keys"
        return f"unknown key {cause.full_key}: {remedy}"
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        return f"{cause.full_key}: {reason(cause)}"
    return str(error).strip()
