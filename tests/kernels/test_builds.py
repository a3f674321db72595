"""The kernels outside this process: built for other GPUs, copied elsewhere, or without Triton."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227}
KIB |= {"sm_120": 99, "gfx942": 64}  # of shared memory that one program may have
SHARED_MEMORY = {target: size * 1024 for target, size in KIB.items()}
HOPPER_ONLY = {"exp_matmul_kernel", "mlp_up_kernel", "mlp_down_backward_kernel"}
HOPPER_ONLY |= {"fp8_mlp_up_kernel", "fp8_mlp_down_backward_kernel"}


def python(*arguments, cwd=None, as_here=False):
    """Unless `as_here`, the process has neither a GPU nor the interpreter."""
    path = [str(ROOT / "src"), os.environ["PYTHONPATH"]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    if not as_here:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build(target, what):
    return json.loads(python(ROOT / "tests/support/build_kernels.py", target, what))


def test_the_matmul_kernels_build_for_hopper():
    builds = {name: shared for name, shared in build("sm_90", "matmuls").items() if shared}
    assert set(builds) > HOPPER_ONLY
    for name, shared in builds.items():
        assert max(shared) <= SHARED_MEMORY["sm_90"], name


@pytest.mark.full
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_kernel_builds_and_fits_in_shared_memory(target):
    builds = build(target, "cases")
    assert set(builds) > HOPPER_ONLY
    for name, shared in builds.items():
        assert shared or target != "sm_90", f"no case launches {name}"
        assert max(shared, default=0) <= SHARED_MEMORY[target], name


@pytest.mark.full
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_attention_fits_in_shared_memory_at_every_head_size(target):
    builds = build(target, "heads")
    assert 4 <= len(builds["chunk_backward_kernel"]) <= 5
    for name, shared in builds.items():
        assert max(shared, default=0) <= SHARED_MEMORY[target], name


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_100", "sm_120"])
def test_ptxas_drops_no_value_of_a_cast_to_fp8(target):
    found = build(target, "fp8")
    assert {"fp8_cast_kernel", "fp8_norm_kernel", "scan_backward_kernel"} <= set(found)
    assert not any(found.values()), found


@pytest.mark.full
def test_the_pointer_runs_on_hoppers_tensor_cores_and_spills_no_register():
    found = build("sm_90", "pointer")
    for name in ("forward", "dq", "dk"):
        assert found[f"pointer_{name}_kernel"]["matmuls"] > 0, name
    # Not its norm, whose sine has a stack for large angles, which it is never given.
    for name in ("forward", "dq", "dk", "indices"):
        assert found[f"pointer_{name}_kernel"]["spills"] == 0, name
    assert found["finalize_loss_kernel"]["spills"] == found["fp8_settle_loss_kernel"]["spills"] == 0


@pytest.mark.full
def test_newton_schulz_spills_no_register_without_tensor_cores_for_bf16():
    assert build("sm_75", "newton-schulz")["stacked_matmul_kernel"]["spills"] == 0


def test_fifty_lengths_need_few_compilations():
    counts = build("sm_90", "lengths")
    assert counts["scan_forward_kernel"] == counts["scan_backward_kernel"] == 2  # masked, or not
    assert max(counts.values()) <= 4, counts


def test_fused_refuses_cpu_tensors_outside_the_interpreter(tmp_path):
    code = """
import pytest, torch
from gatefuse.kernels import fused
with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1") as refusal:
    fused.swiglu(torch.ones(2, 2))
print(refusal.value)
"""
    assert "need tensors on a GPU, got cpu" in python("-c", code, cwd=tmp_path)


def test_eager_needs_no_triton(tmp_path):
    code = """
import sys
sys.modules["triton"] = None
import torch
from gatefuse.kernels import select
print(select("eager").add_rms_norm(torch.ones(2), None, torch.ones(2) / 2, 0.0)[0].tolist())
"""
    assert python("-c", code, cwd=tmp_path).strip() == "[0.5, 0.5]"


def test_the_folder_works_when_copied_beside_the_package(tmp_path):
    shutil.copytree(ROOT / "kernels", tmp_path / "borrowed")
    code = """
import torch
import borrowed.fused, gatefuse.kernels.fused
from comparison import DEVICE
for fused in (borrowed.fused, gatefuse.kernels.fused):
    print(fused.softmax(torch.zeros(2, device=DEVICE)).tolist())
"""
    assert python("-c", code, cwd=tmp_path, as_here=True).splitlines() == ["[0.5, 0.5]"] * 2
