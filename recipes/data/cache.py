"""The folders of the cache, and how an entry is found there or made.

A lock only saves work: a file system may have none, or none that holds between nodes. So every
writer builds under a name of its own, and then renames.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from ..base import atomic, locks
from ..base.errors import UserError
from ..base.formats import digest

TAG = "CACHEDIR.TAG"  # by which backup programs, and our own readers, skip a folder
SIGNATURE = "Signature: 8a477f597d28d172789f06886806bc55\n"
CLOCK_TICK = 2e9  # ns; a file that changed more recently could change again with the same times

Entry = TypeVar("Entry")


def cache_folder(path: Path) -> Path:
    if not (atomic.make_folder(path, "cache_dir") / TAG).exists():
        (path / TAG).write_text(SIGNATURE)
    return path


def node_name() -> str:
    """This machine, as a part of a file name."""
    return digest(socket.gethostname())[:16]


def is_cache(folder: Path) -> bool:
    """An entry that lacks the tag is known by its tokens."""
    return (folder / TAG).exists() or (folder / "train.tokens").exists()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A file that appears whole, even if several processes write it at once."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with writing(path) as stream:
        stream.write(text.encode())


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(
        f"cannot write {path}: {error.strerror}; free some space, or choose another cache_dir"
    )


def open_or_build(
    lock: Path, open_entry: Callable[[], Entry], build: Callable[[bool], None]
) -> Entry:
    """Builds an entry only if it is absent or damaged. `build` is told whether the lock is held."""
    with locks.holding(lock) as is_locked:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, EOFError):
            return open_entry()
        build(is_locked)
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
    with locks.holding(memo.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError, KeyError):  # absent or damaged
            stored = json.loads(memo.read_bytes())
            if stored["stamps"] == digest(stamps):
                return stored["found"]
        found = read()
        if all(began - max(modified, changed) > CLOCK_TICK for *_, modified, changed in stamps):
            write_text(memo, json.dumps({"stamps": digest(stamps), "found": found}))
    return found


def remembered_array(cache_dir: Path, key: Any, find: Callable[[], np.ndarray]) -> np.ndarray:
    """What `find` returns, which must depend on `key` alone."""
    file = cache_folder(cache_dir / "files") / f"{digest(key)[:24]}.npy"

    def build(_: bool) -> None:
        found = find()
        with writing(file) as stream:
            np.save(stream, found)

    return open_or_build(file.with_suffix(".lock"), lambda: np.load(file), build)
