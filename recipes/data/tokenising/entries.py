"""An entry of the token cache: a folder that is named by everything that shaped its tokens."""

import contextlib
import secrets
import shutil
import socket
from collections import Counter
from pathlib import Path

import numpy as np

from ...base import atomic
from ...base.errors import UserError
from ...base.formats import VERSIONS, Record, digest, read_json, sha256_of
from ...base.terminal import warn
from ..cache import cache_folder, cannot_write, open_or_build, remembered
from ..corpus import Corpus, Split
from ..reading.pieces import SPLITS
from ..splitting.text import Text
from ..tokens.tokenizer import Tokenizer
from .writing import PROGRESS, CannotResume, file_types, tokenise

METADATA = "corpus.json"


def tokenised(text: Text, tokenizer: Tokenizer, cache_dir: Path) -> Corpus:
    """The corpus from the cache, tokenised first if it is not there."""
    name = digest([VERSIONS["corpus"], text.identity, tokenizer.to_json()])[:24]
    folder = atomic.make_folder(cache_dir, "cache_dir") / name
    was_there = folder.exists()

    def build(is_locked: bool) -> None:
        if was_there:  # and damaged
            shutil.rmtree(folder, ignore_errors=True)
        # A lock holds at least within a node, so there a draft under the node's name is free.
        writer = digest(socket.gethostname())[:16] if is_locked else secrets.token_hex(8)
        _build(folder, folder.with_suffix(f".{writer}"), text, tokenizer)

    lock = cache_folder(cache_dir / "locks") / name
    return open_or_build(lock, lambda: _open(folder, text, tokenizer), build)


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


def _build(folder: Path, draft: Path, text: Text, tokenizer: Tokenizer) -> None:
    """Fills `draft`, and renames it. If this is stopped, the draft keeps the work done so far."""
    try:
        _copy_furthest_draft(folder, draft)
        try:
            metadata = tokenise(text, tokenizer, cache_folder(draft))
        except CannotResume:
            shutil.rmtree(draft)
            metadata = tokenise(text, tokenizer, cache_folder(draft))
        atomic.write_json(draft / METADATA, metadata)
        (draft / PROGRESS).unlink(missing_ok=True)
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
    with contextlib.suppress(OSError):  # a draft may go at any moment
        others = [other for other in _drafts(folder) if (other / PROGRESS).exists()]
        if others and draft not in others:
            furthest = max(others, key=lambda other: (other / "train.tokens").stat().st_size)
            shutil.copyfile(furthest / PROGRESS, cache_folder(draft) / PROGRESS)
            for split in SPLITS:
                for file in furthest.glob(f"{split}.*"):
                    shutil.copyfile(file, draft / file.name)
