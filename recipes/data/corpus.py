"""A corpus: the tokens for training and for validation, from text or from shards."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from .tokens.tokenizer import Tokenizer

MARKS = 32  # hashes by which training data is recognised


class Tokens(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Split:
    tokens: Tokens  # memory-mapped; an end-of-text token precedes each document
    documents: int
    text_digest: str  # of text, the same under any tokenizer; of shards, a hash of their ids
    # Shards have none of the rest.
    text_bytes: int | None = None
    offsets: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # of each document
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # into `label_names`
    label_names: list[str] = field(default_factory=list)
    # For each token, in conversations that an open model's template has rendered.
    is_answer: np.ndarray = field(default_factory=lambda: np.empty(0, bool))


@dataclass(frozen=True)
class Origin:
    """What a model keeps of a source that it was trained on. It holds no path and no text."""

    name: str  # in its mixture
    task: str
    split: str
    valid_fraction: float | None  # None where validation had data of its own
    max_tokens: int | None
    marks: str  # in hexadecimal, with spaces between them
    held_out: str  # the `scored_text`
    read: str = "all"


def marks_in(keys: np.ndarray) -> np.ndarray:
    """A mark is too little of a document's hash to find the document from it."""
    return np.unique(keys.astype(np.uint32))


@dataclass(frozen=True)
class Corpus:
    name: str
    tokenizer: Tokenizer
    train: Split
    valid: Split
    fingerprint: str  # a hash of the tokens, the document offsets and any labels
    skipped: dict[str, int]  # counts by kind
    warnings: list[str]
    described: str = ""  # the files and the columns that were read
    task: str = "pretrain"  # that it was read for: `pretrain` also for plain text among chats
    origin: Origin | None = None  # None where only the validation data was read
    is_read_on_demand: bool = False  # then nothing but the length of `train` depends on the budget
    is_whole: bool = True  # or else the source may have more text after `train`

    @property
    def scored_text(self) -> str:
        """Runs that share this were validated on the same text."""
        return self.valid.text_digest
