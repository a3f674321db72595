"""What a training run needs before its loop starts: its data, its task, and where it starts."""

import bisect
import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import tasks
from ..base.errors import UserError
from ..base.formats import Record, digest
from ..config.arguments import for_shell
from ..config.plugins import patching, require_registered, source_digests
from ..config.settings import Settings, TokenizerSettings
from ..data.corpus import Origin
from ..data.loading import load
from ..data.mixture import Data, corpora_of
from ..data.tokens.tokenizer import Tokenizer
from ..folders.model import StoredModel, starting_model
from ..folders.run import SETTINGS_FILES, RunFolder
from ..tasks import sampling
from ..tasks.demand import needed_for, tokens_of_budget
from ..tasks.mixing import MixedRows, batches_of, held_out_of
from ..tasks.next_token import with_cap_unit
from ..tasks.task import Batches, Rows, Task


@dataclass(frozen=True)
class Job:
    settings: Settings
    start: StoredModel | None
    corpus: Data
    task: Task
    batches: Batches
    validation: Rows | MixedRows
    plugins: dict[str, str]  # the hash of each one's file

    @classmethod
    def prepare(cls, settings: Settings) -> "Job":
        require_registered(settings.model, settings.optimizer)
        start = starting_model(settings)
        tokenizer = start.tokenizer if start else settings.tokenizer
        kind = tasks.kind_for(settings, settings.training_recipe)
        train = settings.train
        needed = needed_for(settings.data, train, tokens_of_budget(train))
        corpus = _read(settings, tokenizer, needed)
        task = with_cap_unit(kind.of(corpus, settings.data), train.validation_unit)
        batches = batches_of(task, corpus, train.seq_len, train.batch_size, settings.seed)
        validation = held_out_of(task, corpus, train.seq_len, train.validation_tokens)
        job = cls(settings, start, corpus, task, batches, validation, source_digests(settings))
        job = job.with_train(sampled_classes=_sampled_classes(job))
        steps = train.steps
        if train.tokens:
            steps = math.ceil(train.tokens / job.step_tokens)
        elif train.epochs:
            steps = _steps_for_epochs(batches, train.epochs)
        return job.with_steps(max(steps, train.min_steps or 0))

    def with_steps(self, steps: int) -> "Job":
        train = self.settings.train
        every = math.ceil(steps / train.validations) if train.validations else train.validate_every
        return self.with_train(steps=steps, validate_every=every).reading(steps * self.step_tokens)

    def reading(self, tokens: int) -> "Job":
        """With hub sources read far enough to train on so many `tokens`, or else to their end."""
        settings, train = self.settings, self.settings.train
        needed = needed_for(settings.data, train, tokens)
        counts = zip(corpora_of(self.corpus), needed.values(), strict=True)
        if all(corpus.is_whole or len(corpus.train.tokens) >= count for corpus, count in counts):
            return self
        corpus = _read(settings, self.start.tokenizer if self.start else settings.tokenizer, needed)
        batches = batches_of(self.task, corpus, train.seq_len, train.batch_size, settings.seed)
        return replace(self, corpus=corpus, batches=batches)

    def with_train(self, **keys: Any) -> "Job":
        train = replace(self.settings.train, **keys)
        return replace(self, settings=replace(self.settings, train=train))

    def identity(self) -> Record:
        """What every rank of a run must have alike."""
        shared = ("model", "optimizer", "train", "finetune", "seed", "precision")
        has_nodes = self.settings.trainer.num_nodes > 1  # one node reads one file
        return {
            "plugins": self.plugins,
            "the data": self.corpus.fingerprint,
            "the tokenizer": digest(self.corpus.tokenizer.to_json()),
            "checkpoint": self.start.digest() if self.start and has_nodes else None,
            **{key: getattr(self.settings, key) for key in shared},
        }

    @property
    def folder(self) -> RunFolder:
        return RunFolder.at(self.settings.run_dir)

    def check_folder(self) -> None:
        """Raises now if the run would come to replace a file of the user's."""
        train, folder = self.settings.train, self.folder
        if (folder / "model").exists() and not folder.checkpoints():
            raise UserError(
                f"{folder} holds a model but no checkpoint to resume from: to start from that "
                f"model, give another run_dir and {for_shell('checkpoint', folder)}"
            )
        folder.expecting(*SETTINGS_FILES, "metrics.jsonl", "summary.json", "model")
        if self.keeps_best:
            folder.expecting("best")
        for path in (folder / "models").glob("step-*") if train.keep_every else []:
            step = path.name.removeprefix("step-")
            if step.isdecimal() and int(step) in range(0, train.steps + 1, train.keep_every or 1):
                folder.expecting(f"models/{path.name}")

    @property
    def keeps_best(self) -> bool:
        """By default, if the run can overfit and `model/` would not hold the best anyway."""
        train = self.settings.train
        if train.keep_best is not None:
            return train.keep_best
        return self.batches.epochs(train.steps) > 1 and train.final_model != "best"

    def model_folder(self, name: str) -> StoredModel:
        return StoredModel(
            self.folder.claim(name),
            self.settings.model,
            self.settings.architecture,
            self.corpus.tokenizer,
            self.settings.train.seq_len,
            self.task.spec,
            patching(self.settings),
            origins=self.origins,
            source=self.start.source if self.start else None,
        )

    @property
    def origins(self) -> list[Origin]:
        """Of this run's data, and then of the data that its starting model was trained on."""
        own = [corpus.origin for corpus in corpora_of(self.corpus) if corpus.origin]
        return list(dict.fromkeys(own + (self.start.origins if self.start else [])))

    def batch_digest(self, step: int) -> str | None:
        """Of `step`, counted from 1. A fingerprint covers only the start of text read on demand."""
        if not any(corpus.is_read_on_demand for corpus in corpora_of(self.corpus)):
            return None
        return hashlib.sha256(self.batches[step - 1].tobytes()).hexdigest()

    def classes_of(self, step: int, batch: np.ndarray) -> np.ndarray | None:
        """Those that `step`, counted from 1, scores on its whole `batch`; None for all."""
        return sampling.classes_of(self.settings, self.corpus.tokenizer.vocab_size, step, batch)

    @property
    def step_tokens(self) -> int:
        return self.settings.train.batch_size * self.settings.train.seq_len

    @property
    def micro_batch_size(self) -> int:
        train = self.settings.train
        return train.rows_per_pass or train.batch_size // self.settings.trainer.world_size

    @property
    def execution(self) -> str:
        if self.settings.trainer.accelerator == "gpu":
            return "gpu"
        return "interpreter" if "fused" in self.settings.kernels.per_op().values() else "cpu"


def _read(
    settings: Settings, tokenizer: TokenizerSettings | Tokenizer, needed: dict[str, int]
) -> Data:
    data = tasks.kind_for(settings, settings.training_recipe).columns(settings.data)
    return load(data, tokenizer, Path(str(settings.cache_dir)), needed=needed)


def _sampled_classes(job: Job) -> int | None:
    """`train.sampled_classes` with `auto` decided. A run that resumes keeps what it stored."""
    train, vocab_size = job.settings.train, job.corpus.tokenizer.vocab_size
    is_auto = train.sampled_classes == "auto"
    if is_auto and job.folder.checkpoints() and (stored := job.folder.stored_run()):
        return stored.values["train.sampled_classes"]
    is_from_scratch = job.settings.training_recipe == "pretrain" and not job.start
    if train.sampled_classes is None or (is_auto and not is_from_scratch):
        return None
    # Of one seed, so that runs which differ only in theirs have the same settings.
    batches = batches_of(job.task, job.corpus, train.seq_len, train.batch_size, seed=0)
    if is_auto:
        return sampling.automatic_count(batches, vocab_size)
    sampling.require_usable(train.sampled_classes, batches, vocab_size)
    return train.sampled_classes


def _steps_for_epochs(batches: Batches, epochs: float) -> int:
    """The fewest steps that read the data so often."""
    enough = 1
    while batches.epochs(enough) < epochs:
        enough *= 2
    return bisect.bisect_left(range(enough), epochs, key=batches.epochs)
