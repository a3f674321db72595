"""Real ablations, of the kernels as they are and with a fault planted in their backward pass."""

import html
import json
import re
import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import gatefuse
from comparison import DEVICE
from gatefuse.kernels import fused
from gatefuse.recipes.measuring.ablation import running, speed
from gatefuse.recipes.tasks.objective import Objective
from gatefuse.recipes.training import hardware
from gatefuse.recipes.training.job import Job
from running import (
    ROOT,
    calls_in_this_process,
    command,
    read_config,
    read_json,
    refusal,
    settings_of,
    train,
    wandb_runs,
)

GPU = DEVICE == "cuda"
SCAN, POINTER_NORM = fused.packed_scan, fused.pointer_norm


def dropped_carry(packed, bias, state, resets, *readout):
    """The gradient does not pass from the second half of a sequence to the first."""
    (early, late), (early_resets, late_resets) = packed.chunk(2, 1), resets.chunk(2, 1)
    first, state = SCAN(early, bias, state, early_resets, *readout)
    second, state = SCAN(late, bias, state.detach(), late_resets, *readout)
    return torch.cat([first, second], 1), state


def missed_reset(packed, bias, state, resets, *readout):
    """The right values, with the gradient of one long document."""
    right, final = SCAN(packed, bias, state, resets, *readout)
    wrong, _ = SCAN(packed, bias, state, None, *readout)
    return right.detach() + (wrong - wrong.detach()), final


def scaled_gradient(packed, *others):
    return SCAN(packed + 0.5 * (packed - packed.detach()), *others)


@pytest.fixture(scope="module")
def ablation(small):
    """Two tiles of one long document, in bf16, where rounding hides the most."""
    model = ("model.layers=1", "model.pooled_every=0", "precision=bf16")
    rows = ("train.seq_len=128", "train.batch_size=1", "train.validation_tokens=20")
    data = (f"data.train={ROOT / 'kernels/fused/_pointer.py'}", "train.steps=4")
    return (*small, "recipe=ablate", *model, *rows, *data, "ablate.arms=[eager,fused]")


@pytest.fixture(scope="module")
def passed(ablation, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("ablation")
    with calls_in_this_process():
        return train(*ablation, "wandb.mode=offline", f"run_dir={run_dir}")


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
    assert "</h1>\n<p>Parity passed. " in page
    repeat = shlex.split(html.unescape(re.search("<pre>(.*)</pre>", page)[1]))[1:]
    repeated = Job.prepare(settings_of(*repeat, f"run_dir={passed}"))  # the data decides an `auto`
    assert repeated.settings.as_dict() == read_config(passed)
    assert page.count('src="data:image/svg') == page.count("src=") == (5 if GPU else 3)


@pytest.mark.xdist_group("ablation")
def test_wandb_gets_a_finished_run_for_each_arm_and_a_summary(passed):
    runs = wandb_runs(passed)
    assert sorted(run["job_type"] for run in runs) == ["arm", "arm", "summary"]
    assert {run["exit_code"] for run in runs} == {0}
    assert len({run["run_group"] for run in runs}) == 1
    key = read_json(passed / "results.json")["workload_key"]
    assert {run["config"]["workload_key"] for run in runs} == {key}


@pytest.mark.xdist_group("ablation")
def test_arm_in_a_process_of_its_own_gives_the_same_losses(ablation, passed):
    (arm,) = gatefuse.run(*ablation, "ablate.arms=[eager]")["arms"]
    assert arm["losses"] == read_json(passed / "results.json")["arms"][0]["losses"]


def test_only_what_is_missing_runs_unless_the_workload_differs(
    ablation, capsys, arms_in_this_process
):
    def arms_run(*arguments):
        train(*ablation, *arguments, "run_dir=run")
        return re.findall(r"^Variant (\S+): ", capsys.readouterr().out, re.MULTILINE)

    assert arms_run("ablate.arms=[eager]") == ["eager"]
    assert arms_run("ablate.arms=[eager,eager]") == ["eager#2"]
    first, repeat = read_json(Path("run/results.json"))["arms"]
    assert repeat["losses"] == first["losses"]
    assert arms_run("ablate.arms=[eager]", "seed=1") == ["eager"]
    assert read_json(Path("run/results.json"))["parity"]["passed"] is None
    assert len(list(Path("run").glob("results-*.json"))) == 1
    assert arms_run("ablate.arms=[eager]", "seed=1", "train.final_model=best") == ["eager"]


@pytest.mark.parametrize(
    "fault",
    [
        dropped_carry,
        *(pytest.param(each, marks=pytest.mark.full) for each in (missed_reset, scaled_gradient)),
    ],
)
def test_planted_fault_fails_the_verdict(ablation, fault, monkeypatch, arms_in_this_process):
    monkeypatch.setattr(fused, "packed_scan", fault)
    assert command(*ablation, "train.steps=1", "run_dir=run") == 1
    results = read_json(Path("run/results.json"))
    assert [arm["status"] for arm in results["arms"]] == ["ok", "ok"]
    assert results["parity"]["passed"] is False
    assert "first step: worst gradient" in results["parity"]["reason"]
    assert "the op at fault is scan (fused);" in results["parity"]["reason"]


WRONG_POINTER = """
from gatefuse.kernels import eager, register_backend

def wrong(q, k, *ids, **options):
    return eager.pointer_logsumexp(q, k + 0.2 * (k - k.detach()), *ids, **options)

register_backend("mine", pointer_logsumexp=wrong)
"""


def test_wrong_gradient_in_a_plugins_pointer_fails_the_verdict(ablation, arms_in_this_process):
    Path("mine.py").write_text(WRONG_POINTER)
    variants = ("plugins=[mine.py]", "ablate.arms=[eager,eager+mine_pointer]")
    assert command(*ablation, *variants, "train.steps=1", "run_dir=run") == 1
    reason = read_json(Path("run/results.json"))["parity"]["reason"]
    assert "the op at fault is pointer (mine);" in reason
    assert "eager+mine_pointer, first step: worst gradient" in reason


@pytest.mark.full
@pytest.mark.parametrize("scalar", ["log_scale", "gate_bias"])
def test_wrong_gradient_of_one_scalar_of_the_pointer_fails_the_verdict(
    ablation, scalar, monkeypatch, arms_in_this_process
):
    def wrong(packed, log_scale, gate_bias, *sizes):
        scalars = {"log_scale": log_scale, "gate_bias": gate_bias}
        scalars[scalar] = 1.5 * scalars[scalar] - 0.5 * scalars[scalar].detach()
        return POINTER_NORM(packed, *scalars.values(), *sizes)

    monkeypatch.setattr(fused, "pointer_norm", wrong)
    assert command(*ablation, "train.steps=1", "run_dir=run") == 1
    reason = read_json(Path("run/results.json"))["parity"]["reason"]
    assert "the op at fault is pointer (fused);" in reason
    assert f"first step: worst gradient (pointer.{scalar})" in reason


def test_arms_that_fail_or_lack_memory_are_reported_and_the_others_finish(
    ablation, monkeypatch, capsys, arms_in_this_process
):
    forward = Objective.forward

    def failing(self, rows, *whole):
        eager = [op for op, backend in self.model.ops.backends.items() if backend == "eager"]
        if eager == ["pool"]:
            raise gatefuse.UserError("a process ended")
        if eager == ["loss"] or len(rows) > 1:
            raise torch.OutOfMemoryError
        return forward(self, rows, *whole)

    monkeypatch.setattr(Objective, "forward", failing)
    arms = "ablate.arms=[fused+eager_pool,fused+eager_loss,eager]"
    assert command(*ablation, arms, "train.batch_size=2", "run_dir=run") == 1
    results = read_json(Path("run/results.json"))
    assert [arm["status"] for arm in results["arms"]] == ["failed", "out_of_memory", "ok"]
    output = capsys.readouterr().out
    assert "fused+eager_pool: a process ended" in output
    assert "eager (micro-batch 1)" in output
    assert "These variants did not finish: fused+eager_pool, fused+eager_loss." in output


def test_a_failed_variant_or_an_unjudged_kernel_sets_the_exit_code(
    ablation, monkeypatch, arms_in_this_process
):
    ablation = (*ablation, "train.steps=1")
    assert command(*ablation, "ablate.arms=[eager]") == 0
    assert command(*ablation, "ablate.arms=[eager+fused_swiglu]") == 1
    monkeypatch.setattr(Objective, "forward", Mock(side_effect=gatefuse.UserError("it ended")))
    assert command(*ablation, "ablate.arms=[eager]") == 1


def test_plugin_edited_between_variants_stops_the_ablation_and_leaves_no_old_page(
    ablation, monkeypatch, arms_in_this_process
):
    plugin = Path("mine.py")
    plugin.write_text("")
    ablation = (*ablation, "train.steps=1", "plugins=[mine.py]", "run_dir=run")
    page = train(*ablation, "ablate.arms=[eager]") / "report.html"
    assert ", plugins " in page.read_text("utf-8")
    monkeypatch.setattr(running, "check_arms", lambda *_: plugin.write_text("# edited"))
    assert "the code changed before eager#2" in refusal(*ablation, "ablate.arms=[eager,eager]")
    assert not page.exists()
    assert [arm["name"] for arm in read_json(Path("run/results.json"))["arms"]] == ["eager"]


def test_unknown_arm_is_refused(ablation):
    assert "'fast' is no variant" in refusal(*ablation, "ablate.arms=[fast]")


def test_dashboard_without_a_login_writes_a_page_and_says_how_to_sync(
    ablation, capsys, arms_in_this_process
):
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


def test_speed_gate_sets_the_exit_code_and_refuses_what_it_cannot_judge(
    ablation, monkeypatch, capsys, arms_in_this_process
):
    monkeypatch.setattr(Job, "execution", "gpu")  # so that a CPU's step times count
    monkeypatch.setattr(hardware, "peak_memory", lambda device: 2**30)
    monkeypatch.setattr(speed, "_spread", lambda rates: 0.01)  # a busy machine's could be any
    ablation = (*ablation, "ablate.arms=[eager,eager]", "train.steps=8", "run_dir=run")
    stored = gatefuse.run(*ablation)
    for factor, code in [(0.5, 0), (1e3, 1)]:
        changed = stored["arms"][1] | {"speedup": factor * stored["arms"][1]["speedup"]}
        Path("before.json").write_text(json.dumps(stored | {"arms": [stored["arms"][0], changed]}))
        assert command(*ablation, "ablate.baseline=before.json") == code
    assert "The speed gate failed: eager#2 over eager." in capsys.readouterr().out
    assert "differs in seed" in refusal(*ablation, "ablate.baseline=before.json", "seed=1")
    assert "no speedup" in refusal(*ablation, "ablate.baseline=run", "ablate.arms=[eager]")
