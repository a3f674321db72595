"""`data=tokens`: every layout of shards, their index, and runs on them."""

import os
import tempfile
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import gatefuse
from gatefuse.recipes.base.errors import UserError
from gatefuse.recipes.config.sections import DataSettings
from gatefuse.recipes.data.loading import load
from gatefuse.recipes.data.shards import corpus as shard_corpus
from gatefuse.recipes.data.shards import index as shard_index
from gatefuse.recipes.data.shards import layout as shards
from gatefuse.recipes.data.tokens.tokenizer import Tokenizer
from gatefuse.recipes.tasks.next_token import TrainingBatches
from preparing import corpus_of
from running import metric, refusal, train
from sharding import END, LAYOUTS, llmc, megatron, megatron_documents, npy, raw, some_ids

IDS, BYTES = some_ids(), Tokenizer.of_bytes()


def opened(train, tokenizer=BYTES, **options):
    return load(DataSettings("tokens", str(train), **options), tokenizer, Path("cache"))


def all_ids(corpus):
    return [*corpus.train.tokens[:], *corpus.valid.tokens[:]]


def tokenizer_of(size):
    vocabulary = {f"w{number}": number for number in range(size - 1)}
    return Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0")))


@given(
    st.lists(st.integers(1, 29), max_size=4, unique=True),
    st.lists(st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(["<u2", "<u4"])), min_size=5),
)
def test_the_same_ids_are_the_same_corpus_however_they_are_stored(cuts, layouts):
    folder = Path(tempfile.mkdtemp(dir="."))
    for number, part in enumerate(np.split(IDS, 100 * np.array(sorted(cuts), int))):
        write, dtype = layouts[number]
        write(folder / f"part_{number}", part, dtype)
    wanted = opened(raw("whole", IDS))
    with patch.object(shard_index, "BLOCK", 256):
        corpus = opened(folder)
    assert all_ids(corpus) == list(IDS)
    assert corpus.fingerprint == wanted.fingerprint
    assert corpus.train.documents == (IDS[:2849] == END).sum()


def test_one_other_id_or_another_order_is_another_corpus():
    changed = IDS.copy()
    changed[1234] += 1
    variants = [IDS, changed, np.r_[IDS[100:200], IDS[:100], IDS[200:]]]
    assert len({opened(raw(str(n), ids)).fingerprint for n, ids in enumerate(variants)}) == 3


@given(
    st.lists(st.integers(0, 30), min_size=8, max_size=20), st.integers(0, 99), st.integers(0, 99)
)
def test_documents_that_only_an_idx_separates_get_boundaries(lengths, start, count):
    documents = [n + np.arange(length) for n, length in enumerate([20, *lengths, 20], start=1)]
    wanted = np.concatenate([[END, *document] for document in documents])
    with patch.object(shards, "DOCUMENTS_AT_ONCE", 3):
        corpus = opened(megatron_documents(tempfile.mkdtemp(dir=".") + "/a", documents).parent)
    assert all_ids(corpus) == list(wanted)
    part = slice(start, start + count)
    assert list(corpus.train.tokens[part]) == list(wanted[: len(corpus.train.tokens)][part])


def test_a_megatron_pair_goes_by_its_prefix_or_either_file():
    megatron("web_text_document", IDS)
    for name in ("web_text_document", "web_text_document.idx", "web*"):
        assert all_ids(opened(name)) == list(IDS)


def test_another_boundary_id_reads_as_end_of_text_and_none_is_warned_of():
    file = raw("a", np.where(IDS == END, 7, IDS))
    assert "set data.boundary_id; the first is 7" in opened(file).warnings[0]
    assert opened(file, boundary_id=7).warnings == []
    assert all_ids(opened(file, boundary_id=7)) == list(IDS)
    with pytest.raises(UserError, match=r"data\.boundary_id is 300"):
        opened(file, boundary_id=300)


@pytest.mark.parametrize(
    ("train", "valid"),
    [("val", None), ("val/**/*.bin", None), ("val", "val"), ("val", "val/web_val_0.bin")],
)
def test_shards_named_for_validation_or_testing_are_never_trained_on(train, valid):
    ids = np.arange(3000) % 251  # with no document that two shards share
    Path("val/test").mkdir(parents=True)
    llmc("val/web_val_0", ids[:500])
    llmc("val/web_train_1", ids[500:900])
    llmc("val/web_valley_2", ids[900:2000])
    llmc("val/test/0", ids[2000:])
    corpus = opened(train, valid=valid)
    assert list(corpus.train.tokens[:]) == list(ids[500:2000])
    assert list(corpus.valid.tokens[:]) == list(ids[:500])
    assert corpus.skipped == {"files named for validation or testing (val/test/0.bin)": 1}
    with pytest.raises(UserError, match="only files for validation"):
        opened("val/*_val_*")


def test_llama_3_shards_of_llmc_need_no_boundary_id():
    tokenizer = tokenizer_of(128_256)
    corpus = opened(llmc("a", np.where(IDS == END, 128_000, IDS), "<u4"), tokenizer)
    assert all_ids(corpus) == list(np.where(IDS == END, tokenizer.end_of_text, IDS))
    assert corpus.warnings == []


def test_a_megatron_shard_of_one_unended_document_is_warned_of():
    corpus = opened(megatron_documents("a", [IDS[IDS != END]]))
    assert "has no document boundary" in corpus.warnings[0]


@pytest.mark.parametrize("given_as", ["all", "all/**/*.*"])
def test_side_files_of_other_programs_are_not_data(given_as):
    indices = Path("all/web/cache/GPTDataset_indices")
    indices.mkdir(parents=True)
    megatron("all/web", IDS)
    for name in ("train-document", "train-sample", "valid-shuffle"):
        npy(indices / f"9f3c-GPTDataset-{name}_index", np.arange(99))
    npy("all/web_train_indexmap_8ns_doc_idx", np.arange(99))
    raw("all/hellaswag_val", [20240522, 1, 0], "<u4")
    corpus = opened(given_as)
    assert all_ids(corpus) == list(IDS)
    assert corpus.skipped == {"side files of other programs": 5}


def test_max_tokens_leaves_later_shards_unread():
    raw("a", IDS)
    raw("b", np.full(100, 999))
    corpus = opened("*.bin", max_tokens=950)
    assert (len(corpus.train.tokens), all_ids(corpus)) == (950, list(IDS[:1000]))


def test_a_shard_is_indexed_once_until_it_changes(monkeypatch):
    file = raw("a", IDS)
    first, before = opened(file), file.stat()
    with monkeypatch.context() as patched:
        patched.delattr(shard_index, "_build")
        assert opened(file).fingerprint == first.fingerprint
    next(Path("cache/shards").glob("*.json")).write_text("{")
    assert opened(file).fingerprint == first.fingerprint
    raw("a", IDS[::-1])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened(file).fingerprint != first.fingerprint
    os.truncate(file, 10)
    with pytest.raises(UserError, match=r"cannot read a\.bin any more"):
        first.train.tokens[:50]


def cut(file, by):
    os.truncate(file, file.stat().st_size - by)
    return file


def without_a_brace(file):
    file.write_bytes(file.read_bytes().replace(b"}", b" ", 1))
    return file


FAULTS = {
    "b.npy is truncated or damaged": lambda: without_a_brace(npy("b", IDS)),
    "a.bin is truncated: it has 7,022 bytes, and its header": lambda: cut(llmc("a", IDS), 2),
    "a.bin is truncated: it has 24 bytes": lambda: cut(llmc("a", IDS), 7000),
    "a.bin is truncated: it has 5,998 bytes, and its .idx": lambda: cut(megatron("a", IDS), 2),
    "a.idx is truncated": lambda: cut(megatron("a", IDS).with_suffix(".idx"), 8),
    "a.npy is truncated: it has": lambda: cut(npy("a", IDS), 2),
    "a.npy is truncated or damaged": lambda: cut(npy("a", IDS), 6100),
    "a.bin is truncated: it ends inside a uint16": lambda: cut(raw("a", IDS), 1),
    "a.bin is truncated: it ends inside a uint32": lambda: cut(raw("a", IDS, "<u4"), 2),
    "a.bin is empty": lambda: raw("a", []),
    "a.bin has the id 257 at token 3,000": lambda: raw("a", [*IDS, 257]),
    "a.bin has the id 65633 at token 0": lambda: raw("a", [65633, *IDS], "<u4"),
    "a.npy has the id -100": lambda: npy("a", [*IDS, -100], "<i8"),
    "a.npy holds float32": lambda: npy("a", IDS, "<f4"),
    "a.bin have 16 or 32 bits: set data.dtype": lambda: raw("a", np.zeros(100)),
    "a.txt is no .bin or .npy file": lambda: raw("a", IDS).rename("a.txt"),
    "a.bin matches no file": lambda: "a.bin",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_shard_is_named_with_its_key(fault):
    with pytest.raises(UserError, match=r"^data\.valid: ") as mistake:
        opened(npy("good", IDS), valid=str(FAULTS[fault]()))
    assert fault in str(mistake.value)


def test_a_damaged_npy_header_is_refused_without_the_memory_that_it_claims():
    file = npy("a", IDS)
    file.write_bytes(file.read_bytes().replace(b"NUMPY\x01", b"NUMPY\x02"))  # a length of 4 bytes
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"a\.npy is truncated or damaged"):
            opened(file)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_every_version_of_npy_is_read(version):
    with Path("a.npy").open("wb") as file:
        np.lib.format.write_array(file, IDS, version)
    assert all_ids(opened("a.npy")) == all_ids(opened(raw("b", IDS)))


def test_a_width_comes_from_the_key_or_from_the_other_shards():
    assert len(all_ids(opened(raw("b", np.zeros(200)), dtype="uint32"))) == 100
    raw("a", IDS, "<u4")
    assert len(all_ids(opened("*.bin"))) == len(IDS) + 100


def test_shards_of_a_tokenizer_of_another_size_are_refused_or_doubted(monkeypatch):
    large, ids = tokenizer_of(70_000), IDS * 273
    assert all_ids(opened(raw("wide", ids, "<u4"), large)) == list(ids)
    with pytest.raises(UserError, match="uint16 ids, too narrow for a tokenizer of 70,000"):
        opened(raw("narrow", IDS), large)
    monkeypatch.setattr(shard_corpus, "MANY_TOKENS", 1000)
    assert "no id above 256" in opened("narrow.bin", tokenizer_of(600)).warnings[-1]


@pytest.mark.parametrize("write", LAYOUTS)
def test_shards_given_as_text_are_refused(write):
    Path("shards").mkdir()
    file = write("shards/a", IDS)
    for given_as in (file, file.parent):
        with pytest.raises(UserError, match=rf"data\.train: {given_as} .* data=tokens reads"):
            corpus_of(str(given_as))


def test_text_with_the_suffix_of_a_shard_is_still_text():
    Path("a.bin").write_text("plain words " * 9)
    assert bytes(corpus_of("a.bin").train.tokens[1:6].tolist()) == b"plain"


def test_the_memory_of_batches_does_not_grow_with_the_shards():
    os.truncate(file := raw("a", IDS), 2**25)
    corpus = opened(file)
    tracemalloc.start()
    batch = TrainingBatches(corpus, 4, 8, seed=0)[10**6]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.shape == (8, 2, 4)
    assert peak < 2**20  # a list of the rows would take 32 MB


def test_the_tokens_of_a_text_give_its_losses_and_go_on_under_another_layout(
    small, short_documents
):
    corpus, on_text = corpus_of(short_documents), train(*small, "train.validation_part=start")
    Path("shards").mkdir()
    llmc("shards/web_train_1", corpus.train.tokens)
    npy("shards/val", corpus.valid.tokens)
    run_dir = train(*small, "data=tokens", "data.train=shards")
    for name in ("train/loss", "val/loss", "val/bits_per_byte"):
        assert metric(run_dir, name) == metric(on_text, name)

    megatron("shards/web_train_1", np.array(corpus.train.tokens))
    assert gatefuse.run(f"run_dir={run_dir}", "train.steps=7")["steps"] == 7
    raw("shards/web_train_2", IDS)
    assert "the tokens differ" in refusal(f"run_dir={run_dir}", "train.steps=8")


MISTAKES = {
    "tokenizer=bpe": "needs the tokenizer that made the ids",
    "recipe=finetune": "data=tokens has no labels",
    "data.dtype=int8": "data.dtype must be one of uint16, uint32",
    "data=files data.boundary_id=0": "read only with data=tokens",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_settings_that_cannot_go_with_shards_are_refused(mistake):
    assert MISTAKES[mistake] in refusal("data=tokens", "data.train=a.bin", *mistake.split())


@pytest.mark.full
def test_shards_are_evaluated_and_ablated(small, arms_in_this_process):
    tokens = (*small, "data=tokens", f"data.train={llmc('a', IDS)}")
    run = gatefuse.run(*tokens, "train.validation_tokens=null")
    scores = gatefuse.run(*tokens, "recipe=evaluate", f"checkpoint={run['run_dir']}")
    assert scores["val_loss"] == pytest.approx(run["val_loss"], abs=1e-5)
    results = gatefuse.run(*tokens, "recipe=ablate", "ablate.arms=[eager]")
    assert results["workload"]["data_fingerprint"] == run["data_fingerprint"]
    assert results["arms"][0]["status"] == "ok"
