"""We change only what we wrote."""

import contextlib
import random
import shutil
import signal
from pathlib import Path

import pytest

import gatefuse
from gatefuse.recipes.base.ownership import RECORD
from running import ROOT, json_lines, metric, read_json, refusal, signal_after, train

PASS = "gatefuse.recipes.tasks.objective:Objective.forward"


def put(path, content=b"mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


@pytest.mark.parametrize(
    "name", ["config.yaml", "metrics.jsonl", "summary.json", "best/a", "models/step-6/a"]
)
def test_training_refuses_to_replace_a_file_of_the_users(small, name):
    own, keeping = put(f"run/{name}"), ("train.keep_best=true", "train.keep_every=3", "run_dir=run")
    assert "gatefuse did not write it: move it" in refusal(*small, *keeping)
    assert [path for path in Path("run").rglob("*") if path.is_file()] == [own]
    assert own.read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        (("recipe=evaluate", "evaluate.max_tokens=9"), "evaluation.json"),
        (("recipe=predict", "predict.input=a.json"), "predictions.jsonl"),
        (
            ("recipe=generate", "prompt_file=a.json", "generate.max_new_tokens=1"),
            "generations.jsonl",
        ),
    ],
    ids=lambda value: value[0],
)
def test_other_recipes_replace_their_own_results_alone(small, trained, recipe, name):
    put("a.json", b'["a", "b"]')
    given = (*small, *recipe, f"checkpoint={trained}", "run_dir=out")
    own = put(f"out/{name}", b'{"text": "mine"}')
    assert "gatefuse did not write it" in refusal(*given)
    own.rename("out/moved")
    first = gatefuse.run(*given)
    Path("out", RECORD).unlink()  # as release 1 left it
    assert gatefuse.run(*given) == first


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 9))]
)
def test_any_order_of_stops_extensions_and_stray_files_gives_the_unbroken_run(small, seed):
    choose, strays = random.Random(seed), {}
    level = (
        *small,
        "optimizer.warmup_fraction=0",
        "optimizer.final_lr_fraction=1",
        "train.checkpoint_every=1",
    )
    for steps in (3, 5, 5, 8, 8):
        with pytest.MonkeyPatch.context() as patch:
            signal_after(PASS, choose.randint(1, 3), signal.SIGTERM, patch.setattr)
            with contextlib.suppress(KeyboardInterrupt):
                train(*level, f"train.steps={steps}", "run_dir=run")
        ours = read_json(Path("run", RECORD))["files"]
        saved = Path("run", choose.choice([name for name in ours if name.endswith(".ckpt")]))
        names = [f"checkpoints/step-{choose.randint(1, 9):09d}.ckpt", "checkpoints/step-best.ckpt"]
        for name in [*names, *["model/notes.md"] * ("model" in ours)]:
            if not Path("run", name).exists():
                strays[put(f"run/{name}", saved.read_bytes())] = saved.read_bytes()
    run_dir, unbroken = (train(*level, "train.steps=9", f"run_dir={n}") for n in ("run", "whole"))
    assert metric(run_dir) == metric(unbroken)
    assert {path: path.read_bytes() for path in strays} == strays
    assert len([*run_dir.glob("checkpoints/*"), *run_dir.glob("model/*.md")]) == len(strays) + 2


def test_folder_with_no_record_is_adopted_with_the_checkpoints_that_bear_their_own_step():
    shutil.copytree(ROOT / "tests/release1/stored", Path(), dirs_exist_ok=True)
    run_dir, saved = Path("adamw"), Path("adamw/checkpoints")
    assert not (run_dir / RECORD).exists()
    copy = shutil.copy(saved / "step-000000005.ckpt", saved / "step-000000099.ckpt")
    intervals = ("train.steps=20", "train.checkpoint_every=18")
    train("run_dir=adamw", *intervals, "trainer.accelerator=cpu", "wandb.mode=disabled")
    assert json_lines(run_dir / "resumes.jsonl")[0]["step"] == 5
    assert sorted(saved.iterdir()) == [
        saved / "step-000000018.ckpt",
        saved / "step-000000020.ckpt",
        copy,
    ]


def test_copy_that_lacks_the_hidden_files_resumes(finished):
    shutil.copytree(finished, "run", ignore=shutil.ignore_patterns(".*"))
    assert gatefuse.run("run_dir=run", "train.steps=7", "wandb.mode=disabled")["steps"] == 7


@pytest.mark.parametrize("data", ["corpus", "corpus/**/*.json*"])
@pytest.mark.parametrize("run_dir", ["corpus/run", "corpus"])
def test_run_folders_and_the_cache_are_not_data(small, short_documents, data, run_dir):
    put("corpus/a.jsonl", short_documents.read_bytes())
    given = (*small, f"data.train={data}", f"run_dir={run_dir}", "cache_dir=corpus/cache")
    first = read_json(train(*given, "train.steps=1") / "summary.json")
    again = gatefuse.run(*given, "recipe=prepare", "run_dir=elsewhere")
    assert again["data_fingerprint"] == first["data_fingerprint"]
    assert len(list(Path("corpus/cache").glob("*/train.tokens"))) == 1
