"""A training run: what it computes, and what it leaves."""

import math
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from tokenizers import Tokenizer

import gatefuse
from comparison import DEVICE, assert_close
from gatefuse.kernels import OP_NAMES
from gatefuse.models import LanguageModel, ModelConfig
from gatefuse.recipes.reporting.tracking import wandb_mode
from gatefuse.recipes.settings import OptimizerSettings, WandbSettings
from gatefuse.recipes.training import hardware, metrics
from gatefuse.recipes.training.objective import Objective, initial_model
from gatefuse.recipes.training.optimizer import learning_rate
from running import (
    ROOT,
    finish,
    json_lines,
    metric,
    read_json,
    refusal,
    start,
    train,
    wandb_runs,
    weights,
)

GPU = DEVICE == "cuda"


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    return train(*small, "wandb.mode=offline", f"run_dir={tmp_path_factory.mktemp('run')}")


def test_fused_gives_the_losses_of_eager_and_prints_no_noise(small, finished):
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


def test_wandb_is_offline_unless_logged_in(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", "https://wandb.invalid")
    assert wandb_mode(WandbSettings()) == wandb_mode(WandbSettings("online")) == "offline"
    (tmp_path / "netrc").write_text("machine wandb.invalid login user password key\n")
    assert wandb_mode(WandbSettings()) == "online"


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


@pytest.mark.parametrize("change", ["train.micro_batch_size=1", "activation_checkpointing=true"])
def test_saving_memory_leaves_the_losses_as_they_are(small, finished, change):
    run_dir = train(*small, change, "run_dir=run")
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert metric(run_dir, name) == pytest.approx(metric(finished, name), abs=1e-5)


def test_micro_batches_of_1_and_100_tokens_give_the_gradient_of_101():
    model = LanguageModel(ModelConfig(16, 1, 16, 0), 9)
    objective, batch = Objective(model, 0, torch.float32), torch.randint(9, (2, 2, 100))
    batch[0, 1, 1:] = -100
    parts = sum(objective.share(rows, batch) for rows in batch.split(1))
    whole = objective.losses(batch, "mean")
    assert_close(*(torch.autograd.grad(x, model.embedding.weight)[0] for x in (parts, whole)))


def test_clipping_bounds_the_gradient_that_the_optimiser_sees(small):
    run_dir = train(*small, "train.steps=1", "optimizer.clip=0.01", "run_dir=run")
    (saved,) = (run_dir / "checkpoints").iterdir()
    state = torch.load(saved, weights_only=True)["optimizer_states"][0]["state"]
    first_moment = torch.cat([each["exp_avg"].flatten() for each in state.values()])
    assert metric(run_dir, "train/grad_norm")[0] > 0.1
    assert float(first_moment.norm()) == pytest.approx(0.1 * 0.01, rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(small, finished, precision):
    kernels = "fused" if GPU else "eager"
    got = metric(train(*small, f"precision={precision}", f"kernels={kernels}", "run_dir=run"))
    assert got == pytest.approx(metric(finished), abs=0.02)
    assert got != metric(finished)


@pytest.mark.parametrize("overflowing", ["embedding.weight", "blocks.0.mlp.up.weight"])
def test_fp16_overflow_under_one_optimiser_stops_both(small, monkeypatch, overflowing):
    initial = {}

    def planted(job):
        model = initial_model(job)
        initial.update({name: each.clone() for name, each in model.state_dict().items()})
        model.get_parameter(overflowing).register_hook(lambda gradient: gradient * math.nan)
        return model

    monkeypatch.setattr("gatefuse.recipes.training.module.initial_model", planted)
    run_dir = train(*small, "precision=fp16", "optimizer=muon", "train.steps=2", "run_dir=run")
    torch.testing.assert_close(weights(run_dir), initial, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["fused", "eager"])
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_graphs_and_compile_leave_the_losses_as_they_are(small, finished, kernels, compiled):
    options = (f"kernels={kernels}", f"compile={compiled}", "train.micro_batch_size=2")
    run_dir = train(*small, *options, "cuda_graphs=true", "run_dir=run")
    assert metric(run_dir) == pytest.approx(metric(finished), abs=1e-4)
    assert weights(run_dir).keys() == weights(finished).keys()


@pytest.mark.skipif(GPU, reason="a GPU is timed by its own clock")
def test_throughput_leaves_out_warm_up_and_validation(small, monkeypatch):
    clock = iter(np.cumsum([100.0] * 4 + [1.0] * 100))
    offset, validate = [0.0], metrics.validate

    def slow_validate(*args):
        offset[0] += 1000
        return validate(*args)

    class Clock:
        perf_counter = staticmethod(lambda: float(next(clock)) + offset[0])

    monkeypatch.setattr("gatefuse.recipes.training.timing.time", Clock)
    monkeypatch.setattr(metrics, "validate", slow_validate)
    run_dir = train(*small, "train.steps=12", "run_dir=run")
    assert set(metric(run_dir, "perf/tokens_per_second")) == {4 * 40}
    assert read_json(run_dir / "summary.json")["tokens_per_second"] == 4 * 40


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_learning_rate_warms_up_then_decays_to_its_floor(schedule):
    settings = OptimizerSettings("adamw", lr=2.0, schedule=schedule)
    rates = [learning_rate(settings, step, 100) for step in range(1, 101)]
    assert (rates[0], rates[9], rates[-1]) == pytest.approx((0.2, 2.0, 0.2))
    assert rates[9:] == sorted(rates[9:], reverse=True)
    assert statistics.median(rates[9:]) == pytest.approx(1.1 if schedule == "cosine" else 2.0)


def test_mfu_needs_a_known_card():
    assert hardware.peak_flops("NVIDIA H100 80GB HBM3", "bf16") == 989e12
    assert hardware.peak_flops("NVIDIA H100 of the future", "bf16") is None


def test_profile_writes_a_trace_and_prints_times(small, capsys):
    run_dir = train(*small, "profile=true", "run_dir=run")
    assert read_json(run_dir / "trace.json")["traceEvents"]
    assert "ms a step" in capsys.readouterr().out


def test_lack_of_memory_points_to_the_micro_batch_and_fails_the_wandb_run(small, monkeypatch):
    def too_large(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Objective, "share", too_large)
    assert "train.micro_batch_size" in refusal(*small, "wandb.mode=offline", "run_dir=run")
    assert [run["exit_code"] for run in wandb_runs(Path("run"))] == [1]


def test_checkpoint_key_brings_weights_architecture_and_tokenizer(small, finished):
    run_dir = train(*small, f"checkpoint={finished}", "model=mini", "tokenizer=bpe", "run_dir=run")
    assert weights(run_dir)["embedding.weight"].shape == (257, 32)
    assert metric(run_dir)[0] < metric(finished)[0] - 0.1
