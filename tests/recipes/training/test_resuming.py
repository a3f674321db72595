"""Runs that are killed, stopped, damaged or changed."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import gatefuse
from comparison import DEVICE
from gatefuse.models.states import map_tensors
from gatefuse.recipes.folders.owning import owned
from gatefuse.recipes.tasks.objective import Objective
from gatefuse.recipes.training import provenance
from running import (
    command,
    json_lines,
    killed,
    metric,
    refusal,
    signal_after,
    train,
    wandb_runs,
    weights,
)

PASS = "gatefuse.recipes.tasks.objective:Objective.forward"
MOMENTS = {
    "before any save": (PASS, 3),
    "between micro-batches": (PASS, 23),
    "during a save": ("torch.save", 2),
    "while the model is written": ("gatefuse.recipes.folders.model.save", 1),
}


@pytest.fixture(scope="module")
def arguments(small):
    """Past the end of an epoch, with dropout, and fused where that is quick."""
    kernels = ("kernels=fused", "precision=bf16") if DEVICE == "cuda" else ()
    longer = ("train.steps=14", "train.batch_size=16", "train.micro_batch_size=8")
    return (*small, *kernels, *longer, "model.dropout=0.1")


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    return train(*arguments, f"run_dir={tmp_path_factory.mktemp('unbroken')}")


@pytest.fixture
def copy(unbroken):
    return shutil.copytree(unbroken, Path("run"))


def assert_same_run(run_dir, unbroken):
    for name in ("step", "train/loss", "val/loss"):
        assert metric(run_dir, name) == metric(unbroken, name)
    torch.testing.assert_close(weights(run_dir), weights(unbroken), rtol=0, atol=0)


def saved(run_dir):
    return sorted((run_dir / "checkpoints").iterdir())


@pytest.mark.xdist_group("forks")  # one fork server pays for the imports
@pytest.mark.parametrize("moment", MOMENTS)
def test_killed_run_resumes_bit_for_bit(arguments, unbroken, moment):
    killed(MOMENTS[moment], *arguments, "run_dir=run")
    assert_same_run(train(*arguments, "run_dir=run"), unbroken)
    assert [path.name for path in saved(Path("run"))] == [path.name for path in saved(unbroken)]
    assert metric(unbroken, "train/epochs")[-1] > 1


@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_muon_learns_and_resumes_bit_for_bit(arguments, unbroken, graphs):
    arguments = (*arguments, "optimizer=muon", f"cuda_graphs={graphs}")
    whole = train(*arguments, "run_dir=whole")
    assert metric(whole) != metric(unbroken)
    assert metric(whole)[-1] < metric(whole)[0] - 0.2
    saved(shutil.copytree(whole, Path("run")))[-1].unlink()
    assert_same_run(train(*arguments, "run_dir=run"), whole)


@pytest.mark.gpu
def test_muon_takes_the_same_steps_under_cuda_graphs(small):
    plain, graphed = (
        train(*small, "optimizer=muon", "optimizer.lr=0.01", f"cuda_graphs={on}", f"run_dir={on}")
        for on in (False, True)
    )
    assert metric(graphed) == pytest.approx(metric(plain), abs=1e-3)
    torch.testing.assert_close(weights(graphed), weights(plain), rtol=0, atol=1e-3)


@pytest.mark.gpu
def test_killed_run_resumes_bit_for_bit_under_cuda_graphs(arguments):
    arguments = (*arguments, "cuda_graphs=true")
    killed(MOMENTS["during a save"], *arguments, "run_dir=run")
    unbroken = train(*arguments, "run_dir=unbroken")
    assert_same_run(train(*arguments, "run_dir=run"), unbroken)


@pytest.mark.parametrize(  # test_devices.py sends a SIGTERM
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
def test_signal_saves_then_exits_and_wandb_continues_the_run(
    arguments, unbroken, number, monkeypatch, capsys
):
    arguments = (*arguments, "wandb.mode=offline", "run_dir=run")
    signal_after(PASS, 11, number, monkeypatch.setattr)
    assert command(*arguments) == 128 + number
    assert "Stopping at step 6" in capsys.readouterr().out
    assert_same_run(train("run_dir=run"), unbroken)
    assert json_lines(Path("run/resumes.jsonl")) == [{"step": 6, "changes": {}}]
    first, second = wandb_runs(Path("run"))
    assert first["run_id"] == second["run_id"]
    assert [row["step"] for row in first["history"] + second["history"]] == [*range(1, 15)]


def test_signal_reaches_python_as_an_interrupt_after_the_save(small, monkeypatch):
    signal_after(PASS, 3, signal.SIGTERM, monkeypatch.setattr)
    with pytest.raises(KeyboardInterrupt):
        train(*small, "run_dir=run")
    assert [path.name for path in saved(Path("run"))] == ["step-000000003.ckpt"]


def test_copy_of_a_checkpoint_is_neither_read_nor_pruned(arguments, copy):
    own = shutil.copy(saved(copy)[0], copy / "checkpoints/step-best.ckpt")
    train(*arguments, "train.steps=15", "run_dir=run")
    assert json_lines(copy / "resumes.jsonl")[0]["step"] == 14
    assert own.exists()


@pytest.mark.parametrize("damage", ["truncated", "one bit"])
def test_damaged_newest_checkpoint_falls_back(arguments, unbroken, copy, capsys, damage):
    content = bytearray(saved(copy)[-1].read_bytes())
    content[len(content) // 2] ^= 1
    saved(copy)[-1].write_bytes(content[:1000] if damage == "truncated" else content)
    assert_same_run(train(*arguments, "run_dir=run"), unbroken)
    output = capsys.readouterr().out
    assert "step-000000014.ckpt is damaged" in output
    assert "Resuming at step 12" in output


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_checkpoint_that_holds_code_is_not_run(arguments, copy):
    for path in saved(copy):
        torch.save({"format_version": 1, "step": Payload()}, path)
    assert "every checkpoint in run/checkpoints is damaged" in refusal(*arguments, "run_dir=run")
    assert not Path("executed").exists()


def test_newer_formats_are_refused(arguments, copy):
    torch.save(torch.load(saved(copy)[-1]) | {"format_version": 99}, saved(copy)[-1])
    assert "format_version 99" in refusal(*arguments, "run_dir=run")
    (copy / "model/config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="upgrade gatefuse"):
        gatefuse.load(copy)


def test_truncated_model_is_named(arguments, copy):
    os.truncate(copy / "model/model.safetensors", 1000)
    assert "model.safetensors" in refusal(*arguments, "checkpoint=run", "run_dir=new")
    assert not Path("new").exists()


def test_full_disk_loses_no_checkpoint(arguments, copy, monkeypatch):
    def half_a_save(checkpoint, stream):
        stream.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {path: path.read_bytes() for path in saved(copy)}
    monkeypatch.setattr(torch, "save", half_a_save)
    assert "No space left" in refusal(*arguments, "train.steps=20", "run_dir=run")
    assert {path: path.read_bytes() for path in saved(copy)} == before


def test_non_finite_loss_stops_the_run_and_is_never_saved(arguments, copy, monkeypatch):
    forward = Objective.forward
    monkeypatch.setattr(
        Objective, "forward", lambda *args: map_tensors(lambda x: x * torch.nan, forward(*args))
    )
    before = saved(copy)
    message = refusal(*arguments, "train.steps=20", "train.log_every=100", "run_dir=run")
    assert "step 15 is not finite" in message
    assert saved(copy) == before


def test_infinite_weights_are_never_saved_and_the_advice_works(small):
    given = (*small, "optimizer.final_lr_fraction=1", "train.steps=1")
    message = refusal(*given, "optimizer.lr=1e39", "run_dir=run")
    assert "not finite" in message and "a lower optimizer.lr and another run_dir" in message
    assert not [*Path("run").glob("checkpoints/*"), *Path("run").glob("model")]
    train(*given, "optimizer.lr=1e-3", "run_dir=another")


def test_run_that_ends_far_above_guessing_fails_each_time_and_leaves_no_result(small):
    for _ in range(2):
        assert "the run has diverged" in refusal(*small, "optimizer.lr=10", "run_dir=run")
        assert not [*Path("run").glob("summary.json"), *Path("run").glob("model")]
    assert "the run has diverged" in command(*small, "optimizer.lr=10")


def test_run_that_repeats_its_data_keeps_and_names_its_best_model(small, capsys):
    Path("a.txt").write_text("the gate holds a token. " * 8)
    Path("b.txt").write_text("Quiz: 12 + 34 = 46?")
    repeating = (*small, "data.train=a.txt", "data.valid=b.txt", "optimizer.lr=0.02")
    summary = gatefuse.run(*repeating, "train.steps=40", "run_dir=run")
    assert summary["val_best_loss"] < summary["val_loss"]
    assert f"that model is in {Path('run/best')}" in capsys.readouterr().out
    scored = gatefuse.run(*repeating, "recipe=evaluate", "checkpoint=run/best")
    assert scored["val_loss"] == pytest.approx(summary["val_best_loss"])
    assert not (train(*small) / "best").exists()
    assert not (train(*repeating, "train.keep_best=false") / "best").exists()


def test_models_of_a_run_that_failed_before_its_first_checkpoint_go(small):
    keeping = ("train.keep_best=true", "train.keep_every=2", "train.checkpoint_every=9")
    refusal(*small, *keeping, "optimizer.lr=10", "run_dir=run")
    Path("run/best/notes.txt").write_text("mine")
    assert Path("run/models/step-2/config.json").exists()
    assert "give another run_dir" in refusal(*small, "checkpoint=run/best", "run_dir=run")
    train(*small, "run_dir=run")
    assert [path.name for path in Path("run/best").iterdir()] == ["notes.txt"]
    assert not [*Path("run/models").iterdir()]


def test_a_model_at_each_of_many_steps_costs_no_list_of_them(small, monkeypatch):
    signal_after(PASS, 1, signal.SIGTERM, monkeypatch.setattr)
    with pytest.raises(KeyboardInterrupt):
        train(*small, "train.steps=1000000000", "train.keep_every=1", "run_dir=run")
    assert [path.name for path in Path("run/models").iterdir()] == ["step-1"]


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_byte_tokenizer_repeats_its_bits_on_thousands_of_tokens(small, graphs):
    arguments = (*small, "kernels=fused", "precision=bf16", f"cuda_graphs={graphs}")
    arguments += ("train.batch_size=64", "train.seq_len=256", "model.width=256")
    assert_same_run(train(*arguments), train(*arguments))
    assert not torch.are_deterministic_algorithms_enabled()


def test_run_that_is_resumed_under_other_code_claims_neither_alone(small, monkeypatch):
    first = gatefuse.run(*small, "run_dir=run")["source_digest"]
    monkeypatch.setitem(provenance.running_code(), "source_digest", "other")
    assert gatefuse.run("run_dir=run", "train.steps=7")["source_digest"] not in (first, "other")


def test_resume_takes_its_own_checkpoint_by_any_path_and_refuses_another(small, trained):
    train(*small, "train.steps=1", f"checkpoint={trained}", "run_dir=run")
    assert "cannot change checkpoint" in refusal(
        *small, f"checkpoint={shutil.copytree(trained, 'other')}", "run_dir=run"
    )
    train(*small, "train.steps=2", f"checkpoint={trained}/../{trained.name}/model", "run_dir=run")


def test_finished_run_is_left_as_it_is(arguments, unbroken, copy):
    assert_same_run(train(*arguments, "run_dir=run"), unbroken)
    assert (copy / "summary.json").read_text() == (unbroken / "summary.json").read_text()


def test_resume_may_change_how_it_runs_and_logs_that(arguments, unbroken, copy):
    other = "eager" if DEVICE == "cuda" else "fused"
    changes = ("train.steps=15", "train.micro_batch_size=16", f"kernels.norm={other}")
    train(*arguments, *changes, "run_dir=run")
    assert metric(copy)[:14] == metric(unbroken)
    assert metric(copy, "train/lr")[14] == pytest.approx(1e-4)
    (resume,) = json_lines(copy / "resumes.jsonl")
    assert (resume["step"], resume["changes"]["train.steps"]) == (14, [14, 15])
    assert set(resume["changes"]) == {change.partition("=")[0] for change in changes}


FORBIDDEN = {
    "model.width=64": "model.width",
    "tokenizer=bpe": "tokenizer.kind",
    "data.max_tokens=3000": "data.max_tokens",
    "seed=1": "seed",
    "train.batch_size=8": "train.batch_size",
    "optimizer.beta1=0.5": "optimizer.beta1",
}


@pytest.mark.parametrize("change", FORBIDDEN)
def test_resume_that_would_be_another_run_is_refused(arguments, unbroken, copy, change):
    message = refusal(*arguments, change, "run_dir=run")
    assert f"cannot change {FORBIDDEN[change]}" in message
    assert "checkpoint=run" in message
    assert (copy / "config.yaml").read_text() == (unbroken / "config.yaml").read_text()


def test_second_process_on_a_live_run_is_refused(small):
    with owned(Path("run"), "pretrain"):
        message = refusal(*small, "run_dir=run")
    assert message == "another process is running in run: choose another run_dir"
