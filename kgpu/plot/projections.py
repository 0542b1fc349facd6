"""Rows on the axes of a GDA or a kernel PCA."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from kgpu.core.checks import Checks
from kgpu.models.gda import GDAModel
from kgpu.models.pca import PCAModel
from kgpu.plot import style
from kgpu.plot.inputs import Groups, Unwrapped, target_name
from kgpu.plot.style import GREY, INK, Legend

# Numbers with more distinct values than this are a quantity, not classes.
MOST_CLASSES = 30
# On a single axis each class has a lane of width 1, and its rows are spread over this much of it.
LANE = 0.64


def projection(
    model: Any,
    X: Any,
    y: Any = None,
    X_test: Any = None,
    y_test: Any = None,
    *,
    components: int | tuple[int, ...] | None = None,
    ax: Axes | None = None,
    legend: bool = True,
) -> Axes:
    """Draw the projection of a `GDA` or `KernelPCA` model: X as circles, and X_test as crosses.

    Args:
        y: the labels, which give the colours. For `KernelPCA` it may also be real values.
        components: the two axes to show, counted from 0; or one, which gives each class a lane. None is the
            first two, or the only one.
        ax: where to draw. None makes a figure.
        legend: whether to add one.
    """
    inner = Unwrapped.of(model)
    core = inner.core
    if not isinstance(core, GDAModel | PCAModel):
        raise TypeError(f"projection needs a model of GDA or KernelPCA, but got {type(core).__name__}")
    if X_test is None and y_test is not None:
        raise ValueError("y_test is given without X_test")
    names = _axis_names(core)
    chosen = _chosen(components, len(names))
    given = [("X", X), ("X_test", X_test)][: 1 + (X_test is not None)]
    points = [np.asarray(core.transform(inner.inward(inner.rows(*each))))[:, chosen] for each in given]
    sets = list(zip(("y", "y_test"), (y, y_test), map(len, points), strict=False))

    scale, entries = None, Legend()
    if isinstance(core, PCAModel) and _is_quantity(y):
        scale, colours = _by_value(sets)
        groups = Groups.of((), *((name, None, rows) for name, _, rows in sets))
    else:
        groups = Groups.of(core.classes.tolist() if isinstance(core, GDAModel) else (), *sets)
        colours = [groups.colours_of(at) for at in range(len(sets))]

    axes = style.axes_or_new(ax, height=4.4 if len(chosen) == 2 else min(1.8 + 0.6 * len(groups.names), 9))
    if len(chosen) == 1:
        points = _in_lanes(axes, points, groups)
    else:
        for name, colour in zip(groups.names, groups.colours, strict=False):
            entries.marker(name, "s", colour)
    style.name_axes(axes, *[*(names[at] for at in chosen), ""][:2])
    area = 1.3 * style.marker_area(sum(map(len, points)))
    options: dict[str, Any] = {"s": area, "linewidths": np.clip(area / 28, 0.5, 1.2)}
    axes.scatter(*points[0].T, facecolors="none", edgecolors=colours[0], zorder=3, gid="training", **options)
    if X_test is not None:
        axes.scatter(*points[1].T, marker="x", color=colours[1], gid="test", **options)
        entries.marker("training", "o", INK, markerfacecolor="none")
        entries.marker("test", "x", INK)
    if scale is not None:
        style.colour_bar(axes, scale, target_name(y))
    if legend:
        entries.draw(axes, is_beside=ax is None and scale is None)
    return axes


def _axis_names(core: GDAModel | PCAModel) -> list[str]:
    if isinstance(core, GDAModel):
        return [f"axis {at} (inertia {value:.4f})" for at, value in enumerate(np.asarray(core.inertia))]
    return [
        f"component {at} (eigenvalue {value:.4g})" for at, value in enumerate(np.asarray(core.eigenvalues))
    ]


def _chosen(components: Any, count: int) -> list[int]:
    chosen = np.arange(min(count, 2)) if components is None else np.atleast_1d(components)
    if chosen.shape not in ((1,), (2,)) or chosen.dtype.kind not in "iu":
        raise ValueError(f"components must be one or two integers, but is {components!r}")
    if chosen.min() < 0 or chosen.max() >= count:
        has = f"axes 0 to {count - 1}" if count > 1 else "only axis 0"
        raise ValueError(f"components is {components!r}, but the model has {has}")
    return chosen.tolist()


def _is_quantity(y: Any) -> bool:
    values = np.asarray(y)
    if values.dtype.kind not in "iuf":
        return False
    return bool((values != np.round(values)).any()) or len(np.unique(values)) > MOST_CLASSES


def _by_value(sets: list[tuple[str, Any, int]]) -> tuple[ScalarMappable, list[Any]]:
    values = [None if y is None else Checks().targets(np.ravel(y), rows) for _, y, rows in sets]
    known = np.concatenate([each for each in values if each is not None])
    scale = ScalarMappable(Normalize(known.min(), known.max()), mpl.colormaps[style.COLOUR_MAP])
    return scale, [GREY if each is None else scale.to_rgba(each) for each in values]


def _in_lanes(ax: Axes, points: list[np.ndarray], groups: Groups) -> list[np.ndarray]:
    """Give each row a height in its class's lane: training rows above test rows, and spread evenly."""
    has_unlabelled = any((member < 0).any() for member in groups.members)
    names = groups.names + ["unlabelled" if groups.names else ""] * has_unlabelled
    style.name_ticks(ax.yaxis, names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    for lane in range(1, len(names)):
        ax.axhline(lane - 0.5, color=GREY, linewidth=0.4)
    placed = []
    for at, (values, member) in enumerate(zip(points, groups.members, strict=True)):
        spread = np.arange(len(values)) * (np.sqrt(5) - 1) / 2 % 1  # The golden ratio never bunches.
        offset = LANE * ((at + 0.1 + 0.8 * spread) / len(points) - 0.5)
        placed.append(np.column_stack([values, member % len(names) + offset]))
    return placed
