"""A task's sequences from one corpus, or from each source of a mixture by its share."""

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ..base.formats import Record
from ..base.terminal import warn
from ..config.mixtures import about_source
from ..data.mixture import Data, Mixture
from ..reporting.tables import Table, show
from .task import Batches, Rows, Task

MANY_EPOCHS = 4  # past about this many, repeated text teaches much less than new text


def sequences_by_source(shares: dict[str, Fraction], sequences: int) -> dict[str, int]:
    """Each source takes its part of what those before it left, so no count ever falls."""
    counts = {}
    left, share_left = sequences, Fraction(1)
    for name, share in shares.items():
        counts[name] = math.floor(left * share / share_left + Fraction(1, 2)) if share else 0
        left -= counts[name]
        share_left -= share
    return counts


class MixedBatches:
    """Sources take turns in a fixed order, so each has its share of the sequences at every step."""

    def __init__(
        self, task: Task, mixture: Mixture, seq_len: int, batch_size: int, seed: int
    ) -> None:
        self.mixture, self.batch_size = mixture, batch_size
        self.shares = {name: share for name, share in mixture.shares.items() if share}
        self.sources: dict[str, Batches] = {}  # with one sequence a batch, and each its own order
        for number, name in enumerate(self.shares):
            with about_source(name):
                own_seed = seed + (number << 64)
                self.sources[name] = task.batches(mixture.corpora[name], seq_len, 1, own_seed)

    def sequences_read(self, steps: int) -> dict[str, int]:
        return sequences_by_source(self.shares, steps * self.batch_size)

    def __getitem__(self, step: int) -> np.ndarray:
        before, after = self.sequences_read(step), self.sequences_read(step + 1)
        batch = []
        for name, source in self.sources.items():
            batch += [source[number] for number in range(before[name], after[name])]
        return np.concatenate(batch)

    def epochs_by_source(self, steps: int) -> dict[str, float]:
        read = self.sequences_read(steps)
        return {name: source.epochs(read[name]) for name, source in self.sources.items()}

    def epochs(self, steps: int) -> float:
        """The tokens read, over those that the sources hold."""
        sizes = {name: len(self.mixture.corpora[name].train.tokens) for name in self.sources}
        read = sum(sizes[name] * epochs for name, epochs in self.epochs_by_source(steps).items())
        return read / sum(sizes.values())

    def announce(self, steps: int) -> None:
        epochs = self.epochs_by_source(steps)
        rows = [
            (name, f"{float(share):.1%}", f"{epochs.get(name, 0):,.2f}")
            for name, share in self.mixture.shares.items()
        ]
        show(Table(f"The mixture over {steps:,} steps", ("Source", "Share", "Epochs"), rows))
        for name, count in epochs.items():
            key = f"data.sources.{name}.weight"
            if count > MANY_EPOCHS:
                warn(f"{name} will repeat {count:,.1f} times: add data to it, or lower {key}")
            elif not count:
                warn(f"{name} gets no sequence in so short a run: raise {key}")


@dataclass(frozen=True)
class MixedRows:
    """Each source's own validation sequences."""

    sources: dict[str, Rows]
    shares: dict[str, Fraction]

    @property
    def size(self) -> int:
        return sum(rows.size for rows in self.sources.values())

    def combine(self, scores: dict[str, Record]) -> Record:
        """A figure is the sources' mean by their shares. The counts of a table add up."""
        combined: Record = {}
        for key, example in next(iter(scores.values())).items():
            values = {name: own[key] for name, own in scores.items() if own[key] is not None}
            if isinstance(example, list):
                combined[key] = _summed([row for table in values.values() for row in table])
            else:
                total = sum(self.shares[name] for name in values)
                weighed = sum(value * self.shares[name] for name, value in values.items())
                combined[key] = weighed / total if total else None
        return combined | {"val_loss_by_source": {n: own["val_loss"] for n, own in scores.items()}}


def _summed(rows: list[list]) -> list[list]:
    counts: Counter[tuple] = Counter()
    for *names, count in rows:
        counts[tuple(names)] += count
    return [[*names, count] for names, count in sorted(counts.items())]


def batches_of(task: Task, data: Data, seq_len: int, batch_size: int, seed: int) -> Batches:
    if isinstance(data, Mixture):
        return MixedBatches(task, data, seq_len, batch_size, seed)
    return task.batches(data, seq_len, batch_size, seed)


def held_out_of(task: Task, data: Data, seq_len: int, max_tokens: int | None) -> Rows | MixedRows:
    if isinstance(data, Mixture):
        rows = {name: task.held_out(c, seq_len, max_tokens) for name, c in data.corpora.items()}
        return MixedRows(rows, data.shares)
    return task.held_out(data, seq_len, max_tokens)


def by_source(rows: object) -> list:
    """The batches or the validation sequences of each source."""
    return list(rows.sources.values()) if isinstance(rows, MixedBatches | MixedRows) else [rows]
