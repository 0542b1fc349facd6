"""The explorer's panel of widgets, and the way between them and `Settings`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.widgets import Button, CheckButtons, RadioButtons, TextBox

from kgpu.plot.style import INK, PALETTE, PLAIN
from kgpu.plot.toolbox import KERNELS, Settings

_TITLES = [choice.title for choice in KERNELS.values()]


class Controls:
    """The right side of the window. It knows nothing of the points or the model."""

    def __init__(self, figure: Figure, classes: list[str]) -> None:
        self.widgets, self._classes = _lay_out(figure, classes), classes

    @property
    def sign(self) -> int:
        """-1 if the first class is chosen, and 1 if the second is."""
        return 2 * self._chosen_class - 1

    @property
    def path(self) -> Path:
        """The file that is named."""
        if not (text := self.widgets["file"].text.strip()):
            raise ValueError("Type a file name first.")
        return Path(os.path.expanduser(text))

    def on_kernel(self, action: Callable[[str], None]) -> None:
        """Call `action` with the key of each kernel that is picked."""
        self.widgets["kernel"].on_clicked(lambda title: action(list(KERNELS)[_TITLES.index(title)]))

    def on_settings(self, action: Callable[[], None]) -> None:
        """Call `action` whenever any other setting is submitted."""
        self.widgets["separable"].on_clicked(lambda _: action())
        for name in "p1", "p2", "C":
            self.widgets[name].on_submit(lambda _: action())

    def read(self, ker: str) -> Settings:
        """The settings that the widgets hold for this kernel."""
        names = ("C", "p1", "p2")[: 1 + len(KERNELS[ker].meanings)]
        C, *values = (_number_in(self.widgets[name]) for name in names)
        return Settings(ker, tuple(values), C, self.widgets["separable"].get_status()[0])

    def show(self, settings: Settings) -> None:
        """Set the widgets without calling their listeners."""
        widgets = self.widgets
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

    def rename(self, classes: list[str]) -> None:
        """Give the classes other names. The choice between them stays."""
        buttons, chosen = self.widgets["class"], self._chosen_class
        self._classes = classes
        for label, name in zip(buttons.labels, classes, strict=True):
            label.set_text(name)
        buttons.set_active(chosen)

    @property
    def _chosen_class(self) -> int:
        return self._classes.index(self.widgets["class"].value_selected)


def _lay_out(figure: Figure, classes: list[str]) -> dict[str, Any]:
    def place(bottom: float, height: float, left: float = 0.75, right: float = 0.97, title: str = "") -> Any:
        axes = figure.add_axes((left, bottom, right - left, height))
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold", pad=3)
        axes.spines[:].set_color("#bbbbbb")
        return axes

    def box(name: str, bottom: float, left: float = 0.83) -> TextBox:
        return TextBox(place(bottom, 0.042, left), name, label_pad=0.06, color="white")

    widgets: dict[str, Any] = {
        "class": RadioButtons(place(0.84, 0.09, title="Class"), classes, activecolor=INK),
        "kernel": RadioButtons(place(0.47, 0.32, title="Kernel"), _TITLES, activecolor=INK),
        "p1": box("p1", 0.412),
        "p2": box("p2", 0.36),
        "C": box("C", 0.308),
        "separable": CheckButtons(place(0.25, 0.045), ["separable"]),
        "file": box("file", 0.11, 0.79),
    }
    for label, colour in zip(widgets["class"].labels, PALETTE, strict=False):
        label.set(color=colour, fontweight="bold", **PLAIN)
    widgets["file"].set_val("points.mat")
    for name, bottom, left in (
        ("undo", 0.18, 0.75),
        ("clear", 0.18, 0.865),
        ("load", 0.05, 0.75),
        ("save", 0.05, 0.865),
    ):
        widgets[name] = Button(place(bottom, 0.048, left, left + 0.105), name.title(), color="0.92")
    return widgets


def _as_text(value: float) -> str:
    """With every digit, since the boxes are read back."""
    return repr(float(value)).removesuffix(".0")


def _number_in(box: TextBox) -> float:
    try:
        return float(box.text)
    except ValueError:
        raise ValueError(f"{box.label.get_text()} must be a number, but is {box.text!r}") from None
