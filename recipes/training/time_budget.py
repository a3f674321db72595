"""`train.seconds` and `train.hours` as a number of steps, from their costs or the stored run."""

import bisect
import math
from collections.abc import Callable
from functools import partial

from ..base.errors import UserError
from ..config.arguments import given_for
from ..config.sections import MOST_STEPS, TrainSettings
from ..config.settings import Settings
from ..data.mixture import is_whole
from ..folders import checkpoints
from .estimates import Costs
from .job import Job

# Of `train.hours`, kept for what follows the last save: the sample, wandb and the exit.
SPARE_SECONDS, SPARE_SHARE, LARGEST_SPARE_SHARE = 10, 0.01, 0.15
VALIDATING_SHARE = 0.1  # of `train.hours`, at most, for the `train.validations` of a preset
FIRST_READ = 1 / 8  # of the text that a hub source still owes, to learn how fast it comes


def progress_of(job: Job) -> tuple[int, int | None]:
    """The steps that the run has taken, and those of all of it, unless a trial must find them."""
    checkpoint = checkpoints.newest(job.folder, quiet=True)
    if checkpoint is None:
        return 0, None
    train, stored, taken = job.settings.train, checkpoint["settings"]["train"], checkpoint["step"]
    if train.max_epochs != stored.get("max_epochs"):
        return taken, None
    if train.hours:
        return taken, stored["steps"] if train.hours == stored.get("hours") else None
    if not stored.get("seconds"):
        raise UserError(
            f"{job.folder} was not given in seconds: extend it with train.steps or train.hours"
        )
    if train.seconds == stored["seconds"]:
        return taken, stored["steps"]
    return taken, _within_epochs(job, round(stored["steps"] * train.seconds / stored["seconds"]))


def with_steps_in_time(job: Job, taken: int, now: Callable[[], float]) -> Job:
    """Reading a hub source takes from `train.hours`, so it stops where the rest needs no more."""
    job = _with_affordable_validations(job)
    assert job.costs
    covered = taken
    share = FIRST_READ if job.settings.train.hours else 1.0
    while True:
        began = now()
        steps = _affordable_steps(job, taken, began)
        if job.has_read(steps * job.step_tokens):
            job = job.with_steps(steps)  # which shows whether saving `best/` will take time too
            return job.with_steps(min(_affordable_steps(job, taken, began), steps))
        more = math.ceil(share * (steps - covered))
        covered += more
        if not job.has_read(covered * job.step_tokens):
            job = job.reading(covered * job.step_tokens)
            assert job.costs
            share = job.costs.step / (job.costs.step + (now() - began) / max(more, 1))


def _with_affordable_validations(job: Job) -> Job:
    settings, train = job.settings, job.settings.train
    is_given = "train.validations" in given_for(settings)
    if is_given or not (train.hours and train.validations and job.costs and job.costs.validation):
        return job
    affordable = int(VALIDATING_SHARE * 3600 * train.hours / job.costs.validation)
    return job.with_train(validations=min(train.validations, max(affordable, 1)))


def _affordable_steps(job: Job, taken: int, now: float) -> int:
    assert job.costs
    return max(_within_epochs(job, _steps_in_time(job.settings, job.costs, taken, now)), taken)


def _steps_in_time(settings: Settings, costs: Costs, taken: int, now: float) -> int:
    train = settings.train
    if train.seconds:
        return max(round(train.seconds / costs.step), 1)
    seconds = last_step_due(settings, costs) - now - costs.start
    steps = last_step_within(seconds, taken, train, costs)
    if steps == taken:
        spent = now - (settings.started_at or 0) + costs.start
        raise UserError(
            f"train.hours={train.hours:g} leaves no time for a step: it takes {spent:,.0f} s to "
            f"start, {costs.step:,.2f} s a step, {costs.validation:,.2f} s to validate and "
            f"{costs.save:,.2f} s to save. Give more; the tokens are now in the cache"
        )
    return steps


def _within_epochs(job: Job, steps: int) -> int:
    most = job.settings.train.max_epochs
    if not (most and is_whole(job.corpus)):
        return steps
    return min(steps, job.planner.steps_for_epochs(job.settings, most))


def last_step_due(settings: Settings, costs: Costs) -> float:
    """The time on the clock that leaves enough of `train.hours` to validate, save and exit."""
    assert settings.started_at is not None and settings.train.hours
    budget = 3600 * settings.train.hours
    spare = min(SPARE_SECONDS + SPARE_SHARE * budget, LARGEST_SPARE_SHARE * budget)
    return settings.started_at + budget - spare - costs.ending


def last_step_within(seconds: float, step: int, train: TrainSettings, costs: Costs) -> int:
    """The furthest end that a run at `step` reaches in that time, or else `step` itself."""
    ends = range(step + 1, MOST_STEPS + 1)
    return step + bisect.bisect_right(ends, seconds, key=partial(seconds_to, train, costs, step))


def seconds_to(train: TrainSettings, costs: Costs, step: int, end: int) -> float:
    """From `step` to the last one, `end`, with the validations and the saves between them."""

    def pauses(every: int | None) -> int:
        return len(range(step // every * every + every, end, every)) if every else 0

    validations = pauses(train.validation_interval(end))
    models = pauses(train.keep_every) + (validations if costs.saves_best else 0)
    saves = pauses(train.checkpoint_every) + models / 2  # a model is smaller
    return (end - step) * costs.step + validations * costs.validation + saves * costs.save
