"""The ways in which a job ends early or badly."""

from typing import Any


class UserError(ValueError):
    """A mistake in the settings or the inputs. Its message names the key or file, and a remedy."""


class OutOfMemory(UserError):
    """The device's memory ran out; a smaller micro-batch may fit."""


class Stopped(KeyboardInterrupt):
    """A signal ended training. The argument is its number."""


class VerdictFailed(Exception):
    """The job finished, and its result is bad news: the command line exits with 1."""

    def __init__(self, result: dict[str, Any]) -> None:
        self.result = result


def reason(error: BaseException) -> str:
    """The first line of a library's error, fit to quote in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
