"""Data and runs that the tests of the recipes share."""

import json
import random

import pytest

from running import calls_in_this_process, train

WORDS = ["the", "a", "gate", "state", "scan", "holds", "forgets", "café", "token", "slowly"]


@pytest.fixture(scope="session")
def short_documents(tmp_path_factory):
    choose = random.Random(0)
    texts = [" ".join(choose.choices(WORDS, k=choose.randint(1, 16))) for _ in range(160)]
    path = tmp_path_factory.mktemp("data") / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def small(short_documents):
    """The arguments of a run that takes a moment, on the GPU if there is one."""
    return (
        *(
            "experiment=cpu",
            "optimizer=adamw",
            "precision=fp32",
            "kernels=eager",
            "wandb.mode=disabled",
        ),
        *(
            "data=files",
            f"data.train={short_documents}",
            f"cache_dir={short_documents.parent}/cache",
        ),
        *("train.steps=6", "train.seq_len=40", "train.batch_size=4", "train.validation_tokens=150"),
        *("train.validate_every=4", "train.checkpoint_every=4"),
    )


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def trained(small, tmp_path_factory):
    """A language model that has learnt enough for its context to matter."""
    longer = ("train.steps=80", "train.validate_every=80", "train.checkpoint_every=80")
    run_dir = tmp_path_factory.mktemp("trained")
    heads = ("model.pooled_chunk=4", "model.pooled_local=6", "model.pooled_top=2")
    return train(*small, *longer, *heads, "optimizer.lr=0.02", f"run_dir={run_dir}")


@pytest.fixture
def arms_in_this_process():
    with calls_in_this_process():
        yield


@pytest.fixture(scope="session")
def finished(small, tmp_path_factory):
    return train(*small, "wandb.mode=offline", f"run_dir={tmp_path_factory.mktemp('run')}")
