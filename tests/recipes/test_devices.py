"""Several ranks give what one rank gives."""

import socket
from pathlib import Path

import pytest

from running import ROOT, finish, json_lines, metric, start, train, wandb_runs

# Counts the all-reduces of gradients, in a file for each rank.
COUNTING = """
import os, sys
sys.path.insert(0, sys.argv.pop(1))
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from gatefuse.recipes import cli
from gatefuse.recipes.training.module import Learner
def hook(state, bucket):
    if bucket.is_last():
        with open(f"syncs-{os.environ['RANK']}", "a") as file:
            file.write(".")
    return allreduce_hook(state, bucket)
Learner.on_train_start = lambda self: self.trainer.model.register_comm_hook(None, hook)
cli.main()
"""


@pytest.fixture(scope="module")
def alone(small, tmp_path_factory):
    return train(*small, f"run_dir={tmp_path_factory.mktemp('alone')}")


def assert_same_losses(run_dir, alone):
    for name in ("step", "train/loss", "train/grad_norm", "val/loss", "val/bits_per_byte"):
        assert metric(run_dir, name) == pytest.approx(metric(alone, name), abs=1e-4), name


def test_two_processes_leave_one_run_that_one_process_resumes(small, alone):
    two = ("trainer.accelerator=cpu", "trainer.devices=2", "wandb.mode=offline", "cache_dir=cache")
    output = finish(start(ROOT / "train.py", "-m", *small, *two))
    assert output.count("Tokenising") == output.count("Summary") == 1
    assert "torch/distributed" not in output
    (run_dir,) = Path("runs").glob("*/0")
    assert_same_losses(run_dir, alone)
    assert len(wandb_runs(Path())) == 1

    max((run_dir / "checkpoints").iterdir()).unlink()
    assert_same_losses(train(*small, f"run_dir={run_dir}"), alone)
    assert json_lines(run_dir / "resumes.jsonl")[0]["changes"]["trainer.devices"] == [2, 1]


def test_two_nodes_synchronise_once_a_step_and_share_one_folder(small, alone):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    Path("counting.py").write_text(COUNTING)
    torchrun = ("-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1")
    arguments = (*small, "trainer.accelerator=cpu", "train.micro_batch_size=1")
    nodes = [
        start(
            *torchrun,
            f"--master-port={port}",
            f"--node-rank={rank}",
            "counting.py",
            ROOT / "src",
            *arguments,
        )
        for rank in range(2)
    ]
    for node in nodes:
        finish(node)
    (run_dir,) = Path("runs").iterdir()
    assert_same_losses(run_dir, alone)
    assert Path("syncs-0").read_text() == Path("syncs-1").read_text() == "." * 6


@pytest.mark.gpu
def test_fused_kernels_run_in_two_ranks_on_one_gpu(small, alone):
    two = ("kernels=fused", "trainer.devices=2", "trainer.strategy=ddp_gloo")
    finish(start(ROOT / "train.py", *small, *two, "run_dir=run"))
    assert_same_losses(Path("run"), alone)
