"""Comparisons, at the end of a sweep and of stored runs."""

import json
import shutil
import statistics
from pathlib import Path

import pytest
import yaml

import gatefuse
from running import command, read_config, read_json, refusal, train


def compared(*runs):
    return gatefuse.run(
        "recipe=compare", f"compare.runs=[{','.join(map(str, runs))}]", "wandb.mode=disabled"
    )


@pytest.fixture
def made_up(finished):
    """Copies of a run, with another seed, rate and final loss."""

    def make(lr, losses, **settings):
        for seed, loss in enumerate(losses):
            copy = shutil.copytree(finished, Path("runs", f"{lr}-{seed}"))
            config = read_config(copy) | {"seed": seed, "wandb": {"group": str(seed)}} | settings
            config["optimizer"]["lr"] = lr
            (copy / "config.yaml").write_text(yaml.dump(config))
            summary = read_json(copy / "summary.json") | {"val_loss": loss}
            (copy / "summary.json").write_text(json.dumps(summary))

    return make


def test_sweep_goes_past_a_failed_job_and_ends_with_a_comparison(small, capsys):
    small = [argument for argument in small if not argument.startswith("train.steps")]
    swept = ("architecture=recurrent,transformer", "seed=0,1", "model.pooled_head_dim=16,1")
    assert "must be even" in command("-m", *small, *swept, "train.tokens=320")
    (sweep,) = Path("runs").iterdir()
    comparison = read_json(sweep / "comparison.json")
    groups = {group["name"]: group for group in comparison["groups"]}
    group = groups["architecture=transformer model.pooled_head_dim=16"]
    losses = [read_json(Path(run, "summary.json"))["val_loss"] for run in group["runs"]]
    assert (len(groups), len(losses)) == (3, 2)
    assert group["val_loss"] == statistics.fmean(losses)
    assert group["val_loss_range"] == sorted(losses)
    assert comparison["answer"] in capsys.readouterr().out
    page = (sweep / "comparison.html").read_text(encoding="utf-8")
    assert page.count('src="data:image/svg') == 2
    assert "<pre>gatefuse -m " in page
    assert compared(sweep.resolve())["groups"] == comparison["groups"]


@pytest.mark.parametrize(
    ("better", "worse", "verdict"),
    [
        ([1.0, 1.1], [1.3, 1.4], "optimizer.lr=0.2 beats optimizer.lr=0.1 by 0.3000 nats"),
        ([1.0, 1.3], [1.2, 1.3], "unresolved: it is inside the seeds' spread of 0.3000"),
        ([1.0], [9.0, 9.1], "unresolved: one seed"),
    ],
)
def test_only_a_difference_beyond_the_spread_of_seeds_is_resolved(made_up, better, worse, verdict):
    made_up(0.1, worse)
    made_up(0.2, better)
    comparison = compared("runs", "runs/0.1-*")
    assert verdict in comparison["answer"]
    assert [len(group["runs"]) for group in comparison["groups"]] == [len(better), len(worse)]
    assert comparison["groups"][1]["resolved"] == ("beats" in verdict)


def test_other_tokenizers_rank_by_bits_per_byte_and_other_text_does_not_rank(small):
    Path("<other>.txt").write_text("other words " * 9)
    changes = [(), ("tokenizer=bpe", "tokenizer.vocab_size=300"), ("data.valid=<other>.txt",)]
    runs = [
        train(*small, "train.steps=2", "train.validation_tokens=null", *each) for each in changes
    ]
    comparison = compared(*runs)
    assert comparison["ranked_by"] == "val_bits_per_byte"
    first, second, other = comparison["groups"]
    assert (first["runs"], second["rank"], other["rank"]) == ([str(runs[1])], 2, None)
    assert first["val_loss"] > second["val_loss"]
    assert "<other>" not in Path(comparison["run_dir"], "comparison.html").read_text("utf-8")
    assert "different text" in compared(runs[0], runs[2])["answer"]


def test_what_is_not_a_finished_run_is_named(made_up, capsys):
    assert "nowhere holds no training run" in refusal("recipe=compare", "compare.runs=nowhere")
    made_up(0.1, [1.0, 2.0])
    Path("runs/0.1-1/summary.json").unlink()
    assert compared("runs")["groups"][0]["runs"] == ["runs/0.1-0"]
    assert "runs/0.1-1 has not finished" in capsys.readouterr().out
    Path("runs/0.1-0/metrics.jsonl").write_text("{")
    assert "cannot read the run in runs/0.1-0" in refusal("recipe=compare", "compare.runs=runs")
