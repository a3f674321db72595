"""A training run: what it computes, and what it leaves."""

import math
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import wandb
from tokenizers import Tokenizer

import gatefuse
from comparison import DEVICE
from gatefuse.kernels import OP_NAMES
from gatefuse.recipes.tasks.objective import Objective
from running import (
    ROOT,
    command,
    finish,
    json_lines,
    metric,
    read_config,
    read_json,
    refusal,
    settings_of_command,
    signal_after,
    start,
    train,
    wandb_runs,
    weights,
)

GPU = DEVICE == "cuda"


def test_fused_gives_the_losses_of_eager_and_prints_no_noise(small):
    small = (*small, "train.steps=2", "train.batch_size=1", "train.validation_tokens=40")
    finished = train(*small)  # which also leaves the tokens in the cache
    output = finish(start(ROOT / "train.py", *small, "kernels=fused", "run_dir=fused"))
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert metric(Path("fused"), name) == pytest.approx(metric(finished, name), abs=1e-4)
    summary = read_json(Path("fused/summary.json"))
    assert summary["kernels"] == dict.fromkeys(OP_NAMES, "fused")
    assert summary["execution"] == ("gpu" if GPU else "interpreter")
    assert ("interpreter" in output) != GPU
    assert output.startswith("Data: ")
    assert "Sample" in output
    assert "warn" not in output.lower()


def test_run_folder_is_complete_and_the_loss_falls(finished):
    assert metric(finished, "step") == [1, 2, 3, 4, 5, 6]
    early, late = metric(finished, "val/loss")
    assert late < early < metric(finished)[0]
    summary = read_json(finished / "summary.json")
    assert (summary["steps"], summary["val_loss"], summary["mfu"]) == (6, late, None)
    assert summary["tokens_per_second"] > 0
    assert (summary["peak_memory_bytes"] is not None) == GPU
    assert weights(finished)["embedding.weight"].shape == (257, 32)
    assert Tokenizer.from_file(str(finished / "model/tokenizer.json")).get_vocab_size() == 257
    saved = sorted((finished / "checkpoints").iterdir())
    assert [torch.load(path, weights_only=True)["step"] for path in saved] == [4, 6]


def test_wandb_gets_the_configuration_and_every_row(finished):
    (run,) = wandb_runs(finished)
    assert (run["exit_code"], run["config"]["train"]["steps"]) == (0, 6)
    assert run["summary"]["val_loss"] == metric(finished, "val/loss")[-1]
    for logged, row in zip(run["history"], json_lines(finished / "metrics.jsonl"), strict=True):
        assert {name: logged[name] for name in row} == pytest.approx(row)
    assert {"train/lr", "train/grad_norm", "perf/tokens_per_second"} < set(run["history"][-1])


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.sdk.wandb_run.Run.log"])
def test_wandb_failure_does_not_end_training(small, finished, monkeypatch, capsys, broken):
    def fail(*args, **kwargs):
        raise wandb.Error("no service")

    monkeypatch.setattr(broken, fail)
    assert metric(train(*small, "wandb.mode=offline", "run_dir=run")) == metric(finished)
    assert capsys.readouterr().out.count("going on without wandb") == 1
    wandb.teardown()


def test_validation_scores_each_token_once_and_bits_per_byte_only_text(small):
    Path("valid.jsonl").write_text('"the café"\n' * 7, encoding="utf-8")
    run_dir = train(*small, "data.valid=valid.jsonl", "run_dir=run")
    tokens = torch.tensor([256, *"the café".encode()] * 7, device=DEVICE)
    model, losses = gatefuse.load(run_dir, kernels="eager").model, []
    for rows, targets in zip(
        tokens[None, :-1].split(40, 1), tokens[None, 1:].split(40, 1), strict=True
    ):
        losses.append(model.loss(rows, targets, rows == 256, "none")[0].detach())
    losses, summary = torch.cat(losses), read_json(run_dir / "summary.json")
    assert summary["val_loss"] == pytest.approx(float(losses.mean()))
    bits = float(losses[tokens[1:] != 256].sum()) / math.log(2)
    assert summary["val_bits_per_byte"] == pytest.approx(bits / (7 * 9))


def test_lack_of_memory_points_to_the_micro_batch_and_fails_the_wandb_run(small, monkeypatch):
    def too_large(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Objective, "forward", too_large)
    assert "train.micro_batch_size" in refusal(
        *small, "train.micro_batch_size=4", "wandb.mode=offline", "run_dir=run"
    )
    assert [run["exit_code"] for run in wandb_runs(Path("run"))] == [1]


def test_checkpoint_key_brings_weights_architecture_and_tokenizer(small, finished):
    run_dir = train(*small, f"checkpoint={finished}", "model=mini", "tokenizer=bpe", "run_dir=run")
    assert weights(run_dir)["embedding.weight"].shape == (257, 32)
    assert metric(run_dir)[0] < metric(finished)[0] - 0.1
    stored = read_config(run_dir)
    assert (stored["model"]["width"], stored["tokenizer"]["kind"]) == (32, "bytes")


def test_first_run_on_a_cpu_learns_and_ends_with_commands_that_work(capsys):
    summary = gatefuse.run("trainer.accelerator=cpu", "data.max_tokens=400000", "cache_dir=cache")
    run_dir = Path(summary["run_dir"])
    assert metric(run_dir)[-1] < metric(run_dir)[0] - 1
    output = capsys.readouterr().out
    assert "Sample" in output
    assert "\ufffd" not in output
    assert all(line.expandtabs().isprintable() for line in output.splitlines())
    commands = [shlex.split(line, comments=True)[1:] for line in output.splitlines()[-3:]]
    assert command(*commands[0]) == 0
    assert [settings_of_command(*each).recipe for each in commands] == [
        "generate",
        "ablate",
        "pretrain",
    ]


def test_best_and_periodic_models_are_kept(small, tmp_path):
    keys = ("train.keep_best=true", "train.keep_every=2", "train.validate_every=2")
    unlike = tmp_path / "unlike.txt"  # no training text has these letters, so their loss rises
    unlike.write_text("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    run_dir = train(*small, *keys, "optimizer.lr=0.02", f"data.valid={unlike}")
    losses = metric(run_dir, "val/loss")
    assert min(losses) < losses[-1]
    assert sorted(path.name for path in (run_dir / "models").iterdir()) == [
        "step-2",
        "step-4",
        "step-6",
    ]
    files = ["best", f"models/step-{2 + 2 * losses.index(min(losses))}", "models/step-6", "model"]
    best, at_best, last, final = (
        (run_dir / each / "model.safetensors").read_bytes() for each in files
    )
    assert best == at_best != last == final


def test_run_folder_means_its_newest_weights_finished_or_not(small, finished, monkeypatch, capsys):
    def embedding(given):
        return gatefuse.load(given, "eager", "cpu").model.embedding.weight

    shutil.copytree(finished, "run")
    signal_after("gatefuse.recipes.tasks.objective:Objective.forward", 1, 15, monkeypatch.setattr)
    assert command("run_dir=run", "train.steps=9", "wandb.mode=disabled") == 128 + 15
    alone = shutil.copy("run/checkpoints/step-000000007.ckpt", "alone.ckpt")
    assert torch.equal(embedding("run"), embedding(alone))
    assert not torch.equal(embedding("run"), embedding("run/model"))
    assert "weights of step 7" in capsys.readouterr().err

    train(*small, "checkpoint=alone.ckpt", "run_dir=next")
    Path(alone).unlink()
    assert gatefuse.run("run_dir=next", "train.steps=7")["steps"] == 7
    assert "is not a checkpoint" in refusal("recipe=generate", "checkpoint=next/config.yaml")
