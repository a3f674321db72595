"""Shards end to end, as one sequence of tokens that is sliced like an array."""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np

from .index import IndexedShard, Tally


class TokenStream:
    """The tokens of `shards` from `start` up to `stop`, or to their end."""

    def __init__(self, shards: list[IndexedShard], start: int = 0, stop: int | None = None) -> None:
        self.shards = shards
        self.firsts = [0, *itertools.accumulate(map(len, shards))]
        self.places = range(self.firsts[-1])[start:stop]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, part: slice) -> np.ndarray:
        parts = [shard.read(start, stop) for shard, start, stop in self._spans(self.places[part])]
        if len(parts) == 1:  # a copy would double the time to read a block
            return parts[0]
        return np.concatenate(parts) if parts else np.empty(0, np.int64)

    def cut(self, at: int) -> tuple["TokenStream", "TokenStream"]:
        middle = self.places.start + at
        before = TokenStream(self.shards, self.places.start, middle)
        return before, TokenStream(self.shards, middle, self.places.stop)

    def tally(self) -> Tally:
        total = Tally()
        for shard, start, stop in self.spans():
            total = total.then(shard.tally(stop).without(shard.tally(start)))
        return total

    def spans(self) -> Iterator[tuple[IndexedShard, int, int]]:
        return self._spans(self.places)

    def _spans(self, places: range) -> Iterator[tuple[IndexedShard, int, int]]:
        """Each shard that holds some of `places`, and where they lie in it."""
        start = places.start
        while start < places.stop:
            number = bisect.bisect(self.firsts, start) - 1
            first = self.firsts[number]
            stop = min(places.stop, self.firsts[number + 1])
            yield self.shards[number], start - first, stop - first
            start = stop
