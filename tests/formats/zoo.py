"""Small models of every kind, and the files of each format version that were saved from them.

`python -m tests.formats.zoo` writes the folder for a new format version. An older folder never changes.
"""

import dataclasses
import datetime
import decimal
import fractions
import functools
import json
import operator
import tempfile
import uuid
import zoneinfo
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.sparse import csr_array

import kgpu
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, replace, static
from kgpu.io.archive import VERSION
from kgpu.kernels.radial import RadialKernel

HERE = Path(__file__).parent
METHODS = ("decision_function", "predict", "predict_proba", "transform")
ATTRIBUTES = ("classes", "support", "intercept", "epsilon", "inertia", "rank", "eigenvalues")

# From a formula, because no random stream is promised to last as long as the files.
y = np.arange(24) % 3
X = (np.sin(np.arange(1, 73) ** 2.0).reshape(24, 3) + 1) / 4 + 0.4 * np.eye(3)[y]
NEW = (np.cos(np.arange(1, 19) ** 2.0).reshape(6, 3) + 1) / 2
TARGET = np.sin(3 * X[:, 0]) + X[:, 1]
NAMES = np.array(["", 'a"\\\n$b$', "ç雪\U0001f600"])
COLUMNS = ["x", 7, ("a", 2.5)]
ODD_COLUMNS = (
    *(None, True, "\ud800\0", -3, 2**70, -0.0, np.inf, np.nan, 1j, b"\xff\0", ("a", (1,)), frozenset({1})),
    *(np.int8(3), np.float32(0.1), np.str_("s"), np.datetime64("2020-01-01T00:00:00.000000001")),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5), Path("a/b")),
    *(datetime.date(2020, 2, 29), datetime.time(1, 2, 3, 4), datetime.timedelta(-1, 2, 3)),
    datetime.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
    datetime.datetime(2021, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=5.5))),
    *(pd.Timestamp("2020-01-01 00:00:00.000000001"), pd.Timestamp("2020-06-01", tz="Asia/Tokyo")),
    *(pd.Timedelta(1), pd.Period("2020Q1"), pd.Interval(0, 1.5, "both"), pd.NA, pd.NaT),
)
KERNELS = [
    *(
        kgpu.Linear(),
        kgpu.RBF(np.array([0.1, 0.2, 0.3])),
        kgpu.Polynomial(2, 0.3, -0.1),
        kgpu.Sigmoid(0.1, 0.2),
    ),
    *(kgpu.Exponential(0.4), kgpu.Laplacian(0.5), kgpu.Matern(0.6, 2.5), kgpu.ChiSquared(0.7)),
    *(kgpu.InverseMultiquadric(0.8), kgpu.Spline(2), kgpu.BSpline(0), kgpu.Fourier(3), kgpu.ANOVA(1)),
    0.3 * kgpu.RBF() * kgpu.Linear() + kgpu.RBF(2.0),
]
LIBSVM_HEADERS = {
    "svc": "c_svc\nkernel_type rbf\ngamma 0.5\nnr_class 3\ntotal_sv 3\nrho 0.1 -0.2 0.3\nlabel 7 -1 3"
    "\nnr_sv 1 1 1\nSV\n1 2 1:0.5\n-1 3 3:0.25\n-2 -3 1:1 3:1",
    "one_class": "one_class\nkernel_type rbf\ngamma 2\nnr_class 2\ntotal_sv 1\nrho 0.2\nSV\n1 1:0.5 2:0.5",
    "svr": "nu_svr\nkernel_type linear\nnr_class 2\ntotal_sv 2\nrho -1\nSV\n1 2:0.5\n-1 1:2",
}


class Layer(NamedTuple):
    weights: Any
    shift: Any


def warp(params, rows):
    return jnp.tanh(rows @ params["layers"][0].weights + params["layers"][0].shift) * params["gain"][1]


def bump(params, x, z):
    return jnp.exp(-params * ((x - z) ** 2).sum())


@pytree
class Cauchy(RadialKernel):
    gamma: Any = "scale"
    power: int = static(default=1)

    def resolve(self, sample):
        return replace(self, gamma=sample.gamma(self.gamma))

    @property
    def weights(self):
        return self.gamma

    def profile(self, squared_distance):
        return (1 + squared_distance) ** -self.power


def own_kernel(scale=1.0, fn=warp):
    params = {"layers": [Layer(scale * X[:3, :2], np.float32(0.1))], "gain": (None, 2 * scale)}
    return kgpu.Warped(Cauchy(power=2), fn, params) + 0.5 * kgpu.Custom(bump, scale)


def frame(rows):
    return pd.DataFrame(rows, columns=COLUMNS)


def wide(rows):
    return csr_array(np.pad(rows * (rows > 0.2), ((0, 0), (700, 500))))


def rows_for(name):
    """The new rows, in the form that this model takes."""
    form = {"scaled": frame, "sparse": wide, "precomputed": lambda rows: rows @ X.T}
    return form.get(name, np.asarray)(NEW)


def from_libsvm(kind):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model")).write_text(f"svm_type {LIBSVM_HEADERS[kind]}\n")
        return kgpu.load_libsvm(path)


FITS = {
    "binary": lambda: kgpu.SVC().fit(X, y > 0),
    "ovo": lambda: kgpu.SVC().fit(X, NAMES[y], sample_weight=y < 2),
    "one_class": lambda: kgpu.OneClassSVM().fit(X),
    "svr": lambda: kgpu.SVR().fit(X, TARGET),
    "ridge": lambda: kgpu.KernelRidge(kgpu.Linear()).fit(X, X[:, :2] ** 2),
    "perceptron": lambda: kgpu.KernelPerceptron().fit(X, y + 2**60),
    "gda": lambda: kgpu.GDA(ridge=1e-3).fit(X, y.astype(np.uint8)),
    "pca": lambda: kgpu.KernelPCA(n_components=2, basis=8).fit(X),
    "scaled": lambda: kgpu.Scaled(kgpu.Calibrated(kgpu.Scaled(kgpu.SVC(), "range"), cv=2)).fit(
        frame(X), NAMES[y]
    ),
    "jit": lambda: jax.jit(lambda C: kgpu.SVC(C=C).fit(X, y > 0))(2.0),
    **{f"libsvm_{kind}": functools.partial(from_libsvm, kind) for kind in LIBSVM_HEADERS},
}
# These take long to compile and have no fields of their own, so the tests start from their files.
SLOW_FITS = {
    "ovr": lambda: kgpu.SVC(multiclass="ovr").fit(X, y.astype(float)),
    "nu_svc": lambda: kgpu.NuSVC().fit(X, y),
    "nu_svr": lambda: kgpu.NuSVR().fit(X, TARGET),
    "sparse": lambda: kgpu.SVC().fit(wide(X), y > 0),
    "precomputed": lambda: kgpu.SVC(kgpu.Precomputed()).fit(X @ X.T, y),
    "kernels": lambda: kgpu.KernelRidge(functools.reduce(operator.add, KERNELS)).fit(X, TARGET),
    "own_kernel": lambda: kgpu.KernelRidge(own_kernel()).fit(X, TARGET),
    "columns": lambda: kgpu.KernelRidge(kgpu.Linear()).fit(odd_frame(X), TARGET),
}


def odd_frame(rows):
    return pd.DataFrame(np.resize(rows, (len(rows), len(ODD_COLUMNS))), columns=pd.Index(ODD_COLUMNS, object))


def load(path):
    """With other numbers in `like`, since only its code may count."""
    return kgpu.load(path, like=kgpu.SVC(own_kernel(0.0)) if path.stem == "own_kernel" else None)


def outputs(name, model):
    """What a user sees of a model, as JSON."""
    rows = odd_frame(NEW) if name == "columns" else rows_for(name)
    seen = {method: getattr(model, method)(rows) for method in METHODS if hasattr(model, method)}
    seen |= {attribute: getattr(model, attribute) for attribute in ATTRIBUTES if hasattr(model, attribute)}
    seen |= {"status": model.info.status.name, "steps": model.info.steps, "objective": model.info.objective}
    return {key: np.asarray(value).tolist() for key, value in seen.items()}


def assert_same(found, expected, place="model"):
    """Every field, to the last bit and with its type."""
    if isinstance(expected, Double):
        found, expected = found.joined(), expected.joined()
    if isinstance(expected, jax.Array) and jnp.issubdtype(expected.dtype, jax.dtypes.prng_key):
        assert found.dtype == expected.dtype, place
        found, expected = jax.random.key_data(found), jax.random.key_data(expected)
    if isinstance(expected, jax.Array | np.ndarray | np.generic):
        found, expected = np.asarray(found), np.asarray(expected)
        if not place.endswith(".group"):  # Its type is of no account.
            assert found.dtype == expected.dtype, place
        assert found.shape == expected.shape, place
        assert found.astype(expected.dtype).tobytes() == expected.tobytes(), place
        return
    assert type(found) is type(expected), place
    if dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            if field.name != "dormant":
                assert_same(
                    getattr(found, field.name), getattr(expected, field.name), f"{place}.{field.name}"
                )
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()), place)
    elif isinstance(expected, list | tuple):
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{place}[{at}]")
    else:
        assert repr(found) == repr(expected), place


if __name__ == "__main__":
    (folder := HERE / f"v{VERSION}").mkdir()
    models = {name: fit() for name, fit in (FITS | SLOW_FITS).items()}
    for name, model in models.items():
        kgpu.save(model, folder / f"{name}.npz")
        assert_same(load(folder / f"{name}.npz"), model)
    lines = [f"{json.dumps(name)}: {json.dumps(outputs(name, model))}" for name, model in models.items()]
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
