"""The folders of the cache, and facts about files that are kept there until the files change."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..base import atomic
from ..base.formats import digest

TAG = "CACHEDIR.TAG"  # by which backup programs, and our own readers, pass over a folder
SIGNATURE = "Signature: 8a477f597d28d172789f06886806bc55\n"
CLOCK_TICK = 2e9  # ns; a file that was changed more lately could change again under the same stamp


def cache_folder(path: Path) -> Path:
    if not (atomic.make_folder(path, "cache_dir") / TAG).exists():
        (path / TAG).write_text(SIGNATURE)
    return path


def is_cache(folder: Path) -> bool:
    return (folder / TAG).exists() or (folder / "train.tokens").exists()  # as release 1's have


def stamp(path: Path) -> list[Any]:
    """Changes when the file does, even if its time of modification is put back."""
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def remembered(cache_dir: Path, key: Any, files: Sequence[Path], read: Callable[[], Any]) -> Any:
    """What `read` finds in `files`, as plain values. Of the ranks of a node, only one reads."""
    began, stamps = time.time_ns(), list(map(stamp, files))
    name = digest([key, [each[0] for each in stamps]])[:24]
    memo = cache_folder(cache_dir / "files") / f"{name}.json"
    with FileLock(memo.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError, KeyError):  # absent or damaged
            if (stored := json.loads(memo.read_bytes()))["stamps"] == digest(stamps):
                return stored["found"]
        found = read()
        if all(began - max(each[2:]) > CLOCK_TICK for each in stamps):
            atomic.write_text(memo, json.dumps({"stamps": digest(stamps), "found": found}))
    return found
