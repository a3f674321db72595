"""`evaluate.tasks`: lm-evaluation-harness on local tasks."""

import importlib.util
import json
import math
from pathlib import Path

import pytest
import torch
import yaml

import gatefuse
from model_folders import row
from running import refusal, train, wandb_runs
from tokenizer_families import FAMILIES

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.xdist_group("harness")


@pytest.fixture
def evaluate(small, trained, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("hub").absolute())
    return (*small, "recipe=evaluate", f"checkpoint={trained}", "evaluate.max_position=8")


def task(name, documents, output_type, *metrics, **keys):
    Path(f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in documents))
    content = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}},
        "test_split": "test",
        "output_type": output_type,
        "doc_to_text": "{{start}}",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": metric} for metric in metrics],
    }
    Path(f"{name}.yaml").write_text(yaml.safe_dump(content | keys))
    return f"{name}.yaml"


def nats(model, start, ending):
    tokens = row(start + ending)[:, -41:].to(model.objective.device)
    with torch.no_grad():
        losses = model.model.loss(tokens[:, :-1], tokens[:, 1:], None, "none")
    return float(losses[0, -len(ending.encode()) :].sum())


def test_every_kind_of_task_is_scored_on_the_fused_kernels(evaluate, trained):
    model = gatefuse.load(trained, "eager")
    greedy = model.generate("a sl", temperature=0, max_new_tokens=12)
    assert " " in greedy
    word = greedy.partition(" ")[0]
    pairs = [
        ("a sl", word),
        ("", "the"),
        ("the gate holds a token " * 3 + "fo", "rgets"),
        ("x", "y"),
    ]
    endings = [{"start": start, "text": text} for start, text in pairs]
    until = {"generation_kwargs": {"until": [" "], "max_gen_toks": 12}}
    files = [
        task("ends", endings, "loglikelihood", "perplexity", "acc"),
        task("writes", endings[:1], "generate_until", "exact_match", **until),
        task(
            "rolls",
            [{"start": "", "text": "a gate holds " * 5}],
            "loglikelihood_rolling",
            "bits_per_byte",
        ),
    ]
    given = (f"evaluate.tasks=[{','.join(files)}]", "data.valid=rolls.jsonl", "kernels=fused")
    results = gatefuse.run(*evaluate, *given, "wandb.mode=offline", "run_dir=run")
    scores = results["tasks"]

    wanted = sum(nats(model, *pair) for pair in pairs) / len(pairs)
    assert math.log(scores["ends"]["perplexity"]) == pytest.approx(wanted, rel=1e-4)
    assert 1 / 4 <= scores["ends"]["acc"] < 1
    assert scores["writes"]["exact_match"] == 1
    assert scores["rolls"]["bits_per_byte"] == pytest.approx(results["val_bits_per_byte"], rel=1e-4)
    assert wandb_runs(Path("run"))[0]["summary"]["tasks/ends/acc"] == scores["ends"]["acc"]


@pytest.mark.parametrize(
    ("family", "start", "ending", "pieces"),
    [("byte_level", "a th", "e", ["e"]), ("unigram", "a th", "e", ["e"])],
)
def test_ending_that_merges_with_its_context_is_scored_on_its_own_tokens(
    small, evaluate, family, start, ending, pieces
):
    tokenizer = FAMILIES[family]
    apart, whole = tokenizer.encode([start, start + ending])
    assert len(whole) <= len(apart)
    Path("tokenizer.json").write_text(tokenizer.to_json())
    own = ("tokenizer=pretrained", "tokenizer.name=tokenizer.json")
    run_dir = train(*small, *own, "train.steps=1")
    file = task("ends", [{"start": start, "text": ending}], "loglikelihood", "perplexity")
    scores = gatefuse.run(*evaluate, f"checkpoint={run_dir}", f"evaluate.tasks={file}")["tasks"]

    ids = [tokenizer.end_of_text, *apart.tolist()]
    tokens = torch.tensor([[*ids, *map(tokenizer.id_of, pieces)]])
    model = gatefuse.load(run_dir, "eager", "cpu").model
    losses = model.loss(tokens[:, :-1], tokens[:, 1:], None, "none").detach()
    wanted = float(losses[0, -len(pieces) :].sum())
    assert math.log(scores["ends"]["perplexity"]) == pytest.approx(wanted, rel=1e-4)


def test_mistakes_are_named(evaluate, monkeypatch):
    Path(task("lost", [], "loglikelihood", "acc")).with_suffix(".jsonl").unlink()
    assert "cannot load lost.yaml" in refusal(*evaluate, "evaluate.tasks=lost.yaml")
    assert "only with evaluate.tasks" in refusal(*evaluate, "evaluate.limit=3")
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "lm_eval" else find(n))
    assert "pip install lm-eval" in refusal(*evaluate, "evaluate.tasks=[hellaswag]")


@pytest.mark.full
def test_misspelt_task_gets_the_nearest_name(evaluate):
    assert "did you mean hellaswag?" in refusal(*evaluate, "evaluate.tasks=[helaswag]")
