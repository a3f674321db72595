"""What a training run needs before torch is imported: its data, its task, and where it starts."""

from dataclasses import dataclass
from pathlib import Path

from .. import tasks
from ..config.settings import Settings
from ..data.corpus import Corpus, prepare
from ..folders.model import ModelFolder
from ..folders.run import RunFolder
from ..tasks.task import Batches, Rows, Task


@dataclass(frozen=True)
class Job:
    settings: Settings
    start: ModelFolder | None
    corpus: Corpus
    task: Task
    batches: Batches
    validation: Rows

    @classmethod
    def prepare(cls, settings: Settings) -> "Job":
        start = ModelFolder.open(settings.checkpoint) if settings.checkpoint else None
        tokenizer = start.tokenizer if start else settings.tokenizer
        kind, train = tasks.BY_RECIPE[settings.training_recipe], settings.train
        corpus = prepare(kind.columns(settings.data), tokenizer, Path(str(settings.cache_dir)))
        task = kind.of(corpus)
        batches = task.batches(corpus, train.seq_len, train.batch_size, settings.seed)
        validation = task.held_out(corpus, train.seq_len, train.validation_tokens)
        return cls(settings, start, corpus, task, batches, validation)

    @property
    def folder(self) -> RunFolder:
        return RunFolder.at(self.settings.run_dir)

    def model_folder(self, name: str) -> ModelFolder:
        model, seq_len = self.settings.model, self.settings.train.seq_len
        return ModelFolder(
            self.folder / name, model, self.corpus.tokenizer, seq_len, self.task.labels
        )

    @property
    def step_tokens(self) -> int:
        return self.settings.train.batch_size * self.settings.train.seq_len

    @property
    def micro_batch_size(self) -> int:
        train = self.settings.train
        return train.micro_batch_size or train.batch_size // self.settings.trainer.world_size

    @property
    def execution(self) -> str:
        if self.settings.trainer.accelerator == "gpu":
            return "gpu"
        return "interpreter" if "fused" in self.settings.kernels.per_op().values() else "cpu"
