"""Any hyperplane w.x + b = 0, measured against two classes."""

import math
from typing import Any, NamedTuple

import numpy as np

from kgpu.core.checks import Checks, as_floats
from kgpu.theory.inputs import as_rows, as_signs, require_known


class Hyperplane(NamedTuple):
    """g(x) = w.x + b, positive for the later of two sorted classes."""

    w: np.ndarray
    b: float


def class_margins(w: Any, b: Any, X: Any, y: Any) -> np.ndarray:
    """min y_i (w.x_i + b) / |w| over each class, in sorted order. It is negative if a row is misplaced."""
    plane, least = _least_outputs(w, b, X, y)
    return least / math.hypot(*plane.w)


def canonical(w: Any, b: Any, X: Any, y: Any) -> Hyperplane:
    """(w, b) / min y_i (w.x_i + b): the same hyperplane, scaled so that its nearest row has y g = 1."""
    plane, least = _least_outputs(w, b, X, y)
    if (nearest := float(least.min())) <= 0:
        raise ValueError(
            "only a hyperplane that separates the classes, with the later one on its positive side, has a "
            f"canonical form; here the least y (w.x + b) is {nearest:g}"
        )
    return Hyperplane(plane.w / nearest, plane.b / nearest)


def _least_outputs(w: Any, b: Any, X: Any, y: Any) -> tuple[Hyperplane, np.ndarray]:
    """The checked hyperplane, and each class's least y g."""
    require_known(w, b)
    X, w, checks = as_rows(X), as_floats("w", w), Checks()
    if w.shape != X.shape[1:]:
        raise ValueError(f"w must have one entry per feature ({X.shape[1]}), but has shape {w.shape}")
    plane = Hyperplane(checks.number("w", w, features=len(w)), float(checks.number("b", b)))
    checks.require(w.any(), "w is all zero, so there is no hyperplane")
    sign = as_signs(y, len(X))
    output = sign * (X @ plane.w + plane.b)
    return plane, np.array([output[sign == side].min() for side in (-1, 1)])
