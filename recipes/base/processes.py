"""Calls a function in a child process, or in one child for each device.

The children run this module, so the caller's own script is never imported again.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .errors import ProcessDied, Stopped, UserError, VerdictFailed, reason, system_errors_explained
from .terminal import escaping_output, note

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=localhost")
# The seconds that torchrun leaves its ranks for their save, if a scheduler signals it too.
TIME_TO_SAVE = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1800"}

_received: list[int] = []  # every signal that `on_stop_signals` has handed on


@contextlib.contextmanager
def on_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Hand SIGINT and SIGTERM to `handler`. Python allows that in the main thread alone."""

    def receive(number: int, _: object) -> None:
        _received.append(number)
        handler(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, receive)
                stack.callback(signal.signal, number, previous)
        yield


@contextlib.contextmanager
def honouring_signals() -> Iterator[None]:
    """A signal that was put off ends the block with `Stopped`, however else that would end.

    Or else one that came in a job's last step, or that killed a child, would let a sweep go on.
    """
    earlier = len(_received)
    try:
        yield
    except (UserError, VerdictFailed) as error:
        if len(_received) == earlier:
            raise
        if isinstance(error, UserError):
            note(f"error: {reason(error)}")  # such as a save that failed
    if len(_received) > earlier:
        raise Stopped(_received[-1])


@contextlib.contextmanager
def restored_environment() -> Iterator[None]:
    """Undoes every change that the block makes to `os.environ`."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@honouring_signals()
def call(
    function: Callable[..., Any],
    *arguments: Any,
    ranks: int = 1,
    environment: dict[str, str] | None = None,
) -> Any:
    """What `function` returns in the first rank, or the error that ended any of them."""
    launcher = [*TORCHRUN, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    importing = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        child = subprocess.Popen(
            [sys.executable, *launcher, "-m", __name__, folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stderr=log,  # torchrun prints a traceback even for an orderly stop
            env=TIME_TO_SAVE | dict(os.environ) | importing | (environment or {}),
            start_new_session=True,  # so that a Ctrl-C arrives once, through this process
        )
        with child, on_stop_signals(_passing_on(child.stdin)):
            while child.poll() is None:  # a blocking wait can sleep through a signal
                time.sleep(0.05)
        files = sorted(Path(folder).glob("*.outcome"))
        outcomes = [pickle.loads(file.read_bytes()) for file in files]
        errors = [each for each in outcomes if isinstance(each, BaseException)]
        mistakes = [error for error in errors if not isinstance(error, KeyboardInterrupt)]
        if len(outcomes) < ranks and not mistakes:
            details = Path(log.name).read_text(errors="replace")[-2000:]
            raise ProcessDied(
                f"a process ended with exit code {child.returncode}\n{details}".strip()
            )
        if errors:  # one rank's mistake interrupts the others, and is the one to report
            raise mistakes[0] if mistakes else errors[0]
    return outcomes[0]


def _passing_on(pipe: Any) -> Callable[[int], None]:
    """Past torchrun, which in torch 2.11 kills its ranks 30 s after a signal, saved or not."""
    sent: list[int] = []

    def send(number: int) -> None:
        if number == signal.SIGINT and number in sent:
            pipe.close()  # a second Ctrl-C does not wait
        if not pipe.closed:
            sent.append(number)
            with contextlib.suppress(BrokenPipeError):
                pipe.write(bytes([number]))

    return send


def _follow_parent() -> None:
    """Takes the parent's signals, and exits when its end of the pipe closes.

    One rank reads each signal. In training it tells the others, and elsewhere it fails.
    """
    while sent := os.read(sys.stdin.fileno(), 1):
        os.kill(os.getpid(), sent[0])
    os._exit(1)


if __name__ == "__main__":
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    threading.Thread(target=_follow_parent, daemon=True).start()
    function, arguments = pickle.loads(Path(sys.argv[1], "call").read_bytes())
    try:
        with system_errors_explained(), escaping_output():
            outcome = function(*arguments)
    except (UserError, VerdictFailed, KeyboardInterrupt) as error:
        outcome = error
    Path(sys.argv[1], f"{os.environ.get('RANK', 0)}.outcome").write_bytes(pickle.dumps(outcome))
    # On a failure torchrun ends the other ranks. Those of a stopped run end by themselves.
    has_failed = isinstance(outcome, BaseException) and not isinstance(outcome, Stopped)
    sys.exit(1 if has_failed else 0)
