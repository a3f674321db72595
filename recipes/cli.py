"""The command line: Hydra's flags and sweeps, error messages and exit codes."""

import os
import shlex
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from . import api
from .base import machine
from .base.errors import UserError, VerdictFailed, reason, system_errors_explained
from .base.terminal import escaping_output, say, warn
from .config import arguments, compose
from .config.help import help_text
from .config.settings import TRAINING_RECIPES, CompareSettings, Settings


@escaping_output()
def main(recipe: Callable[[Settings], object] = api.execute) -> None:
    """Run each job that the arguments describe. A benchmark passes its own `recipe`."""
    given = [arguments.for_hydra(arguments.undashed(each)) for each in sys.argv[1:]]
    typed = [each for each in given if "=" in each and not each.startswith("-")]
    flags = [each for each in given if each not in typed]
    if not compose.on_gpu(typed):
        os.environ["TRITON_INTERPRET"] = "1"
    failures: list[Exception] = []
    try:
        with compose.explained(), system_errors_explained():
            if flags in (["--help"], ["-h"]):
                with compose.own_hydra():
                    say(help_text(compose.compose(typed, "config")))
            else:
                _run_jobs(recipe, typed, flags, failures)
    except UserError as failure:
        failures.append(failure)
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))
    if failures:
        messages = [f"error: {each}" for each in failures if isinstance(each, UserError)]
        sys.exit("\n".join(dict.fromkeys(messages)) or 1)


def _run_jobs(
    recipe: Callable[[Settings], object],
    typed: list[str],
    flags: list[str],
    failures: list[Exception],
) -> None:
    added = [] if "--hydra-help" in flags else compose.default_choices(typed)  # it loads none
    folder = arguments.by_key(typed).get("run_dir", "null")
    if "-m" in flags or "--multirun" in flags:
        folder = str(arguments.new_run_dir("sweep")) if folder == "null" else folder
        added.append(f"hydra.sweep.dir={folder}")
    swept: list[tuple[Settings, str]] = []  # each finished training job, and its sweep's folder

    def job(_: DictConfig) -> None:
        state = HydraConfig.get()
        overrides = [each for each in state.overrides.task if each not in added]
        if sweeps := state.mode == RunMode.MULTIRUN:
            overrides.append(f"run_dir={arguments.quote(state.runtime.output_dir)}")
        try:
            settings = api.settings_of(overrides, str(state.job.config_name))
            recipe(replace(settings, in_sweep=sweeps))
        except (UserError, VerdictFailed) as failure:
            failures.append(failure.with_traceback(None))  # whose frames would hold GPU memory
            failure.__context__ = failure.__cause__ = None
            if sweeps and isinstance(failure, UserError):
                warn(f"job {state.job.num} failed, and the sweep goes on: {failure}")
        except Exception as error:
            if not sweeps:
                raise
            traceback.print_exc()
            failures.append(
                UserError(f"job {state.job.num}: {type(error).__name__}: {reason(error)}")
            )
        else:
            if sweeps and settings.recipe in TRAINING_RECIPES and recipe is api.execute:
                swept.append((settings, state.sweep.dir))

    compose.register_schema()
    OmegaConf.register_new_resolver(
        "job_folder", lambda *job: arguments.job_folder(typed, *job), replace=True
    )
    os.environ["HYDRA_FULL_ERROR"] = "1"  # errors then reach `main`
    # Hydra wants its overrides side by side, with no flag between them.
    with patch.object(sys, "argv", [sys.argv[0], *added, *typed, *flags]):
        hydra.main(f"pkg://{compose.CONFIGS}", "config", compose.VERSION_BASE)(job)()
    if swept and machine.is_first_rank():
        from . import compare

        runs = CompareSettings([settings.run_dir for settings, _ in swept])
        command = ["gatefuse", *(each for each in sys.argv[1:] if not each.startswith("run_dir="))]
        compare.run(replace(swept[0][0], compare=runs, run_dir=swept[0][1]), shlex.join(command))
