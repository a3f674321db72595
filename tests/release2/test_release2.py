"""What release 2 stored still opens. See `record.py`."""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gatefuse
import gatefuse.hf
from gatefuse.recipes.base import migrate
from gatefuse.recipes.config import plugins
from gatefuse.recipes.folders import checkpoints
from gatefuse.recipes.folders.run import RunFolder
from recorded import ROUNDING, assert_same_values
from running import INTERPRETS, json_lines, read_config, read_json, refusal, settings_of, train

STORED = Path(__file__).with_name("stored")
COMMANDS = read_json(STORED / "commands.json")
METRICS = read_json(STORED / "metrics.json")
OUTPUTS = read_json(STORED / "outputs.json")
CPU = "trainer.accelerator=cpu"
RELEASE_2_DEFAULTS = [
    "data.split=position",
    "train.validation_unit=tokens",
    "train.validation_part=start",
    "model.pointer_reach=0",
    "model.pooled_recency=0",
    "model.output_gate=silu",
    "model.time_constants=[2,256]",
    "model.state_shift=false",
    "model.token_shift=false",
    "model.signed_norm=false",
    "finetune.keep_first_token=false",
    "optimizer.newton_schulz=jordan5",
    "optimizer.lr=6e-3",
    "optimizer.weight_decay=0.05",
]
STOPPED = [pytest.param(name, marks=INTERPRETS) if "fp8" in name else name for name in METRICS]


@pytest.fixture(autouse=True)
def among_the_stored_files(in_an_empty_folder):
    shutil.copytree(STORED, Path(), dirs_exist_ok=True)
    with tarfile.open("export.tar.xz") as archive:
        archive.extractall(filter="data")


def resume(name, *arguments):
    plugins = [each for each in COMMANDS[name] if each.startswith("plugins=")]
    return train(f"run_dir={name}", *plugins, CPU, *arguments)


def assert_same_run(run_dir, name):
    rows = json_lines(run_dir / "metrics.jsonl")
    if ROUNDING > 1e-5 and "fp8" in name:  # a cast that rounds the other way moves a gradient
        losses = [[row["train/loss"] for row in each] for each in (rows, METRICS[name])]
        assert losses[0] == pytest.approx(losses[1], abs=1e-2)
    else:
        assert_same_values(rows, METRICS[name], ROUNDING)


@pytest.mark.parametrize("name", STOPPED)
def test_stopped_run_resumes_to_its_losses(name):
    assert_same_run(resume(name), name)
    assert json_lines(Path(name, "resumes.jsonl")) == [{"step": 4, "changes": {}}]
    assert_same_values(read_config(Path(name)), read_config(STORED / name))


@pytest.mark.parametrize("name", ["fp8", "fp8-plugin", "fp8-means"])
def test_each_stored_scale_goes_to_its_own_weight(name):
    """An old peak fades slowly, so that of a weight is near the weight's largest value."""
    stored = checkpoints.newest(RunFolder.at(name))
    plugins.load(settings_of("plugins=[codes.py]", CPU))
    model = gatefuse.load(name, "eager", "cpu").model
    peaks = migrate.for_model(stored, model)["fp8"]["peaks"]
    assert not [matmul for matmul in peaks if "plugin" in name and "blocks.0.mixer" in matmul]
    flat = [peak for own in peaks.values() for peak in own.values() if peak]
    assert sorted(flat) == sorted(peak for peak in stored["fp8"]["expected"].tolist() if peak)
    for matmul, own in peaks.items():
        weight = model.get_submodule(matmul.replace("cross_entropy", "embedding")).weight
        assert own["weight"] == pytest.approx(weight.abs().max().item(), abs=0.02), matmul


@pytest.mark.parametrize("name", ["gated", "transformer", "mixture"])
def test_stopped_run_resumes_by_its_command(name):
    assert_same_run(resume(name, *COMMANDS[name]), name)


def test_run_whose_files_now_read_otherwise_is_refused_with_the_cause_and_its_weights_open():
    (path,) = Path("gated/checkpoints").iterdir()
    torch.save(torch.load(path) | {"data_fingerprint": "of misread files"}, path)
    assert "the gatefuse that began this run misread it" in refusal("run_dir=gated", CPU)
    assert gatefuse.run(*COMMANDS["gated"], "checkpoint=gated", CPU)["steps"] == 8


@pytest.mark.parametrize("name", ["gated", "transformer"])
def test_its_command_gives_the_same_losses_in_a_new_run(name):
    assert_same_run(train(*COMMANDS[name], *RELEASE_2_DEFAULTS, CPU), name)


@pytest.mark.parametrize("name", ["chat", "regression", "export", "evaluation"])
def test_its_models_answer_alike(name):
    assert_same_values(gatefuse.run(*COMMANDS[name], CPU, f"run_dir=out/{name}"), OUTPUTS[name])


def test_its_export_gives_the_same_logits_in_transformers_and_can_be_replaced():
    inputs = AutoTokenizer.from_pretrained("export")("the gate holds", return_tensors="pt")
    logits = AutoModelForCausalLM.from_pretrained("export")(**inputs).logits[0, -1]
    torch.testing.assert_close(logits, torch.tensor(OUTPUTS["logits"]))
    gatefuse.run("recipe=export", "checkpoint=chat", "run_dir=export")
    assert read_json(Path("export/config.json"))["task"] == "chat"


def test_its_runs_compare_as_they_did():
    got = gatefuse.run(*COMMANDS["comparison"])["groups"]
    wanted = read_json(Path("results/comparison.json"))["groups"]
    for key in ("name", "runs", "rank", "val_loss"):
        assert [group[key] for group in got] == [group[key] for group in wanted]


@INTERPRETS
def test_its_ablation_and_a_new_one_form_one_history(arms_in_this_process):
    train(*COMMANDS["ablation"], *RELEASE_2_DEFAULTS, CPU, "run_dir=results/new")
    page = train("recipe=dashboard", "dashboard.results=results") / "dashboard.html"
    key = read_json(Path("results/new/results.json"))["workload_key"]
    old_key = read_json(Path("results/results.json"))["workload_key"]
    assert key in page.read_text(encoding="utf-8")
    assert old_key not in page.read_text(encoding="utf-8")
