"""A source's documents, and each as bounded pieces that are marked for training or validation."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from unicodedata import normalize

from ...base.errors import UserError
from ..tokens.open_template import Conversation
from .cells import Document
from .encodings import unix_line_ends
from .sources import Source

SPLITS = ("train", "valid")
PIECE = 2**16  # characters
# Byte-level tokenizers start a new word at a space between two words, so a cut there is invisible.
WORD_GAP = re.compile(r"(?<=\S) (?=\S)")


class Piece(NamedTuple):
    text: str
    first: bool  # whether it opens a document
    split: str  # "train" or "valid"
    label: str | None = None
    marker: str = ""  # a special token that goes before the text
    conversation: Conversation | None = None  # for an open model; the text then only identifies it


def cut(blocks: Iterable[str]) -> Iterator[str]:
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


def documents_of(source: Source, notes: Counter[str]) -> Iterator[Document]:
    """Without those that are blank or lack their label."""
    found = False
    for blocks, label, parts, conversation in source.read(notes):
        opening = list(itertools.islice(cut(blocks), 2))
        is_short = len(opening) == 1
        if is_short and not "".join([*opening, *(text for _, text in parts)]).strip():
            notes["empty documents"] += 1
        elif label is not None and not label.strip():
            notes["documents without a label"] += 1
        else:
            found = True
            label = label and normalize("NFC", label.strip())
            yield Document(opening if is_short else blocks, label, parts, conversation)
    if not found:
        labelled = " with a label" if notes["documents without a label"] else ""
        raise UserError(f"{source.name} holds no text{labelled}")


def pieces_of(document: Document, split: str) -> Iterator[Piece]:
    if conversation := document.conversation:
        yield Piece(conversation.to_json(), True, split, conversation=conversation)
        return
    for index, text in enumerate(cut(document.blocks)):
        yield Piece(text, index == 0, split, document.label)
    for marker, part in document.parts:
        for index, text in enumerate(cut([part])):
            yield Piece(text, False, split, document.label, marker if index == 0 else "")


def divided(document: Document, train_stop: float, valid_start: float) -> Iterator[Piece]:
    """The characters before one place train, and those from the other on validate.

    Only a plain text is cut inside. For any other, each place is 0 or infinite.
    """
    if train_stop == math.inf or valid_start == 0:
        yield from pieces_of(document, "train" if train_stop else "valid")
        return
    done = 0
    for text in cut(document.blocks):
        if done < train_stop:
            yield Piece(text[: int(train_stop) - done], done == 0, "train")
        if done + len(text) > valid_start:
            yield Piece(text[max(int(valid_start) - done, 0) :], done <= valid_start, "valid")
        done += len(text)
