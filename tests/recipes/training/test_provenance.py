"""A summary is of the code and the settings that its folder claims."""

import json
import shutil
from pathlib import Path

import pytest

import gatefuse
from gatefuse.recipes.base import machine
from running import read_config, read_json, refusal


@pytest.fixture
def run(finished):
    return Path(shutil.copytree(finished, "run"))


def test_finished_run_keeps_the_summary_of_the_code_that_made_it(run, capsys):
    summary = read_json(run / "summary.json")
    assert summary["source_digest"] == machine.source_digest()
    summary |= {"commit": "older", "source_digest": "older", "versions": {"torch": "older"}}
    (run / "summary.json").write_text(json.dumps(summary))
    settings = read_config(run)
    assert gatefuse.run("run_dir=run", "train.log_every=3") == summary | {"run_dir": "run"}
    assert read_json(run / "summary.json") == summary
    assert "which other code of gatefuse made" in capsys.readouterr().out
    assert read_config(run) == settings


@pytest.mark.parametrize("change", ["precision=bf16", "train.validation_tokens=9"])
def test_finished_run_does_not_pass_for_one_of_other_settings(run, change):
    settings = read_config(run)
    assert f"a change of {change.partition('=')[0]} (" in refusal("run_dir=run", change)
    assert read_config(run) == settings
