"""Plots in one style. They use no global state of matplotlib's, and so need no display."""

import base64
import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..base import atomic
from ..base.formats import Record
from .tables import Column

BLUE, LIGHT_BLUE, ORANGE, GREY, PALE = "#0b62a4", "#7db8e0", "#d9822b", "#7a7a7a", "#b4c3cf"
OTHERS = ("#2e9e6b", "#a05fb4", "#c44e52", "#b5a229", "#3fb0b0", "#8c613c")
# An ablation's four main variants keep their colours in every plot.
FIXED = {"fused": BLUE, "fused+compile": LIGHT_BLUE, "eager": GREY, "eager+compile": ORANGE}

Curve = tuple[Sequence[float], Sequence[float]]  # x and y


class Plot:
    def __init__(self, title: str, height: float = 3.6, width: float = 6.4) -> None:
        from matplotlib.figure import Figure  # slow to import

        self.title = title
        self.figure = Figure(figsize=(width, height), layout="constrained")
        self.figure.suptitle(title, x=0.02, ha="left", fontsize=11, parse_math=False)
        self.axes = self.figure.add_subplot()
        self.axes.spines[["top", "right"]].set_visible(False)

    def write_png(self, path: Path) -> None:
        with atomic.replacing(path) as draft:
            draft.write_bytes(self._render("png"))

    def data_url(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self._render("svg")).decode()

    def _render(self, kind: str) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():  # a user's label may be in a script that the font lacks
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.figure.savefig(buffer, format=kind, dpi=140)
        return buffer.getvalue()


def lines(title: str, x_label: str, y_label: str, curves: Mapping[str, Curve]) -> Plot:
    plot = Plot(title)
    plot.axes.set_prop_cycle(color=OTHERS)
    for name, (x, y) in curves.items():
        style = "o-" if len(x) < 15 else "-"
        plot.axes.plot(x, y, style, label=textwrap.fill(name, 60), color=FIXED.get(name), lw=1.2)
    plot.axes.set(xlabel=x_label, ylabel=y_label)
    plot.axes.grid(alpha=0.25)
    for label in plot.axes.legend(frameon=False).get_texts():
        label.set(parse_math=False, fontsize=9)
    return plot


def bars(title: str, records: Sequence[Record], column: Column, *remarks: Column) -> Plot:
    """A bar for each record that has the figure, by its `name`, from the top down."""
    records = [record for record in records if column.value(record) is not None]
    plot = Plot(title, height=1.1 + 0.34 * len(records))
    for place, record in enumerate(records):
        colour = FIXED.get(record["name"].partition("#")[0], PALE)
        bar = plot.axes.barh(place, record[column.key] / column.unit, color=colour)
        known = [f"({each.text(record)})" for each in remarks if each.value(record)]
        plot.axes.bar_label(bar, ["  ".join([column.text(record), *known])], padding=4, fontsize=9)
    plot.axes.set_yticks(range(len(records)), [each["name"] for each in records], parse_math=False)
    plot.axes.invert_yaxis()
    plot.axes.margins(x=0.3)
    plot.axes.set_xlabel(column.heading)
    return plot
