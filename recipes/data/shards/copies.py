"""Finds the documents of a stream of ids that are held out too, and reads around them."""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from ...base.terminal import counter
from ..corpus import Tokens
from .index import BASE, BLOCK, MAX_THREADS, MODULUS

LONGEST = 2**17  # tokens in a document that is compared; each block is read so far past its end

Found = TypeVar("Found")


@functools.cache
def _powers(base: int) -> np.ndarray:
    return np.full(BLOCK + LONGEST + 2, base, np.uint64).cumprod()


def _documents(tokens: Tokens, start: int, end_of_text: int) -> tuple[np.ndarray, np.ndarray]:
    """The span and the key of each document that starts in the block at `start`.

    A span begins at the end-of-text token before the document. A key is a checksum of its ids.
    """
    stop = min(start + BLOCK + LONGEST, len(tokens))
    ids = np.asarray(tokens[start:stop], np.int64)
    # The two ends of the stream are boundaries too.
    before = [-1] if start == 0 else []
    after = [len(ids)] if stop == len(tokens) else []
    bounds = np.concatenate([before, np.flatnonzero(ids == end_of_text), after]).astype(np.int64)
    spans = np.stack([bounds[:-1], bounds[1:]], axis=1)
    lengths = spans[:, 1] - spans[:, 0] - 1
    spans = spans[(spans[:, 0] < BLOCK) & (lengths > 0) & (lengths < LONGEST)]

    terms = np.zeros(len(ids) + 1, np.uint64)  # one more, for a span that ends with the ids
    np.multiply(ids.view(np.uint64), _powers(BASE)[: len(ids)], out=terms[:-1])
    firsts, stops = spans[:, 0] + 1, spans[:, 1]
    sums = np.add.reduceat(terms, np.stack([firsts, stops], axis=1).ravel())[::2]
    keys = sums * _powers(pow(BASE, -1, MODULUS))[firsts] + (stops - firsts).astype(np.uint64)
    return np.maximum(spans + start, 0), keys


def _scan(
    tokens: Tokens, end_of_text: int, pick: Callable[[np.ndarray, np.ndarray], Found]
) -> Iterator[Found]:
    """What `pick` makes of each block's spans and keys."""

    def of_block(start: int) -> Found:
        return pick(*_documents(tokens, start, end_of_text))

    with (
        counter("Comparing documents", "tokens") as advance,
        ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as threads,
    ):
        starts = range(0, len(tokens), BLOCK)
        for start, found in zip(starts, threads.map(of_block, starts), strict=True):
            advance(min(BLOCK, len(tokens) - start))
            yield found


def spans_of(tokens: Tokens, end_of_text: int) -> Iterator[list[int]]:
    for start in range(0, len(tokens), BLOCK):
        yield from _documents(tokens, start, end_of_text)[0].tolist()


def find_copies(tokens: Tokens, held_out: list[Tokens], end_of_text: int) -> np.ndarray:
    """`[documents, 2]`: the spans in `tokens` of the documents that one of `held_out` has too."""
    found = [keys for each in held_out for keys in _scan(each, end_of_text, lambda _, keys: keys)]
    known = np.unique(np.concatenate(found))
    if not known.size:
        return np.empty((0, 2), np.int64)

    def copies(spans: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return spans[known.take(known.searchsorted(keys), mode="clip") == keys]

    return np.concatenate(list(_scan(tokens, end_of_text, copies)))


class Without:
    """`tokens` without some `spans`, sliced like an array."""

    def __init__(self, tokens: Tokens, spans: np.ndarray) -> None:
        self.tokens = tokens
        self.removed = np.concatenate([[0], (spans[:, 1] - spans[:, 0]).cumsum()])  # before a run
        self.stops = np.append(spans[:, 0], len(tokens)) - self.removed  # of each run that is kept

    def __len__(self) -> int:
        return int(self.stops[-1])

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        parts = [np.empty(0, np.int64)]
        while start < stop:
            run = self.stops.searchsorted(start, "right")
            end, shift = min(stop, int(self.stops[run])), int(self.removed[run])
            parts.append(self.tokens[start + shift : end + shift])
            start = end
        return np.concatenate(parts)
