"""One split on disk: flat files of its tokens, and of each document's offset and label."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..reading.pieces import Piece
from ..shards.stream import TokenStream
from .tokenizer import Tokenizer

KINDS = ("tokens", "offsets", "labels")
COUNTS = ("tokens", "documents", "text_bytes")


def token_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


@dataclass(frozen=True)
class Split:
    tokens: np.ndarray | TokenStream  # memory-mapped; an end-of-text token precedes each document
    documents: int
    offsets: np.ndarray  # of those end-of-text tokens; not listed for shards
    text_bytes: int | None  # not known for shards
    labels: np.ndarray  # each document's place in `label_names`; empty where there are none
    label_names: list[str]
    text_digest: str | None  # the same under any tokenizer, but for shards; release 1 has none

    @classmethod
    def open(cls, stem: Path, tokenizer: Tokenizer, metadata: dict[str, Any]) -> "Split":
        """Raises ValueError if a file is shorter than `metadata` say."""

        def mapped(kind: str, dtype: str, size: int) -> np.ndarray:
            file = stem.with_suffix(f".{kind}")
            return np.memmap(file, dtype, "r", shape=size) if size else np.empty(0, dtype)

        return cls(
            mapped("tokens", token_dtype(tokenizer), metadata["tokens"]),
            metadata["documents"],
            mapped("offsets", "<i8", metadata["documents"]),
            metadata["text_bytes"],
            mapped("labels", "<i4", metadata["documents"] if metadata["label_names"] else 0),
            metadata["label_names"],
            metadata.get("text_sha256"),
        )


class CannotResume(Exception):
    """What a stopped process left is damaged, or was made from other text."""


class SplitWriter:
    """Given what `save` returned, it goes on from there, and must be shown the same pieces anew."""

    def __init__(
        self, stem: Path, tokenizer: Tokenizer, max_tokens: int | None, saved: dict[str, Any]
    ) -> None:
        self.tokenizer, self.max_tokens, self.saved = tokenizer, max_tokens, saved
        self.paths = {kind: stem.with_suffix(f".{kind}") for kind in KINDS}
        self.tokens, self.documents, self.text_bytes = (saved.get(key, 0) for key in COUNTS)
        self.pieces, self.text_digest = 0, hashlib.sha256()
        self.label_ids: dict[str, int] = {}
        self.digests = {kind: self._kept(kind) for kind in KINDS}
        if saved and self.metadata()["sha256"] != saved["sha256"]:
            raise CannotResume
        self.files = {kind: path.open("ab") for kind, path in self.paths.items()}

    def _kept(self, kind: str) -> Any:
        """Cuts a file back to what was saved, and returns the hash of that."""
        with self.paths[kind].open("a+b") as file:
            file.truncate(self.saved["sizes"][kind] if self.saved else 0)
            file.seek(0)
            return hashlib.file_digest(file, "sha256")

    @property
    def full(self) -> bool:
        return self.tokens == self.max_tokens

    @property
    def is_behind(self) -> bool:
        """Whether the files hold the tokens of pieces that are still to be shown."""
        return self.pieces < self.saved.get("pieces", 0)

    def note(self, piece: Piece) -> None:
        """All that a piece changes outside the files."""
        self.pieces += 1
        opening = f"\0{piece.label}\0" if piece.first else piece.marker and f"\1{piece.marker}"
        self.text_digest.update((opening + piece.text).encode())
        if piece.first and piece.label is not None:
            self.label_ids.setdefault(piece.label, len(self.label_ids))
        has_caught_up = self.pieces == self.saved.get("pieces")
        if has_caught_up and self.text_digest.hexdigest() != self.saved["text_sha256"]:
            raise CannotResume

    def add(self, piece: Piece, ids: np.ndarray) -> None:
        if self.full:
            return
        self.note(piece)
        if piece.first and piece.label is not None:
            self._write("labels", np.array([self.label_ids[piece.label]], "<i4"))
        if piece.first:
            self._write("offsets", np.array([self.tokens], "<i8"))
            self.documents += 1
            ids = np.concatenate([[self.tokenizer.end_of_text], ids])
        if piece.marker:
            ids = np.concatenate([[self.tokenizer.id_of(piece.marker)], ids])
        kept = ids if self.max_tokens is None else ids[: self.max_tokens - self.tokens]
        self._write("tokens", kept.astype(token_dtype(self.tokenizer)))
        self.tokens += len(kept)
        is_whole = len(kept) == len(ids)
        self.text_bytes += (
            len(piece.text.encode()) if is_whole else self.tokenizer.count_bytes(kept)
        )

    def _write(self, kind: str, values: np.ndarray) -> None:
        self.files[kind].write(values.tobytes())
        self.digests[kind].update(values.tobytes())

    def save(self) -> dict[str, Any]:
        """Puts the files on the disk, and returns how far they go."""
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())
        sizes = {kind: file.tell() for kind, file in self.files.items()}
        return self.metadata() | {"pieces": self.pieces, "sizes": sizes}

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    def metadata(self) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "documents": self.documents,
            "text_bytes": self.text_bytes,
            "label_names": list(self.label_ids),
            "text_sha256": self.text_digest.hexdigest(),
            "sha256": [digest.hexdigest() for digest in self.digests.values()],
        }
