"""Every recipe serves every architecture; the other tests show it for the default one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import gatefuse
import gatefuse.hf
from comparison import DEVICE, assert_close
from running import metric, read_config, train

PROMPTS = ["the gate holds a token slowly", "caf"]


@pytest.fixture(scope="module", params=["transformer", "means", "llama"])
def arguments(small, request):
    keys = ("model.layers=3", "model.pooled_chunk=4", "optimizer=tuned", "optimizer.lr=0.01")
    keys += ("model.attention_window=8",) * (request.param == "transformer")
    keys += ("model.kv_heads=1", "model.tied_head=false") * (request.param == "llama")
    steps = ("train.steps=24", "train.validate_every=24")
    return (*small, f"architecture={request.param}", *keys, *steps)


@pytest.fixture(scope="module")
def run_dir(arguments, tmp_path_factory):
    return train(*arguments, f"run_dir={tmp_path_factory.mktemp('architecture')}")


def test_learns_and_resumes(run_dir):
    assert metric(run_dir)[-1] < metric(run_dir)[0] - 1
    max((shutil.copytree(run_dir, Path("run")) / "checkpoints").iterdir()).unlink()
    assert metric(train("run_dir=run")) == metric(run_dir)


def test_cache_generates_what_rereading_does_here_and_in_transformers(run_dir):
    loaded, theirs = (
        gatefuse.load(run_dir, "eager"),
        AutoModelForCausalLM.from_pretrained(run_dir / "model"),
    )
    texts = loaded.generate(PROMPTS, temperature=0, max_new_tokens=12)
    for prompt, text in zip(PROMPTS, texts, strict=True):
        tokens = theirs.generate(torch.tensor([[256, *prompt.encode()]]), max_new_tokens=12)
        logits, _ = loaded.model.next_logits(tokens.to(DEVICE))
        reread = logits[0, len(prompt) : -1].argmax(1).tolist()
        assert tokens[0, len(prompt) + 1 :].tolist() == reread
        assert loaded.tokenizer.decode(reread).rstrip("\ufffd") == text
    assert_close(loaded.embed(PROMPTS)[1], loaded.embed(PROMPTS[1:])[0])


def test_evaluates_fine_tunes_and_predicts(small, run_dir):
    given = ("recipe=evaluate", f"checkpoint={run_dir}", "evaluate.max_tokens=150")
    assert gatefuse.run(*small, *given)["val_loss"] == pytest.approx(
        metric(run_dir, "val/loss")[-1]
    )
    Path("a.json").write_text(
        json.dumps([{"text": word + "." * n, "label": word} for n in range(9) for word in PROMPTS])
    )
    keys = ("recipe=finetune", f"checkpoint={run_dir}", "data.train=a.json", "optimizer.lr=0.02")
    tuned = train(*small, *keys)
    assert read_config(tuned)["architecture"] == read_config(run_dir)["architecture"]
    rows = gatefuse.run("recipe=predict", f"checkpoint={tuned}", "predict.input=a.json")["rows"]
    assert [row["label"] for row in rows[:2]] == PROMPTS


@pytest.mark.parametrize(  # tests/release1 has an ablation of `means`
    "arguments",
    ["transformer", *(pytest.param(n, marks=pytest.mark.full) for n in ("means", "llama"))],
    indirect=True,
)
def test_passes_the_verdict_with_no_gradient_hidden_by_a_zero(arguments, arms_in_this_process):
    sizes = ("train.steps=1", "train.batch_size=1", "train.validation_tokens=20", "model.layers=2")
    results = gatefuse.run(*arguments, "recipe=ablate", "ablate.arms=[eager,fused]", *sizes)
    assert results["parity"]["passed"]
    errors = results["arms"][1]["gradients"]["first step"]["eager"]
    assert all(errors[name] > 0 for name in errors if name != "loss")
