"""The operating system's lock on a file, which a killed process cannot leave behind."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def holding(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yields false on a file system that has no locks. Raises `TimeoutError` for one in use."""
    # filelock's own fallback is a marker file, which would block a job requeued on another node.
    lock = FileLock(path, blocking=wait, fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
        yield lock.is_locked
