"""Where documents start in a sequence of token ids.

Our own models start a document at each end-of-text token. An open model's start and end tokens may
occur inside a document, so no id can say that. Its `boundary` is None, and whoever packs the
sequence marks each document's first token by writing it as `~id`, which is negative.
"""

from typing import TypeVar

import numpy as np
from torch import Tensor

Ids = TypeVar("Ids", Tensor, np.ndarray)


def ids_and_resets(tokens: Ids, boundary: int | None) -> tuple[Ids, Ids]:
    """What a model takes: the plain ids, and where a document starts."""
    if boundary is not None:
        return tokens, tokens == boundary
    resets = tokens < 0
    return abs(tokens) - 1 * resets, resets


def marked(ids: np.ndarray) -> np.ndarray:
    """`ids` as one document."""
    tokens = ids.astype(np.int64)
    tokens[:1] = ~tokens[:1]
    return tokens
