"""Files of ready token ids: where in a file they lie, and how wide they are.

| Maker | Before the ids |
|---|---|
| nanoGPT | Nothing |
| llm.c, modded-nanogpt | 256 int32, which start with a magic number, a version and the count |
| Megatron | Nothing; an `.idx` beside the file has their type, and where each document starts |
| NumPy | The `.npy` header |
"""

import io
import math
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from ...base.errors import UserError, reason

LLMC_HEADER_BYTES = 1024
# By magic number: the version, the type, and for Llama 3 the id that begins each document.
LLMC_FORMATS = {20240520: (1, "<u2", None), 20240801: (7, "<u4", 128000)}
# The magic numbers of llm.c's models, debug states, tokenizers, benchmarks and training states.
LLMC_OTHERS = (20240326, 20240327, 20240328, 20240522, 20240527, 20240803)
ZIP_MAGIC = b"PK\3\4"  # as torch.save writes
# What Megatron and NeMo leave beside their data, such as HASH-GPTDataset-train-sample_index.npy.
INDEX_NAME = re.compile(r"[-_.](doc(ument)?|sample|shuffle|dataset)_(index|idx)\.npy$|\.idx\.npy$")
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
NPY_HEADER_BYTES = 10_000  # at most, which is NumPy's own limit
RAW_TYPES = {"uint16": "<u2", "uint32": "<u4"}
SAMPLE_BYTES, ENOUGH_IDS = 2**16, 16  # for telling a raw file's width
DOCUMENTS_AT_ONCE = 2**12


@dataclass(frozen=True)
class FileArray:
    """An array in a file, mapped only while it is looked at.

    A lasting map would keep each page that was ever read in the process's resident memory, and a
    descriptor open for each of thousands of shards.
    """

    path: Path
    dtype: np.dtype
    offset: int  # in bytes
    size: int  # in items

    @property
    def end(self) -> int:
        return self.offset + self.size * self.dtype.itemsize

    def mapped(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The items from `start` up to `stop`."""
        count = len(range(self.size)[start:stop])
        if not count:
            return np.empty(0, self.dtype)
        first = self.offset + start * self.dtype.itemsize
        lead = first % mmap.ALLOCATIONGRANULARITY
        length = lead + count * self.dtype.itemsize
        try:
            with self.path.open("rb", buffering=0) as file:
                pages = mmap.mmap(
                    file.fileno(), length, access=mmap.ACCESS_READ, offset=first - lead
                )
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {self.path} any more: {reason(error)}") from None
        return np.frombuffer(pages, self.dtype, count, lead)


@dataclass(frozen=True)
class MegatronIndex:
    pointers: FileArray  # where each sequence starts in the `.bin`, in bytes
    documents: FileArray  # each one's first sequence


@dataclass(frozen=True)
class Shard:
    ids: FileArray
    layout: str
    megatron: MegatronIndex | None = None
    boundary_id: int | None = None  # if its header implies one

    @property
    def files(self) -> list[Path]:
        return [self.ids.path, self.megatron.pointers.path] if self.megatron else [self.ids.path]

    def document_starts(self) -> Iterator[np.ndarray]:
        """The places among the ids that an `.idx` lists, some thousands at a time."""
        index = self.megatron
        if not index:
            return
        previous = 0
        for first in range(0, index.documents.size, DOCUMENTS_AT_ONCE):
            sequences = index.documents.mapped(first, first + DOCUMENTS_AT_ONCE)
            sequences = sequences[(sequences >= 0) & (sequences < index.pointers.size)]
            starts = index.pointers.mapped()[sequences] // self.ids.dtype.itemsize
            if (np.diff(starts, prepend=previous, append=self.ids.size) < 0).any():
                raise UserError(f"{index.pointers.path} is damaged: its documents are out of order")
            previous = starts.max(initial=previous)
            yield starts


def is_side_file(path: Path) -> bool:
    """Whether it is another program's index, model or tokenizer, under the suffix of a shard."""
    if INDEX_NAME.search(path.name):
        return True
    if path.suffix != ".bin" or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(4)
    if path.name.startswith(("pytorch_model", "training_args", "optimizer")) and head == ZIP_MAGIC:
        return True
    return int.from_bytes(head, "little") in LLMC_OTHERS and not path.with_suffix(".idx").exists()


def open_shards(keys: dict[Path, str], dtype: str | None, vocab_size: int) -> dict[Path, Shard]:
    """`keys` has the key that named each file. Raw files that show no width take the others'."""
    shards, widths = {}, {}
    for path, key in keys.items():
        try:
            if shard := _described(path):
                shards[path] = shard
            else:
                widths[path] = dtype or _apparent_width(path, vocab_size)
        except (OSError, UserError) as error:
            raise UserError(f"{key}: {reason(error)}") from None
    shown = {width for width in widths.values() if width}
    for path, width in widths.items():
        if width is None and len(shown) != 1:
            raise UserError(
                f"{keys[path]}: cannot tell whether the ids in {path} have 16 or 32 bits: "
                "set data.dtype to uint16 or uint32"
            )
        shards[path] = _raw(path, width or min(shown), keys[path])
    return shards


def _described(path: Path) -> Shard | None:
    """The shard, if a header or an `.idx` describes it."""
    if path.suffix not in (".bin", ".npy"):
        raise UserError(
            f"{path} is no .bin or .npy file. Unpack a compressed shard; for text, use data=files"
        )
    size = path.stat().st_size
    if not size:
        raise UserError(f"{path} is empty")
    with path.open("rb") as file:
        head = file.read(12).ljust(12, b"\0")
    magic, version, count = struct.unpack("<3I", head)
    if head.startswith(npy.MAGIC_PREFIX):
        shard = _numpy(path)
    elif magic in LLMC_FORMATS:
        known, dtype, boundary_id = LLMC_FORMATS[magic]
        if version != known:
            raise UserError(f"{path} has an llm.c header of version {version}, not {known}")
        ids = FileArray(path, np.dtype(dtype), LLMC_HEADER_BYTES, count)
        shard = Shard(ids, "llm.c", boundary_id=boundary_id)
    elif path.with_suffix(".idx").exists():
        shard = _megatron(path, path.with_suffix(".idx"))
    else:
        return None
    if size != shard.ids.end:
        fault = "truncated" if size < shard.ids.end else "too long"
        witness = ".idx" if shard.megatron else "header"
        raise UserError(
            f"{path} is {fault}: it has {size:,} bytes, and its {witness} says {shard.ids.end:,}. "
            "Copy or make it again"
        )
    return shard


def _numpy(path: Path) -> Shard:
    with path.open("rb") as file:  # NumPy would read as much as a damaged header claims to hold
        head = io.BytesIO(file.read(NPY_HEADER_BYTES))
    try:
        is_first_version = npy.read_magic(head) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, by_column, dtype = read(head)
    except (ValueError, SyntaxError, TokenError) as error:  # the header is Python
        raise UserError(f"{path} is truncated or damaged: {reason(error)}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
        raise UserError(
            f"{path} holds {dtype} of shape {shape}: "
            "save token ids as integers, flat or as rows in C order"
        )
    return Shard(FileArray(path, dtype, head.tell(), math.prod(shape)), "NumPy")


def _megatron(path: Path, idx: Path) -> Shard:
    with idx.open("rb") as file:
        header = file.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, documents = MEGATRON_HEADER.unpack(header)
    if (magic, version) != (MEGATRON_MAGIC, 1) or code not in MEGATRON_TYPES:
        raise UserError(f"{idx} is not Megatron's index of integer ids, or is truncated")
    lengths = FileArray(idx, np.dtype("<i4"), MEGATRON_HEADER.size, sequences)
    pointers = FileArray(idx, np.dtype("<i8"), lengths.end, sequences)
    firsts = FileArray(idx, np.dtype("<i8"), pointers.end, documents)
    if idx.stat().st_size < firsts.end:
        raise UserError(f"{idx} is truncated: copy or make it again")
    dtype = np.dtype(MEGATRON_TYPES[code])
    count = int(pointers.mapped()[-1] // dtype.itemsize + lengths.mapped()[-1]) if sequences else 0
    return Shard(FileArray(path, dtype, 0, count), "Megatron", MegatronIndex(pointers, firsts))


def _apparent_width(path: Path, vocab_size: int) -> str | None:
    """Read as 16 bits, every second word of 32-bit ids is a high half, and so next to nothing."""
    words = np.fromfile(path, "<u2", SAMPLE_BYTES // 2)
    is_large = words > (vocab_size - 1) >> 16
    low, high = is_large[0::2].sum(), is_large[1::2].sum()
    if low + high < ENOUGH_IDS:
        return None
    return "uint32" if 2 * high < low else "uint16"


def _raw(path: Path, width: str, key: str) -> Shard:
    dtype = np.dtype(RAW_TYPES[width])
    count, rest = divmod(path.stat().st_size, dtype.itemsize)
    if rest:
        raise UserError(
            f"{key}: {path} is truncated: it ends inside a {width} id. "
            "Copy or make it again, or set data.dtype"
        )
    return Shard(FileArray(path, dtype, 0, count), "raw")
