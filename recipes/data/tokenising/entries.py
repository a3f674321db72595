"""An entry of the token cache: a folder that is named by everything that shaped its tokens."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np

from ...base import atomic
from ...base.errors import UserError
from ...base.formats import VERSIONS, Record, digest, read_json, sha256_of
from ...base.terminal import warn
from ..cache import cache_folder, open_or_build, remembered
from ..corpus import Corpus, Split
from ..reading.pieces import SPLITS, Text
from ..tokens.tokenizer import Tokenizer
from .writing import PROGRESS, CannotResume, file_types, tokenise

METADATA = "corpus.json"  # written last, so an entry that has it is whole


def tokenised(text: Text, tokenizer: Tokenizer, cache_dir: Path) -> Corpus:
    """The corpus from the cache, tokenised first if it is not there."""
    name = digest([VERSIONS["corpus"], text.identity, tokenizer.to_json()])[:24]
    folder = atomic.make_folder(cache_dir, "cache_dir") / name
    return open_or_build(
        cache_folder(cache_dir / "locks") / name,
        lambda: _open(folder, text, tokenizer),
        lambda: _build(folder, text, tokenizer),
    )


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
    return Corpus(name, tokenizer, train, valid, digest(hashed), skipped, warnings, described)


def _split(stem: Path, tokenizer: Tokenizer, metadata: Record) -> Split:
    arrays = {}
    for kind, dtype in file_types(tokenizer).items():
        file = stem.with_suffix(f".{kind}")
        arrays[kind] = np.memmap(file, dtype, "r") if file.stat().st_size else np.empty(0, dtype)
    facts = ("documents", "text_digest", "text_bytes", "label_names")
    return Split(**arrays, **{key: metadata[key] for key in facts})


def _build(folder: Path, text: Text, tokenizer: Tokenizer) -> None:
    """If this is stopped, the folder keeps the work done so far."""
    try:
        if (folder / METADATA).exists():  # damaged
            shutil.rmtree(folder)
        try:
            metadata = tokenise(text, tokenizer, cache_folder(folder))
        except CannotResume:
            shutil.rmtree(folder)
            metadata = tokenise(text, tokenizer, cache_folder(folder))
        atomic.write_json(folder / METADATA, metadata)
        (folder / PROGRESS).unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot write {folder}: {error.strerror}; free some space, or choose another cache_dir"
        ) from None
    finally:
        if not ((folder / METADATA).exists() or (folder / PROGRESS).exists()):
            shutil.rmtree(folder, ignore_errors=True)
