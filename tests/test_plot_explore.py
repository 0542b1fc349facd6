"""The interactive window, driven by mouse and key events."""

import gc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.backend_bases import KeyEvent, MouseButton, MouseEvent
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import loadmat, savemat

from kgpu import plot
from kgpu.plot import toolbox

XOR, SIGNS = np.array([[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]]), np.array([-1, 1, 1, -1])


@pytest.fixture(autouse=True)
def _desk(monkeypatch, tmp_path):
    """Drawing is left out, as a busy window would leave it, except where a test asks for it."""
    plt.switch_backend("agg")
    monkeypatch.setattr("matplotlib.backends.backend_agg.FigureCanvasAgg.draw", lambda self: None)
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def click(ax, pixel, button=MouseButton.LEFT):
    canvas = ax.figure.canvas
    for name in "button_press_event", "button_release_event":
        canvas.callbacks.process(name, MouseEvent(name, canvas, *pixel, button))


def click_at(ax, point, button=MouseButton.LEFT):
    click(ax, ax.transData.transform(point), button)


def press(window, name, label=None):
    widget = window.widgets[name]
    target = widget.ax if label is None else next(text for text in widget.labels if text.get_text() == label)
    click(widget.ax, target.get_window_extent().get_points().mean(axis=0))


def type_in(window, name, text):
    press(window, name)
    canvas = window.figure.canvas
    for key in ["end", *["backspace"] * len(window.widgets[name].text), *text, "enter"]:
        canvas.callbacks.process("key_press_event", KeyEvent("key_press_event", canvas, key))
    click(window.ax, (1, 1))


def test_clicking_in_xor_gives_the_textbook_solution():
    window = plot.explore()
    for point, sign in zip(XOR, SIGNS, strict=True):
        assert (window.model is None) == (len(window.y) < 2)
        press(window, "class", f"{sign:+}")
        click_at(window.ax, point)
    assert_allclose(window.X, XOR, atol=0.01)
    assert_array_equal(window.y, SIGNS)

    press(window, "kernel", "polynomial")
    press(window, "separable", "separable")
    assert_allclose(window.model.dual_coef, SIGNS / 8, atol=1e-3)  # The points are scaled to +-1.
    assert window.ax.get_title() == "4 support vectors (100%), 0 misclassified"
    assert {"boundary", "margin", "support"} <= {each.get_gid() for each in window.ax.collections}
    assert window.ax.get_xlim() == (-1, 1)
    window.figure.draw(window.figure.canvas.get_renderer())

    type_in(window, "p1", "1")
    assert window.model is None
    assert "not separable" in window.message
    press(window, "separable", "separable")
    type_in(window, "C", "0.25")
    assert_allclose(window.model.dual_coef, SIGNS / 4)


def test_removing_clearing_and_undoing():
    window = plot.explore(XOR, SIGNS)
    click_at(window.ax, (0, 0), MouseButton.RIGHT)
    assert len(window.X) == 4
    click_at(window.ax, XOR[0] + 0.005, MouseButton.RIGHT)
    assert_array_equal(window.X, XOR[1:])
    press(window, "clear")
    assert (len(window.X), window.model) == (0, None)
    for _ in range(3):
        press(window, "undo")
    assert_array_equal(window.X, XOR)
    assert_array_equal(window.model.predict(XOR), SIGNS)

    window.figure.canvas.widgetlock(object())  # As the toolbar does while it zooms.
    click_at(window.ax, (0, 0))
    assert len(window.X) == 4


def test_the_window_works_when_nothing_holds_it():
    ax = plot.explore().ax
    gc.collect()
    click_at(ax, (0.3, 0.3))
    assert_allclose(ax.collections[0].get_offsets(), [[0.3, 0.3]], atol=0.01)


def test_bad_numbers_are_explained():
    window = plot.explore(XOR, SIGNS)
    type_in(window, "p1", "wide")
    assert window.message == "sigma must be a number, but is 'wide'"
    assert window.widgets["p1"].text == "0.5"
    type_in(window, "p1", "-1")
    assert window.model is None
    assert "sigma must be positive" in window.message
    type_in(window, "p1", "2")
    assert window.model.kernel.gamma == 1 / 8


def test_saving_and_loading():
    window = plot.explore(pd.DataFrame(XOR / 3, columns=["$a{$", "b"]), np.where(SIGNS > 0, "yes", "$n{$"))
    window.figure.draw(window.figure.canvas.get_renderer())
    type_in(window, "p1", "0.123456789")
    savemat("points.mat", {"other": 1})
    press(window, "save")
    assert "Press Save again" in window.message
    assert "other" in loadmat("points.mat")
    press(window, "save")
    saved = loadmat("points.mat")
    assert_array_equal(saved["X"], XOR / 3)
    assert_array_equal(saved["Y"], SIGNS[:, None])
    assert [saved[name].item() for name in ("ker", "C", "sep", "p1")] == ["rbf", 10, 0, 0.123456789]

    content = {"X": 9 * XOR, "Y": -SIGNS[:, None], "ker": "poly", "C": np.inf, "sep": 1, "p1": 2, "p2": 7}
    savemat("toolbox.mat", content)
    type_in(window, "file", "toolbox.mat")
    press(window, "load")
    assert_allclose(window.model.dual_coef, -SIGNS / 8, atol=1e-3)
    assert window.widgets["kernel"].value_selected == "polynomial"
    assert window.widgets["class"].value_selected == "-1"
    assert window.widgets["separable"].get_status() == [True]
    assert window.ax.get_xlim()[1] > 4.5

    type_in(window, "file", "absent/x.mat")
    for button in "load", "save":
        press(window, button)
        assert "No such file" in window.message
    assert_array_equal(window.X, 9 * XOR)


def test_bad_files_are_named(tmp_path):
    good, path = {"X": XOR, "Y": SIGNS}, tmp_path / "bad.mat"
    for change, message in [
        ({"X": XOR.T}, "two columns"),
        ({"X": XOR * np.nan}, "NaN"),
        ({"Y": SIGNS + 1}, "only -1 and 1"),
        ({"ker": "cubic"}, "ker must be one of"),
        ({"C": [1, 2]}, "C must be one number"),
    ]:
        savemat(path, good | change)
        with pytest.raises(ValueError, match=f"bad.mat.*{message}"):
            toolbox.read(path)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(ValueError, match=r"bad\.mat.*not a whole MATLAB file"):
        toolbox.read(path)
    toolbox.write(path, XOR[:0], SIGNS[:0], toolbox.Settings())
    assert toolbox.read(path)[0].shape == (0, 2)


@pytest.mark.parametrize(
    ("ker", "values", "expected"),
    [
        ("linear", (), 0.48),
        ("poly", (3,), 3.241792),
        ("rbf", (0.5,), 0.168638147269),
        ("erbf", (0.5,), 0.151556584849),
        ("sigmoid", (4, -1), -0.0399786803112),
        ("spline", (2,), 1.68126740975),
        ("bspline", (1,), 19.504 / 64),
        ("fourier", (2,), 44.7828873407 / 125),
        ("anova", (2,), 1.62510988889),
    ],
)
def test_the_toolboxs_kernels(ker, values, expected, tmp_path):
    toolbox.write(tmp_path / "k.mat", XOR, SIGNS, toolbox.Settings(ker, values))
    kernel = toolbox.read(tmp_path / "k.mat")[2].learner().kernel
    assert_allclose(kernel([[0.2, 0.5, 0.9]], [[0.7, 0.5, 0.1]]), expected, rtol=1e-5)


def test_bad_starting_points():
    for arguments, message in [
        ((np.c_[XOR, XOR], SIGNS), "two columns"),
        ((XOR, [0, 1, 2, 2]), "two classes"),
        ((XOR,), "y is missing"),
        ((None, SIGNS), "without X"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot.explore(*arguments)
