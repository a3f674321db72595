"""Settings that come from a stored run, or from `config=FILE`."""

import shutil
from pathlib import Path

import pytest
import yaml

from running import ROOT, metric, read_config, read_json, refusal, settings_of, train

OWN = ("optimizer=muon", "optimizer.beta1=0.8", "train.micro_batch_size=2", "precision=bf16")


@pytest.fixture(scope="module")
def original(small, tmp_path_factory):
    return train(*small, *OWN, f"run_dir={tmp_path_factory.mktemp('original')}")


@pytest.fixture
def run(original):
    return shutil.copytree(original, Path("run"))


def test_folder_alone_gives_the_stored_settings_and_what_was_last_typed_for_the_machine(run):
    assert settings_of("run_dir=run").as_dict() == read_config(run) | {"run_dir": "run"}
    train("run_dir=run", "train.steps=7", "train.micro_batch_size=1")
    again = settings_of("run_dir=run")
    assert (again.train.steps, again.train.micro_batch_size, again.precision) == (7, 1, "bf16")


def test_a_whole_command_resolves_the_machine_afresh(run):
    got = settings_of("run_dir=run", "experiment=cpu", "trainer.accelerator=cpu")
    assert (got.precision, got.train.micro_batch_size) == ("fp32", None)
    assert (got.optimizer.beta1, got.train.steps) == (0.8, 6)


def test_typed_group_replaces_all_of_its_keys(run):
    train("run_dir=run", "kernels.loss=eager")
    assert set(settings_of("run_dir=run", "kernels=fused").kernels.per_op().values()) == {"fused"}
    assert "optimizer.beta1 (0.8 to 0.9)" in refusal("run_dir=run", "optimizer=muon")
    assert "model.width (32 to 384)" in refusal(
        "run_dir=run", "experiment=quick", "tokenizer=bytes"
    )


def test_run_without_a_checkpoint_yields_to_a_new_command(run):
    shutil.rmtree(run / "checkpoints")
    assert settings_of("run_dir=run").optimizer.name == "muon"
    assert settings_of("run_dir=run", "experiment=cpu").optimizer.name == "adamw"


def test_another_recipe_in_the_same_folder_inherits_nothing(run):
    assert settings_of("recipe=evaluate", "checkpoint=run", "run_dir=run").data.source == "stdlib"


def test_config_of_a_run_repeats_it_in_a_new_folder(original):
    run_dir = train(f"config={original}/config.yaml", "cache_dir=cache")
    assert run_dir.parent == Path("runs")
    assert metric(run_dir) == metric(original)
    assert settings_of(f"run_dir={run_dir}").precision == "bf16"


def test_typed_keys_and_groups_beat_the_file(original):
    got = settings_of(
        f"config={original}/config.yaml", "kernels=fused", "optimizer=adamw", "seed=3"
    )
    assert set(got.kernels.per_op().values()) == {"fused"}
    assert (got.optimizer.lr, got.optimizer.beta1, got.seed, got.train.steps) == (1e-3, 0.9, 3, 6)
    assert got.cache_dir != read_config(original)["cache_dir"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_part_of_a_config_is_enough_and_its_text_stays_text(encoding):
    text = "model: mini\r\noptimizer: {lr: 1e-4}\r\nwandb.group: \"é, ${seed} 'a' \\\\\"\r\n"
    Path("my part.yaml").write_bytes(text.encode(encoding))
    got = settings_of("config=my part.yaml", "experiment=cpu")
    assert (got.model.width, got.optimizer.lr, got.wandb.group) == (384, 1e-4, "é, ${seed} 'a' \\")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {step: 3}", "a.yaml: unknown key train.step"),
        ("seed: 1\ntrain: [", "cannot read a.yaml, line 2"),
        ("train: {steps: 3}\ntrain: {seq_len: 8}", "a.yaml, line 2: train is given twice"),
        ("- seed", "a.yaml must hold keys and values"),
        ("train: {steps: many}", "train.steps: Value 'many'"),
        ("model: null", "model"),
        ("train: 3", "a.yaml: unknown key train"),
        (None, "cannot read a.yaml"),
    ],
)
def test_bad_config_file_is_named(text, message):
    if text:
        Path("a.yaml").write_text(text)
    assert message in refusal("config=a.yaml")


def test_file_means_numbers_names_and_texts_as_its_author_did():
    source = "{source: files, train: 1e3, weight: 1e-1, text_column: no, header: no}"
    Path("a.yaml").write_text(f"data: mixture\ndata.sources:\n  no: {source}\nwandb.group: 010")
    got = settings_of("config=a.yaml", "data.sources.no.quoting=false")
    expected = {"source": "files", "train": "1e3", "weight": 0.1, "text_column": "no"}
    assert got.data.sources == {"no": expected | {"header": False, "quoting": False}}
    assert got.wandb.group == "010"


def test_budget_on_the_command_line_lifts_the_floor_of_a_fine_tuning_run(small):
    rows = "".join(f"gate {number},this\nscan {number},that\n" for number in range(9))
    Path("labelled.csv").write_text("text,label\n" + rows)
    stored = settings_of("recipe=finetune", "data=files", "data.train=labelled.csv", *small[:5])
    Path("config.yaml").write_text(yaml.safe_dump(stored.as_dict()))
    again = settings_of("config=config.yaml").train
    assert (again.epochs, again.min_steps) == (8, 200)
    run_dir = train("config=config.yaml", "train.steps=5", "train.seq_len=16", "cache_dir=cache")
    assert read_json(run_dir / "summary.json")["steps"] == 5
    assert settings_of(f"run_dir={run_dir}").train.min_steps is None


def test_another_architecture_replaces_all_that_any_architecture_sets(original):
    fresh = settings_of("experiment=cpu", "architecture=transformer", "train.seq_len=40")
    again = settings_of(f"config={original}/config.yaml", "architecture=transformer")
    assert again.model == fresh.model


@pytest.mark.parametrize("door", ["run_dir=run", "config=run/config.yaml"])
def test_key_that_a_run_lacks_takes_its_declared_default_and_not_a_groups(run, door):
    stored = read_config(run)
    del stored["optimizer"]["lr"]
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    assert settings_of("experiment=cpu").optimizer.lr != 1e-3
    assert settings_of(door).optimizer.lr == 1e-3


def test_run_resumes_though_an_option_that_it_chose_is_gone(run):
    command = (run / "command.json").read_text().replace('"optimizer=muon"', '"model=char"')
    (run / "command.json").write_text(command)
    assert "model=char" in command
    assert read_json(train("run_dir=run", "train.steps=7") / "summary.json")["steps"] == 7


def test_settings_are_frozen():
    with pytest.raises(AttributeError):
        settings_of().train.steps = 1


def test_only_a_resume_inherits_the_split_by_position(capsys):
    shutil.copytree(ROOT / "tests/release2/stored/gated", "old")
    cpu = "trainer.accelerator=cpu"
    assert settings_of("run_dir=old", cpu).data.split == "position"
    assert settings_of("config=old/config.yaml", "run_dir=old", cpu).data.split == "position"
    assert settings_of("config=old/config.yaml", cpu).data.split == "content"
    assert "splits its data by content" in capsys.readouterr().err
    assert settings_of("config=old/config.yaml", "data.split=position").data.split == "position"
    shutil.rmtree("old/checkpoints")
    assert settings_of("run_dir=old", cpu).data.split == "content"
