"""A file's bytes as text, however it was compressed and encoded."""

import codecs
import contextlib
import hashlib
import io
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes
from xopen import xopen

from ...base.errors import UserError, reason
from .archives import archive_of, open_member

BLOCK, SAMPLE = 2**20, 2**16
LEGACY = "cp1252"  # the only guess that the bytes cannot confirm
ENCODINGS = ["utf_8", "utf_16", "utf_32", LEGACY]
UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]  # tried only on a sample with NULs
CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with _unnamed(path) as file:
            yield xopen(file, "rb", threads=0)
    except UserError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise UserError(f"cannot read {path}: {reason(error)}") from None


def _unnamed(path: Path) -> IO[bytes]:
    """xopen goes by the content only if the stream has no name, and a name can be wrong."""
    if archive := archive_of(path):
        member: Any = open_member(archive, path)
        member.name = ""
        return member
    return os.fdopen(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb")


def file_digest(path: Path) -> str:
    with open_bytes(path) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Decodes strictly. Every line end reads as a line feed, and a byte order mark is dropped."""
    name = encoding or encoding_of(path)
    if name is None:
        raise UserError(
            f"{path} holds binary data, or text that is not wholly in one UTF or in {LEGACY}: "
            "mend the file, or set data.encoding"
        )
    name = codecs.lookup(name).name
    with open_bytes(path) as stream:
        try:
            yield io.TextIOWrapper(stream, "utf-8-sig" if name == "utf-8" else name)
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {name} text ({reason(error)}): set data.encoding"
            ) from None


def unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(path: Path) -> str | None:
    """Named from the first block that is not ASCII, since ASCII says nothing of the rest."""
    with open_bytes(path) as stream:
        blocks = iter(lambda: stream.read(SAMPLE), b"")
        sample = next(blocks, b"")
        if sample.isascii() and b"\0" not in sample:
            sample = next((block for block in blocks if not block.isascii()), sample)
    candidates = ENCODINGS + UNMARKED * (b"\0" in sample)
    cuts = range(4 if len(sample) == SAMPLE else 1)  # a block may end inside a character
    options = {"cp_isolation": candidates, "threshold": math.inf, "preemptive_behaviour": False}
    matches = sorted(m for cut in cuts for m in from_bytes(sample[: len(sample) - cut], **options))  # type: ignore[arg-type]
    match = min(matches, key=lambda each: each.encoding == LEGACY, default=None)
    if match is None or len(CONTROL.findall(head := str(match)[:4096])) > max(len(head) / 20, 1):
        return None
    if match.encoding == LEGACY:  # which takes any bytes: another code page's, or damaged UTF-8
        as_utf8 = re.sub("[\x00-\x7f]", "", sample.decode(errors="replace"))
        if match.chaos > 1 or as_utf8.count("\ufffd") < 0.95 * len(as_utf8):
            return None
    return match.encoding
