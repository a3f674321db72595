"""Tokens, epochs and seconds, each as a number of steps."""

import itertools
import shutil
from pathlib import Path

import pytest

import gatefuse
from gatefuse.recipes.training.timing import Timestamp
from running import metric, read_config, refusal, train


@pytest.fixture
def unbudgeted(small):
    return [argument for argument in small if not argument.startswith("train.steps")]


def test_tokens_are_rounded_up_to_a_step_stored_and_extended(unbudgeted, finished):
    run_dir = train(*unbudgeted, f"train.tokens={5 * 160 + 1}", "run_dir=run")
    assert metric(run_dir) == metric(finished)
    assert read_config(run_dir)["train"]["steps"] == 6
    assert gatefuse.run("run_dir=run", f"train.tokens={7 * 160}")["steps"] == 7
    assert gatefuse.run("run_dir=run", "train.steps=8")["steps"] == 8
    assert read_config(run_dir)["train"]["tokens"] is None


def test_epochs_take_the_fewest_steps_that_read_so_much(unbudgeted):
    *_, before, last = metric(train(*unbudgeted, "train.epochs=0.2"), "train/epochs")
    assert before < 0.2 <= last


def test_seconds_are_timed_once_and_the_trial_leaves_no_trace(unbudgeted, finished, monkeypatch):
    taken = itertools.count()
    trial = [3, 2, 1, 1]  # its steps between readings of the clock, at half a second each

    def seconds_since(self, earlier, wait=Timestamp.seconds_since):
        wait(self, earlier)  # for the GPU, whose losses are read after it
        return 0.5 * trial[index] if (index := next(taken)) < len(trial) else 0.1

    monkeypatch.setattr(Timestamp, "seconds_since", seconds_since)
    run_dir = train(*unbudgeted, "train.seconds=3", "run_dir=run")
    assert metric(run_dir) == metric(finished)
    max(Path("run/checkpoints").iterdir()).unlink()
    assert metric(train(*unbudgeted, "train.seconds=3", "run_dir=run")) == metric(finished)
    assert gatefuse.run("run_dir=run", "train.seconds=4")["steps"] == 8


def test_what_cannot_be_a_budget_is_refused(unbudgeted, finished):
    assert "give only one" in refusal(*unbudgeted, "train.epochs=1", "train.seconds=1")
    assert "train.seconds must be more than 0" in refusal(*unbudgeted, "train.seconds=0")
    assert "at equal steps" in refusal(*unbudgeted, "recipe=ablate", "train.seconds=1")
    shutil.copytree(finished, "run")
    assert "extend it with train.steps" in refusal("run_dir=run", "train.seconds=1")
