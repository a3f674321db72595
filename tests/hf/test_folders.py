"""Loading and saving: what a folder lacks, what it must not keep, and release 1's."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import gatefuse
from comparison import assert_close
from gatefuse.models import LanguageModel
from model_folders import END, row
from running import ROOT, finish, read_json, start

TEXT = row("the gate")
RELEASE_1 = ROOT / "tests/release1/stored"


def test_lacking_tensors_get_their_start_values_and_the_others_stay(folder, model):
    weights = load_file(shutil.copytree(folder, Path("model")) / "model.safetensors")
    lacking = {name for name in weights if name.startswith("blocks.1.") or "gate_bias" in name}
    save_file({name: weights[name] for name in weights.keys() - lacking}, "model/model.safetensors")
    loaded, report = AutoModelForCausalLM.from_pretrained("model", output_loading_info=True)
    assert set(report["missing_keys"]) == lacking
    for name, fresh in LanguageModel(model.sizes, 257).state_dict().items():
        got = loaded.get_parameter(name)
        if name in lacking and fresh.ndim == 2:
            assert got.std().item() == pytest.approx(fresh.std().item(), rel=0.3)
        else:
            assert torch.equal(got, fresh if name in lacking else weights[name])


def test_new_model_starts_as_ours_does_and_takes_a_folders_weights(folder):
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    torch.manual_seed(1)
    for name, weight in LanguageModel(model.sizes, 257).named_parameters():
        assert torch.equal(model.get_parameter(name), weight)
    model.load_state_dict(weights := load_file(folder / "model.safetensors"))
    assert torch.equal(model.lm_head.weight, weights["embedding.weight"])


@pytest.mark.parametrize("mean_resizing", [True, False])
def test_added_tokens_keep_the_head_tied_and_load_here_too(gated, tokenizer, mean_resizing):
    before = gated.lm_head(gated(TEXT, output_hidden_states=True).hidden_states[-1])
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    gated.resize_token_embeddings(len(tokenizer), mean_resizing=mean_resizing)
    gated.save_pretrained("saved"), tokenizer.save_pretrained("saved")
    again, ours = (
        AutoModelForCausalLM.from_pretrained("saved"),
        gatefuse.load("saved", "eager", "cpu"),
    )
    for model in (gated, again):
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        output = model(TEXT, output_hidden_states=True)
        assert_close(model.lm_head(output.hidden_states[-1])[..., :257], before)
        assert_close(output.logits, ours.model.next_logits(TEXT)[0])
    padded = AutoTokenizer.from_pretrained("saved")(["a", "ab"], padding=True).input_ids
    assert padded == [[257, END, 97], [END, 97, 98]]


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
def test_model_with_no_pointer_loads_quietly_from_a_folder_with_one_and_is_saved_without(
    folders, tokenizer, kind
):
    model, report = kind.from_pretrained(folders["gated"], output_loading_info=True)
    assert not report["unexpected_keys"]
    assert not [name for name in model.state_dict() if "pointer" in name]
    model.save_pretrained("saved"), tokenizer.save_pretrained("saved")
    again, report = AutoModelForCausalLM.from_pretrained("saved", output_loading_info=True)
    assert not report["missing_keys"]
    assert_close(
        again(TEXT).logits, gatefuse.load("saved", "eager", "cpu").model.next_logits(TEXT)[0]
    )


def test_tokenizer_takes_its_options_and_keeps_them_when_saved(folders, tokenizer):
    assert tokenizer.encode("<|endoftext|>") == row("<|endoftext|>")[0].tolist()
    options = {"add_bos_token": False, "add_eos_token": True, "split_special_tokens": False}
    changed = AutoTokenizer.from_pretrained(folders["gated"], **options)
    changed.save_pretrained("saved"), shutil.copy(folders["gated"] / "config.json", "saved")
    for each in (changed, AutoTokenizer.from_pretrained("saved")):
        assert each("a<|endoftext|>b").input_ids == [97, END, 98, END]


def test_kernels_are_chosen_at_each_load_and_never_stored(folders):
    model = AutoModelForCausalLM.from_pretrained(folders["gated"], kernels="fused")
    assert set(model.ops.backends.values()) == {"fused"}
    model.save_pretrained("saved")
    assert "kernels" not in read_json(Path("saved/config.json"))


def test_another_stop_token_does_not_move_the_documents_bounds(gated):
    before = gated(TEXT).logits
    gated.config.eos_token_id = [ord(" "), END]
    gated.save_pretrained("saved")
    assert_close(AutoModelForCausalLM.from_pretrained("saved")(TEXT).logits, before)


@pytest.mark.parametrize("name", ["model", "classifier", "saved"])
def test_release_1s_folders_load_and_are_saved_again(name):
    """`saved` is `model` as release 1's `save_pretrained` wrote it, given `kernels="fused"`."""
    original = RELEASE_1 / ("model" if name == "saved" else name)
    folder = shutil.copytree(original, Path("given"))
    if name == "saved":
        for file, content in read_json(Path(__file__).with_name("saved_by_release1.json")).items():
            added = read_json(folder / file) | content if file == "tokenizer.json" else content
            (folder / file).write_text(json.dumps(added))
    model, tokenizer = (
        each.from_pretrained(folder) for each in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert set(model.ops.backends.values()) == {"eager"}
    model.save_pretrained("again"), tokenizer.save_pretrained("again")
    output = model(**tokenizer("the gate", return_tensors="pt"), output_hidden_states=True)
    for each in (original, "again"):
        wanted = gatefuse.load(each, "eager", "cpu").embed(["the gate"])
        assert_close(output.hidden_states[-1].mean(1), wanted)


@pytest.mark.full
def test_weights_on_disk_give_the_same_result(folder, model):
    places = dict.fromkeys(["embedding", "lm_head", "norm"], "cpu")
    places |= dict.fromkeys(["blocks", "pointer"] if model.pointer else ["blocks"], "disk")
    offloaded = AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder="a")
    assert_close(offloaded(TEXT).logits, model(TEXT).logits)


@pytest.mark.full
def test_imports_in_the_checkouts_root():
    paths = [str(ROOT / "src"), os.environ["PYTHONPATH"]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    code = "import gatefuse.hf; print(gatefuse.hf.GatefuseConfig.model_type)"
    assert finish(start("-c", code, cwd=ROOT, env=environment)).split()[-1] == "gatefuse"
