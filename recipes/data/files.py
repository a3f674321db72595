"""The user's files: finding them, and reading each by its suffix."""

import glob
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..base.terminal import say, warn
from ..config.arguments import listed
from ..config.settings import DataSettings
from . import records
from .cells import Document
from .encodings import BLOCK, LEGACY, SAMPLE, encoding_of, open_bytes, open_text, unix_line_ends
from .labels import label_of

TEXT_SUFFIXES = (".txt", ".md")
RECORD_READERS = {
    ".jsonl": records.read_json_lines,
    ".ndjson": records.read_json_lines,
    ".json": records.read_json,
    ".csv": records.read_table,
    ".tsv": records.read_table,
    ".parquet": records.read_parquet,
}
SUFFIXES = (*TEXT_SUFFIXES, *RECORD_READERS)
SHARD_SUFFIXES = (".bin", ".idx", ".npy")
SHARDS = "token shards, which data=tokens reads"


def suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())).suffix


def find_files(given: Any, key: str, notes: Counter[str]) -> list[Path]:
    """Each file once: a list in its own order, a folder or a glob in the order of names."""
    files: list[Path] = []
    for entry in listed(given):
        found = [file for match in matches_of(entry) for file in files_under(match, notes)]
        if not found:
            wanted = f"holds no {', '.join(SUFFIXES)} file" + f", but {SHARDS}" * (SHARDS in notes)
            wanted = wanted if matches_of(entry) else "matches no file"
            raise UserError(f"{key}: {entry} {wanted}")
        files += found
    return list(dict.fromkeys(files))


def matches_of(entry: str) -> list[Path]:
    named = Path(entry).expanduser()
    # `Path.glob` takes no absolute pattern.
    return [named] if named.exists() else sorted(map(Path, glob.glob(str(named), recursive=True)))  # noqa: PTH207


def files_under(
    path: Path, notes: Counter[str], suffixes: tuple[str, ...] = SUFFIXES
) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if child.name.startswith("."):
            continue
        if child.is_dir() or suffix(child) in suffixes:
            yield from files_under(child, notes, suffixes)
        else:
            notes[SHARDS if suffix(child) in SHARD_SUFFIXES else "files of other kinds"] += 1


def refuse_shards(paths: list[Path], key: str, data: DataSettings) -> None:
    """Small 16-bit ids would pass for UTF-16. Text that only has a shard's suffix is still read."""
    for path in (path for path in paths if suffix(path) in SHARD_SUFFIXES and not data.encoding):
        with open_bytes(path) as stream:
            has_nul = b"\0" in stream.read(SAMPLE)
        if has_nul or encoding_of(path) is None:
            raise UserError(
                f"{key}: {path} looks like token ids, which data=tokens reads. "
                "If it is text, set data.encoding"
            )


def read_documents(path: Path, data: DataSettings, notes: Counter[str]) -> Iterator[Document]:
    """A file of no known kind is one document, and the name of its folder is its label."""
    if reader := RECORD_READERS.get(suffix(path)):
        yield from reader(path, data, notes)
    elif data.task == "chat" or data.pair_column:
        wanted = "finetune.task=chat" if data.task == "chat" else "data.pair_column"
        raise UserError(f"{path} is plain text, and {wanted} reads {', '.join(RECORD_READERS)}")
    else:
        label = data.label_column and label_of(folder_name(path), data, f"the folder of {path}")
        yield Document(_blocks(path, data.encoding), label)


def folder_name(path: Path) -> str:
    return path.absolute().parent.name


def read_texts(
    paths: list[Path], data: DataSettings, notes: Counter[str]
) -> Iterator[tuple[Path, int, Any]]:
    """Every text or pair of the files, empty ones too, with its file and its number there."""
    unlabelled = replace(data, label_column=None)
    for path in paths:
        for number, document in enumerate(read_documents(path, unlabelled, notes), start=1):
            texts = ["".join(document.blocks), *(text for _, text in document.parts)]
            first, *second = map(unix_line_ends, texts)
            yield path, number, (first, *second) if second else first


def guessed_files(paths: list[Path], data: DataSettings) -> list[Path]:
    texts = [] if data.encoding else [path for path in paths if suffix(path) != ".parquet"]
    return [path for path in texts if encoding_of(path) == LEGACY]


def note_reading(skipped: Mapping[str, int], guessed: list[Path]) -> None:
    if skipped:
        say("Skipped " + ", ".join(f"{kind}: {count:,}" for kind, count in skipped.items()))
    if guessed:
        more = f" and {len(guessed) - 1:,} more" * (len(guessed) > 1)
        warn(f"read as {LEGACY}, which is a guess: {guessed[0]}{more}. If wrong, set data.encoding")


def _blocks(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as stream:
        yield from iter(lambda: stream.read(BLOCK), "")
