"""`recipe=prepare`, and tokenising that goes on after a stop."""

import itertools
import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gatefuse
from gatefuse.recipes.base import terminal
from gatefuse.recipes.data.reading import sources
from gatefuse.recipes.data.tokenising import entries, writing
from gatefuse.recipes.data.tokenising.writing import SplitWriter
from preparing import corpus_of
from running import ROOT, finish, killed, read_json, start

ROWS = [json.dumps({"text": f"text {n} " * (n % 5 + 1), "label": str(n // 50)}) for n in range(200)]


def written(name="a.jsonl", rows=ROWS):
    Path(name).write_text("\n".join(rows))
    return name


def counted(stop_at=None, **options):
    """The cache's files, and the number of pieces tokenised. It is stopped at piece `stop_at`."""
    add, calls = SplitWriter.add, itertools.count()

    def adding(*arguments):
        if next(calls) == stop_at:
            raise KeyboardInterrupt
        add(*arguments)

    with patch.object(SplitWriter, "add", adding), patch.object(writing, "BATCH_PIECES", 32):
        corpus_of("a.jsonl", **options)
    # `files` remembers digests, but only of files that are older than a tick of the clock.
    cached = [file for file in Path("cache").glob("*/*") if file.parent.name != "files"]
    return {file.name: file.read_bytes() for file in cached}, next(calls)


@given(
    st.floats(0, 0.99),
    st.sampled_from([None, "b.jsonl"]),
    st.sampled_from([None, 3000]),
    st.sampled_from([None, "label"]),
)
def test_stopped_work_goes_on_to_the_same_files(moment, valid, max_tokens, label_column):
    options = {"valid": valid, "max_tokens": max_tokens, "label_column": label_column}
    with chdir(tempfile.mkdtemp(dir=".")):
        written()
        written("b.jsonl", ROWS[-8:])
        wanted, pieces = counted(**options)
        shutil.rmtree("cache")
        with pytest.raises(KeyboardInterrupt):
            counted(stop_at := int(moment * pieces), **options)
        files, after = counted(**options)
    assert files == wanted
    assert stop_at + after <= pieces + 33


@pytest.mark.parametrize("fault", ["damaged", "other text", "less text"])
def test_work_that_does_not_fit_the_text_is_done_again(fault, monkeypatch):
    monkeypatch.setattr(sources, "file_digest", lambda path: "as a hub's name, it stays the same")
    written()
    with pytest.raises(KeyboardInterrupt):
        counted(150, split="position")
    if fault == "damaged":
        next(Path("cache").glob("*/train.tokens")).write_bytes(b"")
    else:
        written(rows=ROWS[::-1] if fault == "other text" else ROWS[:110])
    files = counted(split="position")[0]
    shutil.rmtree("cache")
    assert files == counted(split="position")[0]


@pytest.mark.parametrize("recipe", ["pretrain", pytest.param("finetune", marks=pytest.mark.full)])
def test_a_run_finds_what_was_prepared(small, recipe, monkeypatch, capsys):
    shared = (*small, f"data.train={written()}", "tokenizer=bpe", "cache_dir=cache")
    monkeypatch.setattr(terminal, "LOG_SECONDS", 0)
    result = gatefuse.run(*shared, "recipe=prepare", f"prepare.recipe={recipe}", "run_dir=out")
    assert result == read_json(Path("out/prepared.json")) | {"run_dir": "out"}
    assert result["train_tokens"] > 5 * result["valid_tokens"] > 0
    assert "Tokenising (train): " in capsys.readouterr().out
    monkeypatch.delattr(entries, "_build")
    summary = gatefuse.run(*shared, f"recipe={recipe}", "train.steps=1")
    assert summary["data_fingerprint"] == result["data_fingerprint"]


@pytest.mark.full
def test_it_takes_the_command_of_a_gpu_run_and_imports_no_library_of_training():
    gpu_run = ("experiment=quick", "trainer.accelerator=gpu", "kernels=fused", "trainer.devices=8")
    data = ("data=files", f"data.train={written()}", "cache_dir=cache")
    output = finish(start("-X", "importtime", ROOT / "train.py", "recipe=prepare", *gpu_run, *data))
    assert "Ready in cache" in output
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "tokenizers" in imported
    assert not imported & {"lightning", "transformers", "triton", "datasets", "wandb", "matplotlib"}


@pytest.mark.full
def test_it_goes_on_after_a_kill(capsys):
    command = ("recipe=prepare", "data=files", f"data.train={written(rows=ROWS * 100)}")
    killed(
        ("gatefuse.recipes.data.tokenising.writing:SplitWriter.add", 18_000),
        *command,
        "cache_dir=a",
    )
    resumed = gatefuse.run(*command, "cache_dir=a")
    assert "Resuming after" in capsys.readouterr().out
    assert resumed["data_fingerprint"] == gatefuse.run(*command, "cache_dir=b")["data_fingerprint"]
