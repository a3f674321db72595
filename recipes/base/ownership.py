"""We change only what we wrote. A folder that we write in holds the record of our files there.

A name is entered before its file is made and struck after it is removed, so a kill at any moment
leaves none of ours unlisted.
"""

import contextlib
import os
import pickletools
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from . import atomic, locks
from .errors import UserError
from .formats import VERSIONS, read_json

RECORD = "gatefuse-files.json"  # not hidden, so that `cp run/*` takes it along
# Release 1 kept no record. Each of its recipes left one file that shows what else it wrote.
RELEASE_1 = {
    ".run_id": """config.yaml metrics.jsonl resumes.jsonl summary.json model trace.json
        confusion.png results.json report.html throughput.png arms""",
    "evaluation.json": "loss_by_position.png confusion.png",
    "bench.json": "bench.md bench.html share_of_floor.png",
    **dict.fromkeys(["predictions.jsonl", "generations.jsonl", "dashboard.html", "step.json"], ""),
}
SIGNATURE = rb'[0-9a-f]{12}$|\{\s*"format_version"|<!doctype html>.*<title>The fused arm from'


def written(folder: Path) -> set[str]:
    """Our files and model folders in `folder`, by their paths from there."""
    if (folder / RECORD).exists():
        return set(read_json(folder / RECORD, "files")["files"])
    signed = [name for name in RELEASE_1 if _is_signed(folder / name)]
    names = {each for name in signed for each in (name, *RELEASE_1[name].split())}
    if ".run_id" in signed:
        saved = (folder / "checkpoints").glob("step-*.ckpt")
        names |= {f"checkpoints/{path.name}" for path in saved if path.name == _own_name(path)}
    return {name for name in names if (folder / name).exists()}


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


def _update(folder: Path, entered: set[str], struck: set[str]) -> None:
    before = written(folder)
    if (before | entered) - struck != before or (before and not (folder / RECORD).exists()):
        with locks.holding(folder / ".files.lock"):
            names = sorted((written(folder) | entered) - struck)
            atomic.write_json(
                folder / RECORD, {"format_version": VERSIONS["files"], "files": names}
            )


def _is_signed(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as stream:
        return re.match(SIGNATURE, stream.read(256)) is not None
    return False


def _own_name(checkpoint: Path) -> str | None:
    """Release 1's name for the step that a checkpoint holds, read without torch or unpickling."""
    with contextlib.suppress(Exception), zipfile.ZipFile(checkpoint) as archive:  # any damage
        (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        values = [v for op, v, _ in pickletools.genops(archive.read(index)) if "PUT" not in op.name]
        return f"step-{values[values.index('global_step') + 1]:09d}.ckpt"
    return None
