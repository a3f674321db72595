"""Runs one variant in a process of its own, whatever becomes of it."""

import math
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import torch

from ...base import processes
from ...base.errors import OutOfMemory, UserError
from ...base.formats import Record
from ...base.terminal import warn
from ...config import plugins
from ...config.settings import Settings
from ...folders.run import RunFolder
from ...training import preflight
from ...training.job import Job
from ...training.loop import train
from ...training.state import initial_model
from ...training.timing import after_warmup
from . import speed
from .arms import CANDIDATE, MAIN, PERTURBED_REFERENCE, Arm, unnumbered
from .gradients import compare_gradients


def check_arms(arms: list[Arm], job: Job) -> None:
    """A plugin's fault is a mistake to report at once, and not a result of its variant."""
    device = torch.device(job.settings.device)
    for arm in arms:
        preflight.checked(replace(job, settings=arm.settings(job.settings)), device)


def run_arm(arm: Arm, shared: Settings, folder: Path, caches: Path, labels: Record) -> Record:
    """The variant's record. Out of memory, it tries smaller micro-batches."""
    settings = replace(arm.settings(shared), run_dir=str(folder))
    # A main variant starts with empty compiler caches. A repeat has those of its first run.
    cold_start = arm.name in MAIN
    cache = caches / (unnumbered(arm.name) if cold_start or "#" in arm.name else CANDIDATE)
    compilers = {f"{name}_CACHE_DIR": str(cache / name) for name in ("TRITON", "TORCHINDUCTOR")}
    batch_size = shared.train.batch_size
    for size in range(shared.train.rows_per_pass or batch_size, 0, -1):
        if batch_size % size:
            continue
        settings = replace(settings, train=replace(shared.train, micro_batch_size=size))
        RunFolder(folder).forget_logs()
        if cold_start:
            shutil.rmtree(cache, ignore_errors=True)
        try:
            record = processes.call(_train, arm, settings, labels, environment=compilers)
        except OutOfMemory:
            warn(f"{arm.name} ran out of memory with micro-batches of {size}")
        except UserError as error:
            warn(f"{arm.name} failed: {error}")
            return {"name": arm.name, "status": "failed", "error": str(error)}
        else:
            return {"name": arm.name, "status": "ok", "cold_start": cold_start, **record}
    return {"name": arm.name, "status": "out_of_memory", "error": "one sequence does not fit"}


def _train(arm: Arm, settings: Settings, labels: Record) -> Record:
    plugins.load(settings)
    job = Job.prepare(settings)
    model = initial_model(job)
    if arm.name == PERTURBED_REFERENCE:
        _perturb(model)
    state, steps, summary = train(job, model, arm.steps, labels | {"arm": arm.name})
    record = summary | {"losses": [step.loss for step in steps]}
    record["step_seconds"] = [step.seconds for step in steps]
    if arm.checks_gradients:
        record["gradients"] = compare_gradients(state)
    timed = after_warmup(steps[: settings.ablate.timing_steps])
    if mfus := [step.seconds_at_peak / step.seconds for step in timed if step.seconds_at_peak]:
        record["mfu"] = statistics.median(mfus)  # of the same steps as the throughput
    return speed.timed(record, settings.ablate.timing_steps, job.step_tokens)


def _perturb(model: torch.nn.Module) -> None:
    """Moves each weight by one rounding step, up or down at random."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        upward = torch.rand(weight.shape, generator=generator) < 0.5
        weight.data = weight.data.nextafter(torch.where(upward, math.inf, -math.inf))
