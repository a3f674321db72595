"""Several ranks give what one rank gives."""

import logging
import signal
import socket
from pathlib import Path

import pytest
from lightning.fabric.accelerators import cuda

from running import ROOT, finish, json_lines, metric, start, train, wandb_runs

# Counts the all-reduces of gradients, in a file for each rank.
COUNTING = """
import os, sys
sys.path.insert(0, sys.argv.pop(1))
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from gatefuse.recipes import cli
from torch.nn.parallel import DistributedDataParallel as DDP
def hook(state, bucket):
    if bucket.is_last():
        with open(f"syncs-{os.environ['RANK']}", "a") as file:
            file.write(".")
    return allreduce_hook(state, bucket)
begin = DDP.__init__
def counting(self, *args, **options):
    begin(self, *args, **options)
    self.register_comm_hook(None, hook)
DDP.__init__ = counting
cli.main()
"""


def assert_same_losses(run_dir, finished):
    for name in ("step", "train/loss", "train/grad_norm", "val/loss", "val/bits_per_byte"):
        assert metric(run_dir, name) == pytest.approx(metric(finished, name), abs=1e-4), name


def test_hints_that_fabric_gives_on_a_gpu_are_not_shown(small, caplog, monkeypatch):
    hints = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    monkeypatch.setattr(hints, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        cuda.rank_zero_info("before")
        train(*small, "train.steps=1")
        cuda.rank_zero_info("after")
    assert set(caplog.messages) == {"before"}


def test_two_processes_stop_on_a_signal_and_leave_one_run_that_one_process_resumes(small):
    small = (*small, "trainer.accelerator=cpu", "train.steps=60", "train.checkpoint_every=99")
    small += (f"plugins=[{ROOT}/examples/shift.py]", "model.mixers=[shift]")  # each rank imports it
    two = ("trainer.devices=2", "wandb.mode=offline", "cache_dir=cache")
    process = start("-u", ROOT / "train.py", "-m", *small, *two)
    output = ""
    while "step 1/60" not in output:
        output += process.stdout.readline() or pytest.fail(output)
    process.send_signal(signal.SIGTERM)
    output += finish(process, 128 + signal.SIGTERM)
    assert output.count("Tokenising") == output.count("Stopping at step") == 1
    assert "Traceback" not in output
    assert len(wandb_runs(Path())) == 1

    (run_dir,) = Path("runs").glob("*/0")
    assert_same_losses(train(*small, f"run_dir={run_dir}"), train(*small))
    assert json_lines(run_dir / "resumes.jsonl")[0]["changes"]["trainer.devices"] == [2, 1]


@pytest.mark.full  # test_parallel.py runs torchrun on one node
def test_two_nodes_synchronise_once_a_step_and_share_one_folder(small, finished):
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
    assert_same_losses(run_dir, finished)
    assert Path("syncs-0").read_text() == Path("syncs-1").read_text() == "." * 6


@pytest.mark.gpu
def test_fused_kernels_run_in_two_ranks_on_one_gpu(small, finished):
    two = ("kernels=fused", "trainer.devices=2", "trainer.strategy=ddp_gloo")
    train(*small, *two, "run_dir=run")
    assert_same_losses(Path("run"), finished)
