"""An export runs without gatefuse, has a truthful card, and replaces nothing of a user's."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from markdown_it import MarkdownIt
from safetensors.torch import save_file
from transformers.dynamic_module_utils import get_class_from_dynamic_module, get_imports

import gatefuse
from comparison import assert_close
from gatefuse.recipes.config.marks import PATHS, TEXT
from gatefuse.recipes.config.settings import flatten, marked, nested
from gatefuse.recipes.folders import export as exporting
from gatefuse.recipes.folders.card import model_card
from gatefuse.recipes.folders.model import StoredModel
from model_folders import ARCHITECTURES, random_folder, row
from running import ROOT, finish, read_config, read_json, refusal, start, train, weights

ALONE = """
import sys
sys.modules.update(dict.fromkeys(["gatefuse", "hydra", "lightning", "omegaconf", "triton"]))
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

results = {}
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    inputs = tokenizer(["the gate", "a"], padding=True, return_tensors="pt")
    model.save_pretrained(f"{folder}-saved"), tokenizer.save_pretrained(f"{folder}-saved")
    again = AutoModelForCausalLM.from_pretrained(f"{folder}-saved", trust_remote_code=True)
    tokens = again.generate(**inputs, max_new_tokens=4)
    hidden = AutoModel.from_pretrained(folder, trust_remote_code=True)(**inputs)[0]
    example = open(f"{folder}/README.md").read().split("```python")[1].split("```")[0]
    exec(example.replace("path/to/this/folder", folder), names := {})
    results[folder] = tokens, model(tokens).logits, hidden, names["model"]("the gate")
torch.save(results, "results.pt")
"""


def export(checkpoint, folder="exported"):
    model = gatefuse.load(checkpoint, "eager", "cpu").model
    exporting.export(StoredModel.open(checkpoint), model, Path(folder))
    return Path(folder)


def card_of(checkpoint):
    return model_card(StoredModel.open(checkpoint), parameters=1)


@pytest.mark.full
def test_runs_where_gatefuse_cannot_be_imported():
    folders = {name: random_folder(Path("models", name), name) for name in ARCHITECTURES}
    folders |= {name: ROOT / "tests/release1/stored" / name for name in ("model", "classifier")}
    exports = [export(folder, name) for name, folder in folders.items()]
    finish(start("-c", ALONE, *exports, env=os.environ | {"HF_MODULES_CACHE": "modules"}))
    results = torch.load("results.pt")
    for name, folder in folders.items():
        ours, (tokens, logits, hidden, _) = gatefuse.load(folder, "eager", "cpu"), results[name]
        wanted = ours.model.next_logits(tokens, tokens == tokens[0, 0])[0]
        assert_close(logits, wanted)
        assert torch.equal(tokens[:, -4:], wanted[:, -5:-1].argmax(2))
        assert_close(hidden[:1].mean(1), ours.embed(["the gate"]))
    (got,), (wanted,) = results["classifier"][3], ours.classify(["the gate"])
    assert got["score"] == pytest.approx(wanted["probabilities"][got["label"]])


def test_its_own_code_gives_our_logits_and_imports_only_what_transformers_does(monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("code").absolute())
    )
    monkeypatch.syspath_prepend(Path("code").absolute())
    folder = export(random_folder(Path("model"), "transformer"))
    imported = {name for file in folder.glob("*.py") for name in get_imports(file)}
    allowed = {"torch", "transformers", "tokenizers", "numpy", "huggingface_hub"}
    assert imported - sys.stdlib_module_names <= allowed

    name = read_json(folder / "config.json")["auto_map"]["AutoModelForCausalLM"]
    copied, ours = (
        get_class_from_dynamic_module(name, folder),
        gatefuse.load(folder, "eager", "cpu"),
    )
    wanted = ours.model.next_logits(row("the gate"))[0]
    assert_close(copied.from_pretrained(folder)(row("the gate")).logits, wanted)
    with pytest.raises(ValueError, match="no fused kernels"):
        copied.from_pretrained(folder, kernels="fused")
    name = next(
        filter(None, read_json(folder / "tokenizer_config.json")["auto_map"]["AutoTokenizer"])
    )
    tokenizer = get_class_from_dynamic_module(name, folder).from_pretrained(folder)
    assert tokenizer("the gate").input_ids == row("the gate")[0].tolist()


def test_card_has_the_scores_of_these_weights_only_and_no_folder(trained, short_documents):
    card = (train("recipe=export", f"checkpoint={trained}") / "README.md").read_text("utf-8")
    summary = read_json(trained / "summary.json")
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-generation"
    for line in (f"Loss | {summary['val_loss']:.4g}", "Steps | 80", "Data | files"):
        assert f"| {line} |" in card
    assert str(short_documents.parent) not in card
    for copy in ("run/best", "elsewhere"):
        shutil.copytree(trained, "run", dirs_exist_ok=True)
        model = shutil.copytree(trained / "model", copy, dirs_exist_ok=True)
        assert "| Loss" not in card_of(model)
    card = card_of(ROOT / "tests/release1/stored/adamw/checkpoints/step-000000005.ckpt")
    assert "| Steps | 5 |" in card


def test_nothing_private_leaves_in_an_export(trained, monkeypatch):
    secret = "zq7secret"
    for name in ("USER", "LOGNAME", "WANDB_ENTITY", "HF_TOKEN"):
        monkeypatch.setenv(name, secret)
    run = shutil.copytree(trained, Path(secret))
    planted = dict.fromkeys(marked(TEXT, PATHS), f"{secret}/{secret}")
    planted["data.sources"] = {secret: {"source": "files", "train": secret}}
    planted["model.mixer_options"] = {"unused": {"table": secret}}
    settings = nested(flatten(read_config(run)) | planted)
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    checkpoint = max((run / "checkpoints").iterdir())
    torch.save(torch.load(checkpoint) | {"settings": settings}, checkpoint)

    left = {"_name_or_path": secret, "tokenizer_file": secret, "auto_map": {"Mine": [secret]}}
    config = read_json(run / "model/config.json") | left
    config["model"]["mixer_options"] = planted["model.mixer_options"]
    needed = {"padding_side": "right", "model_max_length": 9}
    files = {"config": config, "tokenizer_config": left | needed}
    for name, content in (files | {"generation_config": left | {"top_k": 3}}).items():
        (run / f"model/{name}.json").write_text(json.dumps(content))
    save_file(weights(run), tensors := run / "tensors", {"format": "pt", "source": secret})
    tensors.replace(run / "model/model.safetensors")

    for source in (checkpoint, run):
        folder = train("recipe=export", f"checkpoint={source}", f"run_dir={secret}-export")
        for file in folder.iterdir():
            for private in (secret, str(ROOT), str(trained.parent)):
                assert private.encode() not in file.read_bytes(), file
    assert read_json(folder / "tokenizer_config.json").items() >= needed.items()
    assert read_json(folder / "generation_config.json") == {"top_k": 3}


def test_users_text_stays_text_in_the_card():
    labels = ["<img src=x>", "a|b", "[c](http://d)", "`e` *f* _g_ h_i", "&amp; \\", "j\n# k"]
    page = MarkdownIt().enable("table").parse(card_of(random_folder(Path("a"), labels=labels)))
    cells = [token.children for token in page if token.type == "inline"]
    (cell,) = [parts for parts in cells if parts and "img" in parts[0].content]
    assert [part.type for part in cell] == ["text"]
    assert cell[0].content == ", ".join(labels).replace("\n", " ")


def test_replaces_an_export_but_never_a_users_file():
    export(random_folder(Path("first"), "means"))
    folder = export(random_folder(Path("second")))
    assert read_json(folder / "config.json")["architecture"] == "gated"
    for file in ("notes.txt", "README.md"):
        (folder / file).write_text("mine")
        with pytest.raises(gatefuse.UserError, match=file):
            export("first")
        assert (folder / file).read_text() == "mine"


@pytest.mark.full
def test_mistakes_are_named():
    folder = random_folder(Path("model"))
    assert "needs checkpoint" in refusal("recipe=export")
    for target in (".", "model", "model/config.json"):
        assert "another run_dir" in refusal(
            "recipe=export", "checkpoint=model", f"run_dir={target}"
        )
    config = read_json(folder / "config.json")
    config["model"]["mixers"] = ["mine"]
    (folder / "config.json").write_text(json.dumps(config))
    assert "'mine' is a plugin" in refusal("recipe=export", "checkpoint=model")
