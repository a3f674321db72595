"""What an install holds, and that it runs away from the checkout."""

import os
import shutil
import zipfile
from pathlib import Path

from running import ROOT, finish, read_json, start

BUILD = "from setuptools import build_meta; build_meta.build_{}('../dist')"


def test_wheel_from_the_sdist_has_one_top_level_name_and_trains(small):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "checkout", symlinks=True, ignore=ignored)
    finish(start("-P", "-c", BUILD.format("sdist"), cwd="checkout"))
    shutil.unpack_archive(next(Path("dist").glob("*.tar.gz")), filter="data")
    finish(start("-P", "-c", BUILD.format("wheel"), cwd=next(Path().glob("gatefuse-*"))))
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert {path.name for path in Path("site").iterdir() if "-" not in path.name} == {"gatefuse"}

    path = os.pathsep.join([str(Path("site").absolute()), os.environ.get("PYTHONPATH", "")])
    arguments = (
        *small,
        "kernels.swiglu=fused",
        "train.steps=1",
        "train.validation_tokens=9",
        "run_dir=run",
    )
    finish(start("-m", "gatefuse", *arguments, env=os.environ | {"PYTHONPATH": path}))
    summary = read_json(Path("run/summary.json"))
    assert (summary["kernels"]["swiglu"], summary["commit"]) == ("fused", None)


def test_checkout_without_symbolic_links_starts():
    ignored = shutil.ignore_patterns(".*", "runs", "docs", "tests", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "checkout", symlinks=True, ignore=ignored)
    for link in [path for path in Path("checkout/src/gatefuse").iterdir() if path.is_symlink()]:
        target = str(link.readlink())
        link.unlink()
        link.write_text(target)
    assert "Ready in" in finish(
        start("checkout/train.py", "recipe=prepare", "cache_dir=cache", "data.max_tokens=99")
    )
