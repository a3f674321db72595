"""Checkpoints of plain values: written whole, pruned late, and verified before use."""

import pickle
import zipfile
from pathlib import Path
from typing import IO

import torch

from ..base import atomic, ownership
from ..base.errors import UserError
from ..base.formats import VERSIONS, Record, current
from ..base.terminal import warn
from ..config.arguments import for_shell
from .run import RunFolder, step_of

DAMAGE = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, pickle.UnpicklingError)


def save(folder: RunFolder, content: Record, keep: int) -> None:
    stem = f"checkpoints/step-{content['step']:09d}"
    while not ownership.is_free(folder.path, f"{stem}.ckpt"):  # the user has a file of that name
        stem += ".own"
    path = folder.claim(f"{stem}.ckpt")
    with atomic.replacing(path) as draft, draft.open("wb") as stream:
        write(content, stream)
    # Any later file is a damaged one that the resume skipped.
    earlier = [each for each in folder.checkpoints() if step_of(each) < content["step"]]
    kept = [*earlier, path][-keep:]
    ours = [name for name in ownership.written(folder.path) if name.startswith("checkpoints/")]
    ownership.remove(folder.path, [name for name in ours if folder / name not in kept])


def write(content: Record, stream: IO[bytes]) -> None:
    try:
        torch.save({"format_version": VERSIONS["checkpoint"], **content}, stream)
    except RuntimeError as error:  # how torch reports a write that failed
        raise error.__context__ or error from None


def read(path: Path) -> Record | None:
    """None for a damaged file."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load checks no checksum
            if archive.testzip() is not None:
                return None
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except DAMAGE:
        return None
    return current(content, "checkpoint", path)


def newest(folder: RunFolder, quiet: bool = False) -> Record | None:
    """The content of the newest whole checkpoint; None for a run that has none yet."""
    for path in reversed(folder.checkpoints()):
        if content := read(path):
            return content
        if not quiet:
            warn(f"{path} is damaged, or holds more than plain values; skipping it")
    if folder.checkpoints():
        raise UserError(
            f"every checkpoint in {folder / 'checkpoints'} is damaged: choose another run_dir"
        )
    others = sorted((folder / "checkpoints").glob("*.ckpt"))
    if others and not quiet:
        warn(
            f"{others[-1]} is not of this run, which starts from step 0. To start from its "
            f"weights, give another run_dir and {for_shell('checkpoint', others[-1])}"
        )
    return None
