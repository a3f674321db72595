"""Deletes the cache entries of a hub source that a longer entry has made redundant.

A run keeps reading a deleted entry through its memory map, but on NFS only if its own node deleted
it. So each node marks the entries that it opens, and other nodes leave those alone for a while.
"""

import contextlib
import shutil
import time
from pathlib import Path

from ...base import locks
from ..cache import node_name
from ..reading.pieces import SPLITS

LONGEST_RUN = 7 * 24 * 3600  # seconds for which another node may still read what it has opened
BLOCK = 2**20  # bytes


def mark_as_opened(entry: Path) -> None:
    with contextlib.suppress(OSError):  # it may be another user's
        (entry / f"opened-on-{node_name()}").touch()


def delete_if_redundant(entry: Path, lock: Path, longer: Path) -> None:
    """An entry whose text has since changed on the hub stays, since a run may resume on it."""
    with contextlib.suppress(OSError), locks.holding(lock, wait=False):
        names = [f"{split}.tokens" for split in SPLITS]
        is_contained = all(_starts_with(longer / name, entry / name) for name in names)
        if is_contained and not _is_open_on_another_node(entry):
            shutil.rmtree(entry)


def _starts_with(longer: Path, shorter: Path) -> bool:
    with longer.open("rb") as whole, shorter.open("rb") as start:
        while block := start.read(BLOCK):
            if whole.read(len(block)) != block:
                return False
    return True


def _is_open_on_another_node(entry: Path) -> bool:
    marks = [mark for mark in entry.glob("opened-on-*") if not mark.name.endswith(node_name())]
    return any(time.time() - mark.stat().st_mtime < LONGEST_RUN for mark in marks)
