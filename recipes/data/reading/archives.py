"""A zip file as a folder: `texts.zip/a/b.txt` is the path of a member."""

import functools
import zipfile
from pathlib import Path
from typing import IO

from ...base.errors import UserError, reason
from ..cache import stamp


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def archive_of(path: Path) -> Path | None:
    return next(filter(is_archive, path.parents), None)


def members(archive: Path) -> list[Path]:
    """In the order of names, and without hidden files, as for a folder."""
    return sorted(_opened(archive, *stamp(archive))[1])


def open_member(archive: Path, member: Path) -> IO[bytes]:
    file, entries = _opened(archive, *stamp(archive))
    return file.open(entries[member])


@functools.lru_cache(maxsize=1)  # or each member would cost a reading of the whole index
def _opened(archive: Path, *_: object) -> tuple[zipfile.ZipFile, dict[Path, zipfile.ZipInfo]]:
    try:
        file = zipfile.ZipFile(archive)
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise UserError(f"cannot read {archive}: {reason(error)}") from None
    entries = {}
    for entry in file.infolist():
        parts = [part for part in entry.filename.replace("\\", "/").split("/") if part.strip(".")]
        if parts and not entry.is_dir() and not any(part.startswith(".") for part in parts):
            entries[archive.joinpath(*parts)] = entry
    return file, entries
