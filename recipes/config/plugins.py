"""`plugins=`: imports the user's files, which register layers, optimisers and backends."""

import contextlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...kernels.plugins import PLUGINS, offering
from ...kernels.registry import Registry
from ...models.config import ModelConfig
from ...models.registry import MIXERS, MLPS, choices_of
from ..base import machine
from ..base.errors import UserError, reason
from ..base.formats import sha256_of
from ..base.machine import user_path
from ..base.terminal import warn
from . import patches
from .settings import OptimizerSettings, Settings

CAPTURE_REMEDY = (
    "A CUDA graph cannot hold code that waits for the GPU, such as .item() or a shape that "
    "depends on data: avoid that, give its layer `cuda_graphs = False`, or set cuda_graphs=false"
)
Factory = TypeVar("Factory", bound=Callable[..., torch.optim.Optimizer])
# The built-in ones are built in training/optimizer.py.
OPTIMIZERS = Registry[Any]("optimizer", dict.fromkeys(["adamw", "muon", "tuned"]))
REGISTRIES: list[Registry[Any]] = [PLUGINS, MIXERS, MLPS, OPTIMIZERS]

_undo_files = contextlib.ExitStack()  # of what the last job's files have registered and patched
_changing_models: set[str] = set()  # the plugins that act on a model which does not name them


def register_optimizer(name: str) -> Callable[[Factory], Factory]:
    """A decorator that makes a function a choice of `optimizer.name`, for the role `matrix`.

    It is called as `f(parameters, lr=lr, **optimizer.options)`, and returns a torch optimiser.
    """
    return OPTIMIZERS.decorator(name)


def load(settings: Settings) -> None:
    """Every process of a job calls this. What an earlier job's files did is undone."""
    _undo_files.close()
    for entry in dict.fromkeys(settings.plugins):
        path = user_path(entry)
        if path.suffix == ".py" and not path.is_file():
            raise UserError(
                f"plugins: there is no file {entry}; give a .py file or a module's name"
            )
        is_file = path.suffix == ".py"
        if is_file or entry not in sys.modules:
            with blaming(f"plugin {entry}"), _importing_from(path.absolute().parent):
                _import(entry, is_file)
    for switch, backend in settings.kernels.per_op().items():
        known = offering(switch)
        if backend not in ("fused", "eager", *known):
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


def _import(entry: str, is_file: bool) -> None:
    imported = set(sys.modules)
    before = patches.snapshot()
    known = {registry.kind: dict(registry.origins) for registry in REGISTRIES}
    try:
        if is_file:
            _run_file(user_path(entry))
        else:
            importlib.import_module(entry)
    finally:
        replaced = patches.replaced_since(before)
        added = [
            (registry, name)
            for registry in REGISTRIES
            for name, origin in registry.origins.items()
            if origin is not known[registry.kind].get(name)
        ]
        if is_file:
            _undo_files.callback(patches.undo, replaced)
            _undo_files.callback(_changing_models.discard, Path(entry).name)
        for registry, name in added if is_file else []:
            # A module that the file was the first to import will not run a second time.
            definer = registry.origins[name].module
            stays = definer and definer.__name__ not in {*imported, _module_name(entry)}
            if not stays and name not in known[registry.kind]:
                _undo_files.callback(registry.remove, name)
    if replaced or not added:  # with nothing to choose by name, it can only be there to patch
        _changing_models.add(Path(entry).name)


def _module_name(file: str | Path) -> str:
    return f"gatefuse_plugin_{Path(file).stem}"


def _run_file(path: Path) -> None:
    """Anew for every job, and from its source, so that an edit between two jobs counts."""
    spec: Any = importlib.util.spec_from_file_location(_module_name(path), path.resolve())
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    _undo_files.callback(sys.modules.pop, spec.name, None)
    exec(compile(path.read_bytes(), spec.origin, "exec"), vars(module))


def patching(settings: Settings) -> list[str]:
    """The names of the job's plugins without which its model would be another."""
    return [name for name in source_digests(settings) if name in _changing_models]


@contextlib.contextmanager
def blaming(culprit: str, remedy: str = "Mend it, or leave it out") -> Iterator[None]:
    """Turns an error in the user's code into a message, with the last line of theirs that ran."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):  # each has its own advice
        raise
    except Exception as error:
        ours: tuple[str, ...] = ("<", sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]))
        ours += tuple(str(machine.ROOT / top) for top in ("kernels", "models", "recipes"))
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
        place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        cause = f"{type(error).__name__}: {reason(error).rstrip('.')}"
        raise UserError(f"{culprit} failed{place}: {cause}. {remedy}") from error


def require_registered(model: ModelConfig, optimizer: OptimizerSettings | None = None) -> None:
    """Raises unless each layer and the optimiser is built in, or a loaded plugin's."""
    for kind, names, options in (
        ("mixer", model.mixers, model.mixer_options),
        ("mlp", model.mlps, model.mlp_options),
    ):
        for name in options.keys() - set(names):
            warn(f"nothing reads model.{kind}_options.{name}: model.{kind}s is {names}")
    try:
        for choice in choices_of(model):
            choice.factory()
        if optimizer:
            OPTIMIZERS.require("optimizer.name", optimizer.name)
    except ValueError as error:
        raise UserError(str(error)) from None


def source_digests(settings: Settings) -> dict[str, str]:
    """The hash of each loaded plugin's file, by its name."""
    digests = {}
    for entry in settings.plugins:
        file = entry if entry.endswith(".py") else sys.modules[entry].__file__
        if file:
            digests[Path(entry).name] = sha256_of(user_path(file))[:12]
    return digests
