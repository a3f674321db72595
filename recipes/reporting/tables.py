"""A table of text, made once and shown in the terminal, on a page or as Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import rich.table
from rich import box

from ..base.terminal import console, say

ABSENT = "–"


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            escaped = (re.sub(r"([|<*`\[\\])", r"\\\1", " ".join(cell.split())) for cell in cells)
            return f"| {' | '.join(escaped)} |"

        lines = [line(self.header), "|---" * len(self.header) + "|", *map(line, self.rows)]
        return "\n\n".join(["\n".join(lines), *self.notes]) + "\n"


def number(value: float | None, form: str, unit: float = 1) -> str:
    """`value / unit` in the format string `form`, or a dash for what was not measured."""
    return ABSENT if value is None else form.format(value / unit)


def show(table: Table) -> None:
    """A table that is wider than the terminal runs over, so that no figure is cut or folded."""
    grid = rich.table.Table(
        *table.header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in table.rows:
        grid.add_row(*row)
    grid.width = console.measure(grid, options=console.options.update_width(1000)).maximum
    say(f"\n{table.title}", "bold")
    console.print(grid, crop=False)
    for note in table.notes:
        say(note)
