"""Chooses the held-out documents by a hash of their text, so that copies fall on one side."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from ...base.errors import UserError
from ...base.formats import VERSIONS
from ...base.terminal import counter
from ..cache import remembered_array
from ..reading.cells import Document
from ..reading.pieces import cut

MANY_DOCUMENTS = 100  # with fewer, whole documents are too coarse a unit to hold out
SAMPLE = 2000  # different documents; a corpus with fewer gets its exact share held out
COPIES = "training documents that are also held out"


class Tail(NamedTuple):
    """The held-out end of a document."""

    start: int = 0  # in characters
    size: int = 0  # of the document

    def start_in(self, size: int) -> int:
        """In a copy, which may have more or less white space before that place."""
        return max(self.start - abs(size - self.size), 0)


WHOLE = Tail()
HeldOut = dict[int, Tail]  # by the document's key


class Choice(NamedTuple):
    """Held out are the `listed` documents, and all whose key is less than `below`."""

    listed: HeldOut
    below: int = 0


def all_held_out(name: str) -> UserError:
    return UserError(
        f"every document of {name} is held out for validation too, so none is left to train on: "
        "name other text as data.valid, or none. To score the training text itself, as a check "
        "that a model can fit it, set data.split=position"
    )


def key_and_size(document: Document) -> tuple[int, int]:
    """The key is 64 bits of a hash of the texts, without white space, labels and markers."""
    hashed, size = hashlib.sha256(), 0
    for text in cut(document.blocks):
        hashed.update(_letters(text))
        size += len(text)
    for _, text in document.parts:
        if text:  # or it is a marker alone
            hashed.update(b"\0" + _letters(text))
    return int.from_bytes(hashed.digest()[:8]), size


def _letters(text: str) -> bytes:
    return normalize("NFC", text).encode().translate(None, b" \t\n\r\f\v")


def keys_of(
    documents: Callable[[], Iterable[Document]],
    identity: Any,
    cache_dir: Path,
    characters: float | None = None,
) -> np.ndarray:
    """Those of all documents or, past the sample, of those that start within `characters`."""

    def keys() -> Iterable[int]:
        read = 0
        with counter("Comparing documents", "characters") as advance:
            for number, document in enumerate(documents()):
                if characters is not None and read >= characters and number >= SAMPLE:
                    return
                key, size = key_and_size(document)
                yield key
                read += size
                advance(size)

    name = ["keys", VERSIONS["corpus"], identity, characters]
    return remembered_array(cache_dir, name, lambda: np.fromiter(keys(), np.uint64))


def choose(documents: Iterable[Document], fraction: float, has_classes: bool, name: str) -> Choice:
    """Reads until it has seen `SAMPLE` different documents."""
    sizes: dict[int, int] = {}
    labels: dict[int, set[str]] = {}
    is_plain = True
    for document in documents:
        key, size = key_and_size(document)
        sizes.setdefault(key, size)
        labels.setdefault(key, set()).add(document.label or "")
        is_plain = is_plain and document.label is None and not document.parts
        if len(sizes) == SAMPLE:
            below = int(fraction * 2**64)
            # One is listed, so that a short read, or a tiny fraction, has both splits too.
            return Choice({next((key for key in sizes if key < below), min(sizes)): WHOLE}, below)

    if is_plain and len(sizes) < MANY_DOCUMENTS:
        tails = zip(sizes, tails_of(list(sizes.values()), fraction), strict=True)
        return Choice({key: tail for key, tail in tails if tail})
    keys = _stratified(labels) if has_classes else sorted(sizes)[:-1]
    if not keys:
        raise UserError(
            f"{name} has too few different texts ({len(sizes):,}) to hold one out"
            f"{' and keep every class' if has_classes else ''}: add texts, or name separate "
            "validation data"
        )
    return Choice(dict.fromkeys(keys[: max(round(fraction * len(sizes)), 1)], WHOLE))


def tails_of(sizes: list[int], fraction: float) -> list[Tail | None]:
    """The part that each document has in the last `fraction` of their text."""
    tails = []
    left = int(sum(sizes) * (1 - fraction))
    for size in sizes:
        tails.append(Tail(max(left, 0), size) if left < size else None)
        left -= size
    return tails


def _stratified(labels: dict[int, set[str]]) -> list[int]:
    """The keys, such that each class has its share of any first few, and keeps one text."""
    left = Counter(label for own in labels.values() for label in own)
    seen: Counter[str] = Counter()
    places = {}
    for key in sorted(labels):
        label = min(labels[key])
        places[key] = (seen[label] + 0.5) / left[label]
        seen[label] += 1
    keys = []
    for key in sorted(places, key=places.__getitem__):
        if all(left[label] > 1 for label in labels[key]):
            left.subtract(labels[key])
            keys.append(key)
    return keys
