"""Runs one arm in a process of its own, whatever becomes of it."""

import math
import shutil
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
from ...training.job import Job
from ...training.loop import train
from ...training.preflight import check_plugins
from ...training.state import initial_model
from . import speed
from .arms import CANDIDATE, PERTURBED_REFERENCE, Arm
from .gradients import compare_gradients

BF16_STEP = 2**-8


def check_arms(arms: list[Arm], job: Job) -> None:
    """A plugin's fault is a mistake to report at once, and not a result of its arm."""
    for arm in arms:
        check_plugins(
            replace(job, settings=arm.settings(job.settings)), torch.device(job.settings.device)
        )


def run_arm(arm: Arm, shared: Settings, folder: Path, caches: Path, labels: Record) -> Record:
    """The arm's record. Out of memory, it tries smaller micro-batches."""
    settings, rows = replace(arm.settings(shared), run_dir=str(folder)), shared.train
    cache = caches / (arm.kind if arm.cold_start or "#" in arm.name else CANDIDATE)
    compilers = {f"{name}_CACHE_DIR": str(cache / name) for name in ("TRITON", "TORCHINDUCTOR")}
    sizes = range(rows.rows_per_pass or rows.batch_size, 0, -1)
    for size in (size for size in sizes if rows.batch_size % size == 0):
        settings = replace(settings, train=replace(rows, micro_batch_size=size))
        RunFolder(folder).forget_logs()
        if arm.cold_start:
            shutil.rmtree(cache, ignore_errors=True)
        try:
            record = processes.call(_train, arm, settings, labels, environment=compilers)
        except OutOfMemory:
            warn(f"{arm.name} ran out of memory with {size} rows a pass")
        except UserError as error:
            warn(f"{arm.name} failed: {error}")
            return {"name": arm.name, "status": "failed", "error": str(error)}
        else:
            return {"name": arm.name, "status": "ok", "cold_start": arm.cold_start, **record}
    return {"name": arm.name, "status": "out_of_memory", "error": "one row a pass does not fit"}


def _train(arm: Arm, settings: Settings, labels: Record) -> Record:
    plugins.load(settings)
    job = Job.prepare(settings)
    model, generator = initial_model(job), torch.Generator().manual_seed(0)
    for weight in model.parameters() if arm.name == PERTURBED_REFERENCE else ():
        upward = torch.rand(weight.shape, generator=generator) < 0.5
        if settings.precision == "fp8":  # whose casts would round an fp32 step away
            weight.data *= torch.where(upward, 1 + BF16_STEP, 1 - BF16_STEP)
        else:
            weight.data = weight.data.nextafter(torch.where(upward, math.inf, -math.inf))
    state, steps, summary = train(job, model, arm.steps, labels | {"arm": arm.name})
    curves = {"losses": [s.loss for s in steps], "step_seconds": [s.seconds for s in steps]}
    gradients = {"gradients": compare_gradients(state)} if arm.checks_gradients else {}
    return speed.timed(summary | curves | gradients, settings.ablate.timing_steps, job.step_tokens)
