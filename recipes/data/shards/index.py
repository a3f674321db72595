"""A shard's index: one pass checks its ids, and leaves in the cache what a run needs to know.

That is a running count of documents and a running checksum, every million tokens. Both add up over
any parts of any shards, so the same ids get the same fingerprint however they are cut into files.
"""

import functools
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...base.errors import UserError
from ...base.formats import VERSIONS, digest, read_json
from ..cache import open_or_build, stamp, write_text, writing
from ..tokens.tokenizer import Tokenizer
from .layout import FileArray, Shard

BLOCK = 2**20  # tokens
MAX_THREADS = 16  # more would only wait for the disk
BASE, MODULUS = 0x9E3779B97F4A7C15, 2**64  # a checksum is Σ id[i] · BASE^i
REMEDY = "give the tokenizer that made it, as tokenizer=gpt2 or tokenizer=pretrained does"


class Tally(NamedTuple):
    """Of a run of tokens."""

    tokens: int = 0
    boundaries: int = 0
    checksum: int = 0

    @classmethod
    def of(cls, ids: np.ndarray, end_of_text: int) -> "Tally":
        checksum = np.dot(ids.view(np.uint64), _powers()[: len(ids)])
        return cls(len(ids), int(np.count_nonzero(ids == end_of_text)), int(checksum))

    def then(self, later: "Tally") -> "Tally":
        checksum = (self.checksum + pow(BASE, self.tokens, MODULUS) * later.checksum) % MODULUS
        return Tally(self.tokens + later.tokens, self.boundaries + later.boundaries, checksum)

    def without(self, start: "Tally") -> "Tally":
        checksum = (self.checksum - start.checksum) * pow(BASE, -start.tokens, MODULUS) % MODULUS
        return Tally(self.tokens - start.tokens, self.boundaries - start.boundaries, checksum)


@functools.cache
def _powers() -> np.ndarray:
    powers = np.full(BLOCK, BASE, np.uint64)
    powers[0] = 1
    return powers.cumprod(out=powers)


@dataclass(frozen=True)
class IndexedShard:
    """A shard's tokens as the model reads them, with an end-of-text token between documents."""

    shard: Shard
    end_of_text: int
    boundary_id: int  # reads as `end_of_text`
    inserted: FileArray | None = None  # where boundaries go that only an `.idx` has
    tallies: list[Tally] = field(default_factory=list)  # of the tokens before each block
    largest_id: int = 0

    def __len__(self) -> int:
        return self.shard.ids.size + (self.inserted.size if self.inserted else 0)

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.inserted:
            places = self.inserted.mapped()
            first, last = places.searchsorted([start, stop]).tolist()
            stored = self.shard.ids.mapped(start - first, stop - last).astype(np.int64)
            before = places[first:last] - start - np.arange(last - first)
            ids = np.insert(stored, before, self.end_of_text)
        else:
            ids = self.shard.ids.mapped(start, stop).astype(np.int64)
        if self.boundary_id != self.end_of_text:
            ids[ids == self.boundary_id] = self.end_of_text
        return ids

    def tally(self, stop: int) -> Tally:
        """Of the first `stop` tokens."""
        if stop == len(self):
            return self.tallies[-1]
        known = self.tallies[stop // BLOCK]
        if known.tokens == stop:
            return known
        return known.then(Tally.of(self.read(known.tokens, stop), self.end_of_text))


def indexed(
    shard: Shard,
    tokenizer: Tokenizer,
    boundary_id: int,
    cache: Path,
    advance: Callable[[int], None],
) -> IndexedShard:
    """The shard with its index, which is made first if the cache lacks it."""
    bare = IndexedShard(shard, tokenizer.end_of_text, boundary_id)
    reading = [shard.ids.dtype.str, tokenizer.vocab_size, tokenizer.end_of_text, boundary_id, BLOCK]
    key = [VERSIONS["shard index"], *map(stamp, shard.files), reading]
    file = cache / f"{digest(key)[:24]}.json"
    return open_or_build(
        file.with_suffix(".lock"),
        lambda: _open(bare, file),
        lambda _: _build(bare, file, tokenizer.vocab_size, advance),
    )


def _with_insertions(bare: IndexedShard, file: Path, count: int) -> IndexedShard:
    places = FileArray(file.with_suffix(".boundaries"), np.dtype("<i8"), 0, count)
    if count and places.path.stat().st_size != places.end:
        raise ValueError(f"{places.path} is damaged")
    return replace(bare, inserted=places if count else None)


def _open(bare: IndexedShard, file: Path) -> IndexedShard:
    index = read_json(file, "shard index")
    shard = _with_insertions(bare, file, index["inserted"])
    tallies = [Tally(*each) for each in index["tallies"]]
    return replace(shard, tallies=tallies, largest_id=index["largest_id"])


def _build(bare: IndexedShard, file: Path, vocab_size: int, advance: Callable[[int], None]) -> None:
    stored = bare.shard.ids
    if vocab_size - 2 > np.iinfo(stored.dtype).max:  # the last id may be an end token of ours
        raise UserError(
            f"{stored.path} has {stored.dtype.name} ids, too narrow for a tokenizer of "
            f"{vocab_size:,} tokens: {REMEDY}"
        )
    inserted = _write_boundaries(bare.shard, file) if _lacks_boundaries(bare) else 0
    shard = _with_insertions(bare, file, inserted)

    def scan(start: int) -> tuple[Tally, int]:
        ids = shard.read(start, min(start + BLOCK, len(shard)))
        unsigned = ids.view(np.uint64)  # so that a negative id is too large as well
        largest = int(unsigned.max())
        if largest >= vocab_size:
            place = int(np.argmax(unsigned >= vocab_size))
            remedy = f"{REMEDY}, or set data.dtype" if bare.shard.layout == "raw" else REMEDY
            raise UserError(
                f"{stored.path} has the id {ids[place]} at token {start + place:,}, and the "
                f"tokenizer's go from 0 to {vocab_size - 1}: {remedy}"
            )
        return Tally.of(ids, shard.end_of_text), largest

    tallies, largest_id = [Tally()], 0
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as threads:
        for tally, largest in threads.map(scan, range(0, len(shard), BLOCK)):
            tallies.append(tallies[-1].then(tally))
            largest_id = max(largest_id, largest)
            advance(tally.tokens)
    index = {"inserted": inserted, "largest_id": largest_id, "tallies": tallies}
    write_text(file, json.dumps({"format_version": VERSIONS["shard index"], **index}))


def _lacks_boundaries(bare: IndexedShard) -> bool:
    """Whether an `.idx` separates documents that the ids do not, as without `--append-eod`."""
    if not bare.shard.megatron:
        return False
    ids = bare.shard.ids
    marks = [bare.end_of_text, bare.boundary_id]
    seams = 0
    for starts in bare.shard.document_starts():
        inner = starts[(starts > 0) & (starts < ids.size)]
        if not np.isin(ids.mapped()[[inner - 1, inner]], marks).any(axis=0).all():
            return True
        seams += len(inner)
    return not seams and not np.isin(np.r_[ids.mapped(0, BLOCK), ids.mapped()[-1]], marks).any()


def _write_boundaries(shard: Shard, file: Path) -> int:
    """One before each document. Returns their number."""
    count = 0
    with writing(file.with_suffix(".boundaries")) as stream:
        for starts in shard.document_starts():
            stream.write((starts + count + np.arange(len(starts))).astype("<i8").tobytes())
            count += len(starts)
    return count
