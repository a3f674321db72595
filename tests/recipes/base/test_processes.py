"""What a child process hands back."""

import os
from pathlib import Path

import pytest

from gatefuse import UserError
from gatefuse.recipes.base import atomic, processes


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
