"""Real ablations, of the kernels as they are and of copies with a fault planted in them."""

import json
import re
import shutil
from pathlib import Path

import pytest

from comparison import DEVICE
from running import ROOT, finish, read_json, refusal, start, train, wandb_runs

GPU = DEVICE == "cuda"
FAULTS = {  # in the scan's backward kernel
    "dropped carry": (
        "passed, carry = _scan_segments(decay, total, carry, True)",
        "passed, _ = _scan_segments(decay, total, carry, True)",
    ),
    "missed reset": (
        "previous = tl.where(flags[step] != 0, 0.0, c)",
        "previous = c",
    ),
    "scaled gradient": (
        "d_c = _multiply(d_c, silus)",
        "d_c = _multiply(_multiply(d_c, silus), (1.5,) * 8)",
    ),
}


@pytest.fixture(scope="module")
def ablation(small):
    """Two tiles of one long document, in bf16, where rounding hides the most."""
    model = ("model.layers=1", "model.pooled_every=0", "precision=bf16")
    rows = ("train.seq_len=128", "train.batch_size=1", "train.validation_tokens=20")
    data = (f"data.train={ROOT / 'kernels/eager.py'}", "train.steps=4")
    return (*small, "recipe=ablate", *model, *rows, *data, "ablate.arms=[eager,fused]")


@pytest.fixture(scope="module")
def passed(ablation, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("ablation")
    finish(start(ROOT / "train.py", *ablation, "wandb.mode=offline", f"run_dir={run_dir}"))
    return run_dir


def edited_copy(file, old, new):
    for folder in ("src", "kernels", "models", "recipes", "configs"):
        shutil.copytree(ROOT / folder, Path("copy", folder), symlinks=True)
    text = Path("copy", file).read_text(encoding="utf-8")
    assert text.count(old) == 1
    Path("copy", file).write_text(text.replace(old, new), encoding="utf-8")
    return shutil.copy(ROOT / "train.py", "copy")


@pytest.mark.xdist_group("ablation")
def test_true_kernels_pass_and_only_a_gpu_shows_a_speedup(passed):
    results = read_json(passed / "results.json")
    assert (results["format_version"], results["parity"]["passed"]) == (1, True)
    eager, fused = results["arms"]
    assert [(arm["name"], arm["status"]) for arm in (eager, fused)] == [
        ("eager", "ok"),
        ("fused", "ok"),
    ]
    assert (set(eager["kernels"].values()), set(fused["kernels"].values())) == (
        {"eager"},
        {"fused"},
    )
    assert (fused["speedup"] is not None) == GPU
    assert fused["losses"] == pytest.approx(eager["losses"], abs=0.01)
    page = (passed / "report.html").read_text(encoding="utf-8")
    assert page.count('src="data:image/svg') == page.count("src=") == (5 if GPU else 3)


@pytest.mark.xdist_group("ablation")
def test_wandb_gets_a_finished_run_for_each_arm_and_a_summary(passed):
    runs = wandb_runs(passed)
    assert sorted(run["job_type"] for run in runs) == ["arm", "arm", "summary"]
    assert {run["exit_code"] for run in runs} == {0}
    assert len({run["run_group"] for run in runs}) == 1
    key = read_json(passed / "results.json")["workload_key"]
    assert {run["config"]["workload_key"] for run in runs} == {key}


def test_only_what_is_missing_runs_unless_the_workload_differs(ablation, capsys):
    def arms_run(*arguments):
        train(*ablation, *arguments, "run_dir=run")
        return re.findall(r"^Arm (\S+): ", capsys.readouterr().out, re.MULTILINE)

    assert arms_run("ablate.arms=[eager]") == ["eager"]
    assert arms_run("ablate.arms=[eager,eager]") == ["eager#2"]
    first, repeat = read_json(Path("run/results.json"))["arms"]
    assert repeat["losses"] == first["losses"]
    assert arms_run("ablate.arms=[eager]", "seed=1") == ["eager"]
    assert read_json(Path("run/results.json"))["parity"]["passed"] is None
    assert len(list(Path("run").glob("results-*.json"))) == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_fails_the_verdict(ablation, fault):
    program = edited_copy("kernels/fused/_scan_kernels.py", *FAULTS[fault])
    output = finish(start(program, *ablation, "train.steps=1", "run_dir=run"), 1)
    results = read_json(Path("run/results.json"))
    assert [arm["status"] for arm in results["arms"]] == ["ok", "ok"], output
    assert results["parity"]["passed"] is False
    assert "first step: worst gradient" in results["parity"]["reason"]


def test_arms_that_die_or_lack_memory_are_reported_and_the_others_finish(ablation):
    line = "        tokens, targets = rows"
    failures = """
        eager = [op for op, backend in self.model.ops.backends.items() if backend == "eager"]
        if eager == ["pool"]:
            __import__("os")._exit(7)
        if eager == ["loss"] or len(rows) > 1:
            raise torch.OutOfMemoryError
"""
    program = edited_copy("recipes/training/objective.py", line, failures + line)
    arms = "ablate.arms=[fused+eager_pool,fused+eager_loss,eager]"
    output = finish(start(program, *ablation, arms, "train.batch_size=2", "run_dir=run"))
    statuses = [arm["status"] for arm in read_json(Path("run/results.json"))["arms"]]
    assert statuses == ["failed", "out_of_memory", "ok"]
    assert "exit code 7" in output
    assert "eager (micro-batch 1)" in output


def test_unknown_arm_is_refused(ablation):
    assert "'fast' is no arm" in refusal(*ablation, "ablate.arms=[fast]")


def test_dashboard_without_a_login_writes_a_page_and_says_how_to_sync(ablation, capsys):
    results = read_json(train(*ablation, "ablate.arms=[eager]", "run_dir=one") / "results.json")
    for commit in ("1111111", "2222222"):
        Path("runs", commit).mkdir(parents=True)
        changed = results | {"commit": commit, "dirty": False, "device": "<i>"}
        Path("runs", commit, "results.json").write_text(json.dumps(changed))
    Path("runs/results.json").write_text("{")
    Path("runs/results_1.table.json").write_text("{}")  # as wandb leaves
    page = (train("recipe=dashboard", "run_dir=out") / "dashboard.html").read_text(encoding="utf-8")
    assert re.findall(r"<tr><td>(\w+)", page) == ["1111111", "2222222"]
    assert "<i>" not in page
    output = capsys.readouterr().out
    assert output.count("warning") == 1
    assert all(text in output for text in ("wandb login", "wandb sync", "cannot read runs/results"))
