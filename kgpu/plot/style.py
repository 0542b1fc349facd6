"""What the pictures share: colours, markers, and text that is never markup."""

__lazy_modules__ = ["matplotlib.pyplot"]  # A caller who brings the axes may want nothing to do with it.

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from kgpu.core.arrays import ceil_div

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#c9b800")
INK, GREY = "#222222", "#8c8c8c"
COLOUR_MAP = "viridis"
# Keywords for any text that may be the user's: a `$` or `_` in it is that character.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
LEGEND_ROWS = 16
# Above this many points, the search for a legend's emptiest corner takes seconds.
SEARCHED_POINTS = 5000


class Legend:
    """Entries, gathered while a picture is drawn."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, str]] = []

    def add(self, handle: Any, name: str) -> None:
        self._entries.append((handle, name))

    def marker(self, name: str, marker: str, colour: Any, **options: Any) -> None:
        self.add(Line2D([], [], linestyle="", marker=marker, color=colour, **options), name)

    def line(self, name: str, colour: Any = INK, **options: Any) -> None:
        self.add(Line2D([], [], color=colour, **options), name)

    def draw(self, ax: Axes, is_beside: bool) -> None:
        """Beside the axes if the figure is ours to lay out; otherwise inside them."""
        if not self._entries:
            return
        handles, names = zip(*self._entries, strict=True)
        points = sum(len(np.asarray(each.get_offsets())) for each in ax.collections)
        place: dict[str, Any] = (
            {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False, "borderaxespad": 0}
            if is_beside
            else {"loc": "best" if points <= SEARCHED_POINTS else "upper right", "framealpha": 0.85}
        )
        # The names go in afterwards, because matplotlib drops those that start with an underscore.
        columns = ceil_div(len(names), LEGEND_ROWS)
        legend = ax.legend(handles, ["-"] * len(names), fontsize="small", ncols=columns, **place)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=name, **PLAIN)


def new_figure(width: float, height: float) -> Any:
    return plt.figure(figsize=(width, height), layout="constrained")


def axes_or_new(ax: Any, width: float = 6.6, height: float = 4.4) -> Axes:
    if ax is None:
        return new_figure(width, height).add_subplot()
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, but is a {type(ax).__name__}")
    return ax


def colours(count: int) -> list[Any]:
    """A different colour for each of `count` things."""
    if count <= len(PALETTE):
        return list(PALETTE[:count])
    if count <= 20:  # The dark ones first.
        return [mpl.colormaps["tab20"](2 * at % 20 + at // 10) for at in range(count)]
    return list(map(tuple, mpl.colormaps["turbo"](np.linspace(0.03, 0.97, count))))


def marker_area(rows: int) -> float:
    """In square points: the more rows, the smaller."""
    return float(np.clip(330 / np.sqrt(max(rows, 1)), 2, 46))


def dots(ax: Axes, points: np.ndarray, area: float, **options: Any) -> Any:
    """Filled circles, with a white edge where they are large enough for one."""
    edge = 0.5 * (area > 10)
    x, y = points.T
    return ax.scatter(x, y, s=area, edgecolors="white", linewidths=edge, zorder=3, gid="rows", **options)


def name_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, **PLAIN)
    ax.set_ylabel(y, **PLAIN)


def name_ticks(axis: Any, names: Sequence[str], most: int = 30, **options: Any) -> None:
    """Put the names at 0, 1, ..., leaving some out if there are more than `most`."""
    stride = ceil_div(len(names), most)
    axis.set_ticks(range(0, len(names), stride), names[::stride], **PLAIN, **options)


def colour_bar(ax: Axes, mappable: Any, name: str, **options: Any) -> None:
    ax.figure.colorbar(mappable, ax=ax, pad=0.02, **options).set_label(name, **PLAIN)
