"""The folders of the cache, and how an entry is found there or made."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from ..base import atomic
from ..base.formats import digest

TAG = "CACHEDIR.TAG"  # by which backup programs, and our own readers, pass over a folder
SIGNATURE = "Signature: 8a477f597d28d172789f06886806bc55\n"
CLOCK_TICK = (
    2e9  # ns; a file that was changed more recently could change again under the same stamp
)

Entry = TypeVar("Entry")


def cache_folder(path: Path) -> Path:
    if not (atomic.make_folder(path, "cache_dir") / TAG).exists():
        (path / TAG).write_text(SIGNATURE)
    return path


def is_cache(folder: Path) -> bool:
    """An entry that lacks the tag is known by its tokens."""
    return (folder / TAG).exists() or (folder / "train.tokens").exists()


def open_or_build(lock: Path, open_entry: Callable[[], Entry], build: Callable[[], None]) -> Entry:
    """Builds an entry only if it is absent or damaged. Processes take turns."""
    with FileLock(lock):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return open_entry()
        build()
        return open_entry()


def stamp(path: Path) -> list[Any]:
    """Changes when the file does, even if its time of modification is put back."""
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def remembered(cache_dir: Path, key: Any, files: Sequence[Path], read: Callable[[], Any]) -> Any:
    """What `read` finds in `files`, as plain values, which are kept until a file changes."""
    began = time.time_ns()
    stamps = [stamp(file) for file in files]
    name = digest([key, [path for path, *_ in stamps]])[:24]
    memo = cache_folder(cache_dir / "files") / f"{name}.json"
    with FileLock(memo.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError, KeyError):  # absent or damaged
            stored = json.loads(memo.read_bytes())
            if stored["stamps"] == digest(stamps):
                return stored["found"]
        found = read()
        if all(began - max(modified, changed) > CLOCK_TICK for *_, modified, changed in stamps):
            atomic.write_text(memo, json.dumps({"stamps": digest(stamps), "found": found}))
    return found
