"""The part of the plan that needs the devices: steps that are timed, and then discarded."""

import contextlib
import math
import os
import tempfile
from dataclasses import replace

from lightning.fabric import Fabric

from ..base import clock
from ..base.formats import Record
from ..folders import checkpoints
from . import hardware, preflight
from .devices import clear_memory, fabric_for
from .estimates import Costs
from .job import Job
from .metrics import Metrics
from .micro_batch import with_largest_micro_batch
from .parallel import require_agreement
from .plan_report import plan_of
from .samples import can_sample, sample_of
from .state import TrainState, initial_model
from .step_kinds import Inputs
from .time_budget import progress_of, with_steps_in_time
from .timing import WARMUP_STEPS, Timestamp

TRIAL_SHARE = 0.15  # of `train.seconds`, which does not count the trial
TRIAL_SHARE_OF_HOURS = 0.01  # which do
SHORTEST_TRIAL, LONGEST_TRIAL = 0.2, 6.0  # seconds
FEWEST_STEPS = 5000  # of the trial's schedule, which it must not outrun


def planned(job: Job, fabric: Fabric) -> Job:
    """`job` with nothing left to decide. Every rank calls this, and gets the same."""
    require_agreement(fabric, job.identity(), "give each node the same command and files")
    job = preflight.checked(job, fabric.device)
    if job.settings.train.micro_batch_size == "auto":
        job = with_largest_micro_batch(job, fabric)

    train, only_plans = job.settings.train, job.settings.recipe == "plan"
    taken, steps = progress_of(job) if train.time_budget else (0, train.steps)
    has_deadline = train.hours and taken != steps
    if steps is None or has_deadline or only_plans:
        job = replace(job, costs=_measured(job, fabric))
    started_at = fabric.broadcast(job.settings.started_at)
    job = job.with_settings(replace(job.settings, started_at=started_at))
    if steps is not None:
        return job.with_steps(steps)
    if only_plans:  # whose reading leaves the text in the cache, and so costs the run no time
        after_the_trial = fabric.broadcast(clock.now())
        return with_steps_in_time(job, taken, lambda: after_the_trial)
    return with_steps_in_time(job, taken, lambda: fabric.broadcast(clock.now()))


def rehearse(job: Job) -> Record:
    """The plan of `job`, on its devices."""
    with fabric_for(job) as fabric:
        return plan_of(planned(job, fabric))


def _measured(job: Job, fabric: Fabric) -> Costs:
    """The first rank's figures. `train.seconds` needs no more than a step's."""
    train = job.settings.train
    trial = job.with_train(full_softmax_fraction=0, steps=max(train.steps, FEWEST_STEPS))
    clear_memory(fabric.device)
    began = clock.now()
    state = TrainState(trial, fabric, initial_model(job))
    start = clock.now() - began  # the run builds its model again, and finds its kernels compiled
    step = _seconds_a_step(state, train.full_softmax_fraction if train.sampled_classes else 0)

    validation, save, checkpoint_bytes = 0.0, 0.0, 0
    if not train.seconds or job.settings.recipe == "plan":
        if fabric.device.type == "cuda":
            _timed_validation(state)  # the first compiles kernels of its own
        validation = _timed_validation(state)
        save, checkpoint_bytes = _timed_save(state)
    memory = hardware.peak_memory(fabric.device)
    costs = Costs(step, validation, save, start, memory, checkpoint_bytes, is_measured=True)
    return fabric.broadcast(costs)


def _seconds_a_step(state: TrainState, full_softmax_share: float) -> float:
    """The mean over a run, whose steps with a sampled and with the full softmax differ."""
    fabric, train = state.fabric, state.settings.train
    metrics = Metrics(state, train.steps, {})
    wanted = LONGEST_TRIAL if fabric.device.type == "cuda" else SHORTEST_TRIAL
    if train.time_budget:
        wanted = train.time_budget * (TRIAL_SHARE_OF_HOURS if train.hours else TRIAL_SHARE)
    trial_seconds = min(max(wanted, SHORTEST_TRIAL), LONGEST_TRIAL)

    def timed(steps: int, full_softmax: bool = False) -> float:
        start = Timestamp(fabric.device)
        for _ in range(steps):
            inputs = state.next_batch()
            figures = state.take_step(Inputs(inputs.batch) if full_softmax else inputs)
            metrics.record(figures)  # which is part of a step's time
            metrics.pending.clear()
        return fabric.broadcast(Timestamp(fabric.device).seconds_since(start) / steps)

    timed(WARMUP_STEPS - 2)
    usual = timed(2)
    for _ in range(2):  # only the second half counts: a GPU slows as it reaches its power limit
        steps = max(round(trial_seconds / 2 / usual), 1)
        usual = timed(steps)
    if not full_softmax_share:
        return usual
    full = timed(math.ceil(full_softmax_share * steps), full_softmax=True)
    return (1 - full_softmax_share) * usual + full_softmax_share * full


def _timed_validation(state: TrainState) -> float:
    began = clock.now()
    state.validate()
    if (
        state.fabric.is_global_zero
        and can_sample(state)
        and state.settings.wandb.mode != "disabled"
    ):
        with contextlib.suppress(Exception):  # the run says why it goes on without samples
            sample_of(state)
    return clock.now() - began


def _timed_save(state: TrainState) -> tuple[float, int]:
    """The seconds and the bytes of a checkpoint on the run's own disk. The file has no name."""
    began = clock.now()
    content, size = state.state_dict(), 0
    if state.fabric.is_global_zero:
        with tempfile.TemporaryFile(dir=state.job.folder.path) as stream:
            checkpoints.write(content, stream)
            stream.flush()
            os.fsync(stream.fileno())
            size = stream.tell()
    return clock.now() - began, size
