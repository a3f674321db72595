"""A text or a path arrives as it was written, by every way that a setting can take."""

import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import gatefuse
from gatefuse.recipes.config.arguments import for_hydra, parsed
from gatefuse.recipes.config.marks import PATHS, TEXT
from gatefuse.recipes.config.settings import marked
from running import ROOT, command, finish, json_lines, read_config, settings_of, start, train

TEXTS = ["a ${oc.env:HOME} b", "echo ${HOME}", "cost ${x", r"\${x} \\${y}"]
ALL_AT_ONCE = " ".join(TEXTS)
# These are opened or checked while the settings are composed, or exclude another key here.
APART = {"config", "checkpoint", "prompt_file", "evaluate.tasks", "data.separator", "data.encoding"}
KEYS = [key for key in marked(TEXT, PATHS) if key not in APART]
GENERATE = ("recipe=generate", "generate.max_new_tokens=1")


def texts_in(job, keys):
    """Of the values, `plugins` alone is always a list."""
    return {job.plugins[0] if key == "plugins" else attrgetter(key)(job) for key in keys}


@pytest.mark.parametrize("text", TEXTS)
def test_every_key_keeps_its_text_in_a_command_and_in_a_file(trained, text):
    job = (*GENERATE, f"checkpoint={trained}")
    assert texts_in(settings_of(*job, *(f"{key}={text}" for key in KEYS)), KEYS) == {text}
    in_a_file = [key for key in KEYS if key not in ("run_dir", "cache_dir", "plugins")]
    Path(text).write_text(yaml.safe_dump(dict.fromkeys(in_a_file, text)))
    assert texts_in(settings_of(*job, f"config={text}"), in_a_file) == {text}


def test_text_stays_text_in_quotes_in_a_list_and_in_a_source():
    got = settings_of(
        "wandb.group='${HOME}'",
        "plugins=[${HOME},'a,${x']",
        *("data=mixture", "data.sources.a.source=files", f"data.sources.a.train={ALL_AT_ONCE}"),
    )
    assert (got.wandb.group, got.plugins) == ("${HOME}", ["${HOME}", "a,${x"])
    assert got.data.sources["a"]["train"] == ALL_AT_ONCE


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"a é,=${}[]'\"\\:/", "${", "\\${"]), min_size=1).map("".join))
def test_any_prompt_survives_hydras_grammar(text):
    assert parsed([for_hydra(f"prompt={text}")]) == {"prompt": text}


def test_prompt_reaches_the_model_from_a_shell_and_from_python(trained):
    shutil.copytree(trained, TEXTS[2])
    job = (*GENERATE, f"checkpoint={TEXTS[2]}", f"prompt={ALL_AT_ONCE}", "kernels=eager")
    assert ALL_AT_ONCE in finish(start(ROOT / "train.py", *job))
    assert gatefuse.run(*job)["rows"][0]["prompt"] == ALL_AT_ONCE


def test_each_job_of_a_sweep_gets_the_text():
    jobs, texts = [], (f"wandb.group={ALL_AT_ONCE}", f"run_dir={ALL_AT_ONCE}")
    assert command("-m", "seed=0,1", *texts, recipe=jobs.append) == 0
    assert [job.wandb.group for job in jobs] == [ALL_AT_ONCE] * 2
    assert {Path(job.run_dir).parent for job in jobs} == {Path.cwd() / ALL_AT_ONCE}


def test_resume_keeps_the_text(small, short_documents):
    shutil.copy(short_documents, data := f"{ALL_AT_ONCE}.jsonl")
    run_dir, cache = f"run_dir={ALL_AT_ONCE}", f"cache {ALL_AT_ONCE}"
    train(*small, "train.steps=1", f"data.train={data}", f"cache_dir={cache}", run_dir)
    for steps in (2, 3):
        stored = read_config(train(run_dir, f"train.steps={steps}"))
        assert (stored["data"]["train"], stored["cache_dir"]) == (data, cache)
    assert len(json_lines(Path(ALL_AT_ONCE, "resumes.jsonl"))) == 2
