"""A self-contained HTML page of tables, plots and paragraphs."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from ..base import atomic
from ..base.terminal import say
from .plots import Plot
from .tables import Table, show

Parts = Sequence[Table | Plot | str]
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
)


def write_page(path: Path, title: str, parts: Parts, answer: str = "", command: str = "") -> None:
    template = TEMPLATES.get_template("page.html")
    page = template.render(title=title, parts=parts, answer=answer, command=command)
    atomic.write_text(path, page)


def present(
    path: Path, title: str, answer: str, command: str, tables: Sequence[Table], details: Parts
) -> None:
    """The answer and its tables go to the terminal and to a page, which adds the rest."""
    write_page(path, title, [*tables, *details], answer, command)
    for table in tables:
        show(table)
    say(f"\n{answer}", "bold")
    say(f"The results and {path.name} are in {path.parent}")
