"""The docs' examples run, and their commands and links name things that exist."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import gatefuse
from open_folders import open_folder
from running import ROOT, command, metric, train, weights

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_examples(name):
    names = {}
    exec("\n".join(blocks(ROOT / "docs" / name, "python")), names)
    return names


def test_kernel_examples_run():
    names = run_examples("kernels.md")
    assert names["head"].grad.abs().sum() > 0
    assert names["x"].shape == (1, 64, 32)


def test_model_examples_run(small, trained):
    shutil.copytree(trained, "runs/mine")
    rows = "".join(f"gate {number},this\nscan {number},that\n" for number in range(9))
    Path("labelled.csv").write_text("text,label\n" + rows)
    train(*small, "recipe=finetune", "data.train=labelled.csv", "run_dir=runs/topics")
    names = run_examples("using.md")
    assert names["result"]["label"] in ("this", "that")
    assert names["vectors"].shape == (2, 32)
    pytest.importorskip("peft")
    theirs = run_examples("transformers.md")
    assert theirs["tokenizer"].decode(theirs["output"][0, 5:], True) == names["texts"][0]
    assert gatefuse.load("runs/merged").embed(["a"]).shape == (1, 32)


def test_python_api_example_runs():
    assert run_examples("configuration.md")["summary"]["steps"] == 4


def test_plugin_examples_hold_their_contracts(small):
    mixer, check, mlp, optimizer, kernel = blocks(ROOT / "docs/plugins.md", "python")
    Path("conv.py").write_text(mixer + check, "utf-8")
    Path("mine.py").write_text(kernel, "utf-8")
    result = gatefuse.run("plugins=[conv.py,mine.py]", "recipe=bench", "bench.ops=[swiglu]")
    assert {row["status"] for row in result["rows"] if row["name"] == "mine"} == {"ok"}

    Path("squared.py").write_text(mlp, "utf-8")
    Path("sgd.py").write_text(optimizer, "utf-8")
    chosen = ("model.mlps=[swiglu,squared]", "optimizer.name=sgd", "optimizer.options.momentum=0.9")
    run_dir = train(*small, "plugins=[squared.py,sgd.py]", *chosen)
    assert min(metric(run_dir, "train/sparsity")) > 0
    assert 0 < metric(run_dir, "layers/active")[-1] < 1
    assert weights(run_dir)["blocks.1.mlp.down.weight"].any()  # a matrix that started at zero


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", prose_of(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors_of(file), f"{target}#{anchor}"


@pytest.mark.parametrize(
    "page",
    [PAGES[0], *(pytest.param(page, marks=pytest.mark.full) for page in PAGES[1:])],
    ids=lambda page: page.name,
)
def test_commands_are_accepted(page, trained):
    shell = "".join(blocks(page, "sh")).replace("\\\n", " ")
    if "$BOOKS" in shell:
        shell = shell.replace("$BOOKS", " ".join(blocks(page, "text")[0].split()))
    if "evaluate.tasks" in shell:
        pytest.importorskip("lm_eval")
    for folder in set(re.findall(r"(?:checkpoint|config)=(runs/\w+)", shell)):
        shutil.copytree(trained, folder, ignore=shutil.ignore_patterns(".run_id"))
    for name in set(re.findall(r"checkpoint=(HuggingFaceTB/[\w.-]+)", shell)):
        open_folder(Path(name))  # a local folder of that name keeps the hub out
    for line in re.findall(r"^(?:[^#\n]* train\.py|gatefuse) (.*)", shell, re.M):
        accepted = []
        assert command(*shlex.split(line, comments=True), recipe=accepted.append) == 0, line
        assert accepted or "--help" in line, line
