"""The ways in which a job ends early or badly."""

import contextlib
from collections.abc import Iterator
from typing import Any

NO_COMPILER = "Triton finds no C compiler: install gcc or clang"


class UserError(ValueError):
    """A mistake in the settings or the inputs. Its message names the key or file, and a remedy."""


class OutOfMemory(UserError):
    """The device's memory ran out; a smaller micro-batch may fit."""


class ProcessDied(UserError):
    """A child process was killed, or crashed."""


class Stopped(KeyboardInterrupt):
    """A signal ended training. The argument is its number."""


class VerdictFailed(Exception):
    """The job finished, and its result is bad news: the command line exits with 1."""

    def __init__(self, result: dict[str, Any]) -> None:
        self.result = result


def reason(error: BaseException) -> str:
    """The first line of a library's error, fit to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextlib.contextmanager
def system_errors_explained() -> Iterator[None]:
    """What the machine can refuse at any place: a path, a compiler, or memory."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise UserError(f"cannot use {error.filename!s:.200}: {error.strerror}") from error
    except (MemoryError, RuntimeError) as error:
        if "Failed to find C compiler" in str(error):
            raise UserError(f"{NO_COMPILER}, or set kernels=eager") from None
        if isinstance(error, RuntimeError) and "can't allocate memory" not in str(error):
            raise
        raise OutOfMemory(
            "out of memory on the CPU: lower train.micro_batch_size or train.seq_len, or choose a "
            "smaller model"
        ) from None
