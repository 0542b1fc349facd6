"""A window in which to click in points and watch an SVM part them."""

import contextlib
import os
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.backend_bases import FigureManagerBase, MouseButton
from matplotlib.widgets import Button, CheckButtons, RadioButtons, TextBox

from kgpu.core.checks import column_names
from kgpu.core.labels import as_vector, distinct_values
from kgpu.plot import style, toolbox
from kgpu.plot.boundaries import boundary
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
HINT = "Left click adds a point. Right click removes one."


def explore(X: Any = None, y: Any = None, *, show: bool = True) -> "Explorer":
    """Open a window in which to click in points of two classes, pick a kernel, and see the SVM's boundary.

    It needs a desktop, or `%matplotlib widget` (ipympl) in a notebook.

    Args:
        X: points to start with, in two columns.
        y: their labels, of two classes.
        show: whether to call `pyplot.show`, which in a script waits until the window is closed.
    """
    import matplotlib.pyplot as plt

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
        import matplotlib.pyplot as plt

        self.X, self.y, self._classes = _start(X, y)
        self.model: Any = None
        self._names = feature_names(column_names(X), 2)
        self._settings = Settings()
        self._earlier: list[tuple[np.ndarray, np.ndarray]] = []
        self._writable: Path | None = None  # the file that Save may replace without asking

        self.figure = plt.figure(figsize=(9, 6.2), layout="none")
        self.ax = self.figure.add_axes((0.1, 0.17, 0.61, 0.76))
        self._status = self.figure.text(0.1, 0.085, "", fontsize="small", va="top", **PLAIN)
        self.widgets = self._lay_out()
        # The canvas holds methods only weakly. This closure keeps the explorer alive as long as its window.
        self.figure.canvas.mpl_connect("button_press_event", lambda event: self._on_click(event))
        self._show_settings()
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
        self._rename(SIGNS, feature_names(None, 2))
        self._show_settings()
        self._set_points(X, y, is_reframed=True)

    def __repr__(self) -> str:
        return f"Explorer({len(self.X)} points, {self.model!r})"

    def _lay_out(self) -> dict[str, Any]:
        def place(
            bottom: float, height: float, left: float = 0.75, right: float = 0.97, title: str = ""
        ) -> Any:
            axes = self.figure.add_axes((left, bottom, right - left, height))
            axes.set_title(title, loc="left", fontsize="medium", fontweight="bold", pad=3)
            axes.spines[:].set_color("#bbbbbb")
            return axes

        def box(name: str, bottom: float, left: float = 0.83) -> TextBox:
            return TextBox(place(bottom, 0.042, left), name, label_pad=0.06, color="white")

        titles = [choice.title for choice in KERNELS.values()]
        widgets: dict[str, Any] = {
            "class": RadioButtons(place(0.84, 0.09, title="Class"), self._classes, activecolor=INK),
            "kernel": RadioButtons(place(0.47, 0.32, title="Kernel"), titles, activecolor=INK),
            "p1": box("p1", 0.412),
            "p2": box("p2", 0.36),
            "C": box("C", 0.308),
            "separable": CheckButtons(place(0.25, 0.045), ["separable"]),
            "file": box("file", 0.11, 0.79),
        }
        for label, colour in zip(widgets["class"].labels, PALETTE, strict=False):
            label.set(color=colour, fontweight="bold", **PLAIN)
        widgets["file"].set_val("points.mat")
        widgets["kernel"].on_clicked(lambda title: self._on_kernel(list(KERNELS)[titles.index(title)]))
        widgets["separable"].on_clicked(lambda _: self._on_settings())
        for name in "p1", "p2", "C":
            widgets[name].on_submit(lambda _: self._on_settings())
        for name, action, bottom, left in (
            ("undo", self._on_undo, 0.18, 0.75),
            ("clear", self._on_clear, 0.18, 0.865),
            ("load", self._on_load, 0.05, 0.75),
            ("save", self._on_save, 0.05, 0.865),
        ):
            widgets[name] = Button(place(bottom, 0.048, left, left + 0.105), name.title(), color="0.92")
            widgets[name].on_clicked(action)
        return widgets

    def _rename(self, classes: list[str], features: list[str]) -> None:
        buttons = self.widgets["class"]
        active = self._classes.index(buttons.value_selected)
        self._classes, self._names = classes, features
        for label, name in zip(buttons.labels, classes, strict=True):
            label.set_text(name)
        buttons.set_active(active)

    def _show_settings(self) -> None:
        settings, widgets = self._settings, self.widgets
        meanings = KERNELS[settings.ker].meanings
        for widget in widgets.values():
            widget.eventson = False
        widgets["kernel"].set_active(list(KERNELS).index(settings.ker))
        for at, box in enumerate((widgets["p1"], widgets["p2"])):
            box.ax.set_visible(is_used := at < len(meanings))
            box.set_active(is_used)
            if is_used:
                box.label.set_text(meanings[at])
                box.set_val(_as_text(settings.values[at]))
        widgets["C"].set_val(_as_text(settings.C))
        if widgets["separable"].get_status()[0] != settings.separable:
            widgets["separable"].set_active(0)
        for widget in widgets.values():
            widget.eventson = True
            if isinstance(widget, TextBox) and not widget.capturekeystrokes:
                widget.cursor.set_visible(False)

    def _on_click(self, event: Any) -> None:
        if event.inaxes is not self.ax or self.figure.canvas.widgetlock.locked():  # By zoom or pan.
            return
        if event.button == MouseButton.LEFT:
            sign = 2 * self._classes.index(self.widgets["class"].value_selected) - 1
            self._set_points(np.vstack([self.X, [event.xdata, event.ydata]]), np.append(self.y, sign))
        elif event.button == MouseButton.RIGHT and len(self.X):
            distance = np.hypot(*(self.ax.transData.transform(self.X) - (event.x, event.y)).T)
            if distance.min() <= REACH * self.figure.dpi:
                kept = np.arange(len(self.X)) != distance.argmin()
                self._set_points(self.X[kept], self.y[kept])

    def _on_kernel(self, ker: str) -> None:
        if ker != self._settings.ker:
            self._settings = self._settings._replace(ker=ker, values=KERNELS[ker].start)
            self._show_settings()
            self._refit()

    def _on_settings(self) -> None:
        boxes = [self.widgets[name] for name in ("C", "p1", "p2")][: 1 + len(self._settings.values)]
        try:
            C, *values = map(_number_in, boxes)
        except ValueError as error:
            self._show_settings()  # The boxes always hold what is on show.
            self._say(str(error), TROUBLE)
            return
        is_separable = self.widgets["separable"].get_status()[0]
        settings = Settings(self._settings.ker, tuple(values), C, is_separable)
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
            self.load(self._path())

    def _on_save(self, _: Any) -> None:
        with self._reporting():
            path = self._path()
            if path.exists() and path != self._writable:
                self._writable = path
                raise FileExistsError(f"{path} exists. Press Save again to replace it.")
            self.save(path)
            self._say(f"Saved {len(self.X)} points in {path}.")

    def _path(self) -> Path:
        if not (text := self.widgets["file"].text.strip()):
            raise ValueError("Type a file name first.")
        return Path(os.path.expanduser(text))

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Show an error in the window, since a notebook loses what a callback raises."""
        try:
            yield
        except (OSError, ValueError) as error:
            self._say(str(error), TROUBLE)

    def _say(self, message: str, colour: str = INK) -> None:
        self._status.set(text=textwrap.fill(message, 88, break_on_hyphens=False), color=colour)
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


def _as_text(value: float) -> str:
    """With every digit, since the boxes are read back."""
    return repr(float(value)).removesuffix(".0")


def _number_in(box: TextBox) -> float:
    try:
        return float(box.text)
    except ValueError:
        raise ValueError(f"{box.label.get_text()} must be a number, but is {box.text!r}") from None
