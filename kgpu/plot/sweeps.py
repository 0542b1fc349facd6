"""The heat map of a sweep."""

import textwrap
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from kgpu.core.checks import check_choice
from kgpu.plot import style
from kgpu.plot.style import INK, PLAIN
from kgpu.plot.values import describe_all, describe_candidate
from kgpu.selection.sweep import Sweep

# The colours reach at most this many times as far below the top score as the median lies. So a few very
# bad cells do not leave the good ones all one colour.
COLOUR_REACH = 4
BEST, NO_SCORE = "#e4002b", "#dddddd"
# What a cell needs to have its score written in it, in inches.
DIGIT_WIDTH, LINE_HEIGHT = 0.075, 0.16


class _Table(NamedTuple):
    """Where each candidate goes."""

    members: np.ndarray  # shape (rows, columns, candidates in a cell)
    titles: list[str]  # of the rows and of the columns
    ticks: list[list[str]]
    hidden: list[str]  # the entries of the grid that vary within a cell


def sweep(result: Sweep, *, params: Any = None, metric: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw a sweep's mean scores as a heat map, with a frame on the winner.

    A cell is hatched if its fit did not converge on some fold, and grey if it has no score. Where the grid
    has more entries than are shown, each cell holds its best candidate, by the rule that chose the winner.

    Args:
        params: the grid's names for the rows and the columns, or one name. None is the first two that vary.
            A list of candidates has a row for each.
        metric: which of the result's metrics to show. None is the one that selected.
        ax: where to draw. None makes a figure.
    """
    if not isinstance(result, Sweep):
        raise TypeError(f"result must be what kgpu.sweep returns, but is a {type(result).__name__}")
    metric = next(iter(result.metrics)) if metric is None else metric
    check_choice("metric", metric, tuple(result.metrics))
    table = _lay_out(result, params)
    shown = _best_in_cells(result, table.members)
    scores = result.metrics[metric].mean(axis=-1).ravel()[shown]
    failed = ~result.converged.all(axis=-1).ravel()[shown]

    (rows, columns), (left, under) = scores.shape, (max(map(len, ticks)) for ticks in table.ticks)
    is_slanted = under > 7
    width = np.clip(2.2 + 0.62 * columns, 4.6, 9) + 0.08 * left
    ax = style.axes_or_new(ax, width, np.clip(1.5 + 0.42 * rows, 2.2, 9) + 0.04 * under * is_slanted)
    image = _paint(ax, scores, metric)
    _write_scores(ax, scores, image)
    for row, column in np.argwhere(failed).tolist():
        _frame(ax, row, column, hatch="///", edgecolor="#999999", linewidth=0, gid="unconverged")
    ((row, column),) = np.argwhere(shown == result.best_index).tolist()
    _frame(ax, row, column, edgecolor=BEST, linewidth=2.5, clip_on=False, zorder=5, gid="best")

    style.name_axes(ax, *table.titles[::-1])
    style.name_ticks(ax.yaxis, table.ticks[0], most=40)
    slant = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_slanted else {}
    style.name_ticks(ax.xaxis, table.ticks[1], most=12, **slant)
    ax.tick_params(length=0, labelsize="small")
    best = f"best {_score_text(scores[row, column])}: {describe_candidate(result.best_params)}"
    notes = [f"each cell: the best over {', '.join(table.hidden)}"] * bool(table.hidden)
    notes += ["hatched: did not converge"] * bool(failed.any())
    ax.set_title("\n".join([*textwrap.wrap(best, 52), *notes]), fontsize="medium", **PLAIN)
    return ax


def _lay_out(result: Sweep, params: Any) -> _Table:
    numbers = np.arange(len(result.candidates))
    if result.axes is None:
        if params is not None:
            raise ValueError("params names entries of a grid, but this sweep had a list of candidates")
        ticks = describe_all(result.candidates, describe_candidate)
        return _Table(numbers[:, None, None], ["", ""], [ticks, [""]], [])
    names = list(result.axes)
    varied = [name for name in names if len(result.axes[name]) > 1]
    chosen = (
        (varied or names)[:2] if params is None else [params] if isinstance(params, str) else list(params)
    )
    if len(chosen) not in (1, 2) or len(set(chosen) & set(names)) != len(chosen):
        raise ValueError(f"params must be one or two of the grid's names, {names}, but is {params!r}")
    grid = numbers.reshape([len(values) for values in result.axes.values()])
    grid = np.moveaxis(grid, [names.index(name) for name in chosen], range(len(chosen)))
    ticks_of = [[""], *(describe_all(result.axes[name]) for name in chosen)][-2:]
    members = grid.reshape(*map(len, ticks_of), -1)
    return _Table(members, ["", *chosen][-2:], ticks_of, [name for name in varied if name not in chosen])


def _best_in_cells(result: Sweep, members: np.ndarray) -> np.ndarray:
    score = result.scores.mean(axis=-1).ravel()[members]
    converged = result.converged.all(axis=-1).ravel()[members]
    is_known = ~np.isnan(score)
    order = np.lexsort((np.where(is_known, score, 0), converged, is_known, members == result.best_index))
    return np.take_along_axis(members, order[..., -1:], axis=-1)[..., 0]


def _paint(ax: Axes, scores: np.ndarray, metric: str) -> Any:
    known = scores[np.isfinite(scores)] if np.isfinite(scores).any() else np.zeros(1)
    low, middle, high = np.quantile(known, [0, 0.5, 1])
    floor = max(low, high - COLOUR_REACH * (high - middle)) if middle < high and len(known) > 8 else low
    colours = mpl.colormaps[style.COLOUR_MAP].with_extremes(bad=NO_SCORE)
    image = ax.imshow(scores, colours, vmin=floor, vmax=high, aspect="auto", interpolation="nearest")
    style.colour_bar(ax, image, metric, extend="min" if floor > low else "neither")
    return image


def _write_scores(ax: Axes, scores: np.ndarray, image: Any) -> None:
    texts = np.vectorize(_score_text, otypes=[object])(scores)
    height, width = np.flip(ax.bbox.size) / ax.figure.dpi / scores.shape
    if height < LINE_HEIGHT or width < DIGIT_WIDTH * max(map(len, texts.flat)):
        return
    for (row, column), text in np.ndenumerate(texts):
        paint = image.to_rgba(scores[row, column])
        ink = INK if np.dot(paint[:3], (0.3, 0.59, 0.11)) > 0.5 else "white"
        backing = {"facecolor": paint, "linewidth": 0, "pad": 1}  # It keeps hatching off the digits.
        ax.text(column, row, text, color=ink, ha="center", va="center", fontsize=8, bbox=backing, **PLAIN)


def _score_text(score: float) -> str:
    return "none" if np.isnan(score) else f"{score:.3f}" if 0.1 <= abs(score) <= 1 else f"{score:.3g}"


def _frame(ax: Axes, row: int, column: int, **options: Any) -> None:
    ax.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, **options))
