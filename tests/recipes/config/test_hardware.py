"""Machines that we lack, by what their drivers and tools would report."""

import shutil

import pytest
import torch

from running import ROOT, command, finish, settings_of, start

LAUNCHER = """
import sys
sys.path.insert(0, sys.argv.pop())
import torch
from gatefuse.recipes import cli
cli.main(lambda job: print(job.device, torch._C._cuda_hasPrimaryContext(0)))
"""


@pytest.fixture
def gpu(monkeypatch):
    """Takes the GPU's compute capability, and what torch was built for."""

    def install(*capability, built="sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "init", lambda: None)
        monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= (8, 0))

    return install


def test_old_driver_is_named_and_the_cpu_still_serves(gpu, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found 12040). Please ...")

    gpu(9, 0)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert "too old (found 12040). Update the driver" in command(recipe=print)
    assert settings_of("trainer.accelerator=cpu").device == "cpu"


@pytest.mark.parametrize("capability", [(6, 0), (7, 0)], ids=["P100", "V100"])
def test_gpu_that_torch_has_no_kernels_for_is_told_a_build_that_has(gpu, capability, monkeypatch):
    monkeypatch.setenv("CC", "cc")
    gpu(*capability)
    assert "https://download.pytorch.org/whl/cu126" in command(recipe=print)
    assert settings_of("trainer.accelerator=cpu").device == "cpu"
    gpu(*capability, built="sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90")
    assert settings_of().kernels.default == ("fused" if capability == (7, 0) else "eager")


def test_gpu_newer_than_the_build_needs_its_ptx(gpu):
    gpu(12, 0, built="sm_80 sm_90a")
    assert "whl/cu130" in command(recipe=print)
    for built in ("sm_80 compute_90", "gfx90a gfx942"):
        gpu(12, 0, built=built)
        assert settings_of().device == "cuda"


@pytest.mark.gpu
def test_settings_are_composed_without_a_cuda_context():
    assert finish(start("-c", LAUNCHER, ROOT / "src")).endswith("cuda False\n")


def test_cache_is_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert settings_of().cache_dir == str(tmp_path / "gatefuse")


def test_gpu_without_bf16_refuses_it_and_defaults_to_fp16(gpu):
    gpu(7, 5)
    assert "no bf16: set precision=fp16" in command("precision=bf16", recipe=print)
    assert settings_of().precision == "fp16"


def test_gpu_without_fp8_says_so(gpu):
    gpu(8, 6)
    assert "8.9 or more: set precision=bf16" in command("precision=fp8", recipe=print)
    gpu(8, 9)
    assert settings_of("precision=fp8").precision == "fp8"


def test_auto_is_eager_without_a_compiler_and_says_why(gpu, monkeypatch, capsys):
    gpu(9, 0)
    monkeypatch.setenv("CC", "cc")
    assert settings_of().kernels.default == "fused"
    monkeypatch.delenv("CC")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert settings_of().kernels.default == "eager"
    assert "no C compiler" in capsys.readouterr().err


def test_mps_is_eager_and_called_untested(monkeypatch, capsys):
    assert "needs a Mac" in command("trainer.accelerator=mps", recipe=print)
    monkeypatch.setattr("sys.platform", "darwin")
    settings = settings_of("trainer.accelerator=mps")
    assert (settings.device, settings.kernels.default) == ("mps", "eager")
    assert "not been tested" in capsys.readouterr().err
    assert "kernels=eager" in command("trainer.accelerator=mps", "kernels=fused", recipe=print)
