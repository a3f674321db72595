"""Tables that could be read in two ways, and the advice that settles them."""

import csv
import io
import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gatefuse
from preparing import corpus_of, documents
from running import train


def read(name, content, **keys):
    Path(name).write_bytes(content.encode())
    return corpus_of(name, valid=name, **keys)


ADVICE = {  # a file, the keys that are refused, the key that is named, and keys that follow that
    "tags.json": (
        '{"content": "a story", "tags": ["news", "sport"]}',
        ({}, "data.text_column", {"text_column": "content"}),
    ),
    "header.csv": (
        "body,kind\na story,text\n",
        ({}, "data.text_column", {"text_column": "body"}),
    ),
    "numbers.csv": (
        "3,title,a story\n",
        ({"text_column": "3"}, "data.header=false", {"text_column": "3", "header": False}),
    ),
    "quotes.tsv": ('text\tid\n"a story\t1\n', ({}, "data.quoting=false", None)),
}


@pytest.mark.parametrize("name", ADVICE)
def test_ambiguous_file_is_refused_with_advice_that_works(name):
    content, (refused, key, followed) = ADVICE[name]
    with pytest.raises(gatefuse.UserError, match=key):
        read(name, content, **refused)
    (text,) = documents(read(name, content, **followed or {"quoting": False}))
    assert text.lstrip('"') == "a story"


def test_rows_that_use_a_headers_unnamed_cells_are_read_and_counted():
    content = "kind,body,,,\nham,one,,,\nspam,two, and more,,\n"
    corpus = read("a.csv", content, text_column="body")
    assert documents(corpus) == ["one", "two"]
    assert corpus.skipped == {"the cells in unnamed columns, in rows": 2}  # once in each split
    with pytest.raises(gatefuse.UserError, match="line 4: more cells than the 5"):
        read("a.csv", content + "ham,a,b,c,d,e\n", text_column="body")


def test_header_of_numbers_as_pandas_writes_it_is_a_header():
    assert documents(read("a.csv", ",0,1\n0,x,a story\n", text_column="1")) == ["a story"]


def test_text_file_is_a_table_if_the_keys_of_one_can_mean_nothing_else():
    keys = {"separator": "tab", "header": False, "text_column": "1"}
    assert documents(read("a.txt", "one\tham\ntwo\tspam\n", **keys)) == ["one", "two"]
    Path("b.tsv").write_text("three\tham\n")
    both = corpus_of(["a.txt", "b.tsv"], valid="b.tsv", split="position", **keys)
    assert documents(both) == ["one\tham\ntwo\tspam\n", "three"]
    assert "data.text_column is not read" in read("a.txt", "one", text_column="body").warnings[0]


def test_quotes_that_may_have_merged_rows_are_warned_of(small, capsys):
    content = 'id\ttext\n1\t"one\n2\ttwo\n3\tthree"\n'
    assert len(documents(read("a.tsv", content, quoting=False))) == 3
    gatefuse.run(
        *small, "recipe=prepare", "data.train=a.tsv", "data.valid=a.tsv", "data.split=position"
    )
    assert "look like rows: 2. If quotes are plain text" in capsys.readouterr().out


def test_header_cell_may_hold_a_line_break():
    assert documents(read("a.csv", 'text,"the\nsource"\none,x\n')) == ["one"]


def test_joined_files_missing_labels_and_a_readme_make_no_classes():
    part = "\ufefftext,label\none,a\ntwo,NaN\nthree,b\n"
    Path("a.json").write_text(
        json.dumps([{"text": "x", "label": v} for v in ("a", float("nan"), "b")])
    )
    for name in ("all/a/1.txt", "all/b/1.txt", "all/README.md"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("a text")
    corpora = [corpus_of(each, valid=each, label_column="label") for each in ("a.json", "all")]
    for corpus in [read("a.csv", part + part, label_column="label"), *corpora]:
        assert corpus.train.label_names == ["a", "b"]
        assert corpus.skipped


def test_training_first_shows_what_it_read(small, capsys):
    Path("a.csv").write_text("body,label\n" + "a gate,x\na scan,y\n" * 3)
    data = ("data.train=a.csv", "data.valid=a.csv", "data.split=position", "data.text_column=body")
    train(*small, *data, "recipe=finetune", "train.steps=1")
    shown = capsys.readouterr().out.partition("step 1/")[0]
    for fact in (
        "1 file, columns 'body' and 'label'",
        "6 documents",
        "It starts: 'a gate",
        "'x' (3)",
    ):
        assert fact in shown
    assert "a.csv is in data.train too" in shown


@pytest.mark.parametrize(
    "content", ["text\na\n\nb\n\n", "id,text\n1,a\n,\n3,b\n,\n", 'text\r\r\na\r\r\n""\r\r\nb\r\r\n']
)
def test_row_n_is_record_n(trained, content):
    Path("a.csv").write_bytes(content.encode())
    rows = gatefuse.run("recipe=predict", f"checkpoint={trained}", "predict.input=a.csv")["rows"]
    assert [row["record"] for row in rows] == [1, 2, 3]
    assert rows[2]["embedding"] == pytest.approx(
        gatefuse.load(trained).embed(["b"])[0].tolist(), abs=0.05
    )


def test_workbook_gives_the_rows_of_every_sheet_that_has_the_column():
    book = openpyxl.Workbook()
    sheets = {"notes": [["read me"]], "a": [["A title"], [], ["id", "Text"], [1, "007"], [2, 12]]}
    for name, rows in (sheets | {"b": [["text"], ["é\nx"]]}).items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    assert documents(corpus_of("a.xlsx", valid="a.xlsx")) == ["007", "12", "é\nx"]
    with pytest.raises(gatefuse.UserError, match=r"a\.xlsx: no column 'body'"):
        corpus_of("a.xlsx", text_column="body")


cells = st.text(",;\t|\"'\n\\é a0")


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.tuples(cells, cells.filter(str.strip), cells), min_size=1, max_size=4),
    columns=st.sampled_from([slice(0, 3), slice(1, 3), slice(0, 2), slice(1, 2)]),
    dialect=st.fixed_dictionaries(
        {
            "delimiter": st.sampled_from(",;\t|"),
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
        }
    ),
)
def test_any_table_in_any_dialect_reads_back_or_is_refused_until_its_separator_is_named(
    rows, columns, dialect
):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(row[columns] for row in [("a", "text", "b"), *rows])
    try:
        corpus = read("a.csv", stream.getvalue())
    except gatefuse.UserError:
        assert columns == slice(1, 2)  # one column shows no separator
        corpus = read("a.csv", stream.getvalue(), separator=dialect["delimiter"])
    assert documents(corpus) == [text for _, text, _ in rows]
