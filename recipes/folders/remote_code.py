"""Our own modules as remote code, which transformers takes only as the files of one folder.

`gatefuse/models/block.py` becomes `gatefuse_models_block.py`. Only its imports are rewritten.
"""

import ast
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path

from ... import __path__, __version__


def flat_name(module: str) -> str:
    return module.replace("._", ".").replace(".", "_")


def flat_sources(modules: Iterable[str]) -> dict[str, str]:
    """By file name, the source of `modules` and of all that they import from gatefuse."""
    sources: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if (file := f"{flat_name(module)}.py") not in sources:
            sources[file], imported = _flatten(module)
            waiting += imported
    return sources


def _file_of(module: str) -> Path | None:
    path = "/".join(module.split(".")[1:])
    candidates = (f"{path}.py", f"{path}/__init__.py".lstrip("/"))
    files = (Path(root, name) for root in __path__ for name in candidates)
    return next((file for file in files if file.is_file()), None)


def _flatten(module: str) -> tuple[str, list[str]]:
    """The new source of `module`, and the modules that it imports."""
    if (file := _file_of(module)) is None:
        raise ModuleNotFoundError(f"the source of {module} is not installed")
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    source = file.read_text("utf-8")
    lines = source.split("\n")
    imported: list[str] = []
    for node, runs in reversed(list(_relative_imports(ast.parse(source)))):
        base = resolve_name("." * node.level + (node.module or ""), package)
        statements = dict(_rewritten(base, node.names)) if runs else {"pass": None}
        indent = " " * node.col_offset
        lines[node.lineno - 1 : node.end_lineno] = [indent + each for each in statements]
        imported += filter(None, statements.values())
    header = f"# Copied from {module} by gatefuse {__version__}, with its imports rewritten."
    return "\n".join([header, *lines]), imported


def _relative_imports(node: ast.AST, runs: bool = True) -> Iterator[tuple[ast.ImportFrom, bool]]:
    """In their order, each with whether it is for more than a type checker."""
    if isinstance(node, ast.ImportFrom) and node.level:
        yield node, runs
    only_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in ast.iter_child_nodes(node):
        yield from _relative_imports(child, runs and not only_types)


def _rewritten(base: str, names: list[ast.alias]) -> Iterator[tuple[str, str | None]]:
    """The statements for `from base import names`, each with the module that it needs."""
    modules = [each for each in names if _file_of(f"{base}.{each.name}")]
    if plain := [ast.unparse(each) for each in names if each not in modules]:
        yield f"from .{flat_name(base)} import {', '.join(plain)}", base
    for each in modules:
        flat = flat_name(module := f"{base}.{each.name}")
        yield f"from . import {flat} as {each.asname or each.name}", module
        yield (
            f"from .{flat} import __name__ as _  # only this form makes transformers fetch it",
            None,
        )
