"""`train.seconds` as a number of steps: from a discarded trial, or from the stored run."""

from lightning.fabric import Fabric

from ..base.errors import UserError
from ..base.terminal import say
from ..folders import checkpoints
from .job import Job
from .state import TrainState, initial_model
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

    state = TrainState(job, fabric, initial_model(job))

    def seconds_a_step(steps: int) -> float:
        start = Timestamp(fabric.device)
        for _ in range(steps):
            state.backward(state.next_batch())
            state.update()
        return fabric.broadcast(Timestamp(fabric.device).seconds_since(start) / steps)

    seconds_a_step(WARMUP_STEPS - 2)
    half = min(max(TRIAL_SHARE * seconds, SHORTEST_TRIAL), LONGEST_TRIAL) / 2
    step = seconds_a_step(2)
    for _ in range(2):  # only the second half counts: a GPU slows as it reaches its power limit
        step = seconds_a_step(max(round(half / step), 1))
    steps = max(round(seconds / step), 1)
    if fabric.is_global_zero:
        say(f"A step takes {1e3 * step:,.1f} ms, so {seconds:g} s buy {steps:,} steps")
    return steps
