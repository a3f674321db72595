"""The command line: Hydra's flags and sweeps, error messages and exit codes."""

import os
import signal
import sys
from collections.abc import Callable
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from . import api
from .base.errors import UserError, VerdictFailed
from .config import arguments, compose
from .config.settings import Settings


def main(recipe: Callable[[Settings], object] = api.execute) -> None:
    """Run each job that the arguments describe. A benchmark passes its own `recipe`."""
    given = [*map(arguments.for_hydra, sys.argv[1:])]
    typed = [each for each in given if "=" in each and not each.startswith("-")]
    flags = [each for each in given if each not in typed]
    if not compose.on_gpu(typed):
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # errors then reach the handlers below
    added = compose.default_experiment(typed)
    if "-m" in flags or "--multirun" in flags:
        added.append(_sweep_folder(typed))
    failures: list[Exception] = []

    def job(_: DictConfig) -> None:
        state = HydraConfig.get()
        overrides = [each for each in state.overrides.task if each not in added]
        if state.mode == RunMode.MULTIRUN:
            overrides.append(f"run_dir={arguments.quote(state.runtime.output_dir)}")
        try:
            recipe(api.settings_of(overrides, str(state.job.config_name)))
        except (UserError, VerdictFailed) as failure:  # the rest of a sweep still runs
            failures.append(failure)

    compose.register_schema()
    OmegaConf.register_new_resolver(
        "job_folder", lambda *job: arguments.job_folder(typed, *job), replace=True
    )
    try:
        # Hydra wants its overrides side by side, with no flag between them.
        with patch.object(sys, "argv", [sys.argv[0], *added, *typed, *flags]), compose.explained():
            hydra.main(f"pkg://{compose.CONFIGS}", "config", compose.VERSION_BASE)(job)()
    except UserError as failure:
        failures.append(failure)
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))
    if failures:
        messages = [f"error: {each}" for each in failures if isinstance(each, UserError)]
        sys.exit("\n".join(dict.fromkeys(messages)) or 1)


def _sweep_folder(typed: list[str]) -> str:
    folder = arguments.by_key(typed).get("run_dir", "null")
    return f"hydra.sweep.dir={arguments.new_run_dir('sweep') if folder == 'null' else folder}"
