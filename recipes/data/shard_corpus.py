"""`data=tokens`: the user's shards as a corpus, read where they lie."""

import contextlib
import functools
import glob
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..base import atomic
from ..base.errors import UserError
from ..base.formats import digest
from ..base.terminal import counter
from ..config.arguments import listed
from ..config.settings import DataSettings
from .corpus import Corpus
from .files import SHARD_SUFFIXES, files_under, matches_of
from .shard_index import IndexedShard, indexed
from .shards import Shard, open_shards
from .token_files import Split
from .token_stream import TokenStream
from .tokenizer import Tokenizer

ROLES = {"val": "valid", "valid": "valid", "validation": "valid", "test": "test"}  # by word
MANY_TOKENS = 10**6  # so many use most of their tokenizer's range of ids


def open_tokens(
    data: DataSettings, tokenizer: Tokenizer, cache_dir: Path, *, only_valid: bool = False
) -> Corpus:
    """With `only_valid`, the training split is left empty where validation has its own shards."""
    if (data.boundary_id or 0) >= tokenizer.vocab_size:
        raise UserError(
            f"data.boundary_id is {data.boundary_id}, and the tokenizer's ids go from 0 to "
            f"{tokenizer.vocab_size - 1}"
        )
    skipped: Counter[str] = Counter()
    train_paths, valid_paths = _assign(data, skipped)
    valid_key = "data.valid" if data.valid else "data.train"
    if only_valid and valid_paths:
        train_paths, key, given = [], valid_key, data.valid or data.train
    elif train_paths:
        key, given = "data.train", data.train
    else:
        raise UserError(
            f"data.train: {data.train} holds only shards for validation or testing. "
            "To train on one all the same, name the file itself"
        )
    keys = dict.fromkeys(valid_paths, valid_key) | dict.fromkeys(train_paths, "data.train")
    shards = open_shards(keys, data.dtype, tokenizer.vocab_size)
    index = functools.partial(_index, data, tokenizer, cache_dir)

    if valid_paths:
        train, valid = (
            TokenStream(
                index([shards[path] for path in paths], named, data.max_tokens), 0, data.max_tokens
            )
            for paths, named in ((train_paths, "data.train"), (valid_paths, valid_key))
        )
    else:
        wanted = data.max_tokens and math.ceil(data.max_tokens / (1 - data.valid_fraction))
        whole = TokenStream(index([shards[path] for path in train_paths], key, wanted), 0, wanted)
        cut = (
            data.max_tokens if len(whole) == wanted else int(len(whole) * (1 - data.valid_fraction))
        )
        train, valid = (
            TokenStream(whole.shards, 0, cut),
            TokenStream(whole.shards, cut or 0, wanted),
        )

    name = f"{key} ({given}: {_layouts([shards[path] for path in train_paths or valid_paths])})"
    if len(valid) < 2:
        raise UserError(
            f"{f'{valid_key}: {valid_paths[0]}' if valid_paths else name} is too short for "
            "validation: add tokens, raise data.max_tokens or name other shards as data.valid"
        )
    splits = _split(train, tokenizer), _split(valid, tokenizer)
    fingerprint = digest([split.text_digest for split in splits])
    doubts = list(_doubts(train if train_paths else valid, tokenizer, name))
    return Corpus(name, tokenizer, *splits, fingerprint, skipped, [], doubts)


def _assign(data: DataSettings, skipped: Counter[str]) -> tuple[list[Path], list[Path]]:
    """The shards to train on, and those to validate on."""
    found = _find(data.train, "data.train", skipped)
    given = _find(data.valid, "data.valid", Counter()) or found
    valid = [path for path, role in given.items() if role == "valid"]
    if data.valid:  # which may be the folder of the training shards too
        valid = [path for path, role in given.items() if role in ("valid", "named") or not valid]
    held_out = {path.resolve() for path in valid}
    others = {path: role for path, role in found.items() if path.resolve() not in held_out}
    train = [path for path, role in found.items() if role == "named" or others.get(path) == "train"]
    if unused := len(others.keys() - set(train)):
        skipped["shards named for validation or testing"] = unused
    return train, valid


def _find(given: Any, key: str, skipped: Counter[str]) -> dict[Path, str]:
    """Each shard once, with its role: train, valid or test by its name, unless it was `named`."""
    found: dict[Path, tuple[Path, str]] = {}
    for entry in listed(given):
        named = Path(entry).expanduser()
        if not named.exists() and Path(f"{named}.idx").exists():  # as Megatron names a pair
            named = Path(f"{named}.bin")
        if named.is_file():
            roles = {named: "named"}
        else:
            top = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), named.parts)))
            files = (
                f
                for match in matches_of(entry)
                for f in files_under(match, skipped, SHARD_SUFFIXES)
            )
            roles = {file: _role(file.parts[top:]) for file in files}
        if not roles:
            wanted = "holds no .bin or .npy file" if named.is_dir() else "matches no file"
            raise UserError(f"{key}: {entry} {wanted}")
        for file, role in roles.items():
            path = file.with_suffix(".bin") if file.suffix == ".idx" else file
            found.setdefault(path.resolve(), (path, role))
    return dict(found.values())


def _role(names: tuple[str, ...]) -> str:
    """The last word that says one decides: `test_run/train_0.bin` is for training."""
    words = re.findall("[a-z]+", " ".join(names).lower())
    return next((ROLES.get(w, w) for w in reversed(words) if w in (*ROLES, "train")), "train")


def _index(
    data: DataSettings,
    tokenizer: Tokenizer,
    cache_dir: Path,
    shards: list[Shard],
    key: str,
    max_tokens: int | None,
) -> list[IndexedShard]:
    """As many of `shards` as hold `max_tokens`."""
    cache = atomic.make_folder(cache_dir / "shards", "cache_dir")
    boundary_id = tokenizer.end_of_text if data.boundary_id is None else data.boundary_id
    done, left = [], max_tokens or math.inf
    with contextlib.ExitStack() as stack:
        # The counter appears only once there is work to count.
        progress = functools.cache(
            lambda: stack.enter_context(counter(f"Indexing {key}", "tokens"))
        )
        for shard in (shard for shard in shards if shard.ids.size):
            try:
                done.append(indexed(shard, tokenizer, boundary_id, cache, lambda n: progress()(n)))
            except UserError as error:
                raise UserError(f"{key}: {error}") from None
            if (left := left - len(done[-1])) <= 0:
                break
    return done


def _layouts(shards: list[Shard]) -> str:
    kinds = Counter(f"{shard.layout} {shard.ids.dtype.name}" for shard in shards)
    return ", ".join(f"{n:,} {kind} shard{'s' * (n > 1)}" for kind, n in kinds.items())


def _split(stream: TokenStream, tokenizer: Tokenizer) -> Split:
    tally, nothing = stream.tally(), np.empty(0, np.int64)
    # A boundary at either end separates nothing.
    ends = np.r_[stream[:1], stream[-1:]]
    documents = len(stream) and tally.boundaries + 1 - int((ends == tokenizer.end_of_text).sum())
    return Split(stream, documents, nothing, None, nothing, [], digest(tally))


def _doubts(stream: TokenStream, tokenizer: Tokenizer, name: str) -> Iterator[str]:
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
