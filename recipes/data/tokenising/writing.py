"""Tokenises text into flat files, a batch at a time, and goes on where a killed process stopped."""

import contextlib
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...base import atomic
from ...base.errors import UserError
from ...base.formats import VERSIONS, Record, read_json
from ...base.terminal import counter, say
from ..reading.pieces import SPLITS, Piece
from ..splitting.content import COPIES, all_held_out
from ..splitting.text import Text
from ..tokens.open_template import Example, OpenTemplate
from ..tokens.open_tokenizer import OpenTokenizer
from ..tokens.tokenizer import Tokenizer

BATCH_CHARACTERS, BATCH_PIECES = 2**22, 2**13
PROGRESS = "progress.json"


class CannotResume(Exception):
    """What a stopped process left is damaged, or was made from other text."""


def file_types(tokenizer: Tokenizer) -> dict[str, str]:
    """A split's files, by suffix: its tokens, and the offset and label of each document."""
    tokens = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    types = {"tokens": tokens, "offsets": "<i8", "labels": "<i4"}
    return types | {"is_answer": "?"} if isinstance(tokenizer, OpenTokenizer) else types


class SplitWriter:
    """Given what `save` returned, it goes on from there, and must be shown the same pieces anew."""

    def __init__(self, stem: Path, tokenizer: Tokenizer, limit: int | None, saved: Record) -> None:
        self.tokenizer, self.limit, self.saved = tokenizer, limit, saved
        self.types = file_types(tokenizer)
        self.paths = {kind: stem.with_suffix(f".{kind}") for kind in self.types}
        self.unsaved = {kind: bytearray() for kind in self.types}
        self.tokens = saved.get("tokens", 0)
        self.documents = saved.get("documents", 0)
        self.text_bytes = saved.get("text_bytes", 0)
        self.pieces = 0
        self.text_digest = hashlib.sha256()
        self.label_ids: dict[str, int] = {}
        self.digests = {}
        for kind, path in self.paths.items():
            with path.open("a+b") as file:
                file.truncate(saved["sizes"][kind] if saved else 0)
                file.seek(0)
                self.digests[kind] = hashlib.file_digest(file, "sha256")
        if saved and self.save()["sha256"] != saved["sha256"]:
            raise CannotResume

    @property
    def is_full(self) -> bool:
        return self.tokens == self.limit

    @property
    def is_behind(self) -> bool:
        """Whether the files hold the tokens of pieces that are still to be shown."""
        return self.pieces < self.saved.get("pieces", 0)

    def note(self, piece: Piece) -> None:
        """All that a piece changes outside the files."""
        self.pieces += 1
        if piece.first:
            self.text_digest.update(f"\0{piece.label}\0".encode())
            if piece.label is not None:
                self.label_ids.setdefault(piece.label, len(self.label_ids))
        elif piece.marker:
            self.text_digest.update(f"\1{piece.marker}".encode())
        self.text_digest.update(piece.text.encode())
        has_caught_up = self.pieces == self.saved.get("pieces")
        if has_caught_up and self.text_digest.hexdigest() != self.saved["text_digest"]:
            raise CannotResume

    def add(self, piece: Piece, ids: np.ndarray) -> None:
        if self.is_full:
            return
        self.note(piece)
        if piece.first:
            if piece.label is not None:
                self._append("labels", self.label_ids[piece.label])
            self._append("offsets", self.tokens)
            self.documents += 1
            ids = np.concatenate([[self.tokenizer.end_of_text], ids])
        elif piece.marker:
            ids = np.concatenate([[self.tokenizer.id_of(piece.marker)], ids])
        if self.limit is not None and self.tokens + len(ids) > self.limit:
            ids = ids[: self.limit - self.tokens]
            self.text_bytes += self.tokenizer.count_bytes(ids)
        else:
            self.text_bytes += len(piece.text.encode())
        self._append("tokens", ids)
        self.tokens += len(ids)

    def add_conversation(self, piece: Piece, examples: list[Example]) -> None:
        if self.is_full:
            return
        self.note(piece)
        for ids, is_answer in examples:
            room = None if self.limit is None else self.limit - self.tokens
            if room == 0:
                return
            stored = [self.tokenizer.end_of_text, *ids][:room]
            self._append("offsets", self.tokens)
            self._append("tokens", stored)
            self._append("is_answer", [False, *is_answer][:room])
            self.documents += 1
            self.tokens += len(stored)

    def _append(self, kind: str, values: Any) -> None:
        self.unsaved[kind] += np.asarray(values, self.types[kind]).tobytes()

    def save(self) -> Record:
        """Puts what was added on the disk, and returns how far the files go."""
        for kind, content in self.unsaved.items():
            with self.paths[kind].open("ab") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            self.digests[kind].update(content)
            content.clear()
        return {
            "tokens": self.tokens,
            "documents": self.documents,
            "pieces": self.pieces,
            "text_bytes": self.text_bytes,
            "text_digest": self.text_digest.hexdigest(),
            "label_names": list(self.label_ids),
            "sizes": {kind: path.stat().st_size for kind, path in self.paths.items()},
            "sha256": [digest.hexdigest() for digest in self.digests.values()],
        }


Writers = dict[str, SplitWriter]  # by split


def tokenise(text: Text, tokenizer: Tokenizer, folder: Path, enough: int | None) -> Record:
    """Fills `folder`, and returns its metadata.

    It stops after the piece that brings `enough` training tokens, so a later call can go on.
    """
    saved: Record = {"train": {}, "valid": {}}
    with contextlib.suppress(UserError):  # absent or damaged
        saved = read_json(folder / PROGRESS, "corpus")
        say(f"Resuming after the {saved['train']['tokens']:,} training tokens in the cache")
    limit = text.data.max_tokens
    writers = {each: SplitWriter(folder / each, tokenizer, limit, saved[each]) for each in SPLITS}
    skipped: Counter[str] = Counter()
    is_whole = True
    for split in text.readings:
        is_whole &= _fill(writers, text, split, skipped, folder, enough)
    if any(writer.is_behind for writer in writers.values()):
        raise CannotResume
    if skipped[COPIES] and not writers["train"].tokens:
        raise all_held_out(text.sources["train"].name)
    if "train" in text.sources and min(writer.tokens for writer in writers.values()) < 2:
        raise UserError(
            f"{text.sources['train'].name} is too short for both training and validation: "
            "add text, raise data.max_tokens or name separate validation data"
        )
    return _save(writers) | {"skipped": skipped, "is_whole": is_whole}


def _fill(
    writers: Writers,
    text: Text,
    split: str,
    skipped: Counter[str],
    folder: Path,
    enough: int | None,
) -> bool:
    """Reads until the split is full and any held-out part has begun. False if it stops sooner."""
    own, pieces = writers[split], text.pieces(split, skipped)
    with counter(f"Tokenising ({split})", "tokens") as advance:
        advance(own.tokens)
        for number, batch in enumerate(_new_batches(pieces, writers)):
            # Only a writer that has been shown all its pieces knows the hash of their text.
            if number and not any(writer.is_behind for writer in writers.values()):
                atomic.write_json(folder / PROGRESS, _save(writers))
            before = sum(writer.tokens for writer in writers.values())
            for _ in _adding(batch, writers, own.tokenizer):
                if own.is_full and ("valid" in text.sources or writers["valid"].tokens):
                    return True
                if enough and writers["train"].tokens >= enough and split == "train":
                    return False
            advance(sum(writer.tokens for writer in writers.values()) - before)
    return True


def _adding(batch: list[Piece], writers: Writers, tokenizer: Tokenizer) -> Iterator[None]:
    """Adds one piece at a time. All are texts, or all are conversations for an open model."""
    if batch and batch[0].conversation:
        assert isinstance(tokenizer, OpenTokenizer)
        template = OpenTemplate(tokenizer, for_training=True)
        for piece in batch:
            assert piece.conversation
            writers[piece.split].add_conversation(piece, template.examples(piece.conversation))
            yield
    else:
        for piece, ids in zip(batch, tokenizer.encode([each.text for each in batch]), strict=True):
            writers[piece.split].add(piece, ids)
            yield


def _new_batches(pieces: Iterable[Piece], writers: Writers) -> Iterator[list[Piece]]:
    """The pieces whose tokens the files do not hold yet."""
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        if writers[piece.split].is_behind:
            writers[piece.split].note(piece)
            continue
        batch.append(piece)
        characters += len(piece.text)
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch


def _save(writers: Writers) -> Record:
    saved = {split: writer.save() for split, writer in writers.items()}
    return {"format_version": VERSIONS["corpus"], **saved}
