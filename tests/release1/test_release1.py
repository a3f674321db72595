"""What release 1 stored still opens, and what it offered still works. See `record.py`."""

import inspect
import pkgutil
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

import gatefuse
import gatefuse.hf
from gatefuse.recipes.config import compose
from running import ROOT, json_lines, read_config, read_json, settings_of, train

STORED = Path(__file__).with_name("stored")
COMMANDS, METRICS = read_json(STORED / "commands.json"), read_json(STORED / "metrics.json")
STOPPED = ["adamw", "muon", "finetune-adamw"]
MOVED_DEFAULTS = ["architecture=means", "optimizer=adamw"]  # as docs/configuration.md lists them
MOVED_DEFAULTS += ["train.steps=16", "train.final_model=last", "train.validations=null"]
MOVED_DEFAULTS += [f"finetune.{k}=0" for k in ("label_smoothing", "token_dropout", "adversarial")]
CPU = "trainer.accelerator=cpu"
OF_THE_MACHINE = {
    "versions",
    "commit",
    "dirty",
    "device",
    "tokens_per_second",
    "first_step_seconds",
}


@pytest.fixture(autouse=True)
def among_the_stored_files(in_an_empty_folder):
    shutil.copytree(STORED, Path(), dirs_exist_ok=True)


def assert_same_values(got, wanted, tolerance=1e-5):
    """`got` may have more keys."""
    if isinstance(wanted, dict):
        assert got.keys() >= wanted.keys() - {"perf/tokens_per_second"}  # none during a warm-up
        for key in wanted.keys() - OF_THE_MACHINE:
            if not key.startswith("perf/"):
                assert_same_values(got[key], wanted[key], tolerance)
    elif isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_same_values(*pair, tolerance)
    elif isinstance(wanted, float):
        assert got == pytest.approx(wanted, tolerance, tolerance)
    else:
        assert got == wanted


def tolerance_of(name):
    """Muon iterates in bf16, which other CPUs than the one that recorded it round differently."""
    as_recorded = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return 1e-3 if "muon" in name and not as_recorded else 1e-5


def assert_same_run(run_dir, name):
    assert_same_values(json_lines(run_dir / "metrics.jsonl"), METRICS[name], tolerance_of(name))


def keys(value, prefix=""):
    if isinstance(value, list):
        return set().union(*(keys(each, prefix) for each in value))
    items = value.items() if isinstance(value, dict) else ()
    return {path for key, each in items for path in (prefix + key, *keys(each, f"{prefix}{key}."))}


@pytest.mark.parametrize("name", METRICS)
def test_new_run_has_the_losses_and_the_summary_of_release_1(name):
    summary = gatefuse.run(*MOVED_DEFAULTS, *COMMANDS[name], CPU)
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
        gatefuse.run(*MOVED_DEFAULTS, *COMMANDS[file], "precision=fp32"),
        read_json(Path("results", file)),
    )
    assert keys(got) >= keys(wanted)
    assert got.get("workload") == wanted.get("workload")  # so that a history goes on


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
    new = train(*COMMANDS["adamw"], "experiment=cpu", CPU)
    groups = gatefuse.run("recipe=compare", f"compare.runs=[{old},{new}]")["groups"]
    assert [(group["rank"], group["runs"]) for group in groups] == [
        (1, [str(new)]),
        (2, [str(old)]),
    ]


def test_stored_ablation_shows_in_the_dashboard():
    page = train("recipe=dashboard", "dashboard.results=results") / "dashboard.html"
    assert "<td>8d6cd0c</td>" in page.read_text(encoding="utf-8")


def test_public_names_take_the_same_arguments():
    loaded = gatefuse.load("model")
    for name, wanted in read_json(Path("interface.json")).items():
        module, _, attribute = name.partition(":")
        if module == "loaded":
            value = getattr(loaded, attribute)
        else:
            value = pkgutil.resolve_name(name)
            assert attribute.partition(".")[0] in pkgutil.resolve_name(module).__all__
        if wanted is not None:
            parameters = inspect.signature(value).parameters.values()
            got = [[each.name, each.kind.name, repr(each.default)] for each in parameters]
            added = [each for each in got if each not in wanted]
            assert [each for each in got if each in wanted] == wanted, name
            assert all(default != repr(inspect.Parameter.empty) for *_, default in added), name
            assert all(got.index(e) >= len(wanted) or e[1] == "KEYWORD_ONLY" for e in added), name


def test_every_option_remains():
    options = {f"{path.parent.name}={path.stem}" for path in ROOT.glob("configs/*/*.yaml")}
    assert options >= set(read_json(Path("options.json")))
