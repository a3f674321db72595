"""Where documents come from: the standard library, the user's files, or a hub."""

import functools
import os
import re
import sysconfig
import tokenize
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...base.errors import UserError, reason
from ...config.settings import DataSettings
from ..cache import remembered
from .archives import archive_of
from .cells import Document, document_of, named_columns
from .encodings import file_digest
from .files import Files, folder_name
from .finding import suffix

NOT_STDLIB = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}

Documents = Iterator[Document]


@dataclass(frozen=True)
class Reading:
    """What to tell the user of a source, whether or not its tokens are in the cache."""

    described: str
    passed_over: Counter[str] = field(default_factory=Counter)
    guessed: list[Path] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    identity: Any  # plain values that change when the content does
    read: Callable[[Counter[str]], Documents]  # counts what it skips, by kind
    reading: Reading


def open_sources(data: DataSettings, cache_dir: Path) -> tuple[Source, Source | None]:
    """The training source, and the validation source if there is a separate one."""
    if data.source == "stdlib":
        if data.task not in ("pretrain", "classify") or data.pair_column:
            raise UserError("data=stdlib has one text and one label a file: use data=files")
        return _stdlib(labelled=data.label_column is not None), None
    if data.source == "hub":
        valid = _hub(data, data.valid_split, "data.valid_split") if data.valid_split else None
        return _hub(data, data.train_split, "data.train_split"), valid
    train = Files.find(data.train, "data.train", data, data.valid)
    if not data.valid:
        return _files(train, f"data.train ({data.train})", cache_dir, []), None
    held_out = Files.find(data.valid, "data.valid", data, data.train)
    both = set(map(Path.resolve, train.paths)).intersection(map(Path.resolve, held_out.paths))
    doubts = [f"{path} is in data.train too, so its scores flatter" for path in sorted(both)[:1]]
    valid = _files(held_out, f"data.valid ({data.valid})", cache_dir, doubts)
    return _files(
        train, f"data.train ({data.train})", cache_dir, []
    ) if data.train else valid, valid


def _stdlib(labelled: bool) -> Source:
    """A file's label is its top-level package."""
    root, paths = Path(sysconfig.get_path("stdlib")), []
    for folder, children, names in os.walk(root):
        children[:] = sorted(set(children) - NOT_STDLIB)
        paths += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]

    def read(notes: Counter[str]) -> Documents:
        for path in paths:
            package = "" if path.parent == root else path.relative_to(root).parts[0]
            with tokenize.open(path) as stream:
                yield Document([stream.read()], package if labelled else None)

    digests, reading = list(map(file_digest, paths)), Reading(f"{len(paths):,} files")
    return Source("the Python standard library", digests, read, reading)


def _files(files: Files, name: str, cache_dir: Path, doubts: list[str]) -> Source:
    data, paths = files.data, files.paths

    def read(notes: Counter[str]) -> Documents:
        for path in paths:
            yield from files.documents(path, notes)

    def survey() -> list[Any]:
        return [list(map(file_digest, paths)), list(map(str, files.guessed()))]

    stored = list(dict.fromkeys(archive_of(path) or path for path in paths))
    digests, guessed = remembered(cache_dir, [*map(str, paths), data.encoding], stored, survey)
    options = [data.text_column, data.encoding, data.separator, data.header, data.quoting]
    kinds = [(suffix(path), data.label_column and folder_name(path)) for path in paths]
    identity = [options, files.texts_are_tables, kinds, digests]
    reading = Reading(
        files.describe(), files.passed_over, [*map(Path, guessed)], doubts + files.doubts()
    )
    return Source(name, identity, read, reading)


def _hub(data: DataSettings, split: str, key: str) -> Source:
    if data.document_start and (data.task == "chat" or data.pair_column):
        raise UserError("data.document_start joins single texts, not pairs or conversations")
    name = f"{data.name}, split {split}"
    identity = [data.name, data.subset, data.revision, split, data.text_column, data.document_start]
    if (folder := Path(data.name or "")).is_dir():
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        identity += [f"{path.relative_to(folder)} {file_digest(path)}" for path in files]

    @functools.cache
    def stream() -> Any:
        import datasets

        datasets.disable_progress_bars()
        return datasets.load_dataset(
            data.name, data.subset, split=split, revision=data.revision, streaming=True
        )

    def read(notes: Counter[str]) -> Documents:
        try:
            rows = enumerate(map(_with_class_names(stream().features), stream()), start=1)
            documents = (document_of(row, data, f"{name}, row {n}") for n, row in rows)
            yield from _joined(documents, data.document_start) if data.document_start else documents
        except UserError:
            raise
        except Exception as error:  # `datasets` passes on the errors of many libraries
            raise UserError(
                f"cannot read {name}: {reason(error.__cause__ or error)}. "
                f"Check data.name, data.subset, {key} and the network"
            ) from error

    columns = " and ".join(map(repr, named_columns(data).values()))
    described = "conversations" if data.task == "chat" else f"the column {columns}"
    return Source(name, identity, read, Reading(described))


def _with_class_names(features: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """The hub stores a class as its number, and a missing one as -1."""
    items = {column: getattr(each, "feature", each) for column, each in (features or {}).items()}
    names = {
        column: dict(enumerate(item.names))
        for column, item in items.items()
        if hasattr(item, "names")
    }

    def named(cell: Any, by_number: dict[int, str]) -> Any:
        return [*map(by_number.get, cell)] if isinstance(cell, list) else by_number.get(cell)

    return lambda row: row | {column: named(row[column], names[column]) for column in names}


def _joined(rows: Documents, document_start: str) -> Documents:
    """For data sets that hold a line a row. A document has the label of its first row."""
    lines: list[str] = []
    label = None
    for row in rows:
        line = "".join(row.blocks)
        if lines and re.fullmatch(document_start, line):
            yield Document(lines, label)
            lines = []
        label = label if lines else row.label
        lines.append(line)
    if lines:
        yield Document(lines, label)
