"""Terminal output. Markup is off, so that a user's text and paths print as they are."""

import contextlib
import io
import re
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
LOG_SECONDS = 10  # between a counter's lines, where the output is no terminal


def say(message: str = "", style: str | None = None) -> None:
    console.print(CONTROL.sub("\ufffd", message), style=style)


def write(text: str) -> None:
    """A model's text, exactly. Only a terminal, which would obey control characters, is spared."""
    print(CONTROL.sub("\ufffd", text) if console.is_terminal else text, end="", flush=True)


@contextlib.contextmanager
def escaping_output() -> Iterator[None]:
    """A character that the output's encoding lacks is written as its escape, as on stderr."""
    with contextlib.ExitStack() as stack:
        if isinstance(sys.stdout, io.TextIOWrapper):
            stack.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
            sys.stdout.reconfigure(errors="backslashreplace")
        yield


def note(message: str) -> None:
    """On stderr, so that it stays out of a generated text that goes down a pipe."""
    print(message, file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}", "yellow")


@contextlib.contextmanager
def counter(description: str, unit: str) -> Iterator[Callable[[int], None]]:
    """Progress of work whose size is not known. Yields a function that adds to the count."""
    if not console.is_terminal:
        say(f"{description} ...")
    total, logged = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal total, logged
        total += count
        line = f"{description}: {total:,} {unit}"
        if console.is_terminal:
            status.update(Text(line))
        elif time.monotonic() - logged >= LOG_SECONDS:
            say(line)
            logged = time.monotonic()

    with console.status(Text(description)) as status:
        yield advance
