"""Locks that a killed process cannot leave behind for good."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, LeaseCompromise, SoftFileLease

from .terminal import note

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_SECONDS = 30.0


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


@contextlib.contextmanager
def excluding_all_nodes(path: Path) -> Iterator[None]:
    """Raises `TimeoutError` if another process holds `path`. Leaves no new file.

    A file system may have no locks, or locks that hold within one node. So the holder also keeps
    renewing a lease, which another process takes over only once it has gone unrenewed.
    """
    lease = SoftFileLease(
        path.with_suffix(".lease"), lease_duration=LEASE_SECONDS, on_compromise=_stop_at_once
    )
    is_new = not path.exists()
    with holding(path, wait=False):
        try:
            with lease.acquire(timeout=1.2 * LEASE_SECONDS):
                yield
        finally:
            if is_new:
                with contextlib.suppress(OSError):
                    path.unlink()


def _stop_at_once(loss: LeaseCompromise) -> None:
    """Even a last checkpoint would now go among the files of another job."""
    if loss.reason == "refresh-failed":  # a slow or absent disk, and no other job
        note(f"warning: cannot renew {loss.lock_file}: start no second job in that folder")
        return
    note(f"error: this job has lost {loss.lock_file}, so another may be running there")
    os._exit(1)
