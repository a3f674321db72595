"""Sequences packed with whole documents, and padded. A longer document is truncated."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ..data.corpus import Split
from .task import IGNORED

# From a document's number and its tokens to its part of a sequence: `[planes, at most seq_len]`.
Example = Callable[[int, np.ndarray], np.ndarray]


class Documents:
    """Without `has_start`, a document does not get a token in place of its stored separator."""

    def __init__(
        self, split: Split, seq_len: int, example: Example, has_start: bool = True
    ) -> None:
        self.split, self.seq_len, self.example = split, seq_len, example
        self.stored_lengths = np.diff(split.offsets, append=len(split.tokens))
        self.whole_lengths = self.stored_lengths
        if not has_start:
            self.whole_lengths = np.maximum(self.stored_lengths - 1, 1)
        self.lengths = np.minimum(self.whole_lengths, seq_len)
        self.cut = int((self.whole_lengths > seq_len).sum())
        self.is_packed = np.ones(len(self.lengths), bool)

    def tokens(self, number: int) -> np.ndarray:
        """As they are stored, with the separator before them."""
        return np.array(self.split.tokens[self.span(number)], np.int64)

    def span(self, number: int) -> slice:
        start = self.split.offsets[number]
        return slice(start, start + self.stored_lengths[number])

    def pack(self, order: np.ndarray) -> list[np.ndarray]:
        """The documents of each sequence: as many of `order` as fit, then on to the next."""
        order = order[self.is_packed[order]]
        filled = np.concatenate([[0], self.lengths[order].cumsum()])
        cuts = [0]
        while cuts[-1] < len(order):
            cuts.append(int(filled.searchsorted(filled[cuts[-1]] + self.seq_len, "right")) - 1)
        return [order[start:end] for start, end in itertools.pairwise(cuts)]

    def sequence(self, numbers: np.ndarray) -> np.ndarray:
        filled = np.concatenate([self.example(n, self.tokens(n)) for n in numbers], axis=1)
        padded = np.full((len(filled), self.seq_len), IGNORED)
        padded[0] = filled[0, 0]  # which starts a document
        padded[:, : filled.shape[1]] = filled
        return padded


class PackedBatches:
    """Each epoch visits every document once. A step's batch depends on the seed and the step."""

    def __init__(self, documents: Documents, batch_size: int, seed: int) -> None:
        self.documents, self.batch_size, self.seed = documents, batch_size, seed
        self._packed = functools.lru_cache(maxsize=2)(self._shuffle)
        self._firsts = [0]  # the number of each epoch's first sequence, as far as known

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        random = np.random.default_rng([self.seed, epoch])
        return self.documents.pack(random.permutation(len(self.documents.lengths)))

    def _locate(self, number: int) -> tuple[int, int]:
        """The epoch of sequence `number`, and its place there."""
        while self._firsts[-1] <= number:
            self._firsts.append(self._firsts[-1] + len(self._packed(len(self._firsts) - 1)))
        epoch = bisect.bisect(self._firsts, number) - 1
        return epoch, number - self._firsts[epoch]

    def __getitem__(self, step: int) -> np.ndarray:
        places = map(self._locate, range(step * self.batch_size, (step + 1) * self.batch_size))
        return np.stack([self.documents.sequence(self._packed(epoch)[at]) for epoch, at in places])

    def epochs(self, steps: int) -> float:
        epoch, place = self._locate(steps * self.batch_size)
        return epoch + place / (self._firsts[epoch + 1] - self._firsts[epoch])


class PackedRows:
    """Validation documents, each once."""

    def __init__(self, documents: Documents, max_tokens: int | None) -> None:
        self.documents = documents
        # Shuffled, so that a cap on a file sorted by label does not keep the first labels alone.
        self.packed = documents.pack(np.random.default_rng(0).permutation(len(documents.lengths)))
        if max_tokens is not None:
            self.packed = self.packed[: max(max_tokens // documents.seq_len, 1)]
        self.size = sum(map(len, self.packed))

    def batches(self, size: int, rank: int = 0, world_size: int = 1) -> Iterator[np.ndarray]:
        for start in range(rank * size, len(self.packed), world_size * size):
            yield np.stack([self.documents.sequence(n) for n in self.packed[start : start + size]])
