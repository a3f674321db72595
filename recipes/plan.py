"""`recipe=plan`: say what a training command would do and cost, and train nothing."""

from dataclasses import replace

from .base import atomic, clock, machine
from .base.errors import OutOfMemory
from .base.formats import Record
from .base.terminal import say
from .config.settings import Settings
from .data.loading import describe, note_doubts
from .data.mixture import corpora_of
from .training.estimates import Estimate
from .training.job import Job
from .training.launch import launch
from .training.plan_report import announce_plan, plan_of
from .training.time_budget import progress_of, with_steps_in_time

SLOWEST_TRIED_STEP = 5  # seconds. Without a GPU, a model whose step takes longer is estimated


def run(settings: Settings) -> Record:
    job = Job.prepare(settings)
    job.folder.expecting("plan.json")
    # The run will find its tokens in the cache, so their time is none of its hours.
    job = replace(job, settings=replace(job.settings, started_at=clock.now()))
    estimate = job.planner.estimate(job.settings)
    is_slow = estimate.step_seconds(job.settings.train.batch_size) > SLOWEST_TRIED_STEP
    if settings.planned_gpu or (settings.device != "cuda" and is_slow):
        plan = plan_of(_estimated(job, estimate))
    else:
        from .training.trial import rehearse  # only now, as it imports Lightning

        plan = launch(job, rehearse)
    if machine.is_first_rank():
        _report(job, plan)
    return plan


def _estimated(job: Job, estimate: Estimate) -> Job:
    """What `trial.planned` gives on the devices themselves."""
    train, size = job.settings.train, job.micro_batch_size
    if job.settings.planned_gpu:
        smallest = train.rows_per_pass or 1
        if not estimate.fits(smallest):
            raise OutOfMemory(
                f"this run would need about {estimate.peak_memory(smallest) / 2**30:,.0f} GiB "
                f"at train.micro_batch_size={smallest}, which is too much for "
                f"plan.gpu={job.settings.planned_gpu}: choose a smaller model or micro-batch, or "
                "set activation_checkpointing=true"
            )
        size = estimate.largest_micro_batch(size) or smallest
    costs = estimate.costs(size, job.validation_targets)
    job = replace(job.with_train(micro_batch_size=size), costs=costs)
    if not train.time_budget:
        return job
    taken, steps = progress_of(job)
    started_at = job.settings.started_at or 0
    return job.with_steps(steps) if steps else with_steps_in_time(job, taken, lambda: started_at)


def _report(job: Job, plan: Record) -> None:
    for corpus in corpora_of(job.corpus):
        say(f"Data: {describe(corpus)}")
    note_doubts(job.corpus)
    devices = f"{plan['devices']} × {plan['device']}" if plan["devices"] > 1 else plan["device"]
    say(f"Model: {plan['parameters']:,} parameters, {plan['precision']} on {devices}")
    announce_plan(job.settings.train, plan)
    if job.settings.planned_gpu and plan["data_has_more"]:
        say("Only the start of the hub's text was read: this assumes that there is enough of it")
    if job.settings.device != "cuda":
        say("This plan is for a machine with no GPU. For one that has, add plan.gpu=H100")
    atomic.write_json(job.folder.claim("plan.json"), plan)
    say(f"The plan is in {job.folder / 'plan.json'}")
