"""Kernels run compiled where there is a GPU, and in Triton's interpreter where there is none."""

import dataclasses
import gc
import os
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import settings

SUPPORT = Path(__file__).parent / "support"

runpy.run_path(SUPPORT / "sitecustomize.py")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_OFFLINE="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")])),
)
torch.set_num_threads(1)
pytest_plugins = ["shared_runs"]

settings.register_profile("quick", max_examples=12, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: an exhaustive sweep, left to `make test-full`")


def pytest_collection_finish():
    gc.freeze()  # a collection in the code under test then skips all that the suite imported


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("huge") and torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """Skip two things that take over half of the interpreter's time.

    Triton patches its language at every device call, where once per launch and module is enough.
    It also checks each integer operation for overflow, and outside debug mode drops the result.
    """
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def fresh_launch(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(builder, "options", options)
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)
        yield
