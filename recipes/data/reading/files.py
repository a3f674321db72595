"""The user's files, each read by its suffix."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ...base.terminal import say, warn
from ...config.settings import DataSettings
from . import records, tables
from .cells import Document, named_columns
from .encodings import BLOCK, LEGACY, SAMPLE, encoding_of, open_bytes, open_text, unix_line_ends
from .finding import SHARD_SUFFIXES, find_files, suffix
from .labels import label_of

Reader = Callable[[Path, DataSettings, Counter[str]], Iterator[Document]]
RECORD_READERS: dict[str, Reader] = {
    ".jsonl": records.read_json_lines,
    ".ndjson": records.read_json_lines,
    ".json": records.read_json,
    ".csv": tables.read_table,
    ".tsv": tables.read_table,
    ".xlsx": tables.read_workbook,
    ".parquet": records.read_parquet,
}


@dataclass(frozen=True)
class Files:
    paths: list[Path]
    data: DataSettings
    passed_over: Counter[str]
    texts_are_tables: bool

    @classmethod
    def find(cls, given: Any, key: str, data: DataSettings, beside: Any = None) -> "Files":
        """`beside` are other files that the same keys describe."""
        paths = find_files(given, key, passed_over := Counter[str]())
        _refuse_shards(paths, key, data)
        # The keys of a table are meant for text files if there is no other table.
        as_tables = bool(data.separator or not data.header) and not any(
            suffix(path) in (".csv", ".tsv", ".xlsx")
            for path in paths + find_files(beside, "data", Counter())
        )
        files = cls(paths, data, passed_over, as_tables)
        return files._in_class_folders() if data.label_column else files

    def _in_class_folders(self) -> "Files":
        """Without the text files, such as a README, that lie beside the folders of the classes."""
        texts = {path: path.absolute().parent for path in self.paths if not self.reader(path)}
        if len(folders := set(texts.values())) < 2:
            return self
        top = Path(os.path.commonpath([*folders]))
        kept = [path for path in self.paths if texts.get(path) != top]
        beside = Counter({"text files beside the class folders": len(self.paths) - len(kept)})
        return replace(self, paths=kept, passed_over=self.passed_over + beside)

    def reader(self, path: Path) -> Reader | None:
        """None for a file that is one document."""
        return RECORD_READERS.get(
            suffix(path), tables.read_table if self.texts_are_tables else None
        )

    def documents(self, path: Path, notes: Counter[str]) -> Iterator[Document]:
        """A plain text's label is the name of its folder."""
        data = self.data
        if reader := self.reader(path):
            yield from reader(path, data, notes)
        elif data.task == "chat" or data.pair_column:
            wanted = "finetune.task=chat" if data.task == "chat" else "data.pair_column"
            raise UserError(f"{path} is plain text, and {wanted} reads {', '.join(RECORD_READERS)}")
        else:
            label = data.label_column and label_of(folder_name(path), data, f"the folder of {path}")
            yield Document(_blocks(path, data.encoding), label)

    def texts(self, notes: Counter[str]) -> Iterator[tuple[Path, int, Any]]:
        """Every text or pair, empty ones too, with its file and its number there."""
        for path in self.paths:
            for number, document in enumerate(self.documents(path, notes), start=1):
                texts = ["".join(document.blocks), *(text for _, text in document.parts), ""]
                first, second = map(unix_line_ends, texts[:2])
                yield path, number, (first, second) if self.data.pair_column else first

    def guessed(self) -> list[Path]:
        """Those whose encoding is a guess."""
        texts = [path for path in self.paths if suffix(path) not in (".parquet", ".xlsx")]
        return [] if self.data.encoding else [path for path in texts if encoding_of(path) == LEGACY]

    def describe(self) -> str:
        count = f"{len(self.paths):,} file{'s' * (len(self.paths) != 1)}"
        if not any(map(self.reader, self.paths)):
            return f"{count} of plain text"
        if self.data.task == "chat" and not self.data.label_column:
            return f"{count} of conversations"
        names = list(map(repr, named_columns(self.data).values()))
        return f"{count}, column{'s' * (len(names) > 1)} {' and '.join(names)}"

    def doubts(self) -> list[str]:
        columns = {"text_column": ("text",), "label_column": (None, "label")}
        typed = [key for key, usual in columns.items() if getattr(self.data, key) not in usual]
        if not typed or any(map(self.reader, self.paths)):
            return []
        return [f"data.{typed[0]} is not read from plain text: for a table, set data.separator"]


def folder_name(path: Path) -> str:
    return path.absolute().parent.name


def _refuse_shards(paths: list[Path], key: str, data: DataSettings) -> None:
    """Small 16-bit ids would pass for UTF-16. Text that only has a shard's suffix is still read."""
    for path in (path for path in paths if suffix(path) in SHARD_SUFFIXES and not data.encoding):
        with open_bytes(path) as stream:
            has_nul = b"\0" in stream.read(SAMPLE)
        if has_nul or encoding_of(path) is None:
            raise UserError(
                f"{key}: {path} looks like token ids, which data=tokens reads. "
                "If it is text, set data.encoding"
            )


def note_reading(notes: Mapping[str, int], guessed: list[Path], doubts: list[str]) -> None:
    if skipped := [f"{kind}: {count:,}" for kind, count in notes.items() if kind != tables.MERGED]:
        say(f"Skipped {', '.join(skipped)}")
    if merged := notes.get(tables.MERGED):
        warn(f"{tables.MERGED}: {merged:,}. If quotes are plain text, set data.quoting=false")
    if guessed:
        more = f" and {len(guessed) - 1:,} more" * (len(guessed) > 1)
        warn(f"read as {LEGACY}, which is a guess: {guessed[0]}{more}. If wrong, set data.encoding")
    for doubt in doubts:
        warn(doubt)


def _blocks(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as stream:
        yield from iter(lambda: stream.read(BLOCK), "")
