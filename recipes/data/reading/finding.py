"""From a key's value to files: folders, globs and archives, with each file once."""

import functools
import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...base import ownership
from ...base.errors import UserError
from ...base.machine import user_path
from ...config.arguments import listed
from ..cache import is_cache
from .archives import is_archive, members

SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
# Beside other files, these often hold the same data again, or a list of those files.
CONTAINER_SUFFIXES = (".zip", ".xlsx")
CONTAINERS = "archives and workbooks beside other files, which are read if you name them"
SHARD_SUFFIXES = (".bin", ".idx", ".npy")
SHARDS = "token shards, which data=tokens reads"
SIDE_FILES = "side files of other programs"
SIDE_NAMES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")  # of `datasets`
OURS = "files and folders that gatefuse wrote"
PASSED_OVER = dict.fromkeys(CONTAINER_SUFFIXES, CONTAINERS) | dict.fromkeys(SHARD_SUFFIXES, SHARDS)


def suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())).suffix


def find_files(given: Any, key: str, notes: Counter[str]) -> list[Path]:
    """A list in its own order; a folder, a glob or an archive in the order of names."""
    files: dict[Any, Path] = {}
    for entry in listed(given):
        for suffixes in (SUFFIXES, CONTAINER_SUFFIXES):
            passed: Counter[str] = Counter()
            found = list(files_of(entry, key, passed, suffixes))
            if found:
                break
        else:
            hint = f", but {SHARDS}" if SHARDS in passed else ""
            raise UserError(f"{key}: {entry} holds no {', '.join(SUFFIXES)} file{hint}")
        notes.update(passed)
        for file in found:
            if not file.is_file():
                raise UserError(f"{key}: {file} is a pipe, a device or a broken link: give a file")
            for each in _unpacked(file, key, notes):
                files.setdefault((identity_of(file), each.relative_to(file)), each)
    return list(files.values())


def _unpacked(file: Path, key: str, notes: Counter[str]) -> list[Path]:
    if not is_archive(file):
        return [file]
    inside = [each for each in members(file) if suffix(each) in (*SUFFIXES, ".xlsx")]
    if not inside:
        raise UserError(f"{key}: {file} holds no {', '.join(SUFFIXES)} file")
    notes += Counter({"files of other kinds": len(members(file)) - len(inside)})
    return inside


def identity_of(path: Path) -> Any:
    """The same under every name and link of a file or a folder."""
    status = path.stat()
    return status.st_dev, status.st_ino or path.resolve()


def fixed_part(pattern: Path) -> Path:
    """A glob up to its first wildcard."""
    return Path(*itertools.takewhile(lambda part: not glob.has_magic(part), pattern.parts))


def _glob(pattern: Path) -> Iterator[Path]:
    """`glob`'s own `**` goes round a loop of links, and `Path.glob`'s follows no link."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.glob(str(pattern)))  # noqa: PTH207
        return
    at = pattern.parts.index("**")
    rest = pattern.parts[at + 1 :]
    seen = set()
    for top in _glob(Path(*pattern.parts[:at])):
        for folder, children, _ in os.walk(top, followlinks=True):
            if identity_of(Path(folder)) in seen:
                children.clear()
                continue
            seen.add(identity_of(Path(folder)))
            children[:] = sorted(name for name in children if not name.startswith("."))
            if not rest:
                yield Path(folder)
            yield from _glob(Path(glob.escape(folder), *(rest or ["*"])))


def files_of(
    entry: str, key: str, notes: Counter[str], suffixes: tuple[str, ...]
) -> Iterator[Path]:
    """What `entry` matches, and the files with one of `suffixes` in the folders that it matches."""
    pattern = user_path(entry)
    matches = [pattern] if pattern.exists() else sorted(_glob(pattern))
    if not matches:
        raise UserError(f"{key}: {entry} matches no file")
    fixed = fixed_part(pattern)
    seen: set[Any] = set()
    names, is_our_folder = functools.cache(_our_names), functools.cache(_is_our_folder)
    for match in matches:
        below = [each for each in (match, *match.parents) if fixed in each.parents]
        is_ours = any(is_our_folder(each) or each.name in names(each.parent) for each in below)
        # A name that is spelled out is read, whoever wrote it.
        if match.name != pattern.name and is_ours:
            notes[OURS] += 1
        elif match.is_dir():
            yield from _walk(match, notes, suffixes, seen)
        else:
            yield match


def _our_names(folder: Path) -> set[str]:
    names = {name.partition("/")[0] for name in ownership.written(folder)}
    return names | {ownership.RECORD, "wandb"} if names else names


def _is_our_folder(path: Path) -> bool:
    """A run's or the cache's. One that only holds some results of ours may hold data too."""
    return path.is_dir() and (is_cache(path) or "config.yaml" in ownership.written(path))


def _walk(
    folder: Path, notes: Counter[str], suffixes: tuple[str, ...], seen: set[Any]
) -> Iterator[Path]:
    if identity_of(folder) in seen:
        return
    seen.add(identity_of(folder))
    ours = _our_names(folder)
    for child in sorted(each for each in folder.iterdir() if not each.name.startswith(".")):
        if child.name in ours or _is_our_folder(child):
            notes[OURS] += 1
        elif child.is_dir():
            yield from _walk(child, notes, suffixes, seen)
        elif child.name in SIDE_NAMES:
            notes[SIDE_FILES] += 1
        elif suffix(child) in suffixes:
            yield child
        else:
            notes[PASSED_OVER.get(suffix(child), "files of other kinds")] += 1
