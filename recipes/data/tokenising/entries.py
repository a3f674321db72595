"""An entry of the token cache: a folder that is named by everything that shaped its tokens.

Text that is read on demand has entries `NAME-COUNT`, each with at least so many training tokens or
with all. A longer one is built on a copy of a shorter one, which it then replaces.
"""

import contextlib
import hashlib
import secrets
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...base import atomic
from ...base.errors import UserError
from ...base.formats import VERSIONS, Record, digest, read_json, sha256_of
from ...base.terminal import warn
from ..cache import cache_folder, cannot_write, node_name, open_or_build, remembered
from ..corpus import Corpus, Split
from ..reading.pieces import SPLITS
from ..splitting.text import Text
from ..tokens.tokenizer import Tokenizer
from . import pruning
from .writing import PROGRESS, CannotResume, file_types, tokenise

METADATA = "corpus.json"
OPENING = 4096  # training tokens that are always read, and that stand for all in a fingerprint
EVERYTHING = 10**18  # tokens


def tokenised(text: Text, tokenizer: Tokenizer, cache_dir: Path, needed: int | None) -> Corpus:
    """The corpus from the cache, tokenised first if it is not there.

    Of text that is read on demand, it has the `needed` training tokens; None means all.
    """
    name = digest([VERSIONS["corpus"], text.identity, tokenizer.to_json()])[:24]
    stem = atomic.make_folder(cache_dir, "cache_dir") / name
    if not text.is_read_on_demand:
        return _entry(stem, text, tokenizer, None)
    count = EVERYTHING if needed is None else max(needed, OPENING)
    entries = _entries_by_count(stem)
    serving = [held for held in entries if held >= count or _holds_all(entries[held])]
    held = min(serving, default=count)
    folder = stem.with_name(f"{name}-{held}")
    corpus = _entry(folder, text, tokenizer, held)
    pruning.mark_as_opened(folder)
    if not serving:
        for shorter in entries.values():
            pruning.delete_if_redundant(shorter, _lock_of(shorter), folder)
    return _first_tokens(corpus, count, text.data.max_tokens)


def _entries_by_count(stem: Path) -> dict[int, Path]:
    entries = {}
    for file in stem.parent.glob(f"{stem.name}-*/{METADATA}"):
        count = file.parent.name.removeprefix(f"{stem.name}-")
        if count.isdigit():  # or else it is a draft
            entries[int(count)] = file.parent
    return entries


def _holds_all(entry: Path) -> bool:
    try:
        return read_json(entry / METADATA, "corpus")["is_whole"]
    except (UserError, KeyError):  # damaged, or just deleted
        return False


def _first_tokens(corpus: Corpus, count: int, max_tokens: int | None) -> Corpus:
    """The same from any entry that serves, with a fingerprint that is the same for any `count`."""
    whole = corpus.train
    offsets = whole.offsets[: whole.offsets.searchsorted(count)]
    opening, valid = (
        hashlib.sha256(tokens.tobytes()).hexdigest()
        for tokens in (whole.tokens[:OPENING], corpus.valid.tokens[:])
    )
    return replace(
        corpus,
        train=Split(whole.tokens[:count], len(offsets), opening, offsets=offsets),
        fingerprint=digest([opening, valid, max_tokens]),
        is_read_on_demand=True,
        is_whole=len(whole.tokens) < count,
    )


def _entry(folder: Path, text: Text, tokenizer: Tokenizer, enough: int | None) -> Corpus:
    was_there = folder.exists()

    def build(is_locked: bool) -> None:
        if was_there:  # and damaged
            shutil.rmtree(folder, ignore_errors=True)
        # A lock holds at least within a node, so there a draft under the node's name is free.
        writer = node_name() if is_locked else secrets.token_hex(8)
        _build(folder, folder.with_suffix(f".{writer}"), text, tokenizer, enough)

    return open_or_build(_lock_of(folder), lambda: _open(folder, text, tokenizer), build)


def _lock_of(entry: Path) -> Path:
    return cache_folder(entry.parent / "locks") / entry.name


def _open(folder: Path, text: Text, tokenizer: Tokenizer) -> Corpus:
    """Raises ValueError if the files are not as they were written."""
    metadata = read_json(folder / METADATA, "corpus")
    files = [folder / f"{split}.{kind}" for split in SPLITS for kind in file_types(tokenizer)]
    digests = remembered(folder.parent, "tokens", files, lambda: list(map(sha256_of, files)))
    if digests != metadata["train"]["sha256"] + metadata["valid"]["sha256"]:
        warn(f"the tokens in {folder} are damaged, and are made again")
        raise ValueError(folder)

    train, valid = (_split(folder / split, tokenizer, metadata[split]) for split in SPLITS)
    hashed = [metadata[split][key] for split in SPLITS for key in ("sha256", "label_names")]
    sources = list(text.sources.values())
    skipped = sum((source.skipped for source in sources), Counter(metadata["skipped"]))
    warnings = list(dict.fromkeys(warning for source in sources for warning in source.warnings))
    name, described = sources[0].name, sources[0].described
    if len(sources) > 1:
        described += f"; validation on {sources[1].name}"
    return Corpus(name, tokenizer, train, valid, digest(hashed), skipped, warnings, described)


def _split(stem: Path, tokenizer: Tokenizer, metadata: Record) -> Split:
    arrays: Record = {}
    for kind, dtype in file_types(tokenizer).items():
        file = stem.with_suffix(f".{kind}")
        arrays[kind] = np.memmap(file, dtype, "r") if file.stat().st_size else np.empty(0, dtype)
    facts = ("documents", "text_digest", "text_bytes", "label_names")
    return Split(**arrays, **{key: metadata[key] for key in facts})


def _build(folder: Path, draft: Path, text: Text, tokenizer: Tokenizer, enough: int | None) -> None:
    """Fills `draft`, and renames it. If this is stopped, the draft keeps the work done so far."""
    try:
        _copy_furthest_draft(folder, draft)
        try:
            metadata = tokenise(text, tokenizer, cache_folder(draft), enough)
        except CannotResume:
            shutil.rmtree(draft)
            metadata = tokenise(text, tokenizer, cache_folder(draft), enough)
        atomic.write_json(draft / METADATA, metadata)
        if metadata["is_whole"]:
            (draft / PROGRESS).unlink(missing_ok=True)
        else:  # a longer entry goes on from here
            atomic.write_json(draft / PROGRESS, metadata)
        draft.rename(folder)
    except (OSError, UserError) as error:
        if not (folder / METADATA).exists():  # or else another writer was first, and cleared up
            raise cannot_write(folder, error) if isinstance(error, OSError) else error from None
    finally:
        if not (draft / PROGRESS).exists():
            shutil.rmtree(draft, ignore_errors=True)
    for other in _drafts(folder):
        shutil.rmtree(other, ignore_errors=True)


def _drafts(folder: Path) -> list[Path]:
    return list(folder.parent.glob(f"{folder.name}.*"))


def _copy_furthest_draft(folder: Path, draft: Path) -> None:
    """Its writer may be alive. That only appends, and `tokenise` checks what the progress lists."""
    of_this_text = folder.parent.glob(f"{folder.name.partition('-')[0]}?*")  # shorter entries too
    with contextlib.suppress(OSError):  # a draft may go at any moment
        others = [other for other in of_this_text if (other / PROGRESS).exists()]
        if others and draft not in others:
            furthest = max(others, key=lambda other: (other / "train.tokens").stat().st_size)
            shutil.copyfile(furthest / PROGRESS, cache_folder(draft) / PROGRESS)
            for split in SPLITS:
                for file in furthest.glob(f"{split}.*"):
                    shutil.copyfile(file, draft / file.name)
