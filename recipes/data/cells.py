"""A record's text and label, found by the names of their columns."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..base.errors import UserError
from ..config.settings import DataSettings


class Document(NamedTuple):
    blocks: Iterable[str]  # so that a huge text needs no memory
    label: str | None = None  # None where labels are not read, and empty where one is missing


def same_name(a: str, b: str) -> bool:
    return a.strip().casefold() == b.strip().casefold()


def wanted_columns(data: DataSettings) -> dict[str, str]:
    """The name of each column to read, by the key that sets it."""
    names = {"data.text_column": data.text_column, "data.label_column": data.label_column}
    return {key: name for key, name in names.items() if name is not None}


def find_column(names: Iterable[str], wanted: str, key: str, where: str) -> str:
    names = list(names)
    matches = [name for name in names if name == wanted] or [
        name for name in names if same_name(name, wanted)
    ]
    if len(matches) != 1:
        problem = "several columns" if matches else "no column"
        raise UserError(f"{where}: {problem} {wanted!r} among {names[:20]}; set {key}")
    return matches[0]


def document_of(record: Any, data: DataSettings, where: str) -> Document:
    """`record` is a mapping, or a bare text. A null is an empty cell."""
    record = record if isinstance(record, Mapping) else {data.text_column: record}
    cells = []
    for key, name in wanted_columns(data).items():
        cell = record[name if name in record else find_column(record, name, key, where)]
        if key == "data.label_column" and isinstance(cell, int | float):
            cell = json.dumps(cell)
        if not isinstance(cell, str | None):
            kind = type(cell).__name__
            raise UserError(f"{where}: found a {kind} where text should be; set {key}")
        try:
            (cell or "").encode()
        except UnicodeEncodeError as error:
            raise UserError(f"{where}: the text has half a character at {error.start}") from None
        cells.append(cell or "")
    return Document(cells[:1], *cells[1:])
