"""Logging online and the dashboard, against a stand-in for the server."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import wandb

import gatefuse
from gatefuse.recipes.reporting import tracking
from running import command, refusal, train, wandb_runs
from wandb_server import serving


@pytest.fixture
def server(monkeypatch):
    """The user is logged in there. wandb reads its variables once, until it is torn down."""
    with serving() as server:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            monkeypatch.delenv(name)
        Path("netrc").write_text(f"machine {server.url[7:]} login user password {'k' * 40}\n")
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(Path("home").absolute()))
        monkeypatch.setenv("NETRC", str(Path("netrc").absolute()))
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        wandb.teardown()
        yield server
        wandb.teardown()


@pytest.fixture
def online(small):
    return (*small, "wandb.mode=null", "train.steps=3", "run_dir=run")


def steps(server):
    return {name: [row["step"] for row in rows] for name, rows in server.history.items() if rows}


def test_resume_continues_the_run_and_a_new_start_shows_every_step(server, online):
    assert "not finite" in refusal(*online, "optimizer.lr=1e30", "train.steps=6")
    (failed,) = steps(server)
    train(*online)
    train(*online, "train.steps=5")
    assert [*steps(server).items()][1:] == [(Path("run/.run_id").read_text(), [1, 2, 3, 4, 5])]
    assert failed != Path("run/.run_id").read_text()


def test_agents_flags_id_and_the_users_variables_are_followed(server, online, monkeypatch):
    variables = {"RUN_ID": "agents", "SWEEP_ID": "sweep", "PROJECT": "theirs", "NAME": "named"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert command(*online, "--train.steps=2", "--optimizer.clip=None") == 0
    assert steps(server) == {"agents": [1, 2]}
    run = server.runs["agents"]
    assert (run["sweep"], run["project"], run["displayName"]) == ("sweep", "theirs", "named")


def test_after_wandb_offline_there_is_no_request(server, online):
    Path("home").mkdir()
    Path("home/settings").write_text("[default]\nmode = offline\n")
    shutil.rmtree(train(*online) / "wandb")
    assert not server.requests


def synced(output):
    """The run in the folder that the output says to upload."""
    (folder,) = shlex.split(re.search("wandb sync (.*)", output)[1])
    wandb.teardown()
    (run,) = wandb_runs(Path(folder))
    return [row["step"] for row in run["history"]]


def test_job_ends_and_names_wandb_sync_if_the_server_goes_away(server, online, monkeypatch, capsys):
    def log(*arguments):
        server.go_away()
        original(*arguments)

    original = tracking.Tracker.log
    monkeypatch.setattr(tracking.Tracker, "log", log)
    monkeypatch.setitem(tracking.PATIENCE, "finish_timeout", 1)
    assert command(*online) == 0
    assert synced(capsys.readouterr().out) == [1, 2, 3]


def test_run_is_logged_offline_if_the_server_cannot_be_reached(server, online, monkeypatch, capsys):
    server.go_away()
    monkeypatch.setitem(tracking.PATIENCE, "init_timeout", 1)
    monkeypatch.setitem(tracking.PATIENCE, "finish_timeout", 1)
    assert command(*online) == 0
    output = capsys.readouterr().out
    assert "offline-run-" in output
    assert synced(output) == [1, 2, 3]


def test_dashboard_is_one_view_however_often_it_is_saved(server):
    for _ in range(2):
        gatefuse.run("recipe=dashboard")
    assert sum("upsertView" in query for query in server.requests) == 2
    # Both rest on private names of wandb-workspaces: `_internal_id`, and `_internal_name`.
    (view,) = server.views.values()
    assert (view["name"], view["displayName"]) == ("nw-gatefuse-v", "gatefuse")
