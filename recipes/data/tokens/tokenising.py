"""Tokenises text into a folder, a batch at a time, and goes on where a killed process stopped."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base import atomic
from ...base.errors import UserError
from ...base.formats import VERSIONS, Record, read_json
from ...base.terminal import counter, say
from ...config.mixtures import reads_pairs
from ...config.settings import DataSettings
from ..cache import cache_folder
from ..reading.pieces import Piece, whole, with_holdout
from ..reading.sources import Source
from .markers import CHAT, PAIR
from .token_files import CannotResume, SplitWriter
from .tokenizer import Tokenizer

BPE_SAMPLE = 10**8  # characters that a BPE is trained on; its memory grows with them
BATCH_CHARACTERS, BATCH_PIECES = 2**22, 2**13
PROGRESS = "progress.json"


@dataclass(frozen=True)
class Text:
    data: DataSettings
    train: Source | None  # which also gives the held-out part, unless there is a `valid`
    valid: Source | None

    @property
    def identity(self) -> list[Any]:
        data = self.data
        is_plain = data.task in ("pretrain", "classify") and not data.pair_column
        return [
            self.train and self.train.identity,
            self.valid.identity if self.valid else self.data.valid_fraction,
            self.data.max_tokens,
            self.data.label_column,
            *([] if is_plain else [data.task, data.pair_column, data.label_separator]),
        ]

    def pieces(self, split: str, notes: Counter[str]) -> Iterator[Piece]:
        """Those of that split's source."""
        source = self.train if split == "train" else self.valid
        if source is None:
            return iter([])
        if self.valid is None:
            return with_holdout(source, self.data.valid_fraction, notes)
        return whole(source, split, notes)

    def bpe_sample(self, characters: int) -> Iterator[str]:
        left = min(characters, 4 * (self.data.max_tokens or characters))  # about four to a token
        with counter("Training the tokenizer", "characters") as advance:
            for piece in self.pieces("train", Counter()):
                if piece.split == "train":
                    yield piece.text
                    advance(len(piece.text))
                    if (left := left - len(piece.text)) <= 0:
                        return


def markers_of(data: DataSettings) -> tuple[str, ...]:
    return CHAT if data.task == "chat" else (PAIR,) * reads_pairs(data)


def trained_once(file: Path, sample: Iterable[str], vocab_size: int) -> Tokenizer:
    """The BPE in `file`, trained first if it is not there."""
    with contextlib.suppress(UserError):  # absent or damaged
        return Tokenizer.from_file(file)
    atomic.write_text(file, Tokenizer.train_bpe(sample, vocab_size).to_json())
    return Tokenizer.from_file(file)


def tokenise(text: Text, tokenizer: Tokenizer | int, folder: Path) -> Record:
    """Fills `folder`, and returns its metadata. A number is the size of a BPE to train."""
    cache_folder(folder)
    if isinstance(tokenizer, int):
        tokenizer = trained_once(folder / "tokenizer.json", text.bpe_sample(BPE_SAMPLE), tokenizer)
    tokenizer = tokenizer.with_markers(markers_of(text.data))
    atomic.write_text(folder / "tokenizer.json", tokenizer.to_json())
    saved: Record = {"train": {}, "valid": {}}
    with contextlib.suppress(UserError):  # absent or damaged
        saved = read_json(folder / PROGRESS, "corpus")
        say(
            f"Resuming after the {saved['train']['tokens']:,} training tokens that are in the cache"
        )

    skipped: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        writers = {}
        for split in ("train", "valid"):
            writers[split] = SplitWriter(
                folder / split, tokenizer, text.data.max_tokens, saved[split]
            )
            stack.callback(writers[split].close)
        for split, source in (("train", text.train), ("valid", text.valid)):
            if source:
                awaited = [writers["valid"]] if text.valid is None else []
                _fill(writers, split, text.pieces(split, skipped), awaited, folder)
        if any(writer.is_behind for writer in writers.values()):
            raise CannotResume
        if text.train and min(writer.tokens for writer in writers.values()) < 2:
            raise UserError(
                f"{text.train.name} is too short for both training and validation: "
                "add text, raise data.max_tokens or name separate validation data"
            )
        return _saved(writers) | {"skipped": skipped}


def _fill(
    writers: dict[str, SplitWriter],
    split: str,
    pieces: Iterable[Piece],
    awaited: list[SplitWriter],
    folder: Path,
) -> None:
    """Until `split` is full, and each writer that is `awaited` has some tokens."""
    own = writers[split]
    with counter(f"Tokenising ({split})", "tokens") as advance:
        advance(own.tokens)
        for number, batch in enumerate(_batches(_not_yet_written(pieces, writers))):
            # Only a writer that has been shown all its pieces knows the hash of their text.
            if number and not any(writer.is_behind for writer in writers.values()):
                atomic.write_json(folder / PROGRESS, _saved(writers))
            encoded = own.tokenizer.encode([piece.text for piece in batch])
            for piece, ids in zip(batch, encoded, strict=True):
                writers[piece.split].add(piece, ids)
                if own.full and all(writer.tokens for writer in awaited):
                    return
            advance(sum(map(len, encoded)))


def _not_yet_written(pieces: Iterable[Piece], writers: dict[str, SplitWriter]) -> Iterator[Piece]:
    for piece in pieces:
        if writers[piece.split].is_behind:
            writers[piece.split].note(piece)
        else:
            yield piece


def _saved(writers: dict[str, SplitWriter]) -> Record:
    return {"format_version": VERSIONS["corpus"]} | {s: w.save() for s, w in writers.items()}


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch
