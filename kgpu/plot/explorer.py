"""A window in which to click in points and watch an SVM part them."""

__lazy_modules__ = ["matplotlib.pyplot"]

import contextlib
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backend_bases import FigureManagerBase, MouseButton

from kgpu.core.checks import column_names
from kgpu.core.labels import as_vector, distinct_values
from kgpu.plot import style, toolbox
from kgpu.plot.boundaries import boundary
from kgpu.plot.controls import Controls
from kgpu.plot.inputs import as_rows, feature_names, padded_limits
from kgpu.plot.style import INK, PALETTE, PLAIN
from kgpu.plot.toolbox import KERNELS, Settings
from kgpu.solvers.status import Status, quietly

EMPTY_LIMITS = np.array([[-1.0, 1.0], [-1.0, 1.0]])
# A right click removes the nearest point within this many inches.
REACH = 0.12
# Fewer grid points than a still picture has, so that a click is answered sooner.
RESOLUTION = 140
SIGNS = ["-1", "+1"]
TROUBLE = "#b00020"
# Characters in a line of the message under the picture.
MESSAGE_WIDTH = 88
HINT = "Left click adds a point. Right click removes one."


def explore(X: Any = None, y: Any = None, *, show: bool = True) -> "Explorer":
    """Open a window in which to click in points of two classes, pick a kernel, and see the SVM's boundary.

    It needs a desktop, or `%matplotlib widget` (ipympl) in a notebook.

    Args:
        X: points to start with, in two columns.
        y: their labels, of two classes.
        show: whether to call `pyplot.show`, which in a script waits until the window is closed.
    """
    explorer = Explorer(X, y)
    if "inline" in mpl.get_backend():
        warnings.warn("an inline figure takes no clicks: run %matplotlib widget first", stacklevel=2)
    elif show and type(explorer.figure.canvas.manager) is not FigureManagerBase:
        plt.show()
    return explorer


class Explorer:
    """What `explore` returns. Every change refits, with the points scaled to the kernel's range.

    Attributes:
        X: the points.
        y: -1 for each point of the first class, and 1 for the second.
        model: the `ScaledModel` on show, or None.
        figure: the window.
        ax: the axes that take the clicks.
        widgets: matplotlib's widgets, by name.
    """

    def __init__(self, X: Any = None, y: Any = None) -> None:
        self.X, self.y, classes = _start(X, y)
        self.model: Any = None
        self._names = feature_names(column_names(X), 2)
        self._settings = Settings()
        self._earlier: list[tuple[np.ndarray, np.ndarray]] = []
        self._writable: Path | None = None  # the file that Save may replace without asking

        self.figure = plt.figure(figsize=(9, 6.2), layout="none")
        self.ax = self.figure.add_axes((0.1, 0.17, 0.61, 0.76))
        self._status = self.figure.text(0.1, 0.085, "", fontsize="small", va="top", **PLAIN)
        self._controls = Controls(self.figure, classes)
        self.widgets = self._controls.widgets
        self._connect()
        self._controls.show(self._settings)
        self._refit(is_reframed=True)

    @property
    def message(self) -> str:
        """The line under the picture."""
        return " ".join(self._status.get_text().split("\n"))

    def save(self, path: Any) -> None:
        """Write the points and settings as a `.mat` file of Gunn's toolbox."""
        toolbox.write(Path(path), self.X, self.y, self._settings)
        self._writable = Path(path)

    def load(self, path: Any) -> None:
        """Take the points and settings from a `.mat` file."""
        X, y, self._settings = toolbox.read(Path(path))
        self._writable = Path(path)
        self._names = feature_names(None, 2)
        self._controls.rename(SIGNS)
        self._controls.show(self._settings)
        self._set_points(X, y, is_reframed=True)

    def __repr__(self) -> str:
        return f"Explorer({len(self.X)} points, {self.model!r})"

    def _connect(self) -> None:
        self._controls.on_kernel(self._on_kernel)
        self._controls.on_settings(self._on_settings)
        buttons = {
            "undo": self._on_undo,
            "clear": self._on_clear,
            "load": self._on_load,
            "save": self._on_save,
        }
        for name, action in buttons.items():
            self.widgets[name].on_clicked(action)
        # The canvas holds methods only weakly. This closure keeps the explorer alive as long as its window.
        self.figure.canvas.mpl_connect("button_press_event", lambda event: self._on_click(event))

    def _on_click(self, event: Any) -> None:
        if event.inaxes is not self.ax or self.figure.canvas.widgetlock.locked():  # By zoom or pan.
            return
        if event.button == MouseButton.LEFT:
            sign = self._controls.sign
            self._set_points(np.vstack([self.X, [event.xdata, event.ydata]]), np.append(self.y, sign))
        elif event.button == MouseButton.RIGHT and len(self.X):
            distance = np.hypot(*(self.ax.transData.transform(self.X) - (event.x, event.y)).T)
            if distance.min() <= REACH * self.figure.dpi:
                kept = np.arange(len(self.X)) != distance.argmin()
                self._set_points(self.X[kept], self.y[kept])

    def _on_kernel(self, ker: str) -> None:
        if ker != self._settings.ker:
            self._settings = self._settings._replace(ker=ker, values=KERNELS[ker].start)
            self._controls.show(self._settings)
            self._refit()

    def _on_settings(self) -> None:
        try:
            settings = self._controls.read(self._settings.ker)
        except ValueError as error:
            self._controls.show(self._settings)  # The boxes always hold what is on show.
            self._say(str(error), TROUBLE)
            return
        if settings != self._settings:  # A box submits again when it loses the focus.
            self._settings = settings
            self._refit()

    def _on_undo(self, _: Any) -> None:
        if self._earlier:
            self.X, self.y = self._earlier.pop()
            low, high = np.sort([self.ax.get_xlim(), self.ax.get_ylim()]).T
            self._refit(is_reframed=bool((np.clip(self.X, low, high) != self.X).any()))

    def _on_clear(self, _: Any) -> None:
        self._set_points(self.X[:0], self.y[:0])

    def _on_load(self, _: Any) -> None:
        with self._reporting():
            self.load(self._controls.path)

    def _on_save(self, _: Any) -> None:
        with self._reporting():
            path = self._controls.path
            if path.exists() and path != self._writable:
                self._writable = path
                raise FileExistsError(f"{path} exists. Press Save again to replace it.")
            self.save(path)
            self._say(f"Saved {len(self.X)} points in {path}.")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Show an error in the window, since a notebook loses what a callback raises."""
        try:
            yield
        except (OSError, ValueError) as error:
            self._say(str(error), TROUBLE)

    def _say(self, message: str, colour: str = INK) -> None:
        self._status.set(text=textwrap.fill(message, MESSAGE_WIDTH, break_on_hyphens=False), color=colour)
        self.figure.canvas.draw_idle()

    def _set_points(self, X: np.ndarray, y: np.ndarray, is_reframed: bool = False) -> None:
        self._earlier.append((self.X, self.y))
        self.X, self.y = X, y
        self._refit(is_reframed)

    def _refit(self, is_reframed: bool = False) -> None:
        ax, limits = self.ax, np.sort([self.ax.get_xlim(), self.ax.get_ylim()])
        if is_reframed:
            limits = padded_limits(self.X) if len(self.X) else EMPTY_LIMITS
        ax.clear()
        self.model = None
        self._say(HINT)
        if len(set(self.y)) == 2:
            with self._reporting(), quietly():
                self._fit(limits)
        if self.model is None:
            colours = [PALETTE[int(sign > 0)] for sign in self.y]
            style.dots(ax, self.X, style.marker_area(len(self.X)), c=colours)
            ax.set_title("No boundary" if len(set(self.y)) == 2 else "Click in points of both classes")
        ax.set(xlim=limits[0], ylim=limits[1])
        style.name_axes(ax, *self._names)
        self.figure.canvas.draw_idle()

    def _fit(self, limits: np.ndarray) -> None:
        model = self._settings.learner().fit(self.X, self.y, progress=False)
        if model.info.status == Status.NOT_SEPARABLE:
            raise ValueError(
                "The classes are not separable with this kernel: pick another, or use a finite C."
            )
        boundary(model, self.X, self.y, ax=self.ax, limits=limits, legend=False, resolution=RESOLUTION)
        count, wrong = len(model.support), int((model.predict(self.X) != self.y).sum())
        self.ax.set_title(f"{count} support vectors ({count / len(self.X):.0%}), {wrong} misclassified")
        self.model = model
        if not model.info.converged:
            self._say(f"The fit did not converge: {model.info.status}.", TROUBLE)


def _start(X: Any, y: Any) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The points, their signs, and the classes' names."""
    if X is None:
        if y is not None:
            raise ValueError("y is given without X")
        return np.empty((0, 2)), np.empty(0, int), SIGNS
    rows = as_rows("X", X).copy()
    if rows.shape[1] != 2:
        raise ValueError(f"X must have two columns, but has {rows.shape[1]}")
    labels = as_vector("y", y, len(rows))
    classes, index = distinct_values("y", labels)
    if labels.dtype.kind in "if" and np.isin(classes, (-1, 1)).all():
        return rows, labels.astype(int), SIGNS
    if len(classes) != 2:
        raise ValueError(f"y must hold two classes, but has {len(classes)}")
    return rows, 2 * index - 1, list(map(str, classes.tolist()))
