"""Plots in one style. They use no global state of matplotlib's, and so need no display."""

import base64
import io
import itertools
import math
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
DASHES = ("-", "--", ":", "-.")  # for more curves than colours
LEGEND_WIDTH = 80  # characters

Curve = tuple[Sequence[float], Sequence[float]]  # x and y
Band = tuple[Sequence[float], Sequence[float]]  # its lower and upper edge, at a curve's x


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
        if not (self.axes.get_legend() or self.figure.legends):
            self._add_legend()
        buffer = io.BytesIO()
        with warnings.catch_warnings():  # a user's label may be in a script that the font lacks
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.figure.savefig(buffer, format=kind, dpi=140)
        return buffer.getvalue()

    def _add_legend(self) -> None:
        """Under the axes, where it covers no curve. The figure grows to hold it."""
        handles, names = self.axes.get_legend_handles_labels()
        if not names:
            return
        names = [textwrap.fill(name, LEGEND_WIDTH) for name in names]
        columns = max(LEGEND_WIDTH // (max(map(len, names)) + 8), 1)
        legend = self.figure.legend(
            handles, names, loc="outside lower left", ncols=columns, frameon=False, fontsize=9
        )
        for label in legend.get_texts():
            label.set_parse_math(False)
        rows = math.ceil(sum(name.count("\n") + 1 for name in names) / columns)
        self.figure.set_figheight(self.figure.get_figheight() + 0.19 * rows)


def lines(
    title: str,
    x_label: str,
    y_label: str,
    curves: Mapping[str, Curve],
    bands: Mapping[str, Band] | None = None,
) -> Plot:
    plot = Plot(title)
    styles = itertools.cycle(itertools.product(DASHES, OTHERS))
    for name, (x, y) in curves.items():
        dashes, colour = ("-", FIXED[name]) if name in FIXED else next(styles)
        marker = "o" if len(x) < 15 else ""
        plot.axes.plot(x, y, marker + dashes, label=name, color=colour, lw=1.2, markersize=4)
        if bands and len(x) > 1:
            plot.axes.fill_between(x, *bands[name], color=colour, alpha=0.18, lw=0)
        elif bands:
            plot.axes.vlines(x, *bands[name], color=colour, alpha=0.3, lw=6)
    plot.axes.set_xlabel(x_label, parse_math=False)
    plot.axes.set_ylabel(y_label, parse_math=False)
    plot.axes.grid(alpha=0.25)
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
