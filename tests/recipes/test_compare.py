"""Comparisons, at the end of a sweep and of stored runs."""

import csv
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
    """Copies of a run of 6 steps, with another seed, learning rate and validation loss."""

    def make(lr, losses, seeds=None, summary=(), seconds_a_step=1, **settings):
        for number, loss in enumerate(losses):
            copy = Path("runs", f"{lr}-{len(list(Path('runs').glob(f'{lr}-*')))}")
            shutil.copytree(finished, copy, ignore=shutil.ignore_patterns("wandb"))
            config = read_config(copy) | {"wandb": {"group": str(number)}} | settings
            config["seed"] = seeds[number] if seeds else number
            config["optimizer"]["lr"] = lr
            (copy / "config.yaml").write_text(yaml.dump(config))
            edit(copy / "command.json", overrides=[f"optimizer.lr={lr}"])
            edit(copy / "summary.json", **{"val_loss": loss, "val_best_loss": loss} | dict(summary))
            with (copy / "metrics.jsonl").open("w") as log:
                for step in range(1, 7):
                    row = {"step": step, "train/tokens": 160 * step, "val/loss": loss + 6 - step}
                    print(
                        json.dumps(row | {"perf/steady_seconds": seconds_a_step * step}), file=log
                    )

    return make


def edit(path, **keys):
    path.write_text(json.dumps(read_json(path) | keys))


def ranks(*runs):
    return [group["rank"] for group in compared(*runs)["groups"]]


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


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
    assert page.count('src="data:image/svg') == 3
    assert "<pre>gatefuse -m " in page
    assert compared(sweep.resolve())["groups"] == comparison["groups"]


@pytest.mark.parametrize(
    ("better", "seeds", "verdict"),
    [
        (
            [1.0, 1.1],
            [0, 1],
            "beats optimizer.lr=0.1 by 1.0000 nats (95% interval: 0.6958 to 1.3042)",
        ),
        ([1.7, 1.8], [0, 1], "to 0.6042), which is unresolved: that is within the noise"),
        ([1.0], [0], "unresolved: one seed"),
        ([1.0, 1.001, 1.002], [0, 0, 0], "unresolved: one seed"),
    ],
    ids=["clear", "ranges apart by chance", "one seed", "repeats of one seed"],
)
def test_only_a_gap_whose_interval_excludes_zero_has_a_winner(made_up, better, seeds, verdict):
    made_up(0.1, [2.0, 2.1])
    made_up(0.2, better, seeds)
    comparison = compared("runs", "runs/0.1-*")
    assert comparison["answer"].startswith("At 6 steps and 960 tokens, ")
    assert verdict in comparison["answer"]
    assert [len(group["runs"]) for group in comparison["groups"]] == [len(better), 2]
    assert comparison["groups"][1]["resolved"] == ("beats" in verdict)
    assert comparison["winner"] == ("optimizer.lr=0.2" if "beats" in verdict else None)


def test_answer_says_when_another_budget_or_the_best_loss_has_another_leader(made_up):
    made_up(0.1, [1.0, 1.1], seconds_a_step=2)
    made_up(0.2, [2.0, 2.1], summary={"val_best_loss": 0.5})
    comparison = compared("runs")
    assert comparison["winner"] == "optimizer.lr=0.1"
    assert "At 6 seconds each, read from the curves, optimizer.lr=0.2 leads" in comparison["answer"]
    assert "best validation loss, optimizer.lr=0.2 leads" in comparison["answer"]
    table = Path(comparison["run_dir"], "comparison.md").read_text("utf-8")
    assert "| Best val loss |" in table and "| 0.5000 |" in table


def test_swept_number_gets_a_plot_and_its_edge_is_named(made_up):
    made_up(0.1, [2.0, 2.1, 2.2])
    made_up(0.2, [1.0, 1.1])
    answer = compared("runs")["answer"]
    assert "The best optimizer.lr is the highest of the sweep" in answer
    assert "optimizer.lr=0.2 has no finished run with seed=2" in answer
    made_up(0.4, [3.0, 3.1])
    comparison = compared("runs")
    assert "of the sweep" not in comparison["answer"]
    folder = Path(comparison["run_dir"])
    assert 'alt="Val loss against optimizer.lr"' in (folder / "comparison.html").read_text("utf-8")
    with (folder / "comparison.csv").open() as file:
        rows = [(row["optimizer.lr"], float(row["val_loss"])) for row in csv.DictReader(file)]
    assert rows == [("0.2", 1.05), ("0.1", 2.1), ("0.4", 3.05)]


def test_runs_of_other_code_form_groups_whose_names_say_so(made_up):
    made_up(0.1, [1.0], [0], {"source_digest": "aaaaaaaa"})
    made_up(0.1, [2.0], [1], {"source_digest": "bbbbbbbb"})
    made_up(0.1, [3.0], [2], {"source_digest": "aaaaaaaa", "plugins": {"mine.py": "11111111"}})
    made_up(0.1, [4.0], [3], {"source_digest": "aaaaaaaa", "plugins": {"mine.py": "22222222"}})
    assert [group["name"] for group in compared("runs")["groups"]] == [
        "plugins=[] source=aaaaaaa",
        "plugins=[] source=bbbbbbb",
        "plugins=[mine.py@1111111] source=aaaaaaa",
        "plugins=[mine.py@2222222] source=aaaaaaa",
    ]


def test_extended_run_is_no_seed_of_one_that_had_its_budget_at_once(small, finished):
    train(*small, "seed=1", "train.steps=2", "run_dir=run")
    train(*small, "seed=1", "run_dir=run")
    names = {group["name"] for group in compared(finished, "run")["groups"]}
    assert names == {"extended_from=[]", "extended_from=[train.steps=2]"}


def test_regressions_are_ranked_by_rmse_whatever_the_scale_of_their_training_labels(small):
    records = [{"text": f"gate {'a' * (n % 5)} {n}", "label": n % 5} for n in range(40)]
    write_records("clean.jsonl", records[:30])
    write_records("stray.jsonl", [*records[:30], {"text": "stray", "label": 9999}])
    write_records("valid.jsonl", records[30:])
    tuning = (*small, "recipe=finetune", "finetune.task=regress", "data.valid=valid.jsonl")
    runs = [train(*tuning, f"data.train={name}.jsonl") for name in ("stray", "clean")]
    comparison = compared(*runs)
    clean, stray = comparison["groups"]
    assert (comparison["ranked_by"], clean["runs"]) == ("val_rmse", [str(runs[1])])
    assert clean["val_rmse"] < stray["val_rmse"] and clean["val_loss"] > stray["val_loss"]


def test_chats_are_ranked_only_if_the_same_parts_of_their_answers_were_scored(small):
    turns = [[("user", f"{n}?"), ("assistant", f"{n} gates hold a token " * 2)] for n in range(12)]
    records = [{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns]
    write_records("train.jsonl", records[:8])
    write_records("valid.jsonl", records[8:])
    tuning = (*small, "recipe=finetune", "finetune.task=chat", "train.steps=1")
    data = ("data.train=train.jsonl", "data.valid=valid.jsonl", "train.validation_tokens=null")
    cut, whole, longer = (train(*tuning, *data, f"train.seq_len={n}") for n in (32, 64, 128))
    assert (ranks(cut, whole), ranks(whole, longer)) == ([None, None], [1, 2])
    for run in (cut, whole):  # as a summary that does not count its targets
        validation = read_json(run / "summary.json")["validation"]
        del validation["targets"]
        edit(run / "summary.json", validation=validation)
    assert ranks(cut, whole) == [None, None]


def test_other_tokenizers_rank_by_bits_per_byte_and_other_text_does_not_rank(small):
    Path("<other>.txt").write_text("other words " * 9)
    bpe = ("tokenizer=bpe", "tokenizer.vocab_size=300")
    changes = [(), bpe, ("data.valid=<other>.txt",), (*bpe, "train.validation_unit=tokens")]
    runs = [train(*small, "train.steps=2", *each) for each in changes]
    comparison = compared(*runs)
    assert comparison["ranked_by"] == "val_bits_per_byte"
    assert [group["rank"] for group in comparison["groups"]] == [1, 2, None, None]
    first, second, *_ = comparison["groups"]
    assert (first["runs"], second["runs"]) == ([str(runs[1])], [str(runs[0])])
    assert first["val_loss"] > second["val_loss"]
    assert "<other>" not in Path(comparison["run_dir"], "comparison.html").read_text("utf-8")
    assert "no scores on the same targets" in compared(runs[0], runs[2])["answer"]


def test_what_is_not_a_finished_run_is_named(made_up, capsys):
    assert "nowhere holds no training run" in refusal("recipe=compare", "compare.runs=nowhere")
    made_up(0.1, [1.0, 2.0])
    Path("runs/0.1-1/summary.json").unlink()
    assert compared("runs")["groups"][0]["runs"] == ["runs/0.1-0"]
    assert "runs/0.1-1 has not finished" in capsys.readouterr().out
    made_up(0.1, [1.0], summary={"steps": 4})  # its config.yaml asks for more
    shutil.rmtree("runs/0.1-2/checkpoints")
    assert compared("runs")["groups"][0]["runs"] == ["runs/0.1-0"]
    Path("runs/0.1-0/metrics.jsonl").write_text("{")
    assert "cannot read the run in runs/0.1-0" in refusal("recipe=compare", "compare.runs=runs")
