"""The version of each stored format, the check that a reader makes, and stable hashes."""

import hashlib
import json
from pathlib import Path
from typing import Any

from . import migrate
from .errors import UserError, reason

Record = dict[str, Any]  # the content of a stored file, or a part of it

VERSIONS = {
    "model": 3,
    "checkpoint": 3,
    "command": 1,
    "files": 1,
    "summary": 1,
    "corpus": 1,
    "shard index": 1,
    "prepared": 1,
    "plan": 1,
    "results": 1,
    "bench": 1,
    "comparison": 1,
    "evaluation": 1,
    "predictions": 1,
    "generations": 1,
    "export": 1,
}


def current(stored: Any, kind: str, path: Path | str) -> Record:
    """`stored` in the current format. Raises if it is of a later one, or is not ours."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} is not a gatefuse {kind} file: it has no format_version")
    if version > VERSIONS[kind]:
        raise UserError(
            f"{path} has format_version {version}, and this gatefuse reads up to "
            f"{VERSIONS[kind]}: upgrade gatefuse"
        )
    return migrate.upgraded(kind, stored)


def read_json(path: Path, kind: str) -> Record:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {reason(error)}") from None
    return current(stored, kind, path)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
