"""The user's files: finding them, and reading each by its suffix."""

import glob
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..settings import DataSettings
from . import records
from .cells import Document
from .decoding import BLOCK, open_text, unix_line_ends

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


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(given: Any, key: str, notes: Counter[str]) -> list[Path]:
    """Each file once: a list in its own order, a folder or a glob in the order of names."""
    files: list[Path] = []
    for entry in given if isinstance(given, list) else [given]:
        named = Path(str(entry)).expanduser()
        # `Path.glob` takes no absolute pattern.
        matches = [named] if named.exists() else map(Path, glob.glob(str(named), recursive=True))  # noqa: PTH207
        found = [file for match in sorted(matches) for file in _files_under(match, notes)]
        if not found:
            wanted = f"holds no {', '.join(SUFFIXES)} file" if named.is_dir() else "matches no file"
            raise UserError(f"{key}: {entry} {wanted}")
        files += found
    return list(dict.fromkeys(files))


def _files_under(path: Path, notes: Counter[str]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if child.name.startswith("."):
            continue
        if child.is_dir() or suffix(child) in SUFFIXES:
            yield from _files_under(child, notes)
        else:
            notes["files of other kinds"] += 1


def read_documents(path: Path, data: DataSettings, notes: Counter[str]) -> Iterator[Document]:
    """A file of no known kind is one document, and the name of its folder is its label."""
    if reader := RECORD_READERS.get(suffix(path)):
        yield from reader(path, data, notes)
    else:
        yield Document(_blocks(path, data.encoding), data.label_column and folder_name(path))


def folder_name(path: Path) -> str:
    return path.absolute().parent.name


def read_texts(
    given: Any, key: str, data: DataSettings, notes: Counter[str]
) -> Iterator[tuple[Path, int, str]]:
    """Every text of the files, empty ones too, with its file and its number there."""
    unlabelled, paths = replace(data, label_column=None), find_files(given, key, notes)
    return (
        (path, number, unix_line_ends("".join(document.blocks)))
        for path in paths
        for number, document in enumerate(read_documents(path, unlabelled, notes), start=1)
    )


def _blocks(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as stream:
        yield from iter(lambda: stream.read(BLOCK), "")
