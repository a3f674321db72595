"""Kernels run compiled where there is a GPU, and in Triton's interpreter where there is none."""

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
pytest_plugins = ["quick_interpreter", "shared_runs"]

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
