"""What release 1 stored still opens. See `record.py`."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

import gatefuse
import gatefuse.hf
from gatefuse.recipes.base import formats
from gatefuse.recipes.config import compose
from recorded import ROUNDING, assert_same_values
from running import ROOT, json_lines, read_config, read_json, settings_of, train

STORED = Path(__file__).with_name("stored")
COMMANDS, METRICS = read_json(STORED / "commands.json"), read_json(STORED / "metrics.json")
STOPPED = ["adamw", "muon", "finetune-adamw"]
RELEASE_1_DEFAULTS = [
    *("architecture=means", "model.pooled_window=4", "optimizer=adamw"),
    *("data.split=position", "train.validation_unit=tokens", "optimizer.newton_schulz=jordan5"),
    "train.validation_part=start",
    *("train.steps=16", "train.final_model=last", "train.validations=null"),
    *("finetune.label_smoothing=0", "finetune.token_dropout=0", "finetune.adversarial=0"),
]
CPU = "trainer.accelerator=cpu"


@pytest.fixture(autouse=True)
def among_the_stored_files(in_an_empty_folder):
    shutil.copytree(STORED, Path(), dirs_exist_ok=True)


def tolerance_of(name):
    return ROUNDING if "muon" in name else 1e-5


def assert_same_run(run_dir, name):
    assert_same_values(json_lines(run_dir / "metrics.jsonl"), METRICS[name], tolerance_of(name))


def keys(value, prefix=""):
    if isinstance(value, list):
        return set().union(*(keys(each, prefix) for each in value))
    items = value.items() if isinstance(value, dict) else ()
    return {path for key, each in items for path in (prefix + key, *keys(each, f"{prefix}{key}."))}


@pytest.mark.parametrize("name", METRICS)
def test_new_run_has_the_losses_and_the_summary_of_release_1(name):
    lr = "optimizer.lr=6e-3" if "muon" in name else "optimizer.lr=1e-3"  # also from a checkpoint
    summary = gatefuse.run(*RELEASE_1_DEFAULTS, lr, *COMMANDS[name], CPU)
    assert_same_run(Path(summary["run_dir"]), name)
    if file := {"adamw": "summary.json", "finetune-muon": "classifier-summary.json"}.get(name):
        assert_same_values(summary, read_json(Path("results", file)), tolerance_of(name))


@pytest.mark.parametrize("name", STOPPED)
def test_stopped_run_resumes_from_its_folder_alone(name):
    assert_same_run(train(f"run_dir={name}", CPU), name)
    assert json_lines(Path(name, "resumes.jsonl")) == [{"step": 5, "changes": {}}]
    stored = read_config(STORED / name)
    if stored["checkpoint"]:  # release 1 named a tokenizer that the run did not use
        stored["tokenizer"] = {"kind": "pretrained", "name": "model/tokenizer.json"}
    assert_same_values(read_config(Path(name)), stored)


@pytest.fixture
def other_defaults(monkeypatch):
    """A later release, in which every option that the stored commands rely on has moved."""
    configs = shutil.copytree(ROOT / "configs", Path("later/later_configs"))
    changes = {
        "model/tiny.yaml": {"width": 64, "layers": 3, "pooled_recency": 0.5},
        "optimizer/adamw.yaml": {"lr": 0.02, "schedule": "wsd"},
        "architecture/means.yaml": {"model": {"zero_init": True, "mixers": ["window"]}},
        "architecture/gated.yaml": {"model": {"pooled_kind": "index", "pooled_top": 1}},
        "optimizer/muon.yaml": {"lr": 0.02, "weight_decay": 0},
        "data/files.yaml": {"valid_fraction": 0.3},
        "tokenizer/bytes.yaml": {"kind": "bpe"},
    }
    for file, values in changes.items():
        text = (configs / file).read_text()
        package = text.partition("\n")[0] * text.startswith("# @package")
        (configs / file).write_text(f"{package}\n{yaml.dump(yaml.safe_load(text) | values)}")
    rows = {"steps": 3, "seq_len": 32, "batch_size": 8, "validation_tokens": 64}
    rows |= {"log_every": 2, "validate_every": 3, "checkpoint_every": 3}
    experiment = {"experiment": "cpu", "seed": 7, "train": rows}
    (configs / "experiment/cpu.yaml").write_text("# @package _global_\n" + yaml.dump(experiment))
    monkeypatch.syspath_prepend("later")
    monkeypatch.setattr(compose, "CONFIGS", "later_configs")
    assert (settings_of(CPU).model.width, settings_of(CPU).seed) == (64, 7)
    yield
    del sys.modules["later_configs"]


@pytest.mark.parametrize("name", STOPPED)
def test_stopped_run_resumes_by_its_command_after_the_defaults_have_changed(other_defaults, name):
    for _ in range(2):  # the second time, from what this release wrote
        assert_same_run(train(*COMMANDS[name], f"run_dir={name}", CPU), name)
        max(Path(name, "checkpoints").iterdir()).unlink()


@pytest.mark.parametrize("file", [name for name in COMMANDS if "ion" in name])
def test_model_folders_give_the_same_results(file):
    result, stored = gatefuse.run(*COMMANDS[file], CPU), Path("results", file)
    wanted = {"rows": json_lines(stored)} if file.endswith(".jsonl") else read_json(stored)
    assert_same_values(result, wanted)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stored ones were interpreted")
@pytest.mark.parametrize("file", ["results.json", "bench.json"])
def test_measurements_keep_their_keys(file, arms_in_this_process):
    got, wanted = (
        gatefuse.run(*RELEASE_1_DEFAULTS, *COMMANDS[file], "precision=fp32"),
        read_json(Path("results", file)),
    )
    assert keys(got) >= keys(wanted)
    stored = formats.read_json(Path("results", file), file.removesuffix(".json"))
    assert got.get("workload") == stored.get("workload")  # so that a history goes on


@pytest.mark.parametrize("name", STOPPED)
def test_stopped_run_is_a_checkpoint_with_the_tokenizer_and_labels_of_its_data(name):
    loaded = gatefuse.load(name, "eager", "cpu")
    stored = torch.load(next(Path(name, "checkpoints").iterdir()))["state_dict"]
    assert torch.equal(loaded.model.embedding.weight, stored["model.embedding.weight"])
    assert loaded.labels == ["cell", "text"] * ("finetune" in name)


def test_stopped_classifier_without_its_data_says_what_is_missing():
    Path("labelled.csv").unlink()
    with pytest.raises(gatefuse.UserError, match=r"tokenizer and labels .* labelled\.csv"):
        gatefuse.load("finetune-adamw")


def test_its_runs_are_compared_with_new_ones():
    old = train("run_dir=adamw", CPU)
    shutil.copy("results/summary.json", old)
    shutil.copy(STORED / "adamw/config.yaml", old)
    (old / "command.json").unlink()
    same_text = ("data.split=position", "train.validation_part=start")
    new = train(*COMMANDS["adamw"], "experiment=cpu", *same_text, CPU)
    groups = gatefuse.run("recipe=compare", f"compare.runs=[{old},{new}]")["groups"]
    assert [(group["rank"], group["runs"]) for group in groups] == [
        (1, [str(new)]),
        (2, [str(old)]),
    ]


def test_stored_ablation_shows_in_the_dashboard():
    page = train("recipe=dashboard", "dashboard.results=results") / "dashboard.html"
    assert "<td>8d6cd0c</td>" in page.read_text(encoding="utf-8")
