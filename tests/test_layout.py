"""Imports go only down the table in docs/architecture.md."""

import ast
from importlib.util import resolve_name

import pytest

from running import ROOT

RECIPES = {path.stem for path in (ROOT / "configs/recipe").glob("*.yaml")}
LAYERS = [
    {"cli"},
    {"api"},
    RECIPES,
    {"measuring"},
    {"training", "inference"},
    {"tasks", "folders"},
    {"data", "reporting"},
    {"config"},
    {"base"},
    {"models"},
    {"kernels"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def place(module):
    return module.removeprefix("gatefuse.").removeprefix("recipes.").partition(".")[0]


def forbidden_imports(module, source):
    """`module` is a dotted name, with `__init__` for a package. Late imports count too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names += [f"{base}.{alias.name}" for alias in node.names]
    places = {place(name) for name in names if name.startswith("gatefuse.")}
    others = places - {place(module), "__version__", "__path__"}
    return sorted(other for other in others if DEPTH.get(other, -1) <= DEPTH[place(module)])


def test_imports_go_only_downwards():
    files = [
        path for top in ("kernels", "models", "recipes") for path in (ROOT / top).rglob("*.py")
    ]
    files.remove(ROOT / "recipes/__init__.py")
    for path in files:
        module = ".".join(["gatefuse", *path.relative_to(ROOT).with_suffix("").parts])
        assert forbidden_imports(module, path.read_text(encoding="utf-8")) == [], path


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("def late():\n    from ..training.job import Job", ["training"]),
        ("from .. import reporting, base", ["reporting"]),
        ("import gatefuse.recipes.cli", ["cli"]),
    ],
)
def test_an_import_upwards_or_sideways_is_found(source, found):
    assert forbidden_imports("gatefuse.recipes.data.files", source) == found


def test_only_the_two_doors_and_the_recipes_lie_at_the_top():
    modules = {path.stem for path in (ROOT / "recipes").glob("*.py")}
    assert modules == {"__init__", "cli", "api", *RECIPES}
