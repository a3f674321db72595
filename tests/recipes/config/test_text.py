"""A text or a path arrives as it was written, by every way that a setting can take."""

import shlex
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gatefuse
from gatefuse.recipes.config.arguments import as_typed, for_hydra, parsed, shell_command
from gatefuse.recipes.config.marks import PATHS, TEXT
from gatefuse.recipes.config.settings import marked
from gatefuse.recipes.folders.run import RunFolder
from running import (
    ROOT,
    command,
    finish,
    json_lines,
    read_config,
    refusal,
    settings_of,
    settings_of_command,
    start,
    train,
)

TEXTS = ["a ${oc.env:HOME} b", "echo ${HOME}", "cost ${x", r"\${x} \\${y}"]
ALL_AT_ONCE = " ".join(TEXTS)
SIGNS = [*"a é,=${}[]()'\"\\:/-#~*?\n\t\x85\udcff", "${", "\\${", "${oc.env:HOME}"]
WORDS = ["???", "null", "None", "no", "1e3", "010", "=", "-m", "[a]", "'a'", '"it\'s"', "a,b"]
ANY_TEXT = st.sampled_from(WORDS) | st.lists(st.sampled_from(SIGNS), min_size=1).map("".join)
# These are opened or checked while the settings are composed, or exclude another key here.
APART = {"config", "checkpoint", "prompt_file", "evaluate.tasks", "data.separator", "data.encoding"}
KEYS = [key for key in marked(TEXT, PATHS) if key not in APART]
GENERATE = ("recipe=generate", "generate.max_new_tokens=1")


def texts_in(job, keys):
    """Of the values, `plugins` alone is always a list."""
    return {job.plugins[0] if key == "plugins" else attrgetter(key)(job) for key in keys}


@pytest.mark.parametrize("text", [*TEXTS, "???", "-a=b, 'c' [d]\n\\"])
def test_every_key_keeps_its_text_in_a_command_and_in_a_file(trained, text):
    job = (*GENERATE, f"checkpoint={trained}")
    assert texts_in(settings_of_command(*job, *(f"{key}={text}" for key in KEYS)), KEYS) == {text}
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


@settings(max_examples=300)
@given(ANY_TEXT)
def test_any_text_survives_hydras_grammar(text):
    assert parsed([for_hydra(f"prompt={text}")]) == {"prompt": text}
    values = {"run_dir": text, "data.valid": text, "plugins": [text, "b"]}
    values |= {"optimizer.options.a": text, "optimizer.options.b": [1, {"c": text}]}
    assert parsed([for_hydra(as_typed(key, values[key])) for key in values]) == values


PLAIN_KEYS = ("wandb.group", "wandb.entity", "data.subset", "data.revision")
SOURCES = ("null", "a", "b", "c")


def texts_of(job):
    """For each of the texts, the five values that were given it."""
    found = []
    for key, name in zip(PLAIN_KEYS, SOURCES, strict=True):
        source, options = job.data.sources[name], job.model.mixer_options[name]
        in_source = [source["text_column"], *source["train"]]
        found.append([attrgetter(key)(job), *in_source, options["b"], *options["c"]])
    return found


@settings(max_examples=2)
@given(st.lists(ANY_TEXT, min_size=4, max_size=4))  # four at once, as each door takes a while
@example(["???", "1e3", "null", "${oc.env:HOME}\x85\udcff"])
def test_any_text_is_the_same_through_every_door(texts):
    typed = ["data=mixture"]
    for text, key, name in zip(texts, PLAIN_KEYS, SOURCES, strict=True):
        source, options = f"data.sources.{name}", f"model.mixer_options.{name}"
        values = {key: text, f"{source}.text_column": text, f"{source}.train": [text]}
        values |= {f"{options}.b": text, f"{options}.c": [text]}
        typed += [f"{source}.source=files", *(as_typed(*item) for item in values.items())]
    first = settings_of_command(*typed)
    RunFolder.at("stored").write_settings(first)
    doors = {
        "a sweep": settings_of_command("-m", *typed, "seed=range(1)"),
        "a resume": settings_of("run_dir=stored"),
        "a file": settings_of("config=stored/config.yaml"),
        "the printed command": settings_of_command(*shlex.split(shell_command(first))[1:]),
    }
    for door, job in {"a command": first, **doors}.items():
        assert texts_of(job) == [[text] * 5 for text in texts], door


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((text, text) for text in (*TEXTS, "${oc.env:HOME}", "???", "f(x)", "a=b", "C:\\\\d")),
        ("[1e-3,null,'${HOME}']", [1e-3, None, "${HOME}"]),
        ("{a:${oc.env:HOME}}", {"a": "${oc.env:HOME}"}),
        ("'3'", "3"),
        ("${seed}", 7),
    ],
)
def test_plugins_option_is_a_number_a_list_or_another_key_and_else_a_text(typed, meant):
    assert settings_of("seed=7", f"optimizer.options.a={typed}").optimizer.options == {"a": meant}


def test_swept_option_an_agents_prompt_and_a_long_list_stay_text():
    jobs = []
    assert command("-m", "optimizer.options.a='${HOME}',???,2", recipe=jobs.append) == 0
    assert [job.optimizer.options["a"] for job in jobs] == ["${HOME}", "???", 2]
    assert settings_of_command(*GENERATE, "checkpoint=a", "--prompt=None").prompt == "None"
    assert settings_of(f"plugins=[{'a.py,' * 99}b.py]").plugins == ["a.py"] * 99 + ["b.py"]


def test_printed_advice_gives_the_folder_through_a_shell(finished):
    shutil.copytree(finished, folder := "my ${HOME} 'run'")
    advice = refusal(f"run_dir={folder}", "seed=1").rpartition("another run_dir and ")[2]
    assert settings_of_command(*GENERATE, *shlex.split(advice)).checkpoint == folder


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
