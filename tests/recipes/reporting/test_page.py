"""A user's text stays text, on a page and in Markdown."""

from html.parser import HTMLParser
from pathlib import Path

from markdown_it import MarkdownIt

from gatefuse.recipes.reporting import plots
from gatefuse.recipes.reporting.page import write_page
from gatefuse.recipes.reporting.tables import Table

TEXT = """"><i>a|b</i> &amp; {{ 1 }} *c* $d^$"""
TABLE = Table(TEXT, [TEXT], [[TEXT]], [TEXT])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.texts = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.texts += [value for name, value in attributes if name == "alt"]

    def handle_data(self, text):
        self.texts.append(text)


def test_text_stays_text_in_every_place_of_a_page():
    plot = plots.lines(TEXT, "x", "y", {TEXT: ([1, 2], [3, 4])})
    write_page(Path("page.html"), TEXT, [TABLE, plot, TEXT], answer=TEXT, command=TEXT)
    # The title twice, the answer, the command, the table's four, the plot and the paragraph.
    assert Page(Path("page.html")).texts.count(TEXT) == 10


def test_text_stays_text_in_every_place_of_a_markdown_table():
    tokens = MarkdownIt().enable("table").parse(TABLE.markdown())
    parts = [part for token in tokens if token.type == "inline" for part in token.children]
    assert [(part.type, part.content) for part in parts] == [("text", TEXT)] * 4
