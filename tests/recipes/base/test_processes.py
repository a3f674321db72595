"""What a child process hands back."""

import os
import signal
from pathlib import Path

import pytest

from gatefuse import UserError
from gatefuse.recipes.base import atomic, processes

SLOW_SAVE = """
import os, signal, time
from pathlib import Path
signal.signal(signal.SIGTERM, lambda *_: Path("signalled").touch())
rank = os.environ["RANK"]
Path(f"ready-{rank}").touch()
while rank == "0" and not Path("ready-1").exists():
    time.sleep(0.05)
if rank == "0":
    os.kill(parent, signal.SIGTERM)
while not Path("signalled").exists():
    time.sleep(0.05)
time.sleep(2)
Path(f"saved-{rank}").touch()
"""


def test_result_comes_back_from_the_environment_asked_for():
    assert processes.call(os.getenv, "COLOUR", environment={"COLOUR": "red"}) == "red"
    assert "COLOUR" not in os.environ


def test_mistake_is_raised_here():
    Path("file").touch()
    with pytest.raises(UserError, match="choose another run_dir"):
        processes.call(atomic.make_folder, Path("file/inside"), "run_dir")


def test_death_is_named():
    with pytest.raises(UserError, match="exit code 7"):
        processes.call(os._exit, 7)


def test_child_that_a_signal_ends_is_a_stop_and_no_failure_to_go_on_from():
    with pytest.raises(KeyboardInterrupt) as stop:
        processes.call(exec, f"import os, time; os.kill({os.getpid()}, 15); time.sleep(400)", {})
    assert stop.value.args == (signal.SIGTERM,)


def test_second_ctrl_c_does_not_wait_for_a_child_that_puts_off_the_first():
    stubborn = """
import os, signal, time
signal.signal(signal.SIGINT, lambda *_: os.kill(os.getppid(), 2))
os.kill(os.getppid(), signal.SIGINT)
for _ in range(1200):  # one long sleep can begin between a signal and its handler
    time.sleep(0.05)
open("finished", "w")
"""
    with pytest.raises(KeyboardInterrupt):
        processes.call(exec, stubborn, {})
    assert not Path("finished").exists()


def test_ranks_outlive_torchruns_patience_to_save(monkeypatch):
    """The patience is cut from 30 s to 1 s, and the save takes 2 s."""
    assert int(processes.call(os.getenv, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")) > 600
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    with pytest.raises(KeyboardInterrupt):
        processes.call(exec, SLOW_SAVE, {"parent": os.getpid()}, ranks=2)
    assert sorted(path.name for path in Path().glob("saved-*")) == ["saved-0", "saved-1"]
