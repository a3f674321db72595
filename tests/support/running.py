"""Running the program as a user does, in this process or in its own, and reading what it left."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

from gatefuse.recipes import cli

ROOT = Path(__file__).parents[2]


def train(*arguments):
    """Returns the run folder."""
    with patch.object(sys, "argv", ["train.py", *arguments]), patch.dict(os.environ):
        cli.main()
    folders = [each.removeprefix("run_dir=") for each in arguments if each.startswith("run_dir=")]
    return Path(folders[-1]) if folders else None


def refusal(*arguments):
    """The message with which the program exits."""
    with pytest.raises(SystemExit) as stop:
        train(*arguments)
    assert str(stop.value.code).startswith("error: ")
    return stop.value.code


def start(*command, **options):
    """`command` is what follows `python`."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, *map(str, command)], text=True, **streams, **options)


def finish(process, code=0):
    """The process's output, once it has ended with `code`."""
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def metric(run_dir, name="train/loss"):
    return [row[name] for row in json_lines(run_dir / "metrics.jsonl") if name in row]


def weights(run_dir):
    return load_file(run_dir / "model/model.safetensors")


def wandb_runs(folder):
    """Every offline run under `folder`, read back from its own records."""
    runs = []
    for file in sorted(folder.rglob("*.wandb")):
        lines = finish(start("-m", "wandb", "leet", "inspect", "--json", file)).splitlines()
        run = {"history": [], "summary": {}, "exit_code": None}
        for record in (json.loads(line) for line in lines if line.startswith("{")):
            body = record.get(record["type"])
            match record["type"]:
                case "run":
                    run |= body | {"config": body["config"]["update"]}
                case "history":
                    run["history"].append(body["item"])
                case "summary":
                    run["summary"] |= body.get("update", {})
                case "exit":
                    run["exit_code"] = body.get("exit_code", 0)
        runs.append(run)
    return runs
