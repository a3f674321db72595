"""Classification: rows of whole labelled documents, scored by accuracy and F1.

A document's target is its class, at its last token; every other target is ignored. End-of-text
tokens pad the row. A document longer than a row is cut to its start.
"""

from __future__ import annotations

import bisect
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ... import models
from ..base.errors import UserError
from ..base.formats import Record
from ..base.terminal import say, warn
from ..config.mixtures import with_label_column
from ..config.settings import DataSettings, Settings
from ..data.corpus import Corpus
from ..data.mixture import Data, corpora_of
from ..data.token_files import Split
from ..reporting.scores import write_confusion
from .task import IGNORED, Task

if TYPE_CHECKING:
    from torch import Tensor

    from ...kernels import Ops
    from .objective import Objective

NAMED = 20  # labels in a warning


class Classify(Task):
    outputs = ("labels", "embeddings")

    @staticmethod
    def columns(data: DataSettings) -> DataSettings:
        return with_label_column(data, "label")

    @classmethod
    def of(cls, data: Data) -> Classify:
        labels = sorted({name for corpus in corpora_of(data) for name in corpus.train.label_names})
        if len(labels) == 1:
            raise UserError(
                f"{data.name} has only the label {labels[0]!r} to train on: check "
                "data.label_column, or put text files in a folder for each label"
            )
        return cls(labels)

    def batches(self, corpus: Corpus, seq_len: int, batch_size: int, seed: int) -> LabelledBatches:
        return LabelledBatches(corpus, self.labels, seq_len, batch_size, seed)

    def held_out(self, corpus: Corpus, seq_len: int, max_tokens: int | None) -> LabelledRows:
        return LabelledRows(corpus, self.labels, seq_len, max_tokens)

    def note_omissions(
        self, validation: list[LabelledRows], batches: list[LabelledBatches]
    ) -> None:
        if cut := sum(each.cut for each in (*validation, *batches)):
            seq_len = validation[0].seq_len
            say(f"Cut to their first {seq_len:,} tokens (train.seq_len): {cut:,} texts")
        if unseen := sorted({label for rows in validation for label in rows.unseen}):
            more = f" and {len(unseen) - NAMED} more" * (len(unseen) > NAMED)
            names = ", ".join(map(repr, unseen[:NAMED]))
            warn(f"validation labels unseen in training, which count as errors: {names}{more}")

    def model(self, config: models.ModelConfig, vocab_size: int, ops: Ops) -> models.Classifier:
        return models.Classifier(config, vocab_size, len(self.labels), ops=ops)

    def freeze(self, model: models.Classifier, settings: Settings) -> None:
        model.requires_grad_(not settings.finetune.head_only).head.requires_grad_()

    def count(self, objective: Objective, batch: Tensor) -> dict[Any, Any]:
        """A label that the model lacks is always missed, and has no loss."""
        model, (tokens, targets) = cast(models.Classifier, objective.model), batch.unbind(1)
        lasts = targets != IGNORED
        with objective.autocast():
            means = model.document_means(tokens, lasts, tokens == objective.end_of_text)
        logits, wanted = model.head(means[lasts].float()), targets[lasts]
        known = wanted < logits.shape[1]
        nats = -logits[known].log_softmax(1).gather(1, wanted[known, None]).sum()
        pairs = Counter(zip(wanted.tolist(), logits.argmax(1).tolist(), strict=True))
        return {"nats": float(nats), "known": int(known.sum())} | pairs

    def scores(self, counts: Counter[Any], rows: LabelledRows) -> Record:
        import torch
        from torchmetrics.functional.classification import multiclass_f1_score

        nats, known, names = counts.pop("nats"), counts.pop("known"), rows.labels
        true, predicted = torch.tensor(list(counts.elements())).T
        return {
            "val_loss": nats / known if known else None,
            "val_accuracy": int((true == predicted).sum()) / len(true),
            "val_macro_f1": float(multiclass_f1_score(predicted, true, len(names), "macro")),
            "confusion": [[names[a], names[b], count] for (a, b), count in sorted(counts.items())],
        }

    def report(self, results: Record, folder: Path) -> None:
        write_confusion(folder / "confusion.png", results["confusion"])


class _Packer:
    def __init__(self, corpus: Corpus, split: Split, labels: Sequence[str], seq_len: int) -> None:
        self.split, self.seq_len, self.end_of_text = split, seq_len, corpus.tokenizer.end_of_text
        number = {label: index for index, label in enumerate(labels)}
        self.classes = np.array([number[name] for name in split.label_names])[split.labels]
        lengths = np.diff(split.offsets, append=len(split.tokens))
        self.lengths, self.cut = np.minimum(lengths, seq_len), int((lengths > seq_len).sum())

    def pack(self, order: np.ndarray) -> list[np.ndarray]:
        """The documents of each row: as many of `order` as fit, then on to the next row."""
        filled, cuts = np.concatenate([[0], self.lengths[order].cumsum()]), [0]
        while cuts[-1] < len(order):
            cuts.append(int(filled.searchsorted(filled[cuts[-1]] + self.seq_len, "right")) - 1)
        return np.split(order, cuts[1:-1])

    def row(self, documents: np.ndarray) -> np.ndarray:
        row, end = np.repeat([[self.end_of_text], [IGNORED]], self.seq_len, axis=1), 0
        for document in documents:
            start, offset = end, self.split.offsets[document]
            end += int(self.lengths[document])
            row[0, start:end] = self.split.tokens[offset : offset + end - start]
            row[1, end - 1] = self.classes[document]
        return row


class LabelledBatches(_Packer):
    """Each epoch visits every document once. A step's batch depends on the seed and the step."""

    def __init__(
        self, corpus: Corpus, labels: Sequence[str], seq_len: int, batch_size: int, seed: int
    ) -> None:
        super().__init__(corpus, corpus.train, labels, seq_len)
        self.batch_size, self.seed = batch_size, seed
        self._rows = functools.lru_cache(maxsize=2)(self._shuffle)
        self._firsts = [0]  # the number of each epoch's first row, as far as known

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        return self.pack(np.random.default_rng([self.seed, epoch]).permutation(len(self.lengths)))

    def _locate(self, number: int) -> tuple[int, int]:
        """The epoch of row `number`, and its place there."""
        while self._firsts[-1] <= number:
            self._firsts.append(self._firsts[-1] + len(self._rows(len(self._firsts) - 1)))
        epoch = bisect.bisect(self._firsts, number) - 1
        return epoch, number - self._firsts[epoch]

    def __getitem__(self, step: int) -> np.ndarray:
        places = map(self._locate, range(step * self.batch_size, (step + 1) * self.batch_size))
        return np.stack([self.row(self._rows(epoch)[place]) for epoch, place in places])

    def epochs(self, steps: int) -> float:
        epoch, place = self._locate(steps * self.batch_size)
        return epoch + place / (self._firsts[epoch + 1] - self._firsts[epoch])


class LabelledRows(_Packer):
    """Validation documents, each once. Labels that training lacks get the classes after its own."""

    def __init__(
        self, corpus: Corpus, labels: Sequence[str], seq_len: int, max_tokens: int | None
    ) -> None:
        self.unseen = sorted(set(corpus.valid.label_names) - set(labels))
        self.labels = [*labels, *self.unseen]
        super().__init__(corpus, corpus.valid, self.labels, seq_len)
        # Shuffled, so that a cap on a file sorted by label does not keep the first labels alone.
        rows = self.pack(np.random.default_rng(0).permutation(len(self.lengths)))
        self.rows = rows if max_tokens is None else rows[: max(max_tokens // seq_len, 1)]
        self.size = sum(map(len, self.rows))

    def batches(self, size: int, rank: int = 0, world_size: int = 1) -> Iterator[np.ndarray]:
        for start in range(rank * size, len(self.rows), world_size * size):
            yield np.stack([self.row(documents) for documents in self.rows[start : start + size]])
