"""What a training run needs before its loop starts: its data, its task, and where it starts."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import tasks
from ..base.errors import UserError
from ..base.formats import Record, digest
from ..config.arguments import for_shell
from ..config.plugins import patching, require_registered, source_digests
from ..config.settings import Settings
from ..data.corpus import Origin
from ..data.loading import load
from ..data.mixture import Data, corpora_of, is_whole
from ..folders.model import StoredModel
from ..folders.run import SETTINGS_FILES, RunFolder
from ..folders.start import starting_model
from ..tasks import sampling
from ..tasks.demand import needed_for, tokens_of_budget
from ..tasks.drawing import with_part_to_score
from ..tasks.mixing import MixedRows, batches_of, by_source, held_out_of
from ..tasks.next_token import with_cap_unit
from ..tasks.task import IGNORED, Batches, Rows, Task
from .estimates import Costs
from .planning import Planner, with_inherited

READ_FOR_AN_ESTIMATE = 20_000_000  # tokens of a hub source. `plan.gpu` assumes that it goes on


@dataclass(frozen=True)
class Job:
    settings: Settings
    start: StoredModel | None
    corpus: Data
    task: Task
    batches: Batches
    validation: Rows | MixedRows
    scored_text: str  # runs that share this, and the size of `validation`, have the same targets
    plugins: dict[str, str]  # the hash of each one's file
    costs: Costs | None = None  # once a trial has measured them, or a plan has estimated them

    @classmethod
    def prepare(cls, settings: Settings) -> "Job":
        require_registered(settings.model, settings.optimizer)
        start = starting_model(settings)
        settings = with_inherited(settings, start)
        kind = tasks.kind_for(settings, settings.training_recipe)
        train = settings.train
        corpus = _read(settings, start, tokens_of_budget(train))
        task = with_cap_unit(kind.of(corpus, settings.data), train.validation_unit)
        batches = batches_of(task, corpus, train.seq_len, train.batch_size, settings.seed)
        cap = train.validation_tokens
        scored = with_part_to_score(corpus, train.validation_part, cap, train.validation_unit)
        validation = held_out_of(task, scored, train.seq_len, cap)
        plugins = source_digests(settings)
        job = cls(settings, start, corpus, task, batches, validation, scored.scored_text, plugins)
        if settings.undecided:
            job = job.reading(job.planner.tokens_that_decide(settings))
            job = job.with_settings(job.planner.with_autos(settings)).reading(0)
        job = job.with_settings(job.planner.with_sampled_classes(job.settings))
        if train.time_budget:  # its steps wait for a trial
            return job
        return job.with_steps(job.planner.steps(job.settings))

    @property
    def planner(self) -> Planner:
        return Planner(self.task, self.corpus, self.start)

    def with_steps(self, steps: int) -> "Job":
        every = self.settings.train.validation_interval(steps)
        job = self.with_train(steps=steps, validate_every=every).reading(steps * self.step_tokens)
        return replace(job, costs=job.costs and job.costs._replace(saves_best=job.keeps_best))

    def with_train(self, **keys: Any) -> "Job":
        train = replace(self.settings.train, **keys)
        return self.with_settings(replace(self.settings, train=train))

    def with_settings(self, settings: Settings) -> "Job":
        if settings.train.batch_size == self.settings.train.batch_size:
            return replace(self, settings=settings)
        return replace(self, settings=settings, batches=self.planner.batches(settings))

    def has_read(self, tokens: int) -> bool:
        """Whether its hub sources are read far enough to train on so many, or to their end."""
        counts = zip(corpora_of(self.corpus), _needed(self.settings, tokens).values(), strict=True)
        return all(corpus.is_whole or len(corpus.train.tokens) >= n for corpus, n in counts)

    def reading(self, tokens: int) -> "Job":
        if self.has_read(tokens):
            return self
        job = replace(self, corpus=_read(self.settings, self.start, tokens))
        return replace(job, batches=job.planner.batches(self.settings))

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
        if self.folder.holds("best") and (self.folder / "best/config.json").exists():
            return True  # or an earlier end, before the data repeats, would leave it out of date
        if self.settings.planned_gpu and not is_whole(self.corpus):
            return False  # it has read the start of a hub source, and assumes that there is enough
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
    def validation_targets(self) -> int:
        batches = (batch for rows in by_source(self.validation) for batch in rows.batches(64))
        return sum(int((batch[:, 1] != IGNORED).sum()) for batch in batches)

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


def _needed(settings: Settings, tokens: int | None) -> dict[str, int]:
    if tokens and settings.planned_gpu:
        tokens = min(tokens, READ_FOR_AN_ESTIMATE)
    return needed_for(settings.data, settings.train, tokens)


def _read(settings: Settings, start: StoredModel | None, tokens: int | None) -> Data:
    data = tasks.kind_for(settings, settings.training_recipe).columns(settings.data)
    tokenizer = start.tokenizer if start else settings.tokenizer
    return load(data, tokenizer, Path(str(settings.cache_dir)), needed=_needed(settings, tokens))
