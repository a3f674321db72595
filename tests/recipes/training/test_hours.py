"""`train.hours` bounds the whole command. Here a step takes ten seconds, on a clock of our own."""

import json
import signal
from pathlib import Path

import pytest

import gatefuse
from fake_clock import FakeClock
from gatefuse.recipes import pretrain
from gatefuse.recipes.data.splitting import text
from gatefuse.recipes.data.tokenising import writing
from gatefuse.recipes.folders import checkpoints
from gatefuse.recipes.folders.model import StoredModel
from gatefuse.recipes.reporting.tracking import Tracker
from gatefuse.recipes.tasks import shuffle
from gatefuse.recipes.training import job, samples
from gatefuse.recipes.training.state import TrainState
from running import (
    ROOT,
    command,
    finish,
    json_lines,
    metric,
    read_config,
    read_json,
    refusal,
    signal_after,
    start,
    train,
)

SECONDS = 900
TWO_RANKS = """
import os, sys
sys.path.insert(0, sys.argv.pop(1))
from fake_clock import FakeClock
from gatefuse.recipes import cli
clock = FakeClock()
if os.environ["RANK"] == "0":
    clock.step_seconds = lambda: 10 if clock.elapsed < 200 else 20
cli.main()
print(f"rank {os.environ['RANK']} took {clock.elapsed:.0f} s")
"""


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch.setattr)


@pytest.fixture
def timed(small):
    kept = [each for each in small if not each.startswith("train.steps")]
    cheap = ("trainer.accelerator=cpu", "model.layers=1", "train.batch_size=2")
    seldom = ("train.validate_every=20", "train.checkpoint_every=20")
    return (*kept, *cheap, *seldom, f"train.hours={SECONDS / 3600}", "run_dir=run")


def steps_of(run_dir="run"):
    return read_json(Path(run_dir, "summary.json"))["steps"]


def test_imports_tokenising_validation_and_saving_all_count(timed, clock, monkeypatch):
    monkeypatch.setattr(pretrain, "_show_sample", lambda job: None)
    clock.elapsed = 100  # since the process began
    clock.charge(job, "load", lambda *_: 100)
    clock.charge(TrainState, "validate", lambda *_: 25)
    clock.charge(checkpoints, "write", lambda *_: 15)
    assert command(*timed) == 0
    assert 0.9 * SECONDS < clock.elapsed < SECONDS
    assert read_config(Path("run"))["train"]["steps"] == steps_of()


@pytest.mark.parametrize(("given", "validations"), [((), 2), (("train.validations=5",), 5)])
def test_slow_validations_of_a_preset_leave_the_time_to_the_steps(small, clock, given, validations):
    clock.charge(TrainState, "validate", lambda *_: 40)
    data = [each for each in small if each.startswith(("data", "cache_dir", "wandb"))]
    cheap = ("tokenizer=bytes", "train.seq_len=32", "trainer.accelerator=cpu")
    run_dir = train("experiment=auto", *data, *cheap, *given, f"train.hours={SECONDS / 3600}")
    assert len(metric(run_dir, "val/loss")) == validations


@pytest.mark.parametrize(("tokenising", "warns"), [(100, False), (600, True)])
def test_start_that_leaves_an_auto_model_too_little_time_is_named(
    timed, clock, capsys, tokenising, warns
):
    clock.charge(job, "load", lambda *_: tokenising)
    train(*timed, "model=auto")
    printed = capsys.readouterr()
    assert ("for which model=auto chose its size" in printed.out + printed.err) == warns


@pytest.mark.parametrize("pause", ["best", "sample"])
def test_what_follows_each_validation_is_in_the_plan(timed, clock, monkeypatch, pause):
    timed = (*timed, "train.validate_every=8", f"train.keep_best={pause == 'best'}")
    if pause == "best":
        clock.charge(checkpoints, "write", lambda *_: 20)
        clock.charge(StoredModel, "save", lambda *_: 10)
    else:
        monkeypatch.setattr(Tracker, "_attempt", lambda *_: None)  # wandb itself is not needed
        monkeypatch.setattr(Tracker, "is_recording", True)
        timed = (*timed, "wandb.mode=offline")
        clock.charge(samples, "_eager_view", lambda *_: 10)
    run_dir = train(*timed)
    assert 0.9 * SECONDS < clock.elapsed < SECONDS
    assert not (run_dir / "resumes.jsonl").exists()  # which would record a moved end


def test_run_that_falls_behind_ends_sooner_and_at_the_floor(timed, clock, capsys):
    clock.step_seconds = lambda: 10 if clock.elapsed < 200 else 20
    run_dir = train(*timed)
    assert 0.9 * SECONDS < clock.elapsed < SECONDS
    moves = [each["changes"]["train.steps"] for each in json_lines(run_dir / "resumes.jsonl")]
    assert moves[0][0] > 75 and moves[-1][1] == steps_of() < 50 and len(moves) <= 3
    assert metric(run_dir, "train/lr")[-1] == pytest.approx(1e-4)
    assert f"will end at step {steps_of()}" in capsys.readouterr().out

    spent = clock.elapsed  # the same command finds the run finished, and tries no step
    assert gatefuse.run(*timed)["steps"] == moves[-1][1] and clock.elapsed == spent


def test_stall_past_the_time_ends_the_run_at_once_with_a_model(timed, clock):
    clock.step_seconds = lambda: 10 if clock.elapsed < 150 else 1000
    run_dir = train(*timed)
    assert clock.elapsed == 1150 and (run_dir / "model").is_dir()


def test_resume_keeps_the_stored_numbers_and_other_hours_are_that_commands(
    timed, clock, monkeypatch
):
    timed = (*timed, "train.hours=0.1", "optimizer.lr=auto", "optimizer.weight_decay=auto")
    whole = train(*timed, "run_dir=whole")
    stop = "gatefuse.recipes.training.state:TrainState.update", 12, signal.SIGTERM
    signal_after(*stop, monkeypatch.setattr)
    with pytest.raises(KeyboardInterrupt):
        train(*timed)
    clock.step_seconds = lambda: 5  # a faster machine, on which a new plan would differ
    assert metric(train(*timed)) == metric(whole)

    before = clock.elapsed
    longer = train("run_dir=run", "train.hours=0.05")
    assert 0.8 * 180 < clock.elapsed - before < 180 and steps_of() > steps_of(whole)
    assert read_config(longer)["optimizer"] == read_config(whole)["optimizer"]


def test_seeds_that_take_different_steps_are_compared_as_one_group(timed, clock):
    timed = (*timed, "train.hours=0.07", "train.validations=2", "optimizer.lr=auto")
    train(*timed, "run_dir=runs/steady")
    slows_at = clock.elapsed + 100
    clock.step_seconds = lambda: 10 if clock.elapsed < slows_at else 20
    train(*timed, "seed=1", "run_dir=runs/behind")
    assert steps_of("runs/behind") < steps_of("runs/steady")
    comparison = gatefuse.run("recipe=compare", "compare.runs=runs", "wandb.mode=disabled")
    assert [group["seeds"] for group in comparison["groups"]] == [[0, 1]]


def test_time_that_is_gone_before_the_first_step_is_refused_with_the_cause(timed, clock):
    clock.charge(job, "load", lambda *_: SECONDS)
    assert "leaves no time for a step: it takes 970 s to start" in refusal(*timed)
    assert not Path("run").exists()
    assert "at equal steps" in refusal(*timed, "recipe=ablate")


def test_slow_hub_source_is_read_only_as_far_as_the_time_left_can_train(timed, clock, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("hub").absolute())
    monkeypatch.setattr(text, "HEAD", 3000)
    monkeypatch.setattr(shuffle, "SMALLEST_WINDOW", 8)
    monkeypatch.setattr("gatefuse.recipes.data.tokenising.entries.OPENING", 100)
    Path("web").mkdir()
    rows = (json.dumps({"text": f"{number:<39}"}) for number in range(2000))
    Path("web/train.jsonl").write_text("\n".join(rows))
    clock.charge(writing.SplitWriter, "add", lambda *_: 5)  # a step's text takes as long as it
    given = [each for each in timed if not each.startswith("data")]
    run_dir = train(*given, "data=hub", "data.name=web", "cache_dir=cache")
    assert 0.9 * SECONDS < clock.elapsed < SECONDS and steps_of() > 25
    assert not (run_dir / "resumes.jsonl").exists()


@pytest.mark.full
def test_ranks_follow_the_first_ranks_clock(timed):
    Path("ranks_with_clocks.py").write_text(TWO_RANKS)
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=localhost")
    script = ("--nproc-per-node=2", "ranks_with_clocks.py", ROOT / "src")
    output = finish(start(*torchrun, *script, *timed))
    spent = int(output.partition("rank 0 took ")[2].split()[0])
    assert 0.9 * SECONDS < spent < SECONDS and steps_of() < 50
