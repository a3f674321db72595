"""`gatefuse.run`, and the steps from overrides to a result that the command line shares."""

import importlib
import os
from dataclasses import replace

from .base import atomic, clock, machine, processes
from .base.errors import UserError, VerdictFailed, system_errors_explained
from .base.formats import Record
from .base.terminal import escaping_output
from .config import plugins
from .config.arguments import for_hydra, parsed
from .config.compose import explained, own_hydra, settings_from
from .config.settings import Settings
from .config.unread import warn_of_unread
from .folders import owning
from .folders.run import RunFolder
from .folders.start import with_checkpoint, without_unused_pointer


def run(*arguments: str) -> Record:
    """Run one job, given as on the command line: `run("experiment=quick", "train.steps=100")`.

    Returns the content of the job's result file, with `run_dir` added; generations and predictions
    are a list under `rows`. Raises `UserError` for a mistake, and `KeyboardInterrupt` once a
    signal has stopped and saved the run.
    """
    for argument in arguments:
        if not isinstance(argument, str) or argument.startswith("-"):
            raise UserError(f"run takes the KEY=VALUE strings of one job; got {argument!r}")
    with processes.restored_environment():
        with own_hydra():
            settings = settings_of([for_hydra(each) for each in arguments])
        try:
            result = execute(settings)
        except VerdictFailed as failure:
            result = failure.result
    if "rows" in result:
        result = result | {"rows": list(result["rows"])}
    return atomic.finite(result) | {"run_dir": settings.run_dir}


@system_errors_explained()
@escaping_output()
def settings_of(overrides: list[str], config_name: str = "config") -> Settings:
    """The settings of one job, from overrides in Hydra's grammar."""
    with explained():
        run_dir = parsed(overrides).get("run_dir")
        stored_run = RunFolder.at(run_dir).stored_run() if run_dir else None
        settings = settings_from(overrides, stored_run, config_name)
    if machine.is_first_rank():
        warn_of_unread(settings)
    return without_unused_pointer(with_checkpoint(settings))


@system_errors_explained()
@escaping_output()
def execute(settings: Settings) -> Record:
    """Child processes work under the lock of this one, and end with it."""
    settings = replace(settings, started_at=settings.started_at or clock.now())
    with processes.honouring_signals(), owning.for_job(settings):
        return _run_recipe(settings)


def _run_recipe(settings: Settings) -> Record:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    only_eager = set(settings.kernels.per_op().values()) == {"eager"} and not settings.plugins
    uses_triton = settings.recipe in ("ablate", "bench") or not only_eager
    if uses_triton and settings.device == "cpu" and not machine.triton_interprets():
        # Triton may be imported already, and then only a new process can have its interpreter.
        return processes.call(_run_recipe, settings, environment={"TRITON_INTERPRET": "1"})
    with plugins.loaded(settings):
        return importlib.import_module(f".{settings.recipe}", __package__).run(settings)
