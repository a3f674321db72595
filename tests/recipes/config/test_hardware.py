"""Machines that we lack, by what their drivers and tools would report."""

import shutil

import pytest

from gatefuse.recipes.base import machine
from running import command, settings_of


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Takes the driver's CUDA and the card's capability. torch is built for CUDA 13.0."""
    (tmp_path / "version.py").write_text("cuda = '13.0'")
    monkeypatch.setattr(machine, "_torch_folder", lambda: tmp_path)
    return lambda *versions: monkeypatch.setattr(machine, "_cuda_driver", lambda: versions)


def test_old_driver_is_named_and_the_cpu_still_serves(gpu):
    gpu(12, 9, 0)
    assert "driver is for CUDA 12: update it" in command(recipe=print)
    assert settings_of("trainer.accelerator=cpu").device == "cpu"


def test_card_without_bf16_refuses_it_and_defaults_to_fp16(gpu):
    gpu(13, 7, 5)
    assert "no bf16: set precision=fp16" in command("precision=bf16", recipe=print)
    assert settings_of().precision == "fp16"


def test_card_without_fp8_says_so(gpu):
    gpu(13, 8, 6)
    assert "8.9 or more: set precision=bf16" in command("precision=fp8", recipe=print)
    gpu(13, 8, 9)
    assert settings_of("precision=fp8").precision == "fp8"


def test_auto_is_eager_without_a_compiler_and_says_why(gpu, monkeypatch, capsys):
    gpu(13, 9, 0)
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
