"""`recipe=compare`: finished runs side by side, as at the end of a sweep."""

from .base import atomic
from .base.formats import VERSIONS, Record
from .config.arguments import listed, shell_command
from .config.settings import Settings
from .folders.run import RunFolder
from .measuring.comparison.answer import conclude
from .measuring.comparison.groups import grouped
from .measuring.comparison.report import FILES, report
from .measuring.comparison.runs import find_runs
from .measuring.comparison.scoring import comparable


def run(settings: Settings, command: str | None = None) -> Record:
    """`command` is that of the sweep which made the runs."""
    groups = grouped(find_runs(listed(settings.compare.runs)))
    ranked, score = comparable(groups)
    comparison = {
        "format_version": VERSIONS["comparison"],
        "command": command or shell_command(settings),
        **conclude(groups, ranked, score),
    }
    folder = RunFolder.at(settings.run_dir).expecting("comparison.json", *FILES)
    atomic.write_json(folder.claim("comparison.json"), comparison)
    report(comparison, ranked or groups, score, folder.path, settings.wandb)
    return comparison
