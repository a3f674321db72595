"""A file's bytes as text, however it was compressed and encoded."""

import codecs
import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import cchardet
from xopen import xopen

from ...base.errors import UserError, reason
from .archives import archive_of, open_member

SAMPLE = 2**16  # bytes
CONTINUATIONS = bytes(range(0x80, 0xC0))  # in UTF-8, the bytes of a character after its first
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
    name = codecs.lookup(encoding).name if encoding else encoding_of(path)
    if name is None:
        raise UserError(
            f"{path} holds binary data, or text in an encoding that cannot be detected, such as "
            "UTF-16 with no byte order mark: if it is text, set data.encoding, as to utf-16-le"
        )
    with open_bytes(path) as stream:
        try:
            yield io.TextIOWrapper(stream, "utf-8-sig" if name == "utf-8" else name)
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {name} text ({reason(error)}): fix it, or set data.encoding"
            ) from None


def unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(path: Path) -> str | None:
    """Python's name for the file's encoding. None if it has no such name, or the file no text."""
    start, sample = _samples(path)
    try:
        name = codecs.lookup(_guess(sample) or "utf-8").name
    except LookupError:
        return None
    text = start.decode(name, "replace")[:4096]
    is_binary = len(CONTROL.findall(text)) > max(len(text) / 20, 1)
    return None if is_binary else name


def _guess(sample: bytes) -> str | None:
    """None for valid UTF-8, which cchardet can take for a code page if it has few accents."""
    try:
        sample.decode()
    except UnicodeDecodeError:
        return cchardet.detect(sample)["encoding"]
    return None


def telling_words(path: Path, encoding: str) -> list[str]:
    """A few words that are not ASCII, by which a reader sees whether `encoding` is right."""
    words = _samples(path)[1].decode(encoding, "replace").split()
    return list(dict.fromkeys(word[:20] for word in words if not word.isascii()))[:3]


def _samples(path: Path) -> tuple[bytes, bytes]:
    """The file's first block, and two from the first that is not ASCII, if there is one."""
    with open_bytes(path) as stream:
        start = block = stream.read(SAMPLE)
        while block and block.isascii():
            block = stream.read(SAMPLE)
        following = stream.read(SAMPLE)
    if len(following) == SAMPLE:  # a character that is cut would count against UTF-8
        following = following.rstrip(CONTINUATIONS)[:-1]
    return start, block + following
