"""A model over the line or the plane of its features."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.patches import Patch

from kgpu.core.checks import Checks, as_floats, check_integer, column_names
from kgpu.kernels.precomputed import Precomputed
from kgpu.models.classifier import Classifier
from kgpu.models.nu import OneClassModel
from kgpu.models.regressor import Regressor
from kgpu.models.svc_model import DualClassifier
from kgpu.models.svr import SVRModel
from kgpu.plot import style
from kgpu.plot.fields import leads_at, margins_at
from kgpu.plot.inputs import Groups, Unwrapped, padded_limits, target_name
from kgpu.plot.style import GREY, INK, Legend

REGION_ALPHA = 0.14
# A curve costs little, so it gets this many times the points of a side of the plane.
CURVE_DETAIL = 5
LINES: dict[str, dict[str, Any]] = {
    "boundary": {"linewidths": 1.2, "linestyles": "-"},
    "margin": {"linewidths": 1.0, "linestyles": "--"},
}


class _Scene(NamedTuple):
    model: Any
    inner: Unwrapped
    rows: np.ndarray
    rings: np.ndarray  # the support vectors, in the user's units
    mesh: tuple[np.ndarray, ...]  # each coordinate, over the grid
    legend: Legend

    @property
    def grid(self) -> np.ndarray:
        return np.stack(self.mesh, axis=-1).reshape(-1, len(self.mesh))

    @property
    def area(self) -> float:
        return style.marker_area(len(self.rows))


def boundary(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    ax: Axes | None = None,
    limits: Any = None,
    support: bool = True,
    legend: bool = True,
    resolution: int = 200,
) -> Axes:
    """Draw a model of one or two features, with the rows of X.

    A classifier shows its regions and their boundary, and an SVM its margins too. A regressor shows its
    curve or surface, and `SVR` its tube. Everything is in the units of X, also for a `Scaled` model.

    Args:
        X: any rows. The rings are at the model's support vectors, whether or not they are among these.
        y: the rows' labels or targets. Without it they are grey; a one-class model shows its own verdict.
        ax: where to draw. None makes a figure.
        limits: a (low, high) for each feature. None covers the rows and the support vectors.
        support: whether to ring the support vectors.
        legend: whether to add one.
        resolution: grid points along each side.
    """
    inner = Unwrapped.of(model)
    _check_drawable(inner.core)
    check_integer("resolution", resolution, 2)
    rows, rings = inner.rows("X", X), _support_vectors(inner, support)
    limits = padded_limits(np.vstack([rows, rings])) if limits is None else _checked(limits, rows.shape[1])
    is_plane = len(limits) == 2
    count = resolution if is_plane else CURVE_DETAIL * resolution
    mesh = np.meshgrid(*(np.linspace(low, high, count) for low, high in limits))
    scene, names = _Scene(inner.whole, inner, rows, rings, tuple(mesh), Legend()), inner.feature_names(X)

    is_regressor = isinstance(inner.core, Regressor)
    if is_regressor and is_plane:
        axes = _surface(ax, scene, y)
    elif is_regressor:
        axes = _curves(ax, scene, y)
    else:
        axes = _classes(ax, scene, y)
    if is_plane:
        axes.set_ylim(*limits[1])
    axes.set_xlim(*limits[0])
    style.name_axes(axes, *[*names, target_name(y) if is_regressor else "decision value"][:2])
    if legend:
        scene.legend.draw(axes, is_beside=ax is None and not (is_regressor and is_plane))
    return axes


def _check_drawable(core: Any) -> None:
    if not isinstance(core, Classifier | Regressor):
        raise TypeError(f"a {type(core).__name__} predicts nothing, so it has no boundary: use projection")
    if isinstance(core.kernel, Precomputed):  # type: ignore[union-attr]
        raise ValueError("boundary cannot draw a Precomputed kernel, which has no values between the rows")
    if (features := core.features) > 2:  # type: ignore[union-attr]
        raise ValueError(
            f"boundary draws one or two features, but the model was fitted on {features}: "
            "fit on two columns, or see the projection of a GDA or KernelPCA"
        )


def _checked(limits: Any, features: int) -> np.ndarray:
    array = np.atleast_2d(as_floats("limits", limits))
    if array.shape != (features, 2) or not np.isfinite(array).all() or (array[:, 0] >= array[:, 1]).any():
        raise ValueError(
            f"limits must be a finite (low, high) for each of {features} features, but is {limits}"
        )
    return array


def _support_vectors(inner: Unwrapped, is_wanted: bool) -> np.ndarray:
    """None for GDA and ridge, which keep every row."""
    if not is_wanted or not isinstance(inner.core, DualClassifier | SVRModel):
        return np.empty((0, inner.core.features))
    points = inner.core.compact().support_vectors
    return inner.outward(np.asarray(points.toarray() if hasattr(points, "toarray") else points, np.float64))


def _ring(ax: Axes, scene: _Scene, points: np.ndarray) -> None:
    if len(points):
        area, width = 3 * scene.area + 6, np.clip(scene.area / 28, 0.25, 0.9)
        ax.scatter(
            points[:, 0],
            points[:, 1],
            s=area,
            facecolors="none",
            edgecolors=INK,
            linewidths=width,
            zorder=4,
            gid="support",
        )
        name = f"{len(points)} support vector{'s' * (len(points) > 1)}"
        scene.legend.marker(name, "o", INK, markerfacecolor="none", markersize=9, markeredgewidth=0.8)


def _classes(ax: Axes | None, scene: _Scene, y: Any) -> Axes:
    model, inner, rows = scene.model, scene.inner, scene.rows
    is_one_class = isinstance(inner.core, OneClassModel)
    y = model.predict(rows) if y is None and is_one_class else y
    groups = Groups.of(model.classes.tolist(), ("y", y, len(rows)))
    if is_one_class:
        groups.names[:2], groups.colours[:2] = ("outside", "inside"), groups.colours[1::-1]
    margins = margins_at(inner, scene.grid)
    leads = leads_at(model, inner, scene.grid, margins)

    ax = style.axes_or_new(ax)
    for name, colour in zip(groups.names, groups.colours, strict=False):
        scene.legend.marker(name, "o", colour)
    (_regions if len(scene.mesh) == 2 else _bands)(ax, scene, groups, leads, margins)
    return ax


def _regions(ax: Axes, scene: _Scene, groups: Groups, leads: np.ndarray, margins: np.ndarray | None) -> None:
    def line(field: np.ndarray, level: float, colour: Any, kind: str) -> bool:
        if is_crossed := bool(field.min() < level < field.max()):
            ax.contour(*scene.mesh, field.reshape(shape), [level], colors=[colour], **LINES[kind]).set_gid(
                kind
            )
        return is_crossed

    shape, has_boundary, has_margin = scene.mesh[0].shape, False, False
    for at, (lead, colour) in enumerate(zip(leads.T, groups.colours, strict=False)):
        if lead.max() > 0:
            fill: dict[str, Any] = {"colors": [colour], "alpha": REGION_ALPHA}
            ax.contourf(*scene.mesh, lead.reshape(shape), [0, 2 * lead.max()], **fill).set_gid(f"region {at}")
        if at:  # The first class borders only on the others.
            has_boundary |= line(lead, 0, INK, "boundary")
        if margins is not None:
            has_margin |= line(margins[:, at], 1, colour, "margin")
    if has_boundary:
        scene.legend.line("boundary", linewidth=1.2)
    if has_margin:
        scene.legend.line("margins", GREY, linewidth=1, linestyle="--")
    style.dots(ax, scene.rows, scene.area, c=groups.colours_of(0))
    _ring(ax, scene, scene.rings)


def _bands(ax: Axes, scene: _Scene, groups: Groups, leads: np.ndarray, margins: np.ndarray | None) -> None:
    """One feature: each region is a band, and the rows lie on the highest decision function."""

    def on_curve(rows: np.ndarray) -> np.ndarray:
        values = np.asarray(scene.model.decision_function(rows)).reshape(len(rows), -1)
        return np.column_stack([rows, values.max(axis=1)])

    x, winner = scene.mesh[0], leads.argmax(axis=1)
    changes = np.flatnonzero(np.diff(winner))
    edges = [x[0], *(x[changes] + x[changes + 1]) / 2, x[-1]]
    for low, high, at in zip(edges, edges[1:], winner[[0, *changes + 1]], strict=False):
        ax.axvspan(low, high, color=groups.colours[at], alpha=REGION_ALPHA, linewidth=0, gid=f"region {at}")
    decisions = np.asarray(scene.model.decision_function(scene.grid))
    if decisions.ndim == 1:
        ax.plot(x, decisions, color=INK, linewidth=1.2, gid="decision")
        ax.axhline(0, color=GREY, linewidth=0.8)
        if margins is not None and not scene.inner.is_calibrated:
            for level, colour in zip((-1, 1), groups.colours, strict=False):
                ax.axhline(level, color=colour, linewidth=1, linestyle="--", gid="margin")
            scene.legend.line("margins", GREY, linewidth=1, linestyle="--")
    else:
        for values, colour in zip(decisions.T, groups.colours, strict=False):
            ax.plot(x, values, color=colour, linewidth=1.2, gid="decision")
    style.dots(ax, on_curve(scene.rows), scene.area, c=groups.colours_of(0))
    if len(scene.rings):
        _ring(ax, scene, on_curve(scene.rings))


def _values(scene: _Scene, y: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The predictions on the grid, and the rows' targets, each with a column for each target."""
    grid, rows = scene.grid, len(scene.rows)
    values = np.asarray(scene.model.predict(grid), np.float64).reshape(len(grid), -1)
    targets = None if y is None else Checks().targets(y, rows).reshape(rows, -1)
    if targets is not None and targets.shape[1] != values.shape[1]:
        raise ValueError(f"y has {targets.shape[1]} columns, but the model predicts {values.shape[1]}")
    return values, targets


def _curves(ax: Axes | None, scene: _Scene, y: Any) -> Axes:
    (values, targets), x = _values(scene, y), scene.mesh[0]
    ax, count = style.axes_or_new(ax), values.shape[1]
    names = ["prediction"] if count == 1 else column_names(y) or [f"target {at}" for at in range(count)]
    for at, colour in enumerate(style.colours(count)):
        ink = INK if count == 1 else colour
        scene.legend.add(
            ax.plot(x, values[:, at], color=ink, linewidth=1.5, gid="prediction")[0], str(names[at])
        )
        if targets is not None:
            style.dots(ax, np.column_stack([scene.rows, targets[:, at]]), scene.area, color=colour)
    if targets is None:
        foot = ax.get_xaxis_transform()
        ax.plot(scene.rows, np.full(len(scene.rows), 0.02), "|", color=GREY, transform=foot, gid="rows")
    if width := _tube_width(scene.inner.core):
        tube: dict[str, Any] = {"color": style.PALETTE[0], "alpha": 0.18, "linewidth": 0}
        ax.fill_between(x, values[:, 0] - width, values[:, 0] + width, gid="tube", **tube)
        scene.legend.add(Patch(**tube), f"tube, ±{width:.3g}")
    if len(scene.rings):
        _ring(ax, scene, np.column_stack([scene.rings, _heights(scene, targets)]))
    return ax


def _tube_width(core: Any) -> float:
    """It is 0 without a tube, and for a model from LIBSVM's file, which does not hold epsilon."""
    return float(np.nan_to_num(core.epsilon)) if isinstance(core, SVRModel) else 0.0


def _heights(scene: _Scene, targets: np.ndarray | None) -> np.ndarray:
    """The support vectors' targets, which a model does not keep.

    Unless these are the training rows, each goes on the edge of the tube that it is on or beyond.
    """
    core = scene.inner.core.compact()
    support, close = np.asarray(core.support), 1e-6 * np.abs(scene.rows).max()
    is_training = support.max() < len(scene.rows) and np.allclose(scene.rows[support], scene.rings, 0, close)
    if targets is not None and is_training:
        return targets[support, 0]
    return np.asarray(scene.model.predict(scene.rings)) + np.sign(core.dual_coef) * _tube_width(core)


def _surface(ax: Axes | None, scene: _Scene, y: Any) -> Axes:
    """Two features: the rows and the surface share one colour scale, so a row that stands out is an error."""
    values, targets = _values(scene, y)
    if values.shape[1] > 1:
        raise ValueError(f"over two features boundary draws one target, but the model has {values.shape[1]}")
    ax, both = style.axes_or_new(ax), values if targets is None else np.vstack([values, targets])
    low, high = (both.min(), both.max()) if np.ptp(both) else padded_limits(both)[0]
    scale: dict[str, Any] = {"cmap": style.COLOUR_MAP, "norm": Normalize(low, high)}
    surface = values.reshape(scene.mesh[0].shape)
    image = ax.pcolormesh(*scene.mesh, surface, rasterized=True, gid="prediction", **scale)
    if np.ptp(surface):
        ax.contour(*scene.mesh, surface, colors="white", linewidths=0.5, linestyles="-", alpha=0.5)
    style.colour_bar(ax, image, target_name(y))
    style.dots(
        ax, scene.rows, scene.area, **({"color": GREY} if targets is None else {"c": targets, **scale})
    )
    _ring(ax, scene, scene.rings)
    return ax
