"""The kernels, settings and `.mat` files of Gunn's SVM toolbox."""

__lazy_modules__ = ["scipy.io"]

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.io import loadmat, savemat

from kgpu.core.checks import Checks, as_floats, check_choice
from kgpu.io.files import naming, replacing
from kgpu.kernels.base import Kernel
from kgpu.kernels.coordinate import ANOVA, BSpline, Fourier, Spline
from kgpu.kernels.dot import Linear, Polynomial, Sigmoid
from kgpu.kernels.radial import RBF, Exponential
from kgpu.models.scaled import Scaled
from kgpu.models.svc import SVC

# A degree or order is unrolled when it compiles, so a slip of the finger must not make it huge.
HIGHEST_ORDER = 50


class Choice(NamedTuple):
    """A kernel of the toolbox: what p1 and p2 mean, their first values, and the kernel that they give."""

    title: str
    meanings: tuple[str, ...]
    start: tuple[float, ...]
    build: Callable[..., Kernel]


KERNELS = {
    "linear": Choice("linear", (), (), Linear),
    "poly": Choice("polynomial", ("degree",), (2,), lambda degree: Polynomial(degree, 1.0, 1.0)),
    "rbf": Choice("RBF", ("sigma",), (0.5,), RBF.from_sigma),
    "erbf": Choice("exponential", ("sigma",), (1,), lambda sigma: Exponential(RBF.from_sigma(sigma).gamma)),
    # The toolbox divides the product by the number of features.
    "sigmoid": Choice(
        "sigmoid", ("scale", "offset"), (1, 0), lambda scale, offset: Sigmoid(scale / 2, offset)
    ),
    "spline": Choice("spline", ("order",), (1,), Spline),
    "bspline": Choice("B-spline", ("order",), (1,), BSpline),
    "fourier": Choice("Fourier", ("order",), (2,), Fourier),
    "anova": Choice("ANOVA", ("order",), (2,), ANOVA),
}


class Settings(NamedTuple):
    """`ker` is a key of `KERNELS`, and `values` are its p1 and p2, as many as it has."""

    ker: str = "rbf"
    values: tuple[float, ...] = KERNELS["rbf"].start
    C: float = 10.0
    separable: bool = False

    def learner(self) -> Scaled:
        choice = KERNELS[self.ker]
        kernel = choice.build(*map(_checked, choice.meanings, self.values))
        return Scaled(SVC(kernel, C=np.inf if self.separable else self.C), "range")


def _checked(meaning: str, value: float) -> float:
    Checks().number(meaning, value, sign="positive" if meaning in ("sigma", "scale") else "any")
    if meaning not in ("degree", "order"):
        return float(value)
    if value != int(value) or value > HIGHEST_ORDER:
        raise ValueError(f"{meaning} must be a whole number of at most {HIGHEST_ORDER}, but is {value:g}")
    return int(value)


def write(path: Path, X: np.ndarray, y: np.ndarray, settings: Settings) -> None:
    """If it fails, a file that was there stays whole."""
    numbers = {"X": X, "Y": y[:, None], "C": settings.C, "sep": settings.separable}
    numbers |= dict(zip(("p1", "p2"), settings.values, strict=False))
    content = {name: np.asarray(value, float) for name, value in numbers.items()}
    with replacing(path) as file:
        savemat(file, content | {"ker": settings.ker})


def read(path: Path) -> tuple[np.ndarray, np.ndarray, Settings]:
    """The points, their signs and the settings. A setting that the file lacks has its default."""
    content = io.BytesIO(path.read_bytes())
    with naming("load", path):
        try:
            found = loadmat(content)
        except Exception as error:  # A damaged file fails with whatever the parser meets first.
            raise ValueError(f"it is not a whole MATLAB file of version 4 to 7 ({error})") from None
        return *_points(found), _settings(found)


def _points(found: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    if missing := [name for name in ("X", "Y") if name not in found]:
        raise ValueError(f"it has no variable {' or '.join(missing)}")
    X, y = as_floats("X", found["X"]), as_floats("Y", found["Y"]).ravel()
    X = X if X.size else np.empty((0, 2))
    if X.shape != (len(y), 2):
        raise ValueError(
            f"X must have two columns and a row for each of Y's {len(y)}, but has shape {X.shape}"
        )
    if not np.isfinite(X).all():
        raise ValueError("X contains NaN or infinity")
    if not np.isin(y, (-1, 1)).all():
        raise ValueError("Y must hold only -1 and 1")
    return X, y.astype(int)


def _settings(found: dict[str, Any]) -> Settings:
    def number(name: str, default: float) -> float:
        value = as_floats(name, found.get(name, ()))
        if value.size > 1:
            raise ValueError(f"{name} must be one number, but has shape {value.shape}")
        return float(value.item()) if value.size else default

    default = Settings()
    ker = "".join(map(str, np.ravel(found.get("ker", default.ker)))).strip()
    check_choice("ker", ker, tuple(KERNELS))
    values = tuple(map(number, ("p1", "p2"), KERNELS[ker].start))
    return Settings(ker, values, number("C", default.C), bool(number("sep", default.separable)))
