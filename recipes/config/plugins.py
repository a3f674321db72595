"""`plugins=`: imports the user's files, which register mixers and backends."""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...kernels.plugins import PLUGINS, offering
from ...kernels.registry import Registry
from ...models.config import BUILT_IN_MIXERS, ModelConfig
from ...models.mixers.registry import MIXERS
from ..base import machine
from ..base.errors import UserError, reason
from ..base.machine import user_path
from ..base.terminal import warn
from .settings import Settings

CAPTURE_REMEDY = (
    "A CUDA graph cannot hold code that waits for the GPU, such as .item() or a shape that "
    "depends on data: avoid that, or set cuda_graphs=false"
)
REGISTRIES: list[Registry[Any]] = [PLUGINS, MIXERS]
_from_files: list[tuple[Registry[Any], str]] = []  # each registry and name that a file has filled


def load(settings: Settings) -> None:
    """Every process of a job calls this. What an earlier job's files registered is forgotten."""
    while _from_files:
        registry, name = _from_files.pop()
        registry.remove(name)
    for entry in dict.fromkeys(settings.plugins):
        path = user_path(entry)
        if path.suffix == ".py" and not path.is_file():
            raise UserError(
                f"plugins: there is no file {entry}; give a .py file or a module's name"
            )
        with blaming(f"plugin {entry}"), _importing_from(path.absolute().parent):
            if path.suffix == ".py":
                _run_file(path)
            else:
                importlib.import_module(entry)
    for switch, backend in settings.kernels.per_op().items():
        if backend not in ("fused", "eager") and backend not in (known := backends_of(switch)):
            raise UserError(
                f"kernels.{switch} must be one of {', '.join(['fused', 'eager', 'auto', *known])}; "
                f"got {backend!r}. A plugin's backend needs plugins=[FILE.py], and a function "
                "there for this op"
            )


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    before = sys.path
    sys.path = [*before, str(folder)]  # last, so that it shadows no installed package
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path = before


def _run_file(path: Path) -> None:
    """Anew for every job, and from its source, so that an edit between two jobs counts."""
    name = f"gatefuse_plugin_{path.stem}"
    spec: Any = importlib.util.spec_from_file_location(name, path.resolve())
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    imported = set(sys.modules)
    known = {registry.kind: set(registry) for registry in REGISTRIES}
    try:
        exec(compile(path.read_bytes(), spec.origin, "exec"), vars(module))
    finally:
        for registry in REGISTRIES:
            for entry in set(registry) - known[registry.kind]:
                # A module that the file was the first to import will not run a second time.
                definer = registry.origins[entry].module
                if definer is None or definer.__name__ in imported:
                    _from_files.append((registry, entry))


@contextlib.contextmanager
def blaming(culprit: str, remedy: str = "Mend it, or leave it out") -> Iterator[None]:
    """Turns an error in the user's code into a message, with the last line of theirs that ran."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch's, which has its own advice
            raise
        ours: tuple[str, ...] = ("<", sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]))
        ours += tuple(str(machine.ROOT / top) for top in ("kernels", "models", "recipes"))
        frames = traceback.extract_tb(error.__traceback__)
        places = [
            f" at {f.filename}, line {f.lineno}" for f in frames if not f.filename.startswith(ours)
        ]
        cause = f"{type(error).__name__}: {reason(error).rstrip('.')}"
        raise UserError(f"{culprit} failed{''.join(places[-1:])}: {cause}. {remedy}") from error


def backends_of(switch: str) -> list[str]:
    """The plugins' backends that have a function for `switch`."""
    return offering(switch)


def require_mixers(model: ModelConfig) -> None:
    for name in model.mixer_options.keys() - set(model.mixers):
        warn(f"nothing reads model.mixer_options.{name}: model.mixers is {model.mixers}")
    for name in set(model.mixers) - set(BUILT_IN_MIXERS):
        from ...models.mixers.registry import factory_of

        try:
            factory_of(name)
        except ValueError as error:
            raise UserError(str(error)) from None


def source_digests(settings: Settings) -> list[str]:
    """Of the plugins' files, once they are loaded."""
    files = [
        each if each.endswith(".py") else sys.modules[each].__file__ for each in settings.plugins
    ]
    paths = [user_path(file) for file in files if file]
    return [hashlib.sha256(path.read_bytes()).hexdigest()[:12] for path in paths]
