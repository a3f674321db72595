"""A model folder in transformers, and in lm-evaluation-harness."""

import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gatefuse
import gatefuse.hf
from comparison import assert_close

PROMPTS = ["the gate holds a token slowly forgets the", "a <|endoftext|> sca"]


@pytest.fixture(scope="module")
def ours(trained):
    return gatefuse.load(trained, "eager", "cpu")


@pytest.fixture(scope="module")
def theirs(trained):
    folder = trained / "model"
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def row(text):
    return torch.tensor([[256, *text.encode()]])


def test_padded_batch_gives_the_same_logits(ours, theirs):
    model, tokenizer = theirs
    logits = model(**tokenizer(PROMPTS, return_tensors="pt", padding=True)).logits
    for prompt, got in zip(PROMPTS, logits, strict=True):
        wanted = ours.model.logits(ours.model(row(prompt))[0][0])
        assert_close(got[-len(wanted) :], wanted)


def test_generate_gives_the_same_text_and_reads_each_token_once(ours, theirs):
    model, tokenizer = theirs
    inputs, lengths = tokenizer(PROMPTS, return_tensors="pt", padding=True), []
    with model.embedding.register_forward_hook(lambda _, x, y: lengths.append(y.shape[1])):
        new = model.generate(**inputs, max_new_tokens=12)[:, inputs.input_ids.shape[1] :]
    wanted = ours.generate(PROMPTS, temperature=0, max_new_tokens=12)
    assert tokenizer.batch_decode(new, skip_special_tokens=True) == wanted
    assert lengths[1:] == [1] * 11


def test_beams_follow_their_own_states(theirs, monkeypatch):
    def search():
        options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 12}
        return theirs[0].generate(row("the "), **options).tolist()

    got = search()
    monkeypatch.setattr(gatefuse.hf._Carry, "resume", lambda *args: (0, None))
    assert got == search()


def test_what_transformers_saves_loads_again(ours, theirs):
    for each in theirs:
        each.save_pretrained("saved")
    assert_close(gatefuse.load("saved", "eager", "cpu").embed(PROMPTS), ours.embed(PROMPTS))


def test_harness_scores_a_local_task(trained, ours, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("hub").absolute())
    Path("task.jsonl").write_text(json.dumps({"start": "the gate", "end": "holds"}))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "task.jsonl"}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{start}}",
        "doc_to_target": " {{end}}",
        "metric_list": [
            {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}
        ],
    }
    scores = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(trained / "model")},
        [task],
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_defaults=False),
    )
    tokens = row("the gate holds")
    nats = ours.model.loss(tokens[:, :-1], tokens[:, 1:], None, "none")[0, -6:].sum().item()
    assert math.log(scores["results"]["local"]["perplexity,none"]) == pytest.approx(nats, abs=1e-4)
