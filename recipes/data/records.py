"""The documents of files that hold many records: JSON Lines, JSON, CSV, TSV and Parquet.

Every cell stays the text that it was. The loaders of `datasets` guess types, and would turn `NA`
into a missing value, `007` into 7.0 and a date into a timestamp.
"""

import csv
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..base.errors import UserError, reason
from ..config.settings import DataSettings
from .cells import (
    Document,
    document_from,
    document_of,
    find_columns,
    has_text_column,
    named_columns,
    parse_json,
)
from .encodings import open_bytes, open_text

MAX_RECORD = 2**26  # characters in one line or cell
MAX_JSON = 2**28  # characters in a JSON file, which is parsed whole
HEADER_LINES = 20  # a header is looked for this far down
SEPARATORS = ",;\t|"


def _lines(stream: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), start=1):
        if len(line) > MAX_RECORD:
            raise UserError(
                f"{path}, line {number}: over {MAX_RECORD:,} characters; "
                "keep so long a document in a .txt file"
            )
        yield line


def read_json_lines(path: Path, data: DataSettings, notes: Counter[str]) -> Iterator[Document]:
    with open_text(path, data.encoding) as stream:
        is_one_list = stream.read(4096).lstrip().startswith("[")
    return read_json(path, data, notes) if is_one_list else _read_lines(path, data)


def _read_lines(path: Path, data: DataSettings) -> Iterator[Document]:
    with open_text(path, data.encoding) as stream:
        for number, line in enumerate(_lines(stream, path), start=1):
            if line.strip():
                where = f"{path}, line {number}"
                try:
                    record = parse_json(line.lstrip("\ufeff"), where)
                except json.JSONDecodeError as error:
                    raise UserError(
                        f"{where}, column {error.colno}: not JSON ({error.msg})"
                    ) from None
                yield document_of(record, data, where)


def read_json(path: Path, data: DataSettings, notes: Counter[str]) -> Iterator[Document]:
    with open_text(path, data.encoding) as stream:
        text = stream.read(MAX_JSON + 1)
    if len(text) > MAX_JSON:
        raise UserError(f"{path}: over {MAX_JSON:,} characters; save it as JSON Lines (.jsonl)")
    try:
        parsed = parse_json(text, str(path)) if text.strip() else []
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg})"
            ) from None
        yield from _read_lines(path, data)
        return
    for number, record in enumerate(_json_records(parsed, data, path), start=1):
        yield document_of(record, data, f"{path}, record {number}")


def _json_records(parsed: Any, data: DataSettings, path: Path) -> list[Any]:
    """The records of a list, a `{"data": [...]}` wrapper, a table of columns, or a lone record."""
    if not isinstance(parsed, dict):
        return parsed if isinstance(parsed, list) else [parsed]
    if has_text_column(parsed, data):
        names = list(find_columns(parsed, data, str(path)).values())
        if data.task in ("multilabel", "chat") and _is_one_cell(parsed[names[0]]):
            return [parsed]  # whose own cells are lists
        columns = {name: _cells(parsed[name]) for name in names}
        if len({len(cells) for cells in columns.values()}) > 1:
            raise UserError(f"{path}: the columns {list(columns)} differ in length")
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]
    lists = [name for name, value in parsed.items() if isinstance(value, list)]
    if len(lists) != 1:
        raise UserError(
            f"{path}: cannot tell which of {list(parsed)[:20]} holds the texts; "
            "set data.text_column"
        )
    return parsed[lists[0]]


def _is_one_cell(value: Any) -> bool:
    return isinstance(value, str) or (type(value) is list and any(type(v) is dict for v in value))


def _cells(column: Any) -> list[Any]:
    if isinstance(column, dict) and all(map(str.isdigit, column)):  # by row number, as from pandas
        return list(column.values())
    return column if isinstance(column, list) else [column]


def read_table(path: Path, data: DataSettings, notes: Counter[str]) -> Iterator[Document]:
    csv.field_size_limit(MAX_RECORD)
    quoting: Any = csv.QUOTE_MINIMAL if data.quoting else csv.QUOTE_NONE
    with open_text(path, data.encoding) as stream:
        lines = _lines(stream, path)
        head = list(itertools.islice(lines, HEADER_LINES))
        if not "".join(head).strip():
            return
        separator, skipped, indices, width = _layout(head, path, data, quoting)
        if titles := sum(
            bool(line.strip(SEPARATORS + " \n")) for line in head[: max(skipped - 1, 0)]
        ):
            notes["title rows above a header"] += titles
        body = itertools.chain(head[skipped:], lines)
        # Spaces after separators are padding if the header has them too.
        padded = bool(skipped) and 0 < head[skipped - 1].count(separator + " ") >= width - 1
        dialect: dict[str, Any] = {"quoting": quoting, "skipinitialspace": padded, "strict": True}
        reader = csv.reader(body, delimiter=separator, **dialect)
        line = skipped + 1
        try:
            for row in reader:
                if any(cell.strip() for cell in row[width:]):
                    raise UserError(
                        f"{path}, line {line}: more cells than the {width} of the first row; "
                        f"quote texts that hold {separator!r}, or set data.separator"
                    )
                if any(cell.strip() for cell in row):
                    cells = {key: row[at] if at < len(row) else "" for key, at in indices.items()}
                    yield document_from(cells, data, f"{path}, line {line}")
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line}: {error}; if quotes are plain text there, "
                "set data.quoting=false"
            ) from None


def _layout(
    head: list[str], path: Path, data: DataSettings, quoting: Any
) -> tuple[str, int, dict[str, int], int]:
    """The separator, the lines before the first record, the columns wanted and a row's width."""
    usual = "\t" if ".tsv" in path.name.lower() else ","
    given = "\t" if data.separator == "tab" else data.separator
    separators = given or usual + SEPARATORS

    if not data.header:
        firsts = {
            s: next(filter(any, csv.reader(head, delimiter=s, quoting=quoting)), [])
            for s in separators
        }
        splitting = [separator for separator, row in firsts.items() if len(row) > 1]
        if len(splitting) > 1:
            raise UserError(
                f"{path}, line 1: any of {splitting} may separate cells; set data.separator"
            )
        separator = splitting[0] if splitting else separators[0]
        width = len(firsts[separator])
        numbers = named_columns(data)
        if data.task == "chat":
            numbers.setdefault("data.label_column", "")
        for key, name in numbers.items():
            if name not in map(str, range(1, width + 1)):
                raise UserError(f"{path}: with data.header=false, set {key} to 1 to {width}")
        return separator, 0, {key: int(name) - 1 for key, name in numbers.items()}, width

    for number, line in enumerate(head, start=1):
        rows = {s: next(csv.reader([line], delimiter=s, quoting=quoting), []) for s in separators}
        for separator, row in sorted(rows.items(), key=lambda item: -len(item[1])):
            if has_text_column(row, data):
                names = find_columns(row, data, f"{path}, line {number}")
                width = max(index for index, cell in enumerate(row, start=1) if cell.strip())
                return separator, number, {k: row.index(name) for k, name in names.items()}, width
    first = next(line for line in head if line.strip()).strip()
    if data.task == "chat":
        find_columns(first.split(separators[0]), data, str(path))  # names the layouts
    raise UserError(
        f"{path}: no column {data.text_column!r} in a header; the file starts {first[:80]!r}. "
        "Set data.text_column to its name, or with data.header=false to its number"
    )


def read_parquet(path: Path, data: DataSettings, notes: Counter[str]) -> Iterator[Document]:
    import pyarrow.parquet

    with open_bytes(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            columns = list(find_columns(file.schema_arrow.names, data, str(path)).values())
            batches = file.iter_batches(batch_size=64, columns=columns)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, start=1):
                yield document_of(row, data, f"{path}, row {number}")
        except pyarrow.ArrowException as error:
            raise UserError(f"cannot read {path} as Parquet: {reason(error)}") from None
