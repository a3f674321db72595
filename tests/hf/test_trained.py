"""A trained model in transformers, and in lm-evaluation-harness."""

import json
import math
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import gatefuse
import gatefuse.hf
from comparison import assert_close
from model_folders import row

PROMPTS = ["the gate holds a token slowly forgets the", "a <|endoftext|> sca"]


@pytest.fixture(scope="module")
def ours(trained):
    return gatefuse.load(trained, "eager", "cpu")


@pytest.fixture(scope="module")
def theirs(trained):
    folder = trained / "model"
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_padded_batch_gives_the_same_logits(ours, theirs):
    model, tokenizer = theirs
    logits = model(**tokenizer(PROMPTS, return_tensors="pt", padding=True)).logits
    for prompt, got in zip(PROMPTS, logits, strict=True):
        wanted = ours.model.next_logits(row(prompt))[0][0]
        assert_close(got[-len(wanted) :], wanted)


def test_generate_gives_the_same_text_and_reads_each_token_once(ours, theirs):
    model, tokenizer = theirs
    inputs, lengths = tokenizer(PROMPTS, return_tensors="pt", padding=True), []
    with model.embedding.register_forward_hook(lambda _, x, y: lengths.append(y.shape[1])):
        new = model.generate(**inputs, max_new_tokens=12)[:, inputs.input_ids.shape[1] :]
    wanted = ours.generate(PROMPTS, temperature=0, max_new_tokens=12)
    assert tokenizer.batch_decode(new, skip_special_tokens=True) == wanted
    assert lengths[1:] == [1] * 11


def test_what_transformers_saves_loads_again(ours, theirs):
    for each in theirs:
        each.save_pretrained("saved")
    assert_close(gatefuse.load("saved", "eager", "cpu").embed(PROMPTS), ours.embed(PROMPTS))


@pytest.fixture
def harness(trained, monkeypatch):
    """From a document and the keys of a local task to lm-eval's scores."""
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("hub").absolute())

    def score(document, metric, aggregation, add_bos_token=None, **keys):
        Path("task.jsonl").write_text(json.dumps(document))
        task = {
            "task": "local",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": "task.jsonl"}},
            "test_split": "test",
            "metric_list": [
                {"metric": metric, "aggregation": aggregation, "higher_is_better": False}
            ],
        }
        scores = lm_eval.simple_evaluate(
            "hf",
            {"pretrained": str(trained / "model"), "add_bos_token": add_bos_token},
            [task | keys],
            device="cpu",
            bootstrap_iters=0,
            task_manager=TaskManager(include_defaults=False),
        )
        return scores["results"]["local"][f"{metric},none"]

    return score


def test_harness_scores_a_local_task(harness, ours):
    keys = {"doc_to_text": "{{start}}", "doc_to_target": " {{end}}", "output_type": "loglikelihood"}
    got = harness({"start": "the gate", "end": "holds"}, "perplexity", "perplexity", **keys)
    tokens = row("the gate holds")
    nats = ours.model.loss(tokens[:, :-1], tokens[:, 1:], None, "none")[0, -6:].sum().item()
    assert math.log(got) == pytest.approx(nats, abs=1e-4)


def test_harness_rolling_perplexity_agrees_with_evaluate(harness, small, trained):
    keys = {"doc_to_text": "", "doc_to_target": "{{text}}", "output_type": "loglikelihood_rolling"}
    got = harness(
        {"text": "the gate holds a token"}, "bits_per_byte", "bits_per_byte", False, **keys
    )
    given = ("recipe=evaluate", f"checkpoint={trained}", "data.valid=task.jsonl")
    assert got == pytest.approx(gatefuse.run(*small, *given)["val_bits_per_byte"], rel=1e-4)
