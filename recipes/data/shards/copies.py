"""Finds the documents of a stream of ids that are held out too, and reads around them."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ...base.terminal import counter
from ..corpus import Tokens
from .index import BASE, BLOCK, MAX_THREADS

LONGEST = 2**17  # tokens in a document that is compared; each block is read so far past its end
PROBES = 8  # ids of a document that its sketch is made of


class Block(NamedTuple):
    """The documents that start in one block of a stream."""

    ids: np.ndarray
    spans: np.ndarray  # `[documents, 2]`, in `ids`: the boundaries before and after each

    @classmethod
    def at(cls, tokens: Tokens, start: int, end_of_text: int) -> "Block":
        stop = min(start + BLOCK + LONGEST, len(tokens))
        ids = np.asarray(tokens[start:stop], np.int64)
        # The two ends of the stream are boundaries too.
        before = [-1] if start == 0 else []
        after = [len(ids)] if stop == len(tokens) else []
        bounds = np.concatenate([before, np.flatnonzero(ids == end_of_text), after]).astype(int)
        spans = np.stack([bounds[:-1], bounds[1:]], axis=1)
        lengths = spans[:, 1] - spans[:, 0] - 1
        return cls(ids, spans[(spans[:, 0] < BLOCK) & (lengths > 0) & (lengths < LONGEST)])

    def sketches(self) -> np.ndarray:
        """A checksum of each document's length and a few of its ids, which rules most out."""
        firsts = self.spans[:, 0] + 1
        lengths = self.spans[:, 1] - firsts
        sketches = lengths.astype(np.uint64)
        for probe in range(PROBES):
            probed = self.ids[firsts + lengths * probe // PROBES].astype(np.uint64)
            sketches = sketches * np.uint64(BASE) + probed
        return sketches

    def documents(self, spans: np.ndarray) -> Iterator[np.ndarray]:
        return (self.ids[before + 1 : after] for before, after in spans.tolist())


def blocks_of(tokens: Tokens, end_of_text: int) -> Iterator[Block]:
    return (Block.at(tokens, start, end_of_text) for start in range(0, len(tokens), BLOCK))


def _hash(ids: np.ndarray) -> bytes:
    return hashlib.blake2b(ids.tobytes(), digest_size=8).digest()


def find_copies(tokens: Tokens, held_out: list[Tokens], end_of_text: int) -> np.ndarray:
    """`[documents, 2]`: the spans in `tokens` of the documents that one of `held_out` has too.

    A span begins at the end-of-text token before its document.
    """
    hashes, sketches = set[bytes](), []
    for each in held_out:
        for block in blocks_of(each, end_of_text):
            hashes.update(map(_hash, block.documents(block.spans)))
            sketches.append(block.sketches())
    if not hashes:
        return np.empty((0, 2), np.int64)
    known = np.unique(np.concatenate(sketches))

    def copies_at(start: int) -> np.ndarray:
        block = Block.at(tokens, start, end_of_text)
        own = block.sketches()
        likely = block.spans[known.take(known.searchsorted(own), mode="clip") == own]
        is_copy = np.array([_hash(ids) in hashes for ids in block.documents(likely)], bool)
        return np.maximum(likely[is_copy] + start, 0)

    found = []
    starts = range(0, len(tokens), BLOCK)
    with (
        counter("Comparing documents", "tokens") as advance,
        ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as threads,
    ):
        for start, spans in zip(starts, threads.map(copies_at, starts), strict=True):
            found.append(spans)
            advance(min(BLOCK, len(tokens) - start))
    return np.concatenate(found)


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
