"""Rows of whole documents, padded with end-of-text tokens. A longer document is cut to fit."""

import bisect
import functools
from collections.abc import Callable, Iterator

import numpy as np

from ..data.tokens.token_files import Split
from .task import IGNORED

# From a document's number and its tokens to what a row holds of it: `[planes, at most seq_len]`.
Example = Callable[[int, np.ndarray], np.ndarray]


class Documents:
    def __init__(self, split: Split, seq_len: int, example: Example) -> None:
        self.split, self.seq_len, self.example = split, seq_len, example
        self.whole_lengths = np.diff(split.offsets, append=len(split.tokens))
        self.lengths = np.minimum(self.whole_lengths, seq_len)
        self.cut = int((self.whole_lengths > seq_len).sum())

    def tokens(self, number: int) -> np.ndarray:
        start = self.split.offsets[number]
        return np.array(self.split.tokens[start : start + self.whole_lengths[number]], np.int64)

    def pack(self, order: np.ndarray) -> list[np.ndarray]:
        """The documents of each row: as many of `order` as fit, then on to the next row."""
        filled, cuts = np.concatenate([[0], self.lengths[order].cumsum()]), [0]
        while cuts[-1] < len(order):
            cuts.append(int(filled.searchsorted(filled[cuts[-1]] + self.seq_len, "right")) - 1)
        return np.split(order, cuts[1:-1])

    def row(self, numbers: np.ndarray) -> np.ndarray:
        filled = np.concatenate([self.example(n, self.tokens(n)) for n in numbers], axis=1)
        row = np.full((len(filled), self.seq_len), IGNORED)
        row[0] = filled[0, 0]  # the end-of-text token that starts every document
        row[:, : filled.shape[1]] = filled
        return row


class PackedBatches:
    """Each epoch visits every document once. A step's batch depends on the seed and the step."""

    def __init__(self, documents: Documents, batch_size: int, seed: int) -> None:
        self.documents, self.batch_size, self.seed = documents, batch_size, seed
        self._rows = functools.lru_cache(maxsize=2)(self._shuffle)
        self._firsts = [0]  # the number of each epoch's first row, as far as known

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        random = np.random.default_rng([self.seed, epoch])
        return self.documents.pack(random.permutation(len(self.documents.lengths)))

    def _locate(self, number: int) -> tuple[int, int]:
        """The epoch of row `number`, and its place there."""
        while self._firsts[-1] <= number:
            self._firsts.append(self._firsts[-1] + len(self._rows(len(self._firsts) - 1)))
        epoch = bisect.bisect(self._firsts, number) - 1
        return epoch, number - self._firsts[epoch]

    def __getitem__(self, step: int) -> np.ndarray:
        places = map(self._locate, range(step * self.batch_size, (step + 1) * self.batch_size))
        return np.stack([self.documents.row(self._rows(epoch)[place]) for epoch, place in places])

    def epochs(self, steps: int) -> float:
        epoch, place = self._locate(steps * self.batch_size)
        return epoch + place / (self._firsts[epoch + 1] - self._firsts[epoch])


class PackedRows:
    """Validation documents, each once."""

    def __init__(self, documents: Documents, max_tokens: int | None) -> None:
        self.documents = documents
        # Shuffled, so that a cap on a file sorted by label does not keep the first labels alone.
        rows = documents.pack(np.random.default_rng(0).permutation(len(documents.lengths)))
        self.rows = rows if max_tokens is None else rows[: max(max_tokens // documents.seq_len, 1)]
        self.size = sum(map(len, self.rows))

    def batches(self, size: int, rank: int = 0, world_size: int = 1) -> Iterator[np.ndarray]:
        for start in range(rank * size, len(self.rows), world_size * size):
            yield np.stack([self.documents.row(each) for each in self.rows[start : start + size]])
