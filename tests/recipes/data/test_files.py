"""The same documents give the same tokens however they were saved; what is unclear is refused."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gatefuse.recipes.base.errors import UserError
from gatefuse.recipes.data.reading import records
from gatefuse.recipes.data.reading.encodings import SAMPLE, open_text
from preparing import corpus_of, documents
from running import refusal, train

TEXTS = ["Café, “déjà vu”; again\nand again", "NA", "007", "null", "2024-01-02", 'a "b"\tc', "1.50"]


def table(separator=",", header="text", rows=TEXTS, after=()):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
    writer.writerows([["id", header, *after]] * bool(header))
    writer.writerows([number, text, *after] for number, text in enumerate(rows))
    return stream.getvalue()


def lines(texts=TEXTS):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def parquet(texts=TEXTS):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(texts)), "Text": texts}), stream)
    return stream.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


SAVED = {
    "plain.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "UPPER CASE é.CSV": table(header=" TEXT"),
    "trailing commas.csv": table(after=("", "")),
    "title.csv": "Export of texts\n\n" + table(),
    "blank rows.csv": table().replace("\n1,", "\n\n,\n1,") + "\n\n",
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.tsv": table("\t").encode("utf-16"),
    "cp1252.csv": table(";").encode("cp1252"),
    "zipped.csv.gz": gzip.compress(table().encode("utf-16")),
    "bom.jsonl": ("\n" + lines() + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "crlf inside.jsonl": lines([text.replace("\n", "\r\n") for text in TEXTS]),
    "zipped.jsonl.gz": gzip.compress(lines().encode()),
    "zipped.jsonl.bz2": bz2.compress(lines().encode()),
    "zipped.csv.xz": lzma.compress(table().encode("utf-32")),
    "zipped without saying so.jsonl": gzip.compress(lines().encode()),
    "unzipped on the way.jsonl.gz": lines(),
    "lines.json": lines(),
    "one list.jsonl": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "padded.csv": re.sub(r"^(id|\d),", r"\1, ", table(), flags=re.M),
    "records.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": [{"Text": text} for text in TEXTS]}),
    "columns.json": json.dumps({"text": dict(enumerate(TEXTS))}),
    "strings.json": json.dumps(TEXTS),
    "table.parquet": parquet(),
    "table.parquet.gz": gzip.compress(parquet()),
}


@pytest.fixture
def clean():
    corpus = corpus_of(write("clean.jsonl", lines()), valid="clean.jsonl")
    assert documents(corpus) == TEXTS
    return corpus.fingerprint


@pytest.mark.parametrize("name", SAVED)
def test_any_way_of_saving_gives_the_clean_fingerprint(clean, name):
    assert corpus_of(write(name, SAVED[name]), valid=name).fingerprint == clean


def test_table_with_no_header_keeps_its_first_row(clean):
    options = {"header": False, "text_column": "2", "separator": ","}
    assert (
        corpus_of(write("a.csv", table(header="")), valid="a.csv", **options).fingerprint == clean
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_folder_glob_and_list_of_text_files_give_the_clean_fingerprint(clean, encoding):
    names = [
        write(
            f"my téxts/{n}.{'md' if n % 2 else 'txt'}", text.replace("\n", "\r\n").encode(encoding)
        )
        for n, text in enumerate(TEXTS)
    ]
    for given_as in ("my téxts", "my téxts/*", names):
        assert corpus_of(given_as, valid=given_as).fingerprint == clean


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(',;\t|"\n\\é a0').filter(str.strip), min_size=1), st.sampled_from(",;\t|"))
def test_any_texts_survive_every_format(texts, separator):
    saved = {
        "a.csv": table(separator, rows=texts),
        "a.jsonl": lines(texts),
        "a.parquet": parquet(texts),
    }
    for name, content in saved.items():
        assert documents(corpus_of(write(name, content), valid=name)) == texts


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a" * 3 * SAMPLE + " café", "cp1252"),
        ("a" * 3 * SAMPLE + " café", "utf-8"),
        *(("a" * shift + "🙂" * SAMPLE, "utf-8") for shift in range(4)),
        ("🙂" * SAMPLE, "utf-16"),
        ("€5", "utf-8"),
        *(("a" * (SAMPLE - shift) + "🙂", "utf-8") for shift in range(1, 4)),
        *(("é" + "a" * (2 * SAMPLE - shift) + "🙂", "utf-8") for shift in range(3, 6)),
        ("a terminal's \x1b(B\x1b[m, and Lisp's ~{~a~}", "utf-8"),
        ("Привет, как дела? Сегодня тепло.", "cp1251"),
        ("café", "cp1252"),
    ],
    ids=lambda value: value[-6:],
)
def test_encoding_is_found_in_a_short_file_past_the_sample_and_across_its_end(text, encoding):
    corpus = corpus_of(write("a.txt", text.encode(encoding)), valid="a.txt")
    assert documents(corpus) == [text]
    assert any("is a guess" in each for each in corpus.warnings) == encoding.startswith("cp")


@pytest.mark.parametrize("text", ["It’s “fine”, at £5 and 20°C. ", "L'été, où il a mangé. "])
def test_cp1252_is_read_and_damaged_utf8_is_refused(small, text):
    with open_text(Path(write("a.txt", 30 * text.encode("cp1252"))), None) as stream:
        assert stream.read() == 30 * text
    for damage in (b"\xe9 ", b"\xe2\x80"):
        write("a.txt", 30 * text.encode() + damage)
        assert "a.txt is not utf-8 text" in refusal(*small, "data.train=a.txt")


def test_guess_is_announced_every_time_until_the_key_settles_it(small, capsys):
    write("a.txt", TEXTS[0].encode("cp1252") * 20)
    for more, announced in [((), True), ((), True), (("data.encoding=cp1252",), False)]:
        train(*small, "data.train=a.txt", "train.steps=1", *more)
        warning = "read as cp1252, which is a guess: a.txt. If ['Café,', '“déjà', 'vu”;'] look"
        assert (warning in capsys.readouterr().out) == announced


def test_named_encoding_reads_what_cannot_be_detected(clean):
    name = write("a.csv", table().encode("utf-16-be"))
    assert corpus_of(name, valid=name, encoding="utf-16-be").fingerprint == clean


def test_what_is_skipped_is_counted():
    write("all/a.jsonl", lines(["one", "", " \n", None, "two"]))
    write("all/b.csv", "A title\n" + table(rows=["", "three"]))
    write("all/cover.png", b"\x89PNG\0")
    corpus = corpus_of("all", valid=write("valid.txt", "four"))
    assert documents(corpus) == ["one", "two", "three"]
    counts = {"empty documents": 4, "files of other kinds": 1, "title rows above a header": 1}
    assert corpus.skipped == counts


REFUSED = {
    "no header.csv": (table(header=""), "no column 'text'.*data.text_column.*data.header=false"),
    "twice.csv": ("Text,TEXT\na,b\n", "line 1: several columns.*data.text_column"),
    "unquoted.csv": ("id,text\n1,a\n2,b, c\n", "line 3: more cells.*data.separator"),
    "open quote.tsv": ('id\ttext\n1\t"a\n2\tb\n', "line 2: .*data.quoting=false"),
    "no key.jsonl": (
        '{"text": "a"}\n{"body": "b"}\n',
        "line 2: no column 'text'.*data.text_column",
    ),
    "cut.jsonl": ('{"text": "a"}\n{"text": "b', "line 2, column 10"),
    "list.jsonl": ('{"text": ["a"]}', "line 1: found a list"),
    "two lists.json": ('{"a": ["x"], "b": ["y"]}', "cannot tell.*data.text_column"),
    "deep.jsonl": ("[" * 100_000, "nested too deeply"),
    "cut in a character.txt": (
        "Déjà vu: le café est fermé".encode()[:-1],
        "not utf-8 text.*data.encoding",
    ),
    "no mark.csv": (table().encode("utf-16-be"), "no byte order mark.*data.encoding"),
    "no mark, all ASCII.txt": ("plain words".encode("utf-16-le"), "no byte order mark"),
    "no mark, no NUL.txt": ("Привет".encode("utf-16-le"), "no byte order mark"),
    "binary.txt": (bytes(range(256)) * 9, "binary data"),
    "zeros.txt": (bytes(999), "binary data"),
    "late stray byte.txt": ("é".encode() * SAMPLE + b"\xe9 ", "not utf-8 text.*data.encoding"),
    "empty.txt": ("", "holds no text"),
    "cut.txt.gz": (gzip.compress(lines().encode())[:40], "cannot read"),
    "cut.parquet": (parquet()[:99], "as Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_unclear_file_is_named_with_its_remedy_and_leaves_no_cache(name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=message) as refusal:
        corpus_of(write(name, content))
    assert name in str(refusal.value)
    assert not list(Path("cache").glob("*/train.*"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.json"])
def test_record_past_the_limit_is_refused(monkeypatch, name):
    monkeypatch.setattr(records, "MAX_RECORD", 1000)
    monkeypatch.setattr(records, "MAX_JSON", 1000)
    with pytest.raises(UserError, match="over 1,000 characters"):
        corpus_of(write(name, table(rows=["x" * 2000]) if "csv" in name else lines(["x" * 2000])))
