"""`train.seconds` as a number of steps: from a discarded trial, or from the stored run."""

import math

from lightning.fabric import Fabric

from ..base.errors import UserError
from ..base.terminal import say
from ..folders import checkpoints
from .job import Job
from .metrics import Metrics
from .state import TrainState, initial_model
from .step_kinds import Inputs
from .timing import WARMUP_STEPS, Timestamp

TRIAL_SHARE = 0.15  # of the budget
SHORTEST_TRIAL, LONGEST_TRIAL = 0.2, 6.0  # seconds


def steps_for_seconds(job: Job, fabric: Fabric) -> int:
    seconds = float(job.settings.train.seconds or 0)
    if checkpoint := checkpoints.newest(job.folder, quiet=True):
        stored = checkpoint["settings"]["train"]
        if not stored.get("seconds"):
            raise UserError(f"{job.folder} was not given in seconds: extend it with train.steps")
        return round(stored["steps"] * seconds / stored["seconds"])

    trial = min(max(TRIAL_SHARE * seconds, SHORTEST_TRIAL), LONGEST_TRIAL)
    step = _seconds_a_step(job, fabric, trial)
    steps = max(round(seconds / step), 1)
    if fabric.is_global_zero:
        say(f"A step takes {1e3 * step:,.1f} ms, so {seconds:g} s buy {steps:,} steps")
    return steps


def _seconds_a_step(job: Job, fabric: Fabric, trial_seconds: float) -> float:
    """The mean over a run, whose steps with a sampled and with the full softmax differ."""
    train = job.settings.train
    state = TrainState(job.with_train(full_softmax_fraction=0), fabric, initial_model(job))
    metrics = Metrics(state, train.steps, {})

    def timed(steps: int, full_softmax: bool = False) -> float:
        start = Timestamp(fabric.device)
        for _ in range(steps):
            inputs = state.next_batch()
            losses = state.backward(Inputs(inputs.batch) if full_softmax else inputs)
            metrics.record(losses, *state.update())  # which is part of a step's time
            metrics.pending.clear()
        return fabric.broadcast(Timestamp(fabric.device).seconds_since(start) / steps)

    timed(WARMUP_STEPS - 2)
    usual = timed(2)
    for _ in range(2):  # only the second half counts: a GPU slows as it reaches its power limit
        steps = max(round(trial_seconds / 2 / usual), 1)
        usual = timed(steps)
    share = train.full_softmax_fraction if train.sampled_classes else 0
    if not share:
        return usual
    return (1 - share) * usual + share * timed(math.ceil(share * steps), full_softmax=True)
