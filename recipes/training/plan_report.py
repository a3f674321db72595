"""A job's plan: as the content of `plan.json`, and as the lines that come before step 1."""

import math

from ..base import clock
from ..base.formats import VERSIONS, Record
from ..base.terminal import say, warn
from ..config.sections import TrainSettings
from ..data.mixture import is_whole
from ..folders.run import step_of
from . import hardware
from .estimates import device_of
from .job import Job
from .time_budget import seconds_to


def plan_of(job: Job, parameters: int | None = None) -> Record:
    """What is neither measured nor estimated is None. Times are of the steps that are left."""
    settings, train, costs = job.settings, job.settings.train, job.costs
    epochs = job.batches.epochs(train.steps)
    plan = {
        "format_version": VERSIONS["plan"],
        "architecture": settings.architecture,
        "width": settings.model.width,
        "layers": settings.model.layers,
        "parameters": parameters or job.planner.estimate(settings).parameters,
        "steps": train.steps,
        "batch_size": train.batch_size,
        "micro_batch_size": job.micro_batch_size,
        "seq_len": train.seq_len,
        "tokens": train.steps * job.step_tokens,
        "epochs": epochs if is_whole(job.corpus) else min(epochs, 1.0),  # of what has been read
        "sampled_classes": train.sampled_classes,
        "optimizer": settings.optimizer.name,
        "lr": settings.optimizer.lr,
        "weight_decay": settings.optimizer.weight_decay,
        "data_has_more": not is_whole(job.corpus),
        "precision": settings.precision,
        "device": _device_name(job),
        "devices": settings.trainer.world_size,
    }
    if costs is None:
        return plan | {"seconds": None}
    taken = min(max(map(step_of, job.folder.checkpoints()), default=0), train.steps)
    return plan | {
        "is_measured": costs.is_measured,
        "step_seconds": costs.step,
        "seconds": (train.steps - taken) * costs.step,
        "total_seconds": costs.start + seconds_to(train, costs, taken, train.steps) + costs.ending,
        "peak_memory_bytes": costs.peak_memory_bytes,
        "checkpoint_bytes": costs.checkpoint_bytes,
    }


def _device_name(job: Job) -> str:
    if job.settings.planned_gpu:
        return device_of(job.settings).name
    return hardware.device_name(job.settings.device)


def announce_plan(train: TrainSettings, plan: Record) -> None:
    batch = f"{plan['batch_size']:,} × {plan['seq_len']:,} tokens"
    if plan["micro_batch_size"] * plan["devices"] < plan["batch_size"]:
        batch += f", in micro-batches of {plan['micro_batch_size']:,}"
    read = f"or {plan['epochs']:,.2f} epochs"
    if plan["data_has_more"]:  # a mixture's other sources may still repeat
        read = "and the hub has more"
    say(
        f"Plan: width {plan['width']:,} and {plan['layers']} layers; {plan['steps']:,} steps of "
        f"{batch}; {plan['tokens']:,} tokens, {read}"
    )
    say(
        f"Optimiser: {plan['optimizer']}, with learning rate {plan['lr']:g} and weight decay "
        f"{plan['weight_decay']:g}"
    )
    if plan["seconds"] is not None:
        say(_costs_in_words(plan))
    if not plan["data_has_more"]:
        _note_too_little_data(train, plan)


def _note_too_little_data(train: TrainSettings, plan: Record) -> None:
    limit = train.max_epochs or math.inf
    if train.time_budget and plan["epochs"] >= limit:
        warn(
            f"the budget is more than this data can use, so the run ends after {limit:g} epochs: "
            "add data, or raise train.max_epochs"
        )
    elif not train.epochs and plan["epochs"] > limit:
        warn(
            f"the budget is more than this data can use: past {limit:g} epochs, repeated text "
            "teaches little. Add data, or lower the budget"
        )


def note_a_slow_start(job: Job) -> None:
    """No `auto` follows the clock, so the size is that for the whole of `train.hours`."""
    settings = job.settings
    if not settings.train.hours or "model.width" not in settings.derived:
        return
    spent, budget = clock.now() - (settings.started_at or 0), 3600 * settings.train.hours
    if spent > budget / 2 and not job.folder.checkpoints():
        warn(
            f"starting took {_duration(spent)} of the {_duration(budget)} for which model=auto "
            "chose its size. The tokens and the kernels are now in their caches, so the same "
            "command with another run_dir will train for longer"
        )


def _costs_in_words(plan: Record) -> str:
    basis = "From a trial" if plan["is_measured"] else "Estimated"
    parts = [f"{1e3 * plan['step_seconds']:,.1f} ms a step, {_duration(plan['seconds'])} of steps"]
    if plan["peak_memory_bytes"]:
        parts.append(f"{plan['peak_memory_bytes'] / 2**30:,.1f} GiB of memory")
    if plan["checkpoint_bytes"]:
        parts.append(f"{plan['checkpoint_bytes'] / 2**20:,.0f} MiB a checkpoint")
    return f"{basis}: {'; '.join(parts)}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:,.2f} hours"
