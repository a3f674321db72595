"""A self-contained HTML page of tables and plots. All text is escaped."""

import base64
from collections.abc import Sequence
from html import escape
from pathlib import Path

from matplotlib.axes import Axes

from ..base import atomic
from .plots import render
from .tables import Table

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.15rem; margin-top: 2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums;
        display: block; overflow-x: auto }
th, td { padding: .25rem .45rem; text-align: right; border-bottom: 1px solid #ddd;
         white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
p { color: #444; margin: .4rem 0 }
h1 + p { font-size: 1.2rem; color: inherit }
pre { background: #f3f3f3; padding: .6rem; white-space: pre-wrap; margin: 0 }
img { width: 36rem; max-width: 100%; margin: 1.2rem 1rem 0 0; vertical-align: top }
"""


class Command(str):
    """The command line that repeats a report."""


def _html(part: Table | Axes | str) -> str:
    if isinstance(part, Command):
        return f"<p>To repeat it:</p><pre>{escape(part)}</pre>"
    if isinstance(part, str):
        return f"<p>{escape(part)}</p>"
    if isinstance(part, Axes):
        image = base64.b64encode(render(part, "svg")).decode()
        figure = part.get_figure(root=True)
        title = figure.get_suptitle() if figure else ""
        return f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{image}">'

    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = [row(part.header, "th"), *(row(cells, "td") for cells in part.rows)]
    return "\n".join(
        [f"<h2>{escape(part.title)}</h2><table>", *rows, "</table>", *map(_html, part.notes)]
    )


def write_page(path: Path, title: str, parts: Sequence[Table | Axes | str]) -> None:
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{STYLE}</style><h1>{escape(title)}</h1>"
    )
    atomic.write_text(path, "\n".join([head, *map(_html, parts), "</html>\n"]))


def write_png(path: Path, axes: Axes) -> None:
    with atomic.replacing(path) as draft:
        draft.write_bytes(render(axes, "png"))
