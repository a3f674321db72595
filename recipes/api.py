"""`gatefuse.run`, and the way from one job's overrides to its result that both doors share."""

import importlib
import os
from unittest.mock import patch

from .base import atomic, machine, processes
from .base.errors import UserError, VerdictFailed, system_errors_explained
from .base.formats import Record
from .base.terminal import escaping_output
from .config import plugins, stored
from .config.arguments import by_key, for_hydra
from .config.checks import check_budgets
from .config.compose import compose, explained, own_hydra, resolve
from .config.settings import Settings
from .config.unread import warn_of_unread
from .folders.model import with_checkpoint
from .folders.run import RunFolder


def run(*arguments: str) -> Record:
    """Run one job, given as on the command line: `run("experiment=quick", "train.steps=100")`.

    Returns the content of the job's result file, with `run_dir` added; generations and predictions
    are a list under `rows`. Raises `UserError` for a mistake, and `KeyboardInterrupt` once a
    signal has stopped and saved the run.
    """
    for argument in arguments:
        if not isinstance(argument, str) or argument.startswith("-"):
            raise UserError(f"run takes the KEY=VALUE strings of one job; got {argument!r}")
    with patch.dict(os.environ):
        with own_hydra():
            settings = settings_of([*map(for_hydra, arguments)])
        try:
            result = execute(settings)
        except VerdictFailed as failure:
            result = failure.result
    rows = {"rows": list(result["rows"])} if "rows" in result else {}
    return atomic.finite(result | rows) | {"run_dir": settings.run_dir}


@system_errors_explained()
@escaping_output()
def settings_of(typed: list[str], config_name: str = "config") -> Settings:
    """Typed keys beat `config=FILE`, which beats a stored run, which beats `configs/`."""
    with explained():
        check_budgets(by_key(typed))
        config = compose(typed, config_name)
        from_file = stored.from_file(config.config, typed) if config.config else []
        inherited: list[str] = []
        overrides = typed = [*from_file, *typed]
        if config.run_dir and (earlier := RunFolder.at(config.run_dir).stored_run()):
            inherited, typed = stored.from_run(earlier, typed)
        if from_file or inherited:
            config = compose([*inherited, *overrides], config_name)
        command = [each for each in typed if each not in from_file]
        settings = resolve(config, typed, command)
    if machine.is_first_rank():
        warn_of_unread(settings)
    return with_checkpoint(settings)


@system_errors_explained()
@escaping_output()
def execute(settings: Settings) -> Record:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    only_eager = set(settings.kernels.per_op().values()) == {"eager"} and not settings.plugins
    uses_triton = settings.recipe in ("ablate", "bench") or not only_eager
    if uses_triton and settings.device == "cpu" and not machine.triton_interprets():
        # Triton may be imported already, and then only a new process can have its interpreter.
        return processes.call(execute, settings, environment={"TRITON_INTERPRET": "1"})
    plugins.load(settings)
    return importlib.import_module(f".{settings.recipe}", __package__).run(settings)
