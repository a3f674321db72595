"""A cap on validation keeps documents from all of the held-out text."""

import json
from pathlib import Path

import numpy as np
import pytest

import gatefuse
from gatefuse.recipes.config.sections import TokenizerSettings
from gatefuse.recipes.tasks.drawing import with_part_to_score
from gatefuse.recipes.tasks.next_token import NextToken
from gatefuse.recipes.tasks.task import IGNORED
from preparing import corpus_of
from running import read_json, train

PROSE = [f"the gate opens at {'dawn ' * (number % 4)}{number}" for number in range(30)]
CODE = [f"GATE[{number}] = {'門' * (number % 3)};" for number in range(30)]


@pytest.fixture(autouse=True)
def prose_and_then_code(in_an_empty_folder):
    records = (json.dumps({"text": text}) + "\n" for text in PROSE + CODE)
    Path("held.jsonl").write_text("".join(records))
    Path("seen.txt").write_text(" ".join(PROSE) * 3)


def scored_documents(kind, cap, unit="bytes"):
    corpus = corpus_of("seen.txt", TokenizerSettings(kind, vocab_size=270), valid="held.jsonl")
    drawn = with_part_to_score(corpus, "drawn", cap, unit)
    rows = NextToken(cap_unit=unit).held_out(drawn, 16, cap)
    targets = np.concatenate([batch[:, 1].ravel() for batch in rows.batches(4)])
    targets = targets[targets != IGNORED]
    documents = np.split(targets, np.flatnonzero(targets == corpus.tokenizer.end_of_text))
    return [corpus.tokenizer.decode(ids.tolist()) for ids in documents]


@pytest.mark.parametrize("cap", [250, 601, 1000])
def test_every_tokenizer_scores_the_same_whole_documents_of_both_kinds(cap):
    *whole, _ = scored_documents("bytes", cap)
    assert len(set(whole)) == len(whole) and set(whole) <= {*PROSE, *CODE}
    assert 0.3 < np.mean([text in CODE for text in whole]) < 0.7
    assert scored_documents("bpe", cap)[: len(whole)] == whole


@pytest.mark.parametrize("unit", ["bytes", "tokens"])
def test_a_cap_that_holds_all_of_the_text_changes_nothing(unit):
    size = len("\0".join(PROSE + CODE).encode())
    assert scored_documents("bytes", size, unit) == PROSE + CODE
    assert scored_documents("bytes", size - 1, unit)[:5] != PROSE[:5]


def test_run_and_its_evaluation_draw_alike_and_are_not_ranked_against_the_start(small):
    data = ("data=files", "data.train=seen.txt", "data.valid=held.jsonl")
    given = (*small, *data, "train.validation_tokens=300")
    drawn = train(*given, "run_dir=runs/drawn")
    start = train(*given, "train.validation_part=start", "run_dir=runs/start")
    losses = {run: read_json(run / "summary.json")["val_loss"] for run in (drawn, start)}
    assert losses[drawn] > losses[start]  # the model has seen no code

    scoring = ("recipe=evaluate", f"checkpoint={drawn}", *data, "evaluate.max_tokens=300")
    for run, part in ((drawn, ()), (start, ("train.validation_part=start",))):
        assert gatefuse.run(*scoring, *part)["val_loss"] == pytest.approx(losses[run], rel=1e-2)

    comparison = gatefuse.run("recipe=compare", "compare.runs=runs", "wandb.mode=disabled")
    assert [group["rank"] for group in comparison["groups"]] == [None, None]
