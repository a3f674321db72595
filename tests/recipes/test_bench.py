"""`recipe=bench` checks each result before it times it."""

from pathlib import Path

import pytest
import torch

from comparison import DEVICE
from gatefuse.kernels import eager, fused
from gatefuse.recipes.measuring.ops import workloads
from gatefuse.recipes.measuring.ops.harness import Harness, Implementation
from running import command, read_json, refusal, train

BENCH = ("recipe=bench", "bench.rounds=1", "bench.compiled=false", "run_dir=run")


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch):
    if DEVICE == "cuda":
        monkeypatch.setattr("gatefuse.recipes.measuring.ops.harness.CACHE_DEFEATING_BYTES", 1)
        for op, shapes in workloads.GPU_SHAPES.items():
            monkeypatch.setitem(workloads.GPU_SHAPES, op, [tuple(min(n, 64) for n in shapes[0])])


def test_every_op_is_checked_and_only_a_gpu_times_the_fused_ones():
    run_dir = train(*BENCH)
    assert read_json(run_dir / "bench.json")["complete"] is True
    rows = read_json(run_dir / "bench.json")["rows"]
    assert {row["status"] for row in rows} == {"ok"}
    assert {row["op"] for row in rows} >= set(fused.__all__)
    for row in rows:
        assert (row["seconds"] is not None) == (DEVICE == "cuda" or row["name"] == "eager")
    assert (run_dir / "bench.md").read_text(encoding="utf-8").count("| fused |") == len(rows) / 2


def test_wrong_fused_kernel_is_not_timed_and_fails_the_run(monkeypatch):
    monkeypatch.setattr(fused, "swiglu", lambda packed: 1.1 * eager.swiglu(packed))
    assert command(*BENCH, "bench.ops=[swiglu]") == 1
    row = read_json(Path("run/bench.json"))["rows"][0]
    assert (row["status"], row.get("seconds")) == ("wrong", None)


@pytest.mark.parametrize(
    ("backend", "status"), [(fused, "out of memory"), (eager, "unchecked")], ids=["op", "reference"]
)
def test_op_that_could_not_be_checked_fails_the_run(monkeypatch, backend, status):
    def too_large(packed):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(backend, "swiglu", too_large)
    assert command(*BENCH, "bench.ops=[swiglu]") == 1
    assert read_json(Path("run/bench.json"))["rows"][0]["status"] == status
    assert "failed to run: fused swiglu" in Path("run/bench.html").read_text("utf-8")


def test_stopped_bench_says_that_it_is_not_complete(monkeypatch):
    def stopping(x):
        raise KeyboardInterrupt

    monkeypatch.setattr(fused, "softmax", stopping)
    assert command(*BENCH, "bench.ops=[swiglu,softmax]") == 130
    assert read_json(Path("run/bench.json"))["complete"] is False


def test_plugin_is_checked_and_timed_beside_ours():
    source = "register_backend('mine', swiglu=eager.swiglu, softmax=lambda x: 2 * x.softmax(-1))"
    Path("mine.py").write_text(f"from gatefuse.kernels import eager, register_backend\n{source}")
    assert command(*BENCH, "plugins=[mine.py]", "bench.ops=[swiglu,softmax]") == 1
    right, wrong = (
        row for row in read_json(Path("run/bench.json"))["rows"] if row["name"] == "mine"
    )
    assert (right["seconds"] > 0, wrong["status"]) == (True, "wrong")
    assert "</h1>\n<p>These kernels are wrong" in Path("run/bench.html").read_text("utf-8")


def test_missing_failing_and_wrong_peers_are_shown_as_such():
    (workload,) = workloads.workloads(["softmax"], torch.device(DEVICE), torch.float32)
    peers = {
        "missing": lambda x: __import__("no_such_peer"),
        "failed": lambda x: x.view(-3),
        "wrong": lambda x: x.softmax(-1).detach() + 0 * x,  # in its gradient alone
    }
    harness = Harness(workload, eager.softmax, rounds=1)
    for status, function in peers.items():
        assert harness.measure(Implementation("peer", function), timed=True)["status"] == status


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (lambda y: y, "ok"),
        (lambda y: y.clamp(min=-1e4), "wrong"),
        (lambda y: y + 0.1, "wrong"),
    ],
    ids=["right", "finite for an empty set", "wrong beside right infinities"],
)
def test_infinities_must_be_equal_and_hide_no_other_error(change, status):
    (workload,) = workloads.workloads(["pointer_logsumexp"], torch.device(DEVICE), torch.float32)
    peer = Implementation("peer", lambda *x: tuple(map(change, eager.pointer_logsumexp(*x))))
    harness = Harness(workload, eager.pointer_logsumexp, rounds=1)
    assert harness.measure(peer, timed=False)["status"] == status


def test_unknown_op_is_refused():
    assert "got 'scan'" in refusal(*BENCH, "bench.ops=[scan]")
