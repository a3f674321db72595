"""Token ids written as each maker of shards writes them."""

import struct
from pathlib import Path

import numpy as np

END = 256  # of the byte tokenizer


def some_ids(count=3000, seed=0):
    """Lower-case letters, in documents that each start with `END`."""
    random = np.random.default_rng(seed)
    ids = np.where(random.random(count) < 0.04, END, random.integers(97, 123, count))
    ids[0] = END
    return ids


def raw(stem, ids, dtype="<u2"):
    np.asarray(ids, dtype).tofile(f"{stem}.bin")
    return Path(f"{stem}.bin")


def llmc(stem, ids, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = (20240520, 1, len(ids)) if dtype == "<u2" else (20240801, 7, len(ids))
    Path(f"{stem}.bin").write_bytes(header.tobytes() + np.asarray(ids, dtype).tobytes())
    return Path(f"{stem}.bin")


def npy(stem, ids, dtype="<u2"):
    np.save(f"{stem}.npy", np.asarray(ids, dtype))
    return Path(f"{stem}.npy")


def megatron_documents(stem, documents, dtype="<u2"):
    """Each document is two sequences, as with `--split-sentences`."""
    sequences = [half for document in documents for half in np.array_split(document, 2)]
    lengths = np.array([len(each) for each in sequences], "<i4")
    pointers = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    firsts = np.arange(0, len(sequences) + 1, 2)
    counts = struct.pack("<QBQQ", 1, 8 if dtype == "<u2" else 4, len(sequences), len(firsts))
    tables = lengths.tobytes() + pointers.astype("<i8").tobytes() + firsts.astype("<i8").tobytes()
    Path(f"{stem}.idx").write_bytes(b"MMIDIDX\0\0" + counts + tables)
    return raw(stem, np.concatenate(sequences), dtype)


def megatron(stem, ids, dtype="<u2"):
    """As with `--append-eod`."""
    return megatron_documents(stem, np.split(ids, np.flatnonzero(ids[:-1] == END) + 1), dtype)


LAYOUTS = [raw, llmc, npy, megatron]
