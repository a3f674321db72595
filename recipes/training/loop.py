"""One training run, from a prepared job to a finished run folder."""

from ...models import LanguageModel
from ..base.errors import Stopped
from ..base.formats import Record
from ..base.terminal import say, warn
from ..folders import checkpoints
from .deadline import Deadline
from .devices import clear_memory, fabric_for
from .job import Job
from .log import RunLog
from .metrics import Metrics, Step, is_due
from .parallel import stop_signal
from .profiling import Profiler
from .provenance import code_that_trained
from .resuming import starting_point
from .state import TrainState, initial_model
from .trial import planned


def train(
    job: Job, model: LanguageModel | None = None, last_step: int = 0, arm: Record | None = None
) -> tuple[TrainState, list[Step], Record]:
    """Train to `train.steps`, or stop at `last_step` of the same schedule.

    Returns the final state, the steps taken and the summary. `arm` labels a variant of an
    ablation in wandb; such a run saves no weights.
    """
    with fabric_for(job) as fabric, RunLog(job.folder, fabric, arm) as log:
        job = planned(job, fabric)
        job.check_folder()
        model = model or initial_model(job)
        clear_memory(fabric.device)

        last_step = last_step or job.settings.train.steps
        stores = arm is None
        checkpoint, changes = starting_point(job, fabric)
        state = TrainState(job, fabric, model, checkpoint)
        metrics = Metrics(state, last_step, checkpoint["metrics"] if checkpoint else {})
        del checkpoint  # it maps a file, which would keep its disk space after it is pruned
        with stop_signal(fabric) as signal_received:
            log.begin(state, last_step, changes)
            profiler = Profiler(state, last_step)
            deadline = Deadline(metrics) if job.settings.train.hours and job.costs else None
            if state.step == last_step and "train.steps" in changes:
                _end_at_the_checkpoint(state, metrics, log)

            while state.step < last_step:
                with profiler.tracing(state.step + 1, metrics):
                    metrics.start_clock()
                    metrics.record(state.take_step(state.next_batch()))

                if deadline and (end := deadline.last_step()) < last_step:
                    bring_end_forward(end, state, metrics, log)
                end_has_moved = metrics.last_step != last_step  # by `bring_end_forward`
                step, last_step, every = state.step, metrics.last_step, state.settings.train
                signal = signal_received()
                validates = is_due(step, every.validate_every, last_step)
                saves = signal or end_has_moved or is_due(step, every.checkpoint_every, last_step)
                keeps = every.keep_every and step % every.keep_every == 0
                # Metrics are read late, so the GPU has work queued while the host logs them.
                rows = metrics.rows(through=step if validates or saves or keeps else None)
                if validates:
                    rows[-1] |= metrics.add_scores(state.validate())
                log.write(rows)
                if step == last_step:
                    metrics.require_no_divergence()
                if validates and job.keeps_best and metrics.improved and stores:
                    _save_model(state, "best")
                if keeps and stores:
                    _save_model(state, f"models/step-{step}")
                if saves and stores:
                    _save_checkpoint(state, metrics)
                if signal and step < last_step:
                    log.stopped()
                    raise Stopped(signal)

            figures = metrics.figures() | state.best.restore()
            if stores:
                _save_model(state, "model")
            summary = log.finish(figures)
            if fabric.is_global_zero:
                _note_a_sampled_end(state.job, summary)
            if fabric.is_global_zero and job.folder.holds("best"):
                _name_the_best(job, summary)
            return state, metrics.steps, summary


def bring_end_forward(steps: int, state: TrainState, metrics: Metrics, log: RunLog) -> None:
    """Ends a running job after so many `steps` in all, as a resume with that budget would.

    Every rank calls this just after the same step, and the first rank's number counts. A step that
    has passed means this one, and a later end changes nothing. The loop then saves a checkpoint.
    """
    before = metrics.last_step
    steps = max(state.fabric.broadcast(steps), state.step)
    if steps < before:
        state.end_at(steps)
        metrics.last_step = steps
        log.end_moved(before)


def _end_at_the_checkpoint(state: TrainState, metrics: Metrics, log: RunLog) -> None:
    """What the last step does, for a resume whose budget is the steps that the run has taken."""
    scores = metrics.add_scores(state.validate())
    log.amend({"step": state.step, **metrics.spent_by(state.step), **scores})
    metrics.require_no_divergence()
    if state.job.keeps_best and metrics.improved:
        _save_model(state, "best")
    _save_checkpoint(state, metrics)


def _name_the_best(job: Job, summary: Record) -> None:
    if summary["val_best_loss"] != summary["val_loss"]:
        best = f"The lowest validation loss was {summary['val_best_loss']:.4f}"
        say(f"{best}: that model is in {job.folder / 'best'}")


def _note_a_sampled_end(job: Job, summary: Record) -> None:
    has_ended = summary["steps"] == job.settings.train.steps  # a variant may stop sooner
    if has_ended and summary.get("train_sampled_loss") and job.settings.train.full_softmax_fraction:
        warn(
            "the run has ended on a sampled softmax, which leaves rare tokens too likely: "
            "a larger budget would end it with steps that score every class"
        )


def _save_model(state: TrainState, name: str) -> None:
    weights = state.weights()
    if state.fabric.is_global_zero:
        state.job.model_folder(name).save(weights)


def _save_checkpoint(state: TrainState, metrics: Metrics) -> None:
    content = state.state_dict()
    content |= {"metrics": metrics.state_dict(), "source_digests": code_that_trained(state)}
    if state.fabric.is_global_zero:
        checkpoints.save(state.job.folder, content, state.settings.train.keep_checkpoints)
