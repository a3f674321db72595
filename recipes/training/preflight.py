"""Tries a job's plugins before it trains, so that a fault is named and no loss is a lie."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...kernels import eager, select
from ...kernels.plugins import PLUGINS, SWITCHES
from ...models import check_mixer
from ...models.config import BUILT_IN_MIXERS
from ...models.mixers.registry import build_mixer
from ...models.precision import DTYPES, autocast
from ..base import machine
from ..base.errors import UserError
from ..base.terminal import warn
from ..config.plugins import CAPTURE_REMEDY, blaming
from ..tasks.objective import Objective
from .job import Job
from .state import initial_model


def check_plugins(job: Job, device: torch.device) -> None:
    for name in dict.fromkeys(job.settings.model.mixers):
        if name not in BUILT_IN_MIXERS:
            _check_mixer(name, job, device)
    chosen = {op: name for op, name in job.settings.kernels.per_op().items() if name in PLUGINS}
    if chosen:
        _check_backends(chosen, job, device)


def _check_mixer(name: str, job: Job, device: torch.device) -> None:
    config, seq_len = job.settings.model, job.settings.train.seq_len
    with blaming(f"mixer {name!r}"), warnings.catch_warnings(action="ignore"):
        mixer = build_mixer(name, config, select()).to(device)
        try:
            faults = check_mixer(name, config, device=device, length=seq_len)
        except ValueError as error:
            if str(error).startswith(f"mixer {name!r}"):  # and not an error of the mixer's own
                raise UserError(str(error)) from None
            raise
        x = torch.randn(2, seq_len, config.width, device=device)
        dtype = DTYPES[job.settings.autocast]
        with autocast(device, dtype):
            _try(f"mixer {name!r}", job, mixer, x.to(dtype), x[..., 0] > 2, None)
    for fault in faults if machine.is_first_rank() else ():
        warn(fault)


def _check_backends(chosen: dict[str, str], job: Job, device: torch.device) -> None:
    """Runs the model once, and tries each of the plugins' functions on what it is first given."""
    called: set[str] = set()

    def checked(backend: str, op: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            wanted, culprit = getattr(eager, op)(*args, **options), f"backend {backend!r}: {op}"
            if op not in called:
                called.add(op)
                got = _layout(_try(culprit, job, function, *args, **options))
                if got != _layout(wanted):
                    raise UserError(
                        f"{culprit} returned {got}, where the shape must be {_layout(wanted)}: "
                        f"give it the signature and the results of gatefuse.kernels.eager.{op}"
                    )
            return wanted

        return call

    spies = {
        backend: {op: checked(backend, op, function) for op, function in PLUGINS[backend].items()}
        for backend in chosen.values()
    }
    with patch.dict(PLUGINS.plugins, spies):
        model = initial_model(job, **chosen).to(device)  # eager otherwise, which compiles nothing
    dtype = DTYPES[job.settings.autocast]
    objective = Objective(job.task, model, job.corpus.tokenizer.end_of_text, dtype)
    with torch.no_grad():
        objective.losses(torch.from_numpy(job.batches[0][:1]).to(device), "sum")
    for switch, backend in chosen.items():
        if not called & set(SWITCHES[switch]):
            offered = " or ".join(op for op in SWITCHES[switch] if op in PLUGINS[backend])
            raise UserError(
                f"kernels.{switch}={backend} would change nothing: this model never calls "
                f"{offered}. Choose a model that does, or time it alone with recipe=bench"
            )


def _layout(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(_layout, result))
    return list(result.shape) if isinstance(result, Tensor) else type(result).__name__


def _try(culprit: str, job: Job, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`function`'s result. It runs forward and backward, and again as a CUDA graph would need."""

    @torch.enable_grad()
    def both_passes() -> Any:
        def leaf(x: Tensor) -> Tensor:
            return x.detach().clone().requires_grad_(x.is_floating_point())

        own_args, own_options = tree_map_only(Tensor, leaf, (args, options))
        result = function(*own_args, **own_options)
        outputs = [y for y in tree_leaves(result) if getattr(y, "requires_grad", False)][:1]
        torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
        return result

    with blaming(culprit):
        result = both_passes()  # which may wait, as an autotuner does
    if job.settings.cuda_graphs:
        with blaming(culprit, CAPTURE_REMEDY), _refusing_to_wait():
            both_passes()
    return result


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
