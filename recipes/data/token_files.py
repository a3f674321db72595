"""One split on disk: flat files of its tokens, and of each document's offset and label."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .pieces import Piece
from .tokenizer import Tokenizer


def token_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


@dataclass(frozen=True)
class Split:
    tokens: np.ndarray  # memory-mapped; an end-of-text token precedes each document
    offsets: np.ndarray  # of those end-of-text tokens
    text_bytes: int
    labels: np.ndarray  # each document's place in `label_names`; empty where there are none
    label_names: list[str]
    text_digest: str | None  # the same under any tokenizer; release 1's cache has none

    @classmethod
    def open(cls, stem: Path, tokenizer: Tokenizer, metadata: dict[str, Any]) -> "Split":
        """Raises ValueError if a file is shorter than `metadata` say."""

        def mapped(kind: str, dtype: str, size: int) -> np.ndarray:
            file = stem.with_suffix(f".{kind}")
            return np.memmap(file, dtype, "r", shape=size) if size else np.empty(0, dtype)

        return cls(
            mapped("tokens", token_dtype(tokenizer), metadata["tokens"]),
            mapped("offsets", "<i8", metadata["documents"]),
            metadata["text_bytes"],
            mapped("labels", "<i4", metadata["documents"] if metadata["label_names"] else 0),
            metadata["label_names"],
            metadata.get("text_sha256"),
        )


class SplitWriter:
    def __init__(self, stem: Path, tokenizer: Tokenizer, max_tokens: int | None) -> None:
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        self.files = {
            kind: stem.with_suffix(f".{kind}").open("wb")
            for kind in ("tokens", "offsets", "labels")
        }
        self.digests = {kind: hashlib.sha256() for kind in self.files}
        self.text_digest = hashlib.sha256()
        self.label_ids: dict[str, int] = {}
        self.tokens = self.documents = self.text_bytes = 0

    @property
    def full(self) -> bool:
        return self.tokens == self.max_tokens

    def add(self, piece: Piece, ids: np.ndarray) -> None:
        if self.full:
            return
        self.text_digest.update((f"\0{piece.label}\0" * piece.first + piece.text).encode())
        if piece.first and piece.label is not None:
            number = self.label_ids.setdefault(piece.label, len(self.label_ids))
            self._write("labels", np.array([number], "<i4"))
        if piece.first:
            self._write("offsets", np.array([self.tokens], "<i8"))
            self.documents += 1
            ids = np.concatenate([[self.tokenizer.end_of_text], ids])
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
