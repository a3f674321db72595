"""Plots in one style. They use no global state of matplotlib's, and so need no display."""

import io
import warnings
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, LIGHT_BLUE, ORANGE, GREY = "#0b62a4", "#7db8e0", "#d9822b", "#7a7a7a"
OTHERS = ("#2e9e6b", "#a05fb4", "#c44e52", "#b5a229", "#3fb0b0", "#8c613c")
FIXED = {"fused": BLUE, "fused+compile": LIGHT_BLUE, "eager": GREY, "eager+compile": ORANGE}


def colours(names: Sequence[str]) -> dict[str, str]:
    """The four main arms keep their colours in every plot."""
    others = [name for name in dict.fromkeys(names) if name not in FIXED]
    return FIXED | {name: OTHERS[index % len(OTHERS)] for index, name in enumerate(others)}


def new_axes(title: str, height: float = 3.6, width: float = 6.4) -> Axes:
    axes = Figure(figsize=(width, height), layout="constrained").add_subplot()
    axes.get_figure(root=True).suptitle(title, x=0.02, ha="left", fontsize=11, parse_math=False)  # type: ignore[union-attr]
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def lines(
    title: str,
    x_label: str,
    y_label: str,
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]],
) -> Axes:
    axes, colour = new_axes(title), colours(list(series))
    for name, (x, y) in series.items():
        axes.plot(
            x, y, label=name, color=colour[name], linewidth=1.2, marker="o" if len(x) < 15 else ""
        )
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    for label in axes.legend(frameon=False).get_texts():
        label.set(parse_math=False, fontsize=9)
    return axes


def bars(
    title: str, x_label: str, rows: Sequence[tuple[str, float, str]], width: float = 6.4
) -> Axes:
    """One bar per row of name, value and label, from the top down."""
    names, values, labels = zip(*rows, strict=True)
    axes = new_axes(title, 1.1 + 0.34 * len(rows), width)
    shades = [FIXED.get(name, FIXED.get(name.partition("#")[0], "#b4c3cf")) for name in names]
    axes.bar_label(axes.barh(range(len(rows)), values, color=shades), labels, padding=4, fontsize=9)
    axes.set_yticks(range(len(rows)), names, parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.set_xlabel(x_label)
    return axes


def render(axes: Axes, kind: str) -> bytes:
    figure, buffer = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    with warnings.catch_warnings():  # a user's label may be in a script that the font lacks
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=140)
    return buffer.getvalue()
