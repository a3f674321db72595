"""`recipe=compare`: finished runs side by side, as at the end of a sweep."""

from .base import atomic
from .base.formats import VERSIONS, Record
from .config.arguments import listed, shell_command
from .config.settings import Settings
from .folders.run import RunFolder
from .measuring.comparison.groups import describe, differing_keys, find_runs, grouped
from .measuring.comparison.ranking import rank
from .measuring.comparison.report import report


def run(settings: Settings, command: str | None = None) -> Record:
    """`command` is that of the sweep which made the runs."""
    runs = find_runs(listed(settings.compare.runs))
    groups, keys = grouped(runs), differing_keys(runs)
    comparison = {
        "format_version": VERSIONS["comparison"],
        "command": command or shell_command(settings),
        **rank([describe(name, group, keys) for name, group in groups.items()], groups),
    }
    folder = RunFolder.at(settings.run_dir).expecting("comparison.html")
    atomic.write_json(folder.claim("comparison.json"), comparison)
    report(comparison, groups, folder.path, settings.wandb)
    return comparison
