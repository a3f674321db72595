"""We change only what we wrote. A folder that we write in holds the record of our files there.

A name is added before its file is made, and dropped after it is removed, so a kill at any moment
leaves none of ours unlisted. The caller holds the folder's lock.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from . import atomic, migrate
from .errors import UserError
from .formats import VERSIONS, read_json

RECORD = "gatefuse-files.json"  # not hidden, so that `cp run/*` takes it along
EARLIER = "earlier-"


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


def set_aside(folder: Path, name: str) -> None:
    """Renames a result of ours, so that it is neither lost nor taken for that of a later job."""
    if name in written(folder) and (folder / name).exists():
        (folder / name).replace(claim(folder, EARLIER + name))
        _update(folder, set(), {name})


def drop_replaced(folder: Path) -> None:
    """Removes each result that was set aside, and has been written again since."""
    ours = written(folder)
    if replaced := [name for name in ours if EARLIER + name in ours and (folder / name).exists()]:
        remove(folder, [EARLIER + name for name in replaced])


def _update(folder: Path, added: set[str], dropped: set[str]) -> None:
    before = written(folder)
    names = (before | added) - dropped
    if names != before or (before and not (folder / RECORD).exists()):
        record = {"format_version": VERSIONS["files"], "files": sorted(names)}
        atomic.write_json(folder / RECORD, record)
