"""Imports go only down the table in docs/architecture.md, and never in a circle."""

import ast
from graphlib import CycleError, TopologicalSorter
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


def imported_names(module, source):
    """`module` is a dotted name, with `__init__` for a package. Late imports count too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names += [f"{base}.{alias.name}" for alias in node.names]
    return names


def forbidden_imports(module, source):
    names = imported_names(module, source)
    places = {place(name) for name in names if name.startswith("gatefuse.")}
    others = places - {place(module), "__version__", "__path__"}
    return sorted(other for other in others if DEPTH.get(other, -1) <= DEPTH[place(module)])


def sources_in(*folders):
    return {
        ".".join(["gatefuse", *path.relative_to(ROOT).with_suffix("").parts]): path.read_text(
            "utf-8"
        )
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
    }


def circle_in(sources, group=lambda module: module):
    """Modules, or groups of them, that import each other, or else nothing."""
    graph = {}
    for module, source in sources.items():
        for name in imported_names(module, source):
            parent = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
            target = next((each for each in candidates if each in sources), module)
            if group(target) != group(module):
                graph.setdefault(group(module), set()).add(group(target))
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return set(error.args[1])
    return set()


def test_imports_go_only_downwards():
    sources = sources_in("kernels", "models", "recipes")
    del sources["gatefuse.recipes.__init__"]
    for module, source in sources.items():
        assert forbidden_imports(module, source) == [], module


def test_no_modules_of_the_recipes_import_each_other_in_a_circle():
    assert circle_in(sources_in("recipes")) == set()


def test_no_packages_of_data_import_each_other_in_a_circle():
    assert circle_in(sources_in("recipes/data"), lambda module: module.split(".")[3]) == set()


@pytest.mark.parametrize(
    "back", ["if TYPE_CHECKING:\n    from .a import A", "def late():\n    from . import a"]
)
def test_a_circle_through_a_late_import_is_found(back):
    sources = {"p.a": "from .b import B", "p.b": back, "p.c": "import p.a"}
    assert circle_in(sources) == {"p.a", "p.b"}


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
