"""wandb: online only for a user who is logged in, never a prompt, and never fatal."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ..base.errors import reason
from ..base.terminal import warn
from ..config.settings import WandbSettings
from .tables import Table

QUIET = {"silent": True, "console": "off", "init_timeout": 30}


def resolved(settings: WandbSettings) -> dict[str, Any]:
    """The mode, project and entity: ours where they were typed, and else wandb's own."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # else offline runs call home
    import wandb

    own = wandb.setup().settings
    mode = settings.mode or own.mode
    if mode == "online" and not own.api_key:
        with patch.dict(vars(own), mode=mode, silent=True):
            mode = mode if wandb.login(prompt=False, verify=False) else "offline"
        if mode == "offline" and (settings.mode or "WANDB_MODE" in os.environ):
            warn("wandb is not logged in, so it logs offline: run `wandb login`, then `wandb sync`")
    project = (settings.project_is_default and own.project) or settings.project
    return {"mode": mode, "project": project, "entity": settings.entity or own.entity}


def _unless_set(defaults: dict[str, Any]) -> dict[str, Any]:
    """Those for which the user has set no variable. wandb reads the others itself."""
    variables = {name: f"WANDB_{'RUN_' * (name == 'id')}{name.upper()}" for name in defaults}
    return {name: value for name, value in defaults.items() if not os.getenv(variables[name])}


class Tracker:
    """One wandb run. After a failure it warns once and does nothing more."""

    def __init__(
        self, settings: WandbSettings, folder: Path, *, one_of_many: bool = False, **run: Any
    ) -> None:
        """`run` yields to wandb's own variables, but not in what tells `one_of_many` apart."""
        self.run: Any = None
        if settings.mode == "disabled":
            return
        with self._never_fatal():
            destination = resolved(settings)
            import wandb

            resume = "allow" if destination["mode"] == "online" else None
            own = {name: run.pop(name) for name in ("id", "name") if one_of_many}
            self.run = wandb.init(
                **destination,
                **_unless_set(run | {"dir": folder.absolute(), "resume": resume}) | own,
                group=settings.group,
                reinit="create_new",
                settings=wandb.Settings(**_unless_set(QUIET)),
            )

    @contextlib.contextmanager
    def _never_fatal(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            warn(f"going on without wandb, which failed: {reason(error)}")

    def log(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if self.run is not None:
            with self._never_fatal():
                self.run.log(metrics, step=step, commit=True)

    def log_table(self, name: str, table: Table) -> None:
        if self.run is not None:
            import wandb

            with self._never_fatal():
                self.run.log(
                    {name: wandb.Table(list(table.header), [list(row) for row in table.rows])}
                )

    def summarise(self, summary: dict[str, Any]) -> None:
        if self.run is not None:
            with self._never_fatal():
                self.run.summary.update(summary)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        if self.run is not None:
            with self._never_fatal():
                self.run.finish(exit_code=1 if failure else 0)
