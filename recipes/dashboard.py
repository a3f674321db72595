"""`recipe=dashboard`: the history of ablations, as a saved wandb workspace and as a local page."""

import shlex

from .base.errors import UserError, reason
from .base.formats import Record
from .base.machine import user_path
from .base.terminal import say
from .config.settings import Settings
from .folders.run import RunFolder
from .measuring.ablation.history import past_results, write_history
from .reporting import tracking


def run(settings: Settings) -> Record:
    folder = user_path(settings.dashboard.results)
    history = past_results(folder)
    if history:
        page = RunFolder.at(settings.run_dir).claim("dashboard.html")
        write_history(history, page)
        say(f"The history of the ablations under {folder} is in {page}")
    else:
        say(f"No results.json under {folder}: run recipe=ablate, or set dashboard.results")

    destination = tracking.resolved(settings.wandb)
    if destination["mode"] == "online":
        say(f"The wandb workspace is at {_save_workspace(destination)}")
    else:
        say(
            "wandb is offline, so no workspace was saved. To get one, run `wandb login`, upload "
            f"past runs with\n  find {shlex.quote(str(folder))} -type d -name 'offline-run-*' "
            "-exec wandb sync {} +\nand run recipe=dashboard again."
        )
    return {}


def _save_workspace(destination: Record) -> str:
    from .measuring.ablation.workspace import save_workspace  # slow to import

    try:
        return save_workspace(destination["entity"], destination["project"])
    except Exception as error:  # from the network, the server or the client
        raise UserError(
            f"wandb did not save the workspace: {reason(error)}. "
            "Check wandb.entity and wandb.project"
        ) from error
