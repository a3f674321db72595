"""Finds the user's shards, and tells from their names which are for training."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ...base.machine import user_path
from ...config.arguments import listed
from ...config.settings import DataSettings
from ..reading.finding import SHARD_SUFFIXES, files_of, fixed_part

ROLES = {"train": "train", "val": "valid", "valid": "valid", "validation": "valid", "test": "test"}
NAMED, PLAIN = "named", "plain"  # the user gave the file itself; its name has no word of `ROLES`


def assign_shards(data: DataSettings, skipped: Counter[str]) -> tuple[list[Path], list[Path]]:
    """The shards to train on, and those to validate on."""
    found = _find(data.train, "data.train", skipped)
    if data.valid:
        given = _find(data.valid, "data.valid", Counter())
        if "valid" in given.values():  # it may be the folder of the training shards too
            given = {
                path: role
                for path, role in given.items()
                if role in ("valid", NAMED) or (role == PLAIN and path not in found)
            }
        valid = list(given)
    else:
        valid = [path for path, role in found.items() if role == "valid"]
    held_out = {path.resolve() for path in valid}
    train = []
    for path, role in found.items():
        if role != NAMED and path.resolve() in held_out:
            continue
        if role in ("valid", "test"):
            skipped["shards named for validation or testing"] += 1
        else:
            train.append(path)
    return train, valid


def _find(given: Any, key: str, skipped: Counter[str]) -> dict[Path, str]:
    """Each shard once, with its role."""
    found: dict[Path, tuple[Path, str]] = {}
    for entry in listed(given):
        for file, role in _roles(entry, key, skipped).items():
            path = file.with_suffix(".bin") if file.suffix == ".idx" else file
            found.setdefault(path.resolve(), (path, role))
    return dict(found.values())


def _roles(entry: str, key: str, skipped: Counter[str]) -> dict[Path, str]:
    """Only the names below the folder that `entry` names count."""
    named = user_path(entry)
    for file in (named, Path(f"{named}.idx")):  # Megatron names a pair by its prefix
        if file.is_file():
            return {file: NAMED}
    depth = len((named if named.is_dir() else fixed_part(named)).parts)
    files = list(files_of(entry, key, skipped, SHARD_SUFFIXES))
    if not files:
        raise UserError(f"{key}: {entry} holds no .bin or .npy file")
    return {file: _role(" ".join(file.parts[depth:])) for file in files}


def _role(name: str) -> str:
    """The last word that says one decides: `test_run/train_0.bin` is for training."""
    words = reversed(re.findall("[a-z]+", name.lower()))
    return next((ROLES[word] for word in words if word in ROLES), PLAIN)
