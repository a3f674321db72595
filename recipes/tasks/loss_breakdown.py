"""A language model's loss by position, and on tokens that it could recall."""

import numpy as np

from ...models.boundaries import ids_and_resets
from ..base.formats import Record
from .task import IGNORED

RARE = 1e-5  # a rare bigram's share of the scored text, outside its own document
DISTANCES = (128, 512, 2048)  # where the buckets of recall end; one more takes the rest


def _positions(tokens: np.ndarray, boundary: int | None) -> np.ndarray:
    """How many tokens of its document precede each token. A sequence starts a document."""
    time = np.arange(tokens.shape[1])
    _, resets = ids_and_resets(tokens, boundary)
    return time - np.maximum.accumulate(np.where(resets, time, 0), axis=1)


def _buckets(values: np.ndarray, losses: np.ndarray, ends: list[int]) -> list[Record]:
    buckets = []
    for before, last in zip([0, *ends], ends, strict=False):
        inside = (before < values) & (values <= last)
        if inside.any():
            figures = {"tokens": int(inside.sum()), "loss": float(losses[inside].mean())}
            buckets.append({"first": before + 1, "last": last, **figures})
    return buckets


def loss_by_position(
    tokens: np.ndarray, targets: np.ndarray, losses: np.ndarray, boundary: int | None
) -> list[Record]:
    """The mean loss over positions 1, 2, 3 to 4, 5 to 8 and so on."""
    scored = targets != IGNORED
    length = tokens.shape[1]
    ends = [min(2**power, length) for power in range((length - 1).bit_length() + 1)]
    return _buckets(_positions(tokens, boundary)[scored] + 1, losses[scored], ends)


def recall_by_distance(
    tokens: np.ndarray, targets: np.ndarray, losses: np.ndarray, boundary: int | None
) -> list[Record]:
    """The mean loss on tokens that end a rare bigram, by its distance in their document."""
    scored = targets != IGNORED
    length = tokens.shape[1]
    documents = np.cumsum(_positions(tokens, boundary) == 0).reshape(tokens.shape)[scored]
    ids, _ = ids_and_resets(tokens, boundary)
    bigrams = (ids.astype(np.int64) << 32 | targets)[scored]
    order = np.argsort(bigrams, kind="stable")  # and so by document and by time within a bigram
    bigrams, documents = bigrams[order], documents[order]
    new_bigram = np.diff(bigrams, prepend=-1) != 0
    first_in_document = new_bigram | (np.diff(documents, prepend=-1) != 0)
    bigram_ids, local_ids = np.cumsum(new_bigram), np.cumsum(first_in_document)
    elsewhere = np.bincount(bigram_ids)[bigram_ids] - np.bincount(local_ids)[local_ids]
    recalled = ~first_in_document & (elsewhere <= RARE * len(bigrams))
    ends = [*(end for end in DISTANCES if end < length), length]
    return _buckets(np.diff(order, prepend=0)[recalled], losses[scored][order][recalled], ends)
