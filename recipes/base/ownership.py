"""We change only what we wrote. A folder that we write in holds the record of our files there.

A name is added before its file is made, and dropped after it is removed, so a kill at any moment
leaves none of ours unlisted.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from . import atomic, locks, migrate
from .errors import UserError
from .formats import VERSIONS, read_json

RECORD = "gatefuse-files.json"  # not hidden, so that `cp run/*` takes it along


def written(folder: Path) -> set[str]:
    """Our files and model folders in `folder`, by their paths from there."""
    if (folder / RECORD).exists():
        return set(read_json(folder / RECORD, "files")["files"])
    return migrate.files_of_unlisted_folder(folder)


def is_free(folder: Path, name: str) -> bool:
    return not os.path.lexists(folder / name) or name in written(folder)


def require_free(folder: Path, names: Iterable[str]) -> None:
    """For a recipe to call before its work, with the names that it will write after it."""
    for name in names:
        if not is_free(folder, name):
            raise UserError(
                f"{folder / name} would be replaced, and gatefuse did not write it: "
                "move it, or choose another run_dir"
            )


def claim(folder: Path, name: str) -> Path:
    """The path at which we may write `name`."""
    atomic.make_folder((folder / name).parent, "run_dir")
    require_free(folder, [name])
    _update(folder, {name}, set())
    return folder / name


def remove(folder: Path, names: Iterable[str]) -> None:
    """Those of `names` that are our files, with any draft that a kill left of them."""
    ours = written(folder).intersection(names)
    for name in ours:
        atomic.remove_file(folder / name)
    _update(folder, set(), ours)


def _update(folder: Path, added: set[str], dropped: set[str]) -> None:
    before = written(folder)
    lacks_record = before and not (folder / RECORD).exists()
    if lacks_record or added - before or dropped & before:
        with locks.holding(folder / ".files.lock"):
            names = sorted((written(folder) | added) - dropped)  # read again, under the lock
            record = {"format_version": VERSIONS["files"], "files": names}
            atomic.write_json(folder / RECORD, record)
