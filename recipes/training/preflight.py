"""Tries a job's plugins before it trains, so that a fault is named and no loss is a lie."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels import eager, select
from ...kernels.plugins import PLUGINS, SWITCHES, built_around
from ...models.check import Inputs, LayerFault, Probe, call_layer
from ...models.context import takes_context
from ...models.cuda_graph import refusing_to_wait
from ...models.precision import DTYPES, autocast
from ...models.registry import Choice, choices_of
from ...models.states import map_tensors, tensors_of
from ..base import machine
from ..base.errors import UserError
from ..base.terminal import warn
from ..config.plugins import CAPTURE_REMEDY, blaming
from ..tasks.objective import Objective
from .job import Job
from .state import initial_model


def checked(job: Job, device: torch.device) -> Job:
    """`job`, without CUDA graphs if a layer has `cuda_graphs = False`."""
    settings = job.settings
    if settings.cuda_graphs:
        with blaming("building the model"), torch.device("meta"):
            skeleton = job.task.model(settings.model, job.corpus.tokenizer.vocab_size, select())
        job = replace(job, settings=replace(settings, cuda_graphs=skeleton.allows_cuda_graphs))
    for choice in choices_of(settings.model):
        if not choice.is_built_in:
            _check_layer(choice, job, device)
    chosen = {op: name for op, name in settings.kernels.per_op().items() if name in PLUGINS}
    if chosen:
        _check_backends(chosen, job, device)
    return job


def _check_layer(choice: Choice, job: Job, device: torch.device) -> None:
    config, vocab_size = job.settings.model, job.corpus.tokenizer.vocab_size
    names = config.mixers if choice.is_mixer else config.mlps
    blocks = [index for index in range(config.layers) if names[index % len(names)] == choice.name]
    sizes = config.width, vocab_size, job.settings.train.seq_len
    torch.manual_seed(0)
    faults: list[str] = []
    with blaming(str(choice)):
        layer = choice.build(config, vocab_size, select()).to(device)
        for block in blocks if blocks and takes_context(layer) else [0]:
            probe = Probe(layer, choice.is_mixer, *sizes, device, block)
            try:
                faults += probe.faults(str(choice))
            except LayerFault as fault:
                raise UserError(str(fault)) from None
    dtype = DTYPES[job.settings.autocast]
    inputs = Inputs(probe.inputs.x.to(dtype), probe.inputs.tokens, probe.inputs.resets)
    with autocast(device, dtype):
        _try(str(choice), job, partial(call_layer, layer.train(), choice.is_mixer, block), inputs)
    if machine.is_first_rank():
        for each in dict.fromkeys(faults):
            warn(each)


def _check_backends(chosen: dict[str, str], job: Job, device: torch.device) -> None:
    """Runs the eager model once, and tries each plugin's function on what it is first given."""
    called: set[str] = set()

    def spy(backend: str, op: str, *args: Any, **options: Any) -> Any:
        wanted = getattr(eager, op)(*args, **options)
        if op not in called:
            called.add(op)
            culprit = f"backend {backend!r}: {op}"
            got = _layout(_try(culprit, job, PLUGINS[backend][op], *args, **options))
            if got != _layout(wanted):
                raise UserError(
                    f"{culprit} returned {got}, where the shape must be {_layout(wanted)}: "
                    f"give it the signature and the results of gatefuse.kernels.eager.{op}"
                )
        return wanted

    offered = {
        switch: [op for op in SWITCHES[switch] if op in PLUGINS[backend]]
        for switch, backend in chosen.items()
    }
    spies = {op: partial(spy, chosen[switch], op) for switch in chosen for op in offered[switch]}
    model = initial_model(job, replace(select(), **built_around(spies))).to(device)  # type: ignore[arg-type]
    dtype = DTYPES[job.settings.autocast]
    objective = Objective.of(job.task, model, job.corpus.tokenizer, dtype)
    with torch.no_grad():
        objective.losses(torch.from_numpy(job.batches[0][:1]).to(device), "sum")
    for switch, backend in chosen.items():
        if called.isdisjoint(offered[switch]):
            raise UserError(
                f"kernels.{switch}={backend} would change nothing: this model never calls "
                f"{' or '.join(offered[switch])}. Choose a model that does, or time it alone with "
                "recipe=bench"
            )


def _layout(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(_layout, result))
    return list(result.shape) if isinstance(result, Tensor) else type(result).__name__


def _try(culprit: str, job: Job, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`function`'s result. It runs forward and backward, and again as a CUDA graph would need."""

    def leaf(x: Tensor) -> Tensor:
        return x.detach().clone().requires_grad_(x.is_floating_point())

    @torch.enable_grad()
    def forward_and_backward() -> Any:
        result = function(*map_tensors(leaf, args), **map_tensors(leaf, options))
        outputs = [y for y in tensors_of(result) if y.requires_grad]
        if outputs:
            outputs[0].backward(torch.ones_like(outputs[0]))
        return result

    with blaming(culprit):
        result = forward_and_backward()  # which may wait, as an autotuner does
    if job.settings.cuda_graphs:
        with blaming(culprit, CAPTURE_REMEDY), refusing_to_wait(torch.device(job.settings.device)):
            forward_and_backward()
    return result
