"""`gatefuse.run`, as a script or a notebook calls it."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest

import gatefuse
from running import INTERPRETS, ROOT, finish, json_lines, read_json, refusal, start

UNGUARDED = """
import os, sys
sys.path.insert(0, sys.argv[1])
import gatefuse, triton
print("script began")
before = dict(os.environ)
print(gatefuse.run(*sys.argv[2:], "kernels.swiglu=fused")["execution"])
assert os.environ == before
"""


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return list(sys.argv), Path.cwd(), dict(os.environ), handlers


def test_result_is_the_file_with_its_folder_and_the_process_is_left_as_it_was(small):
    before = process_state()
    first, second = (gatefuse.run(*small, "wandb.mode=offline") for _ in range(2))
    assert process_state() == before
    assert first["run_dir"] != second["run_dir"]
    assert first["val_loss"] == second["val_loss"]
    assert read_json(Path(first.pop("run_dir"), "summary.json")) == first


def test_generations_and_predictions_come_back_as_rows(trained):
    (row,) = gatefuse.run("recipe=generate", f"checkpoint={trained}", "prompt=a, b=c")["rows"]
    assert row["prompt"] == "a, b=c"
    Path("texts.json").write_text('["a gate", "a scan"]')
    result = gatefuse.run("recipe=predict", f"checkpoint={trained}", "predict.input=texts.json")
    assert result["rows"] == json_lines(Path(result["run_dir"], "predictions.jsonl"))


@pytest.mark.parametrize(
    ("argument", "message"), [("-m", "one job"), (Path("a"), "strings"), ("seed=1,2", "seed=1,2")]
)
def test_what_is_not_one_job_is_refused(argument, message):
    assert message in refusal(argument)


def test_it_runs_in_a_thread_and_inside_another_hydra_program(small):
    Path("theirs.yaml").write_text("colour: red")
    with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        assert ThreadPoolExecutor().submit(gatefuse.run, *small).result()["steps"] == 6
        assert hydra.compose("theirs").colour == "red"


@INTERPRETS
def test_script_with_no_guard_gets_the_interpreter_after_triton_was_imported(small):
    Path("script.py").write_text(UNGUARDED)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    arguments = (*small, "trainer.accelerator=cpu", "train.steps=1")
    output = finish(start("script.py", ROOT / "src", *arguments, env=environment))
    assert output.count("script began") == 1
    assert output.endswith("\ninterpreter\n")


@pytest.mark.parametrize("key", ["data.sources", "model.mixer_options", "ablate.arms"])
def test_interpolation_of_a_number_where_a_container_belongs_is_refused(key):
    assert refusal(f"{key}=${{seed}}").startswith(f"{key}: ")
