"""What a run tells the terminal, its folder and wandb. Only the first rank says anything."""

import contextlib
from dataclasses import replace

from lightning.fabric import Fabric

from ..base import atomic, ownership
from ..base.errors import reason
from ..base.formats import VERSIONS, Record
from ..base.terminal import say, warn
from ..config.arguments import for_shell
from ..data.loading import describe, note_doubts
from ..data.mixture import corpora_of
from ..folders.run import RunFolder
from ..reporting.progress import ProgressBar
from ..reporting.scores import scores_table
from ..reporting.tables import show
from ..reporting.tracking import Tracker
from ..tasks.mixing import MixedBatches, by_source
from .job import Job
from .plan_report import announce_plan, note_a_slow_start, plan_of
from .provenance import metadata_of, require_unchanged, running_code, stored_summary
from .samples import can_sample, sample_of
from .state import TrainState


class RunLog(contextlib.ExitStack):
    def __init__(self, folder: RunFolder, fabric: Fabric, arm: Record | None) -> None:
        super().__init__()
        self.folder = folder
        self.speaks = fabric.is_global_zero
        self.arm = arm

    def begin(self, state: TrainState, last_step: int, changes: Record) -> None:
        self.state = state
        self.metadata = metadata_of(state)
        settings, step = state.settings, state.step
        self.kept: Record | None = None  # the summary of a run that had finished already
        if step == last_step:
            require_unchanged(settings, changes)
            stored = stored_summary(self.folder)
            self.kept = stored if stored and stored["steps"] == step else None
        if not self.speaks:
            return
        if self.kept:
            is_older = self.kept.get("source_digest") != running_code()["source_digest"]
            made_by = ", which other code of gatefuse made" if is_older else ""
            say(f"This run has finished at step {step}, and keeps its results{made_by}")
        else:
            _announce(state.job, self.metadata)
            self._rewind(step, changes)
        run = {
            # wandb drops the steps that a run has had, so a new start needs a new id.
            "id": self.folder.run_id(fresh=not step),
            "name": self.arm["arm"] if self.arm else self.folder.path.name,
            "job_type": "arm" if self.arm else settings.recipe,
            "config": self.metadata | (self.arm or {}) | settings.with_extras(),
            "allow_val_change": True,
        }
        one_of_many = bool(self.arm or settings.in_sweep)
        wandb = replace(settings.wandb, mode="disabled") if self.kept else settings.wandb
        tracker = Tracker(wandb, self.folder.path, one_of_many=one_of_many, **run)
        self.tracker = self.enter_context(tracker)
        self.takes_samples = not self.arm and can_sample(state)
        self.progress = self.enter_context(ProgressBar(step, last_step))

    def _rewind(self, step: int, changes: Record) -> None:
        self.folder.write_settings(self.state.settings)
        self.folder.rewind_metrics(step)
        if step:
            changed = "".join(f"; {key} from {old} to {new}" for key, (old, new) in changes.items())
            say(f"Resuming at step {step}{changed}")
            self._record(changes)
        else:
            ownership.remove(self.folder.path, ["resumes.jsonl"])  # of a run that was here before

    def _record(self, changes: Record) -> None:
        resume = {"step": self.state.step, "changes": changes}
        atomic.append_json_lines(self.folder.claim("resumes.jsonl"), [resume])

    def end_moved(self, before: int) -> None:
        if self.speaks:
            steps = self.state.settings.train.steps
            say(f"The run will end at step {steps:,}, and not at {before:,}")
            self.folder.write_settings(self.state.settings)
            self._record({"train.steps": [before, steps]})
            self.progress.end_at(steps)

    def amend(self, row: Record) -> None:
        """For a step that an earlier process took. wandb has its scores from the summary."""
        if self.speaks:
            self.folder.amend_metrics(row)

    def write(self, rows: list[Record]) -> None:
        if self.speaks:
            for row in rows:
                atomic.append_json_lines(self.folder / "metrics.jsonl", [row])
                if "val/loss" in row and self.takes_samples and self.tracker.is_recording:
                    self._add_sample(row["step"])
                self.tracker.log(row, row["step"])
            self.progress.show(self.state.step, rows)

    def _add_sample(self, step: int) -> None:
        """At a validation, for which the clock has stopped."""
        try:
            self.tracker.add_sample(sample_of(self.state), step)
        except Exception as error:  # a plugin's layer may train and yet not decode
            self.takes_samples = False
            warn(f"going on without samples of text, which failed: {reason(error)}")

    def stopped(self) -> None:
        if self.speaks:
            run_dir = for_shell("run_dir", self.folder)
            advice = "" if self.arm else f", and saved. To resume, give {run_dir}"
            say(f"Stopping at step {self.state.step}{advice}")

    def finish(self, figures: Record) -> Record:
        summary = self.kept or {"format_version": VERSIONS["summary"], **figures, **self.metadata}
        if self.speaks and not self.kept:
            atomic.write_json(self.folder.claim("summary.json"), summary)
            self.tracker.summarise(summary)
        if self.speaks:
            self.progress.stop()
        if self.speaks and not self.arm:
            show(scores_table(summary))
            self.state.job.task.report(summary, self.folder.path)
            say(f"The run is in {self.folder}")
        return summary


def _announce(job: Job, known: Record) -> None:
    for corpus in corpora_of(job.corpus):
        say(f"Data: {describe(corpus)}")
    note_doubts(job.corpus)
    job.task.note_omissions(by_source(job.validation), by_source(job.batches))
    if isinstance(job.batches, MixedBatches):
        job.batches.announce(job.settings.train.steps)
    kernels = known["kernels"]["scan"]
    if len(set(known["kernels"].values())) > 1:
        kernels = ", ".join(f"{op} {backend}" for op, backend in known["kernels"].items())
    say(
        f"Model: {known['parameters']:,} parameters, {known['precision']} on {known['device']};"
        f" kernels: {kernels}{', compiled' if known['compile'] else ''}"
    )
    announce_plan(job.settings.train, plan_of(job, known["parameters"]))
    note_a_slow_start(job)
    train = job.settings.train
    if train.sampled_classes:
        say(
            f"Sampled softmax: {train.sampled_classes:,} of {job.corpus.tokenizer.vocab_size:,} "
            f"classes, and all in the last {train.full_softmax_fraction:.0%} of the steps"
        )
    if known["execution"] == "interpreter":
        say("No GPU: the fused kernels run in Triton's interpreter, so speed means nothing.")
