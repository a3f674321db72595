"""Links, pipes and archives, and what the cache remembers of files."""

import os
import zipfile
from pathlib import Path

import pytest

import gatefuse
from gatefuse.recipes.data import cache
from gatefuse.recipes.data.reading import sources
from preparing import corpus_of, documents


@pytest.fixture
def folder():
    Path("all/inner").mkdir(parents=True)
    Path("all/a.txt").write_text("one")
    Path("all/inner/b.txt").write_text("two")
    return Path("all")


def texts(given):
    return documents(corpus_of(given, valid=given))


def test_file_is_read_once_under_any_number_of_paths(folder):
    (folder / "inner/loop").symlink_to("..")
    (folder / "link.txt").symlink_to("a.txt")
    assert texts(["all", "all/inner/../a.txt", str(folder.absolute())]) == ["one", "two"]
    assert texts("all/**/*.txt") == ["one", "two"]


def test_pipe_is_refused_at_once():
    os.mkfifo("pipe")
    with pytest.raises(gatefuse.UserError, match="pipe is a pipe"):
        corpus_of("pipe")


def test_name_may_start_with_a_tilde():
    Path("~draft.txt").write_text("one")
    assert texts("~draft.txt") == ["one"]


def test_archive_is_read_as_a_folder_unless_it_lies_beside_other_files(folder):
    with zipfile.ZipFile("all/all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("y/b.txt", "déux".encode("utf-16"))
        archive.writestr("/../x/a.txt", "un")
        archive.writestr("__MACOSX/x/._a.txt", b"\0\5")
    corpus = corpus_of("all/all.zip", valid="all/all.zip", label_column="label")
    assert (documents(corpus), corpus.train.label_names) == (["un", "déux"], ["x", "y"])
    assert texts("all") == ["one", "two"]
    assert "read if you name them" in str(corpus_of("all", valid="all").skipped)


def test_cache_entry_without_its_tag_is_not_data(folder):
    (folder / "entry").mkdir()
    (folder / "entry/train.tokens").write_bytes(b"\0\1")
    (folder / "entry/corpus.json").write_text('{"text": "no data"}')
    assert texts("all") == ["one", "two"]


def test_files_are_hashed_once_until_they_change(folder, monkeypatch):
    monkeypatch.setattr(cache, "CLOCK_TICK", -1e9)
    hashed, digest = [], sources.file_digest
    monkeypatch.setattr(sources, "file_digest", lambda path: hashed.append(path) or digest(path))
    assert texts("all") == texts("all") == ["one", "two"]
    assert len(hashed) == 2
    (folder / "a.txt").write_text("three")
    assert texts("all") == ["three", "two"]


def test_tokens_that_turned_to_zeros_are_made_again(folder, capsys):
    assert texts("all") == ["one", "two"]
    (tokens,) = Path("cache").glob("*/train.tokens")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert texts("all") == ["one", "two"]
    assert "are damaged, and are made again" in capsys.readouterr().out


def test_reading_stops_at_max_tokens_also_with_validation_data(folder):
    Path("a.jsonl").write_text('"some text"\n' * 9000 + "not JSON")
    assert len(corpus_of("a.jsonl", valid="all", max_tokens=50).train.tokens) == 50
