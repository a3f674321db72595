"""A table of text, made once and shown in the terminal, on a page, in wandb or as Markdown."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass

import rich.table
from rich import box

from ..base.formats import Record
from ..base.terminal import console, say

ABSENT = "–"
# What Markdown could take for markup or a link. An underscore inside a word is safe.
MARKUP = re.compile(r"[\\`*\[\]|~$:@#!{}]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def markdown(self) -> str:
        rule = ["---"] * len(self.header)
        rows = [self.header, rule, *self.rows] if self.rows else []
        grid = "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in rows)
        paragraphs = [f"## {_escaped(self.title)}", grid, *map(_escaped, self.notes)]
        return "\n\n".join(filter(None, paragraphs)) + "\n"


@dataclass(frozen=True)
class Column:
    """How one key of a record is shown, in a table or in a bar chart."""

    key: str
    heading: str
    form: str = "{:,.0f}"
    unit: float = 1
    resolved: str = ""  # the key that is false where the figure is within the noise

    def value(self, record: Record) -> float | None:
        return None if record.get(self.key) is None else record[self.key] / self.unit

    def text(self, record: Record) -> str:
        if isinstance(record.get(self.key), str):
            return record[self.key]
        text = number(self.value(record), self.form)
        return f"{text} unresolved" if record.get(self.resolved) is False else text


def tabulate(
    title: str, records: Sequence[Record], columns: Sequence[Column], notes: Sequence[str] = ()
) -> Table:
    """A row for each record. A column that would be empty is left out."""
    shown = [c for c in columns if any(record.get(c.key) is not None for record in records)]
    rows = [[column.text(record) for column in shown] for record in records]
    return Table(title, [column.heading for column in shown], rows, notes)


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


def _escaped(text: str) -> str:
    line = "".join(character if character.isprintable() else " " for character in text)
    return html.escape(MARKUP.sub(r"\\\g<0>", line), quote=False)
