"""Imports one plugin, notes what it has done, and arranges for that to be undone."""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ...kernels.registry import Registry
from ..base.machine import user_path
from . import patches

# What a file has registered stays for `gatefuse.load`. A patch must not reach another model.
before_next_job = contextlib.ExitStack()
after_this_job = contextlib.ExitStack()


class Loaded(NamedTuple):
    digest: str  # of its file, and of the modules that it has imported from its folder
    patches_models: bool  # it acts on a model that does not name it


def import_plugin(entry: str, registries: Sequence[Registry[Any]]) -> Loaded:
    """A file runs anew for every job, with the modules beside it, so that an edit counts."""
    path = user_path(entry)
    is_file = path.suffix == ".py"
    name = f"gatefuse_plugin_{path.stem}" if is_file else entry
    imported = set(sys.modules)
    before = patches.snapshot()
    known = {registry.kind: dict(registry.origins) for registry in registries}
    try:
        with _importing_from(path.absolute().parent):
            module = _run_file(name, path) if is_file else importlib.import_module(name)
    finally:
        new = sys.modules.keys() - imported
        beside = [each for each in sorted(new - {name}) if _is_beside(sys.modules[each], path)]
        replaced = patches.replaced_since(before)
        added = [
            (registry, key)
            for registry in registries
            for key, origin in registry.origins.items()
            if origin is not known[registry.kind].get(key)
        ]
        # With no name to offer, it can only patch. A module imported before shows neither.
        patches_models = bool(replaced) or (not added and name in new)
        if is_file:
            undo = after_this_job if patches_models else before_next_job
            undo.callback(patches.undo, replaced)
            for each in (name, *beside):
                undo.callback(sys.modules.pop, each, None)
            installed = new - {name, *beside}  # these will not run a second time
            for registry, key in added:
                definer = getattr(registry.origins[key].module, "__name__", None)
                if definer not in installed and key not in known[registry.kind]:
                    undo.callback(registry.remove, key)

    files = [each.__file__ for each in (module, *(sys.modules[other] for other in beside))]
    code = b"".join(Path(file).read_bytes() for file in files if file)
    return Loaded(hashlib.sha256(code).hexdigest()[:12], patches_models)


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    before = sys.path
    sys.path = [*before, str(folder)]  # last, so that it shadows no installed package
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path = before


def _run_file(name: str, path: Path) -> ModuleType:
    """From its source, since cached bytecode can miss a quick edit."""
    spec: Any = importlib.util.spec_from_file_location(name, path.resolve())
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), spec.origin, "exec"), vars(module))
    return module


def _is_beside(module: ModuleType, plugin: Path) -> bool:
    """Whether `module` was found in the plugin's folder, alone or in a package."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not file or not file.endswith(".py"):
        return False
    top = plugin.absolute().parent / module.__name__.partition(".")[0]
    return Path(file).with_suffix("").is_relative_to(top)
