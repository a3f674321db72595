"""Writes that a reader sees whole or not at all."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import UserError

ESCAPING = "backslashreplace"  # for a file name that is not UTF-8; JSON reads the escape back


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or a folder, which then takes the place of `path`.

    The draft's name is fixed, so that the next writer clears what a killed one left. Writers of
    one path must therefore take turns.
    """
    draft, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("draft", "old"))
    _remove(draft)
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")) if draft.is_dir() else [draft]:
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        if draft.is_dir() and path.exists():  # a rename cannot replace a folder
            _remove(old)
            path.rename(old)
        draft.replace(path)
        _remove(old)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        _remove(draft)


def remove_file(path: Path) -> None:
    """With any draft that a killed writer left of it."""
    for each in (path, path.with_name(f".{path.name}.draft")):
        each.unlink(missing_ok=True)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def make_folder(path: Path, key: str) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make {path}: {error.strerror}; choose another {key}") from None
    if not os.access(path, os.W_OK):
        raise UserError(f"cannot write in {path}; choose another {key}")
    return path


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8", ESCAPING)


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    """A new folder appears whole. One that is there keeps whatever else has been put into it."""
    if folder.exists():
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with replacing(folder / name) as draft:
                draft.write_bytes(content)
        return
    with replacing(folder) as draft:
        draft.mkdir(parents=True)
        for name, content in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)


def finite(value: Any) -> Any:
    """`value` with null for each NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json_line(row: Any) -> str:
    return json.dumps(finite(row), ensure_ascii=False) + "\n"


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors=ESCAPING) as stream:
        stream.writelines(map(_json_line, rows))


def append_json_lines(path: Path, rows: Iterable[Any]) -> None:
    """For logs. A kill may cut the last line."""
    try:
        with path.open("a", encoding="utf-8", errors=ESCAPING) as stream:
            stream.writelines(map(_json_line, rows))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(finite(value), indent=2, ensure_ascii=False) + "\n")


@dataclass(frozen=True)
class JsonLines:
    """The rows of a file, read only when they are asked for."""

    path: Path

    def __iter__(self) -> Iterator[Any]:
        with self.path.open("rb") as stream:
            yield from map(json.loads, stream)
