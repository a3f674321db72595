"""The samples of text that wandb gets at each validation."""

import html
import re
from pathlib import Path

import pytest
import torch
import wandb

from gatefuse.recipes.training import log
from running import INTERPRETS, ROOT, metric, train, weights

SHIFT = (f"plugins=[{ROOT}/examples/shift.py]", "model.mixers=[shift,attention]")
KINDS = [
    pytest.param(("model.dropout=0.1",), id="dropout"),
    pytest.param(SHIFT, id="plugin", marks=pytest.mark.full),
    pytest.param(("precision=fp8",), id="fp8", marks=[pytest.mark.full, INTERPRETS]),
    pytest.param(
        ("trainer.devices=2", "trainer.accelerator=cpu"), id="ddp", marks=pytest.mark.full
    ),
    pytest.param(
        ("kernels=fused", "precision=bf16", "cuda_graphs=true"), id="graphs", marks=pytest.mark.gpu
    ),
]


def pages(run_dir):
    files = run_dir.glob("wandb/offline-*/files/media/html/val/sample_*.html")
    return {int(file.name.split("_")[1]): file.read_text(encoding="utf-8") for file in files}


@pytest.mark.parametrize("kind", KINDS)
def test_each_validation_gets_a_sample_which_changes_no_number(small, kind):
    Path("valid.txt").write_text("<i>&</i> the gate holds a token")
    arguments = (*small, *kind, "data.valid=valid.txt")
    watched, unwatched = train(*arguments, "wandb.mode=offline"), train(*arguments)
    assert sorted(pages(watched)) == [4, 6]
    for page in pages(watched).values():
        prompt, rest = re.search("<b>([^<]*)</b>([^<]*)</pre>$", page).groups()
        assert html.unescape(prompt) == "<i>&</i> the" and len(rest) > 20
    for name in ("train/loss", "val/loss"):
        assert metric(watched, name) == metric(unwatched, name)
    torch.testing.assert_close(weights(watched), weights(unwatched), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["disabled", "null"])
def test_no_sample_is_made_when_wandb_is_disabled(small, mode, monkeypatch):
    made = []
    monkeypatch.setattr(log, "sample_of", made.append)
    monkeypatch.setattr(wandb.setup().settings, "mode", "disabled" if mode == "null" else "offline")
    assert metric(train(*small, f"wandb.mode={mode}"), "val/loss") and not made


def test_a_sample_that_fails_warns_once_and_the_run_goes_on(small, finished, monkeypatch, capsys):
    monkeypatch.setattr(log, "sample_of", lambda state: 1 / 0)
    assert metric(train(*small, "wandb.mode=offline")) == metric(finished)
    assert capsys.readouterr().out.count("going on without samples of text") == 1
