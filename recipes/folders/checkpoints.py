"""Checkpoints of plain values: written whole, pruned late, and verified before use."""

import pickle
import zipfile
from pathlib import Path

import torch

from ..base import atomic
from ..base.errors import UserError
from ..base.formats import VERSIONS, Record, check_version
from ..base.terminal import warn
from .run import RunFolder

DAMAGE = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, pickle.UnpicklingError)


def save(folder: RunFolder, content: Record, keep: int) -> None:
    parent = atomic.make_folder(folder / "checkpoints", "run_dir")
    path = parent / f"step-{content['step']:09d}.ckpt"
    with atomic.replacing(path) as draft, draft.open("wb") as stream:
        try:
            torch.save({"format_version": VERSIONS["checkpoint"], **content}, stream)
        except RuntimeError as error:  # how torch reports a write that failed
            raise error.__context__ or error from None
    # Any later file is a damaged one that the resume passed over.
    kept = [each for each in folder.checkpoints() if each <= path][-keep:]
    for each in {*folder.checkpoints(), *parent.glob(".step-*.ckpt.draft")} - set(kept):
        each.unlink()


def read(path: Path) -> Record | None:
    """None for a damaged file."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load checks no checksum
            if archive.testzip() is not None:
                return None
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except DAMAGE:
        return None
    return check_version(content, "checkpoint", path)


def newest(folder: RunFolder, quiet: bool = False) -> Record | None:
    """The content of the newest whole checkpoint; None for a run that has none yet."""
    for path in reversed(folder.checkpoints()):
        if content := read(path):
            return content
        if not quiet:
            warn(f"{path} is damaged, or holds more than plain values; passing over it")
    if folder.checkpoints():
        raise UserError(
            f"no checkpoint in {folder / 'checkpoints'} is whole: choose another run_dir"
        )
    return None
