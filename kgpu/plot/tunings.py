"""The course of a tuning, and what it learnt about the features."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from kgpu.core.arrays import ceil_div
from kgpu.core.checks import check_choice, check_integer
from kgpu.kernels.custom import Warped
from kgpu.plot import style
from kgpu.plot.inputs import Unwrapped
from kgpu.plot.style import GREY, PALETTE, PLAIN, Legend
from kgpu.selection.names import Path, get, locate, paths, shortest_name
from kgpu.selection.tune import Tuning

# Of an array's entries, the largest few get a colour and a name; and no more than so many are drawn.
NAMED_LINES, MOST_LINES = 5, 200
PANEL = 4.4, 3.3


def history(result: Tuning, show: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a tuning step by step, with a line at the step that was kept.

    With neither `show` nor `ax`, it makes a figure of the loss and score, the parameters, and the
    `relevance` of the features if each has a gamma. It returns the first panel.

    Args:
        show: "loss", which comes with the score; "score"; or the name of a tuned parameter.
        ax: where to draw one panel, by default the loss.
    """
    if not isinstance(result, Tuning):
        raise TypeError(f"result must be what kgpu.tune returns, but is a {type(result).__name__}")
    if show is not None or ax is not None:
        check_choice("show", show, (None, *result.history))
        axes = style.axes_or_new(ax, 6, 3.8)
        if show in (None, "loss", "score"):
            _progress(axes, result, show or "loss")
        else:
            _parameters(axes, result, [str(show)], is_beside=ax is None)
        return axes

    positive = [name for name in result.params if _is_positive(_entries(result, name))]
    kinds = [names for names in (positive, [name for name in result.params if name not in positive]) if names]
    count = 1 + len(kinds) + bool(_gammas(result.model.kernel))
    first, *panels = style.new_figure(PANEL[0] * count, PANEL[1]).subplots(1, count)
    _progress(first, result, "loss")
    for panel, names in zip(panels, kinds, strict=False):
        _parameters(panel, result, names, is_beside=True)
    if len(panels) > len(kinds):
        relevance(result, ax=panels[-1], most=12)
    return first


def relevance(result: Any, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """Draw each feature's gamma as a bar, the largest first. A feature whose gamma is near 0 is ignored.

    Gammas can be compared only if the features are on one scale, as they are inside `Scaled`.

    Args:
        result: what `tune` returns, or a model whose kernel has a gamma for each feature.
        most: how many features to show.
        ax: where to draw. None makes a figure.
    """
    inner = Unwrapped.of(result.model if isinstance(result, Tuning) else result)
    check_integer("most", most, 1)
    kernel, names = inner.core.kernel, inner.feature_names()
    gammas = {shortest_name(kernel, path): np.asarray(get(kernel, path)) for path in _gammas(kernel)}
    if not gammas:
        raise ValueError(
            f"relevance needs a kernel with a gamma for each feature, such as RBF(np.ones({len(names)})), "
            f"but this is {kernel!r}"
        )
    order = np.argsort(-np.max(list(gammas.values()), axis=0), kind="stable")[:most]
    axes, legend, height = style.axes_or_new(ax, 5.5, 1.2 + 0.24 * len(order)), Legend(), 0.75 / len(gammas)
    for at, ((name, gamma), colour) in enumerate(
        zip(gammas.items(), style.colours(len(gammas)), strict=True)
    ):
        places = np.arange(len(order)) + (at - (len(gammas) - 1) / 2) * height
        legend.add(axes.barh(places, gamma[order], height, color=colour), name)
    style.name_ticks(axes.yaxis, [names[at] for at in order], most=most)
    axes.set_ylim(len(order) - 0.4, -0.6)
    part = f", the largest {len(order)} of {len(names)}" * (len(order) < len(names))
    style.name_axes(axes, f"relevance (gamma{part})", "")
    if len(gammas) > 1:
        legend.draw(axes, is_beside=False)
    return axes


def _gammas(kernel: Any) -> list[Path]:
    return [path for path in paths(kernel) if _is_per_feature(kernel, path)]


def _is_per_feature(root: Any, path: Path) -> bool:
    """A gamma inside `Warped` belongs to the warp's outputs, not to the features."""
    is_warped = any(isinstance(get(root, path[:depth]), Warped) for depth in range(len(path)))
    return path[-1] == "gamma" and "params" not in path and not is_warped and np.ndim(get(root, path)) == 1


def _entries(result: Tuning, name: str) -> np.ndarray:
    """Shape (steps, entries), for a number, an array or a pytree."""
    return np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(result.history[name])])


def _is_positive(values: np.ndarray) -> bool:
    return bool((values >= 0).all() and values.any())


def _steps(ax: Axes, result: Tuning, name: str) -> None:
    ax.axvline(result.best_step, color=GREY, linewidth=1, linestyle=":", gid="best")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    style.name_axes(ax, "step", name)


def _progress(ax: Axes, result: Tuning, first: str) -> None:
    _steps(ax, result, first)
    curves = [(ax, first, PALETTE[0])] + ([(ax.twinx(), "score", PALETTE[4])] if first == "loss" else [])
    for axes, name, colour in curves:
        axes.plot(result.history[name], ".-", color=colour, linewidth=1.3, markersize=4, gid=name)
        axes.set_ylabel(f"held-out {name}", color=colour)
        axes.tick_params(axis="y", labelcolor=colour)
    ax.set_title(f"best at step {result.best_step}", fontsize="medium", **PLAIN)


def _parameters(ax: Axes, result: Tuning, names: list[str], is_beside: bool) -> None:
    lines, crowds, legend, is_positive = [], [], Legend(), True
    for name in names:
        values = _entries(result, name)
        is_positive &= _is_positive(values)
        order = np.argsort(-np.abs(values[result.best_step]), kind="stable")
        if _is_per_feature(result.learner, locate(result.learner, name)) and len(order) > 1:
            features = Unwrapped.of(result.model).feature_names()
            lines += [(f"{name}: {features[at]}", values[:, at]) for at in order[:NAMED_LINES]]
            rest, title = order[NAMED_LINES:], f"{name}: the others"
        elif len(order) == 1:
            lines.append((name, values[:, 0]))
            continue
        else:
            rest, title = order, f"{name} ({len(order)} entries)"
        if len(rest):
            crowds.append((title, values[:, rest[:: ceil_div(len(rest), MOST_LINES)]]))
    for (name, line), colour in zip(lines, style.colours(len(lines)), strict=True):
        legend.add(ax.plot(line, color=colour, linewidth=1.6, marker="." * (len(line) == 1))[0], name)
    for name, crowd in crowds:
        legend.add(ax.plot(crowd, color=GREY, linewidth=0.7, alpha=0.6, zorder=1)[0], name)
    if is_positive:
        ax.set_yscale("log", nonpositive="mask")
    _steps(ax, result, names[0] if len(names) == 1 else "value")
    legend.draw(ax, is_beside)
