"""Which held-out text a cap on validation keeps: documents from all over it, in a fixed order.

Its start would be the first files alone, such as the prose of a folder that also holds code.
"""

from dataclasses import replace

import numpy as np

from ..base.formats import digest
from ..data.corpus import Corpus, Split
from ..data.mixture import Data, Mixture


def with_part_to_score(data: Data, part: str, cap: int | None, unit: str) -> Data:
    """Puts the `part` that `cap` should keep at the start of each source's validation text."""
    if cap is None or part == "start":
        return data
    if isinstance(data, Mixture):
        corpora = {name: _capped(corpus, cap, unit) for name, corpus in data.corpora.items()}
        return replace(data, corpora=corpora)
    return _capped(data, cap, unit)


def _capped(corpus: Corpus, cap: int, unit: str) -> Corpus:
    """Token shards do not list their documents, and the other tasks shuffle as they pack."""
    valid = corpus.valid
    if corpus.task != "pretrain" or len(valid.offsets) < 2:
        return corpus
    size = len(valid.tokens) - 1
    if unit == "bytes" and valid.text_bytes:
        size = valid.text_bytes + valid.documents - 1
    return replace(corpus, valid=_drawn(valid, cap + 1)) if size > cap else corpus


def _drawn(split: Split, tokens: int) -> Split:
    """The order depends on the number of documents alone, and so not on the tokenizer."""
    lengths = np.diff(split.offsets, append=len(split.tokens))
    parts, offsets, taken = [], [], 0
    for number in np.random.default_rng(0).permutation(len(lengths)):
        if taken == tokens:
            break
        start, length = split.offsets[number], min(lengths[number], tokens - taken)
        parts.append(split.tokens[start : start + length])
        offsets.append(taken)
        taken += length
    order = digest([split.text_digest, len(lengths)])  # so that only like runs are ranked
    return Split(np.concatenate(parts), len(parts), order, offsets=np.array(offsets))
