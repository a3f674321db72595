"""`data=tokens`: the user's shards as a corpus, read where they lie."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...base.errors import UserError
from ...base.formats import digest
from ...base.terminal import counter
from ...config.settings import DataSettings
from ..cache import cache_folder
from ..corpus import Corpus, Split
from ..tokens.tokenizer import Tokenizer
from .index import indexed
from .layout import Shard, open_shards
from .names import assign_shards
from .stream import TokenStream

MANY_TOKENS = 10**6  # so many use most of their tokenizer's range of ids


def open_tokens(
    data: DataSettings, tokenizer: Tokenizer, cache_dir: Path, only_valid: bool
) -> Corpus:
    """With `only_valid`, the training split is left empty where validation has its own shards."""
    skipped: Counter[str] = Counter()
    train_paths, valid_paths = assign_shards(data, skipped)
    key = "data.train"
    valid_key = "data.valid" if data.valid else key
    if only_valid and valid_paths:
        train_paths, key = [], valid_key
    elif not train_paths:
        raise UserError(
            f"data.train: {data.train} holds only shards for validation or testing. "
            "To train on one all the same, name the file itself"
        )
    keys = dict.fromkeys(valid_paths, valid_key) | dict.fromkeys(train_paths, key)
    shards = open_shards(keys, data.dtype, tokenizer.vocab_size)
    given = data.valid if key == "data.valid" else data.train
    name = f"{key} ({given}: {_layouts([shards[path] for path in train_paths or valid_paths])})"

    cache = cache_folder(cache_dir / "shards")
    boundary_id = tokenizer.end_of_text if data.boundary_id is None else data.boundary_id
    if boundary_id >= tokenizer.vocab_size:
        raise UserError(
            f"data.boundary_id is {boundary_id}, and the tokenizer's ids go from 0 to "
            f"{tokenizer.vocab_size - 1}"
        )

    def stream(paths: list[Path], key: str, max_tokens: int | None) -> TokenStream:
        """Of as many of `paths` as hold `max_tokens`."""
        done = []
        left = max_tokens or math.inf
        with counter(f"Checking the shards of {key}", "tokens") as advance:
            for path in paths:
                if left > 0 and shards[path].ids.size:
                    try:
                        done.append(indexed(shards[path], tokenizer, boundary_id, cache, advance))
                    except UserError as error:
                        raise UserError(f"{key}: {error}") from None
                    left -= len(done[-1])
        return TokenStream(done, 0, max_tokens)

    if valid_paths:
        train = stream(train_paths, key, data.max_tokens) if train_paths else TokenStream([])
        valid = stream(valid_paths, valid_key, data.max_tokens)
    else:
        kept = 1 - data.valid_fraction
        wanted = data.max_tokens and math.ceil(data.max_tokens / kept)
        whole = stream(train_paths, key, wanted)
        is_capped = data.max_tokens and len(whole) == wanted
        train, valid = whole.cut(data.max_tokens if is_capped else int(len(whole) * kept))
    if len(valid) < 2:
        source = f"{valid_key}: {valid_paths[0]}" if valid_paths else name
        raise UserError(
            f"{source} is too short for validation: add tokens, raise data.max_tokens or name "
            "other shards as data.valid"
        )
    splits = _split(train, tokenizer), _split(valid, tokenizer)
    fingerprint = digest([split.text_digest for split in splits])
    warnings = list(_warnings(train or valid, tokenizer, name))
    return Corpus(name, tokenizer, *splits, fingerprint, skipped, warnings)


def _layouts(shards: list[Shard]) -> str:
    kinds = Counter(f"{shard.layout} {shard.ids.dtype.name}" for shard in shards)
    return ", ".join(f"{n:,} {kind} {'shards' if n > 1 else 'shard'}" for kind, n in kinds.items())


def _split(stream: TokenStream, tokenizer: Tokenizer) -> Split:
    tally = stream.tally()
    # A boundary at either end separates nothing.
    at_ends = int((np.r_[stream[:1], stream[-1:]] == tokenizer.end_of_text).sum())
    documents = tally.boundaries + 1 - at_ends if stream else 0
    return Split(stream, documents, digest(tally))


def _warnings(stream: TokenStream, tokenizer: Tokenizer, name: str) -> Iterator[str]:
    if not any(shard.tallies[-1].boundaries for shard in stream.shards):
        first = int(stream.shards[0].read(0, 1)[0])
        yield (
            f"{name} has no document boundary (id {stream.shards[0].boundary_id}), so it is one "
            "document. If another id separates documents, set data.boundary_id; the first is "
            f"{first}, {tokenizer.model.id_to_token(first)!r}"
        )
    largest = max(shard.largest_id for shard in stream.shards)
    if len(stream) >= MANY_TOKENS and largest < tokenizer.vocab_size / 2 and not tokenizer.is_bytes:
        yield (
            f"{name} has no id above {largest:,}, and the tokenizer has {tokenizer.vocab_size:,} "
            "tokens: check that this tokenizer made it"
        )
