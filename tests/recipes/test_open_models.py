"""Llama, Mistral and Qwen models come in whole or not at all, and go out as what they were."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

import gatefuse
import gatefuse.hf
from comparison import DEVICE, assert_close
from gatefuse.recipes.folders import open_weights
from model_folders import random_folder, row
from open_folders import FAMILIES, open_folder
from ranks import on_ranks
from running import INTERPRETS, finish, metric, read_config, read_json, refusal, start, train

TOKENS = torch.tensor([[*b"the gate holds", 256, *b" a token slowly, and forgets"]])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("open")
    dtypes = {"llama": torch.bfloat16, "mistral": torch.float16}
    return {
        family: open_folder(parent / family, family, dtypes.get(family, torch.float32), "20KB")
        for family in FAMILIES
    }


@pytest.fixture(scope="module")
def tuned(folders, small, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("tuned")
    return train(*small, f"checkpoint={folders['qwen2']}", f"run_dir={run_dir}")


def in_transformers(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def our_logits(checkpoint, tokens=TOKENS, kernels="eager"):
    return gatefuse.load(checkpoint, kernels).model.next_logits(tokens.to(DEVICE))[0].cpu()


def tensors_in(folder):
    return {k: w for file in folder.glob("*.safetensors") for k, w in load_file(file).items()}


def exported(checkpoint):
    return train("recipe=export", "kernels=eager", f"checkpoint={checkpoint}", "run_dir=exported")


def with_config(folder, **keys):
    copy = shutil.copytree(folder, Path("changed"))
    (copy / "config.json").write_text(json.dumps(read_json(copy / "config.json") | keys))
    return copy


def with_tensors(folder, change):
    copy = shutil.copytree(folder, Path("changed"), ignore=shutil.ignore_patterns("model*"))
    tensors = tensors_in(folder)
    change(tensors)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.mark.parametrize("family", FAMILIES)
def test_gives_the_logits_of_transformers_whole_and_from_its_cache(folders, family):
    wanted = in_transformers(folders[family])(TOKENS).logits
    assert_close(our_logits(folders[family]), wanted)
    model = gatefuse.load(folders[family], "eager", "cpu").model
    logits, state = model.next_logits(TOKENS[:, :30], None, model.prefill_state(1))
    steps, state = [logits], model.state_for_steps(state, TOKENS.shape[1] - 30)
    for token in TOKENS[:, 30:].split(1, dim=1):
        logits, state = model.next_logits(token, None, state)
        steps.append(logits)
    assert_close(torch.cat(steps, dim=1), wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_generates_the_greedy_text_of_transformers(folders, family):
    prompts, tokenizer = ["the gate holds", "a"], AutoTokenizer.from_pretrained(folders[family])
    loaded, theirs = gatefuse.load(folders[family], "eager"), in_transformers(folders[family])
    texts = loaded.generate(prompts, temperature=0, max_new_tokens=7)
    for prompt, text in zip(prompts, texts, strict=True):
        tokens = theirs.generate(**tokenizer(prompt, return_tensors="pt"))[0, len(prompt) :]
        assert text.strip("\ufffd") == tokenizer.decode(tokens, True).strip("\ufffd")


def test_fused_kernels_give_those_logits_too(folders):
    wanted = in_transformers(folders["qwen3"])(TOKENS).logits
    assert_close(our_logits(folders["qwen3"], kernels="fused"), wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_export_has_the_same_class_weights_and_files(folders, family, monkeypatch):
    monkeypatch.setattr(open_weights, "SHARD_BYTES", 30_000 if "qwen" in family else 10**9)
    source, folder = folders[family], exported(folders[family])
    torch.testing.assert_close(tensors_in(folder), tensors_in(source), rtol=0, atol=0)
    assert (folder / open_weights.INDEX).exists() == ("qwen" in family)
    assert read_json(source / "config.json").items() <= read_json(folder / "config.json").items()
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (folder / name).read_bytes() == (source / name).read_bytes()
    assert not list(folder.glob("*.py"))
    assert "trust_remote_code" not in (folder / "README.md").read_text("utf-8")
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    wanted = in_transformers(source)(TOKENS).logits
    assert torch.equal(in_transformers(folder)(TOKENS).logits, wanted)


def test_a_tuned_model_resumes_and_exports_without_its_source(folders, small):
    source = shutil.copytree(folders["qwen3"], Path("source"))
    run_dir = train(*small, "checkpoint=source", "optimizer=tuned", "run_dir=run")
    losses, before = metric(run_dir), our_logits(source)
    shutil.rmtree(source)
    max((run_dir / "checkpoints").iterdir()).unlink()
    assert metric(train("run_dir=run")) == losses
    for checkpoint in (run_dir, max((run_dir / "checkpoints").iterdir())):
        theirs = in_transformers(exported(checkpoint))
        assert type(theirs).__name__ == "Qwen3ForCausalLM"
        assert theirs.generation_config.max_new_tokens == 7
        assert_close(theirs(TOKENS).logits, our_logits(run_dir))
    assert not torch.allclose(our_logits(run_dir), before, atol=1e-2)


@pytest.mark.parametrize(("keys", "lr"), [((), 0.1 / 24), (("auto",), 0.1 / 24), (("0.5",), 0.5)])
def test_only_a_given_learning_rate_may_be_above_that_for_open_models(folders, small, keys, lr):
    given = [f"optimizer.lr={each}" for each in keys]
    run = (f"checkpoint={folders['llama']}", "optimizer=tuned", "train.steps=1", *given)
    assert read_config(train(*small, *run))["optimizer"]["lr"] == pytest.approx(lr, rel=0.02)


def test_a_deep_model_tunes_as_a_classifier_with_the_default_regularisers(small):
    open_folder(Path("deep"), num_hidden_layers=30, rms_norm_eps=1e-6)
    rows = [{"text": f"text {n}", "label": n % 2} for n in range(60)]
    Path("a.json").write_text(json.dumps(rows))
    keys = ("recipe=finetune", "checkpoint=deep", "data.train=a.json", "train.steps=2")
    assert torch.tensor(metric(train(*small, *keys))).isfinite().all()


def test_a_classifier_takes_the_trunk_and_cannot_pass_for_a_language_model(folders, small):
    rows = [{"text": word + "." * n, "label": word} for n in range(9) for word in ("a", "b")]
    Path("a.json").write_text(json.dumps(rows))
    keys = ("recipe=finetune", f"checkpoint={folders['mistral']}", "data.train=a.json")
    run_dir = train(*small, *keys)
    (wanted,) = gatefuse.load(run_dir, "eager").classify(["a.."])
    for folder in (run_dir / "model", exported(run_dir)):
        inputs = AutoTokenizer.from_pretrained(folder)("a..", return_tensors="pt")
        theirs = AutoModelForSequenceClassification.from_pretrained(folder)
        got = theirs(**inputs).logits.softmax(1)[0].tolist()
        assert got == pytest.approx(list(wanted["probabilities"].values()), abs=1e-4)
    assert "has a task's head" in refusal(*small, f"checkpoint={run_dir}")


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"kv_heads": 1, "tied_head": False, "rope_theta": 50.0}, "LlamaForCausalLM"),
        ({"mixers": ["llama_window"]}, "MistralForCausalLM"),
        ({"mixers": ["llama_window", "llama"], "qk_norm": True}, "Qwen3ForCausalLM"),
        ({"qk_norm": True, "query_heads": 3}, "Qwen3ForCausalLM"),
    ],
)
def test_a_model_trained_here_exports_as_the_class_that_has_its_layers(keys, name):
    folder = exported(random_folder(Path("model"), "llama", **keys))
    inputs = AutoTokenizer.from_pretrained(folder)("the gate holds", return_tensors="pt")
    assert torch.equal(inputs.input_ids, row("the gate holds"))
    theirs = in_transformers(folder)
    assert type(theirs).__name__ == name
    assert_close(theirs(**inputs).logits, our_logits("model", inputs.input_ids))


@pytest.mark.parametrize("key", ["embedding_norm", "qkv_bias"])  # Qwen2 takes only its tokenizer
def test_a_model_that_no_such_class_holds_exports_with_its_code(key):
    folder = exported(random_folder(Path("model"), "llama", **{key: True}))
    assert read_json(folder / "config.json")["architectures"] == ["GatefuseForCausalLM"]


@pytest.mark.full
def test_export_runs_where_gatefuse_cannot_be_imported(tuned):
    program = """
import sys
sys.modules["gatefuse"] = None
from transformers import pipeline
generator = pipeline("text-generation", "exported")
print(type(generator.model).__name__, generator("the gate")[0]["generated_text"][:8])
"""
    exported(tuned)
    assert "Qwen2ForCausalLM the gate" in finish(start("-c", program))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model_type": "gemma2"}, "model_type 'gemma2'"),
        ({"quantization_config": {"quant_method": "awq"}}, "is quantised"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0}}, "mscale"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2."),
        ({"num_hidden_layers": 1}, "has model.layers.1."),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"num_key_value_heads": 3}, "k_proj.weight of shape [32, 24]"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_that_we_would_compute_otherwise_is_refused_by_name(folders, keys, cause):
    folder = with_config(folders["llama"], **keys)
    assert cause in refusal("recipe=generate", f"checkpoint={folder}", "prompt=a")


def test_older_names_of_keys_mean_the_same(folders):
    scaling = {"type": "linear", "factor": 3.0}
    older = with_config(folders["llama"], rope_parameters=None, rope_scaling=scaling, rope_theta=99)
    assert_close(our_logits(older), in_transformers(older)(TOKENS).logits)


def test_an_original_context_beside_the_rope_scaling_wins_as_in_transformers(folders):
    folder = with_config(folders["qwen3"], original_max_position_embeddings=8)
    assert_close(our_logits(folder), in_transformers(folder)(TOKENS).logits)


def test_integer_weights_and_a_lost_shard_are_refused(folders):
    name = "model.layers.0.mlp.up_proj.weight"
    folder = with_tensors(folders["llama"], lambda all: all.update({name: all[name].char()}))
    assert f"{name} in I8" in refusal("recipe=export", f"checkpoint={folder}")
    lost = max(shutil.copytree(folders["llama"], Path("partial")).glob("*.safetensors"))
    lost.unlink()
    assert f"cannot read {lost}" in refusal("recipe=export", "checkpoint=partial")


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_is_the_embedding(folders, factor):
    def add_head(tensors):
        tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]

    folder = with_tensors(folders["llama"], add_head)
    assert_close(our_logits(folder), in_transformers(folder)(TOKENS).logits)
    assert read_json(exported(folder) / "config.json")["tie_word_embeddings"] == (factor == 1)


def test_a_head_that_was_untied_in_transformers_is_exported_as_untied(folders):
    model = gatefuse.hf.load(folders["llama"])
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight.detach())
    model.save_pretrained("saved")
    AutoTokenizer.from_pretrained(folders["llama"]).save_pretrained("saved")
    assert read_json(exported("saved") / "config.json")["tie_word_embeddings"] is False


@pytest.mark.full
def test_an_exported_classifier_keeps_the_tokenizer_class_that_its_family_chose(folders, small):
    source = shutil.copytree(folders["qwen2"], Path("source"))
    settings = read_json(source / "tokenizer_config.json") | {"tokenizer_class": "LlamaTokenizer"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    Path("a.json").write_text(json.dumps([{"text": "." * n, "label": n % 2} for n in range(1, 19)]))
    run_dir = train(*small, "recipe=finetune", "checkpoint=source", "data.train=a.json")
    tokenizers = [AutoTokenizer.from_pretrained(each) for each in (source, exported(run_dir))]
    assert [type(each).__name__ for each in tokenizers] == ["Qwen2Tokenizer"] * 2


def test_a_hub_name_is_fetched_unless_its_first_part_is_a_local_folder(folders, monkeypatch):
    asked = []

    def download(name, file=None, **_):
        asked.append(name)
        return str(folders["llama"] / file) if file else None

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    Path("models").mkdir()
    for name in ("models/mnie", "runs/mine", "./owner/model", "owner/model/deeper", "mnie"):
        assert "is neither a model folder" in refusal("recipe=export", f"checkpoint={name}")
    assert asked == []
    assert torch.equal(our_logits("owner/model"), our_logits(folders["llama"]))
    assert set(asked) == {"owner/model"}


LICENCE = {"license": "other", "license_name": "a: b\n---\nc", "license_link": "LICENSE.txt"}
TERMS = b"\xa9 The makers\r\n"


def licensed(folder):
    copy = shutil.copytree(folder, Path("licensed"))
    card = huggingface_hub.ModelCardData(**LICENCE, base_model="owner/its-own-base")
    (copy / "README.md").write_text(f"---\n{json.dumps(card.to_dict())}\n---\n# A model\n")
    (copy / "LICENSE.txt").write_bytes(TERMS)
    return copy


def card_of(folder):
    return huggingface_hub.metadata_load(folder / "README.md")


def test_every_export_has_the_name_and_licence_of_its_hub_model(folders, small, monkeypatch):
    source, snapshot = licensed(folders["llama"]), Path("snapshot")
    snapshot.mkdir()

    def download(name, file=None, allow_patterns=(), **_):
        for pattern in [file] if file else allow_patterns:
            for each in source.glob(pattern):
                shutil.copy(each, snapshot)
        return file and snapshot / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    tuning = (*small, "train.steps=1")
    run_dir = train(*tuning, "checkpoint=owner/licensed")
    shutil.rmtree(snapshot)
    exported(run_dir).rename("published")
    Path("a.json").write_text(json.dumps([{"text": "." * n, "label": n % 2} for n in range(1, 19)]))
    classifier = train(*tuning, "recipe=finetune", "checkpoint=published", "data.train=a.json")
    gatefuse.hf.load(run_dir).save_pretrained("saved")
    AutoTokenizer.from_pretrained(source).save_pretrained("saved")

    for checkpoint in (run_dir, max((run_dir / "checkpoints").iterdir()), classifier, "saved"):
        folder = exported(checkpoint)
        assert card_of(folder).items() >= (LICENCE | {"base_model": "owner/licensed"}).items()
        assert (folder / "LICENSE.txt").read_bytes() == TERMS


def test_a_local_folder_gives_its_licence_and_a_warning_in_place_of_its_name(folders, capsys):
    source = licensed(folders["llama"])
    card = card_of(exported(source))
    assert card["license"] == "other" and "base_model" not in card
    assert "has no base_model, since" in capsys.readouterr().out
    (source / "README.md").write_text("---\nlicense: [\n---\n")
    assert "license" not in card_of(exported(source))
    assert "cannot read the licence" in capsys.readouterr().err


def test_a_stored_licence_cannot_name_a_path(tuned):
    source = read_json(tuned / "model/config.json")["source"]
    source["attribution"]["files"] = {"../LICENSE": ""}
    folder = with_config(tuned / "model", source=source)
    assert "not the name of a licence" in refusal("recipe=export", f"checkpoint={folder}")
    assert not list(Path().rglob("LICENSE"))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_hf_load_generates_as_transformers_and_exports_what_peft_has_tuned(folders, family):
    model, theirs = gatefuse.hf.load(folders[family]), in_transformers(folders[family])
    assert_close(model(TOKENS).logits, theirs(TOKENS).logits)
    mask = torch.arange(TOKENS.shape[1]) >= torch.tensor([[0], [9]])
    inputs = {"input_ids": TOKENS.repeat(2, 1), "attention_mask": mask.long(), "pad_token_id": 256}
    assert torch.equal(model.generate(**inputs), theirs.generate(**inputs))

    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
    adapted(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(adapted.parameters(), lr=1).step()
    wanted = adapted(TOKENS).logits
    assert not torch.allclose(wanted, theirs(TOKENS).logits, atol=1e-2)
    adapted.merge_and_unload().save_pretrained("saved")
    AutoTokenizer.from_pretrained(folders[family]).save_pretrained("saved")
    assert_close(our_logits("saved"), wanted)
    assert type(in_transformers(exported("saved"))) is type(theirs)


@pytest.mark.full
def test_trainer_tunes_an_adapter_on_fused_kernels_that_loads_again(folders):
    model = gatefuse.hf.load(folders["qwen2"], kernels="fused")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    options = TrainingArguments("out", max_steps=2, learning_rate=0.1, report_to=[], save_steps=2)
    examples = [{"input_ids": TOKENS[0, :12], "labels": TOKENS[0, :12]}]
    Trainer(model, options, train_dataset=examples).train()
    again = peft.PeftModel.from_pretrained(gatefuse.hf.load(folders["qwen2"]), "out/checkpoint-2")
    wanted = model.eval()(TOKENS.to(DEVICE)).logits.cpu()
    assert_close(again(TOKENS).logits, wanted)
    assert not torch.allclose(wanted, our_logits(folders["qwen2"]), atol=1e-2)


@pytest.mark.full
@pytest.mark.parametrize(("family", "precision"), [("qwen3", "fp32"), ("llama", "fp8")])
def test_an_open_model_passes_the_verdict(folders, small, family, precision):
    sizes = ("train.steps=1", "train.batch_size=1", "train.validation_tokens=20")
    keys = (f"checkpoint={folders[family]}", f"precision={precision}", "ablate.arms=[eager,fused]")
    assert gatefuse.run(*small, "recipe=ablate", *keys, *sizes)["parity"]["passed"]


@INTERPRETS
@pytest.mark.full
@pytest.mark.parametrize("optimizer", ["tuned", "muon", "adamw"])
def test_fsdp_tunes_an_open_model_as_one_device_does(folders, small, optimizer):
    run = (*small, f"checkpoint={folders['qwen3']}", f"optimizer={optimizer}")
    on_ranks([(*run, "trainer.strategy=fsdp", "run_dir=sharded")])
    assert metric(Path("sharded")) == pytest.approx(metric(train(*run)), abs=2e-3)


def chats_file():
    turns = [[("user", f"say {n}"), ("assistant", str(n))] for n in range(30)]
    chats = [{"messages": [{"role": r, "content": text} for r, text in own]} for own in turns]
    Path("chats.json").write_text(json.dumps(chats))
    return "recipe=finetune", "finetune.task=chat", "data.train=chats.json", "train.seq_len=80"


@pytest.mark.parametrize(
    "origin", ["scratch", "open", pytest.param("exported", marks=pytest.mark.full)]
)
def test_chat_tuning_that_adds_tokens_resumes_and_exports_with_its_template(small, origin):
    if origin == "open":
        open_folder(Path("base"), "mistral", vocab_size=257)
    elif origin == "exported":
        exported(random_folder(Path("model"), "llama")).rename("base")
    else:
        random_folder(Path("base"), "llama", tied_head=False)
    run_dir = train(*small, *chats_file(), "checkpoint=base", "run_dir=run")
    losses = metric(run_dir)
    shutil.rmtree("base")
    max((run_dir / "checkpoints").iterdir()).unlink()
    assert metric(train("run_dir=run")) == losses

    folder, messages = exported(run_dir), [{"role": "user", "content": "say 3"}]
    tokenizer, theirs = AutoTokenizer.from_pretrained(folder), in_transformers(folder)
    assert theirs.config.vocab_size > 257
    prompt = {"add_generation_prompt": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(messages, **prompt)
    assert_close(theirs(**inputs).logits, our_logits(run_dir, inputs.input_ids))
    answer = theirs.generate(**inputs, max_new_tokens=7)[0, inputs.input_ids.shape[1] :]
    wanted = gatefuse.load(run_dir, "eager").chat(messages, temperature=0, max_new_tokens=7)
    assert tokenizer.decode(answer, True).strip("\ufffd") == wanted.strip("\ufffd")
