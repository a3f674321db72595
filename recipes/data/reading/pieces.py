"""Documents as a stream of bounded pieces, each marked for training or validation."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from ...base.errors import UserError
from ...base.terminal import counter
from ...config.settings import DataSettings
from .cells import Document
from .encodings import unix_line_ends
from .sources import Source, open_sources

SPLITS = ("train", "valid")
PIECE = 2**16  # characters
MANY_DOCUMENTS = 100  # with fewer, whole documents are too coarse a unit to hold out
GOLDEN_RATIO = (5**0.5 - 1) / 2
# Byte-level tokenizers start a new word at a space between two words, so a cut there is invisible.
WORD_GAP = re.compile(r"(?<=\S) (?=\S)")


class Piece(NamedTuple):
    text: str
    first: bool  # whether it opens a document
    split: str  # "train" or "valid"
    label: str | None = None
    marker: str = ""  # a special token that goes before the text


@dataclass(frozen=True)
class Text:
    data: DataSettings
    sources: dict[str, Source]  # by split; without `valid`, a part of `train` is held out

    @classmethod
    def open(cls, data: DataSettings, cache_dir: Path, only_valid: bool) -> "Text":
        sources = open_sources(data, cache_dir)
        if only_valid and "valid" in sources:
            del sources["train"]
        return cls(data, sources)

    @property
    def identity(self) -> list[Any]:
        """All that shapes the pieces."""
        data = self.data
        sources = {split: source.identity for split, source in self.sources.items()}
        held_out = None if "valid" in sources else data.valid_fraction
        columns = [data.text_column, data.pair_column, data.label_column, data.label_separator]
        return [sources, held_out, data.max_tokens, data.task, columns]

    def pieces(self, split: str, notes: Counter[str]) -> Iterator[Piece]:
        """Those of that split's source."""
        if "valid" in self.sources:
            return _whole(self.sources[split], split, notes)
        return _with_holdout(self.sources["train"], self.data.valid_fraction, notes)

    def bpe_sample(self, characters: int) -> Iterator[str]:
        left = min(characters, 4 * (self.data.max_tokens or characters))  # about four to a token
        with counter("Training the tokenizer", "characters") as advance:
            for piece in self.pieces("train", Counter()):
                if piece.split == "train":
                    yield piece.text
                    advance(len(piece.text))
                    left -= len(piece.text)
                    if left <= 0:
                        return


def _cut(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts that depend on the text alone, not on how it was read."""
    text, start = "", 0
    for block in blocks:
        text = text[start:] + unix_line_ends(block)
        start = 0
        while len(text) - start > 2 * PIECE:
            gap = WORD_GAP.search(text, start + PIECE, start + 2 * PIECE)
            end = gap.start() if gap else start + 2 * PIECE
            yield text[start:end]
            start = end
    yield text[start:]


def _documents(source: Source, notes: Counter[str]) -> Iterator[Document]:
    found = False
    for blocks, label, parts in source.read(notes):
        texts = _cut(blocks)
        opening = list(itertools.islice(texts, 2))
        is_blank = not "".join([*opening, *(text for _, text in parts)]).strip()
        if is_blank and len(opening) == 1:
            notes["empty documents"] += 1
        elif label is not None and not label.strip():
            notes["documents without a label"] += 1
        else:
            found = True
            label = label and normalize("NFC", label.strip())
            yield Document(itertools.chain(opening, texts), label, parts)
    if not found:
        labelled = " with a label" if notes["documents without a label"] else ""
        raise UserError(f"{source.name} holds no text{labelled}")


def _marked(document: Document, split: str) -> Iterator[Piece]:
    for index, text in enumerate(document.blocks):
        yield Piece(text, index == 0, split, document.label)
    for marker, part in document.parts:
        for index, text in enumerate(_cut([part])):
            yield Piece(text, False, split, document.label, marker if index == 0 else "")


def _whole(source: Source, split: str, notes: Counter[str]) -> Iterator[Piece]:
    for document in _documents(source, notes):
        yield from _marked(document, split)


def _with_holdout(source: Source, fraction: float, notes: Counter[str]) -> Iterator[Piece]:
    """Hold out evenly spread documents or, of a few plain texts, the end of the text."""
    first_documents = itertools.islice(_documents(source, Counter()), MANY_DOCUMENTS)
    sizes = [sum(map(len, d.blocks)) for d in first_documents if d.label is None and not d.parts]
    if not 0 < len(sizes) < MANY_DOCUMENTS:
        for index, document in enumerate(_documents(source, notes)):
            # This spread has no period that a file's own order could fall in step with. It starts
            # at the second document, so that a short read has both splits.
            held_out = index > 0 and (index - 1) * GOLDEN_RATIO % 1 < fraction
            yield from _marked(document, "valid" if held_out else "train")
        return

    left = int(sum(sizes) * (1 - fraction))
    for piece in _whole(source, "train", notes):
        text = piece.text
        if left > 0:
            yield Piece(text=text[:left], first=piece.first, split="train")
        if len(text) > left:
            yield Piece(text=text[max(left, 0) :], first=piece.first or left >= 0, split="valid")
        left -= len(text)
