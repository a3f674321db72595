"""Arguments: what they select, and how a mistake in them is answered."""

import io
import os
import re
import signal
from pathlib import Path

import pytest
import torch
import yaml

from gatefuse.recipes.config.settings import DEFAULTS
from running import (
    ROOT,
    command,
    finish,
    read_json,
    refusal,
    settings_of_command,
    signal_after,
    start,
    train,
    wandb_runs,
)

MISTAKES = {
    "train.step=3": "unknown key train.step: did you mean train.steps?",
    "colour=red": "unknown key colour",
    "kernels=fast": "kernels must be one of auto, eager, fused; got 'fast'",
    "kernels.scan=fast": "kernels.scan must be one of fused, eager, auto",
    "recipe=bake": "recipe must be one of",
    "precision=fp4": "precision must be one of bf16, fp16, fp32, fp8",
    "train.steps=many": "train.steps: Value 'many'",
    "train.steps=0": "train.steps must be more than 0 and at most 1,000,000,000; got 0",
    f"train.batch_size={2**64}": "train.batch_size must be less than 2**63",
    "optimizer.lr=nan": "optimizer.lr must be more than 0",
    "model.width=-4": "model.width must be at least 1, got -4",
    "model.width=40": "model.pooled_head_dim must divide model.width",
    "train.micro_batch_size=3": "train.batch_size (4) must be a multiple",
    "trainer.devices=3": "the number of devices (3)",
    "data.train=absent.txt": "data.train: absent.txt matches no file",
    "data=stdlib": "read only with data=files",
    "train.seq_len=100000": "too few for one sequence",
    "tokenizer=pretrained": "needs tokenizer.name",
    "checkpoint=nowhere": "nowhere is neither a model folder",
    "recipe=generate": "recipe=generate needs checkpoint",
    "prompt=Once": "a prompt is read only with recipe=generate",
    "data.valid_fraction=0": "data.valid_fraction must be more than 0 and at most 0.5",
    "model=null": "model must name one of its options",
    "+kernels=+NaN": "kernels must name one of its options",
    "model=[1]": "model must name one of its options",
    "model=1,2": "model must name one of its options",
    "~tokenizer=[a,b]": "tokenizer must name one of its options",
    "hydra/job_logging=null": "which --hydra-help lists",
    "~evaluate": "evaluate cannot be deleted",
    "~train.seq_len": "train.seq_len",
    "hydra/launcher=basic": "leave out hydra/launcher",
    "data.sources=${x": "write data.sources.NAME=VALUE",
    "=1": "cannot read '=1': write KEY=VALUE",
    "data.encoding=hex": "data.encoding must name a text encoding",
    f"run_dir={'x' * 300}": "File name too long",
    "recipe=finetune": "line 1: no column 'label'",
    "train.tokens=99": "train.steps and train.tokens each set the length",
    "model.mixers=[shift]": "model.mixers: 'shift' is none of",
    "recipe=compare": "needs compare.runs",
    "fused": "cannot read 'fused': write KEY=VALUE",
}


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake[:30])
def test_mistake_is_named_and_leaves_no_run(small, mistake, capsys):
    message = command(*small, mistake)
    assert "Error executing job" not in capsys.readouterr().err
    assert message.startswith("error: ")
    assert MISTAKES[mistake] in message
    assert "\n" not in message
    assert not Path("runs").exists()


@pytest.mark.parametrize("key", ["steps", "min_steps", "tokens", "epochs", "seconds"])
def test_budget_past_its_limit_is_refused(key):
    assert f"train.{key} must be more than 0 and at most 1" in refusal(f"train.{key}={10**18}")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_asking_for_an_absent_gpu_is_refused(small):
    assert "torch can use no GPU" in refusal(*small, "trainer.accelerator=gpu")


@pytest.mark.parametrize("key", ["run_dir", "cache_dir"])
def test_folder_that_cannot_be_made_is_named(small, key):
    Path("file").touch()
    assert f"choose another {key}" in refusal(*small, f"{key}=file/inside")


@pytest.mark.parametrize(("argument", "code"), [("--help", 0), ("train.step=3", 1)])
def test_help_and_typos_are_answered_without_triton(argument, code):
    output = finish(start("-X", "importtime", ROOT / "train.py", argument), code)
    assert " hydra\n" in output
    assert " triton\n" not in output  # which must wait until TRITON_INTERPRET is decided
    assert "Traceback" not in output


def test_section_that_points_at_another_is_refused():
    assert "write train.KEY=VALUE" in refusal("train=${data}")


def test_hydras_own_help_lists_its_groups(capsys):
    assert command("--hydra-help") == 0
    assert "hydra/job_logging: default" in capsys.readouterr().out


def test_lack_of_memory_on_a_cpu_is_named(small):
    assert "out of memory on the CPU" in refusal(*small, f"model.mlp_width={2**45}")


def test_output_in_a_narrow_encoding_escapes_what_it_lacks(small, monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert command(*small, "train.steps=1", "run_dir=日本") == 0
    output.flush()
    assert rb"The run is in \u65e5\u672c" in output.buffer.getvalue()
    assert output.errors == "strict"


def test_defaults_follow_the_device_whatever_the_kernels():
    gpu = torch.cuda.is_available()
    assert set(settings_of_command().kernels.per_op().values()) == {"fused" if gpu else "eager"}
    for kernels in ("fused", "eager"):
        assert settings_of_command(f"kernels={kernels}").experiment == ("quick" if gpu else "cpu")


def test_kernels_changes_kernels_and_nothing_else():
    fused, eager = (
        settings_of_command(f"kernels={k}", "run_dir=same").as_dict() for k in ("fused", "eager")
    )
    assert [key for key in fused if fused[key] != eager[key]] == ["kernels"]


def test_command_line_beats_the_experiment():
    got = settings_of_command(
        "experiment=gpt2", "model=mini", "train.steps=7", "kernels=fused", "kernels.loss=eager"
    )
    assert (got.model.width, got.train.steps, got.train.seq_len) == (384, 7, 2048)
    assert [op for op, backend in got.kernels.per_op().items() if backend == "eager"] == ["loss"]


def test_paths_with_signs_in_them_arrive_as_typed(small, short_documents):
    folder = Path("mes données, v=2 ${x}")
    folder.mkdir()
    os.link(short_documents, folder / "a [1].jsonl")
    run_dir = train(*small, f"data.train={folder}/a [1].jsonl", f"run_dir={folder}/run")
    stored = yaml.safe_load((run_dir / "config.yaml").read_text(encoding="utf-8"))
    assert stored["data"]["train"] == f"{folder}/a [1].jsonl"


def test_sweep_gives_each_job_a_folder_and_a_finished_wandb_run(small):
    assert command("-m", *small, "run_dir=runs/my sweep", "wandb.mode=offline", "seed=1,2") == 0
    (sweep,) = Path("runs").iterdir()
    first, second = (read_json(sweep / job / "summary.json") for job in ("0_seed=1", "1_seed=2"))
    assert first["train_loss"] != second["train_loss"]
    runs = wandb_runs(sweep)
    assert [run["config"].get("seed") for run in runs] == [1, 2, None]
    assert [run["job_type"] for run in runs] == ["pretrain", "pretrain", "comparison"]
    assert {run["exit_code"] for run in runs} == {0}
    assert "nothing to rank" in runs[2]["summary"]["answer"]


def test_sweep_takes_hydras_grammar_and_goes_on_after_a_mistake():
    jobs = []
    sweep = ("kernels=glob(e*)", "seed=range(2)", "model.mixers=[window],[window,attention]")
    assert command("-m", *sweep, "hydra.sweep.dir=all", recipe=jobs.append) == 0
    assert [(job.seed, len(job.model.mixers)) for job in jobs] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert jobs[0].run_dir == str(Path.cwd() / "all/0_kernels=eager_seed=0_model.mixers=-window-")
    assert "more than 0" in command("-m", "train.steps=0,3", recipe=jobs.append)
    assert [job.train.steps for job in jobs[4:]] == [3]
    assert "needs a list of values" in command("-m", "optimizer.lr=interval(0,1)")


def test_sweep_with_a_job_that_crashed_fails_once_the_others_have_run():
    seeds = []

    def recipe(job):
        seeds.append(job.seed)
        return 1 / job.seed

    assert "job 0: ZeroDivisionError" in command("-m", "seed=0,1", recipe=recipe)
    assert seeds == [0, 1]


def test_signal_during_a_jobs_last_save_ends_the_sweep(small, monkeypatch):
    save = "gatefuse.recipes.folders.checkpoints.save"
    signal_after(save, 1, signal.SIGTERM, monkeypatch.setattr)
    assert command("-m", *small, "train.steps=1", "seed=0,1", "run_dir=all") == 143
    assert [path.parent.name for path in Path("all").glob("*/summary.json")] == ["0_seed=0"]


def test_config_dir_adds_options_which_may_interpolate(capsys):
    Path("mine/model").mkdir(parents=True)
    sizes = "{width: 64, layers: 1, mlp_width: '${.width}', pooled_every: 0}"
    Path("mine/model/square.yaml").write_text(sizes)
    assert (
        settings_of_command("--config-dir", "mine", "model=square", "model.width=8").model.mlp_width
        == 8
    )
    assert command("--help", "--config-dir=mine") == 0
    assert "square, tiny" in capsys.readouterr().out


def test_cfg_shows_the_overrides_and_runs_nothing(capsys):
    assert command("train.steps=77", "--cfg", "job", "model=mini") == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["train"]["steps"], shown["model"]["width"]) == (77, 384)
    assert not Path("runs").exists()


def test_help_has_a_line_for_every_key_under_its_recipe(capsys):
    assert command("train.steps=77", "--help") == 0
    text = capsys.readouterr().out
    for key in DEFAULTS.keys() - {"recipe", "experiment", "architecture"}:
        assert re.search(rf"^  {key}=\S* +\w", text, re.M), key
    assert "  train.steps=77 " in text
    assert "  architecture: " in text
    assert re.search(r"^recipe=generate\n  prompt=null +the text to continue", text, re.M)


def test_architecture_beats_the_size_and_typed_keys_beat_both():
    model = settings_of_command("architecture=transformer", "model=small").model
    assert (model.width, model.pooled_every, model.mixers[-1]) == (768, 0, "attention")
    assert (
        settings_of_command("architecture=recurrent", "model.pooled_every=2").model.pooled_every
        == 2
    )


def test_the_learning_rate_of_the_cpu_experiment_is_not_used_on_a_trained_model(trained):
    assert settings_of_command("experiment=cpu").optimizer.lr > 0.01
    assert settings_of_command("experiment=cpu", f"checkpoint={trained}").optimizer.lr == 1e-3
