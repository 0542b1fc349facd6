"""`save_libsvm` and `load_libsvm`: between kgpu's models and the contents of LIBSVM's file."""

__lazy_modules__ = ["scipy.sparse"]

import numbers
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from kgpu.core.labels import Labels
from kgpu.core.precision import Double
from kgpu.core.sparse import Sparse, carried, entries
from kgpu.gram.precision import Precision
from kgpu.io import libsvm_text
from kgpu.io.files import Path, check_model, naming, replacing
from kgpu.io.libsvm_models import LibsvmOneClassModel, LibsvmSVCModel, LibsvmSVRModel
from kgpu.io.libsvm_text import INT_RANGE, KERNEL_PARAMETERS, Contents
from kgpu.io.rows import check_padding, csr, padded
from kgpu.kernels.base import AMPLIFICATION_LIMIT, Kernel
from kgpu.kernels.dot import Linear, Polynomial, Sigmoid
from kgpu.kernels.radial import RBF
from kgpu.models.calibrated import CalibratedModel
from kgpu.models.class_problems import Scheme
from kgpu.models.expansion import Expansion
from kgpu.models.model import PLAIN, linear_terms
from kgpu.models.nu import OneClassModel, one_class_fields
from kgpu.models.svc_model import SVCModel
from kgpu.models.svr import SVRModel
from kgpu.solvers.status import Info, Status

_KERNELS: dict[str, type] = {"linear": Linear, "polynomial": Polynomial, "rbf": RBF, "sigmoid": Sigmoid}
# A model does not know whether C or nu made it, and LIBSVM predicts alike for both.
_SVM_TYPES = {SVCModel: "c_svc", OneClassModel: "one_class", SVRModel: "epsilon_svr"}
# A linear model gets its w unless classes^2 x (vectors + features), the work for that, is more than this.
NORMAL_ENTRIES = 1 << 27


def save_libsvm(model: Any, path: Path, *, zero_based: bool | None = None) -> None:
    """Write an SVM as LIBSVM's text model file.

    The format holds `SVC` and `NuSVC` (one against one, with integer labels, and also inside `Calibrated`),
    `SVR`, `NuSVR` and `OneClassSVM`, with a `Linear`, `Polynomial`, `RBF` or `Sigmoid` kernel and a single
    gamma. Any other model is refused. If the save fails, a file that was there stays whole.

    Args:
        zero_based: whether column 0 of X is feature 0, and not feature 1. None is True only for a model that
            `load_libsvm` read in that way.
    """
    with naming("save", path):
        check_model(model)
        contents = _contents(model, zero_based)
    with replacing(path) as file:
        libsvm_text.write(file, contents)


def load_libsvm(path: Path, *, probability: bool = False, zero_based: bool | None = None) -> Any:
    """The model in LIBSVM's text model file. It predicts as LIBSVM does, for X of any sufficient width.

    Args:
        probability: give a `CalibratedModel`, as `svm-predict -b 1` does. The file must be a classifier's
            that was trained with `-b 1`.
        zero_based: whether column 0 of X is feature 0, and not feature 1. None is True if the file has a
            feature 0.

    Raises:
        ValueError: if the file is damaged, is not a model, or has a precomputed kernel.
    """
    with naming("load", path), open(path, "rb") as file:
        contents = libsvm_text.read(file)
        if contents.first_feature == 0 and zero_based is not None and not zero_based:
            raise ValueError("zero_based is False, but it has a feature 0")
        if probability and (contents.sigmoids is None or not np.isfinite(np.array(contents.sigmoids)).all()):
            raise ValueError("probability=True needs a classifier that has finite probA and probB")
        return _model(contents._replace(first_feature=0) if zero_based else contents, probability)


def _refusal(what: str) -> ValueError:
    return ValueError(f"LIBSVM's format cannot hold {what}; use kgpu.save")


def _contents(whole: Any, zero_based: bool | None) -> Contents:
    model = whole.model if isinstance(whole, CalibratedModel) else whole
    svm_type = next((name for cls, name in _SVM_TYPES.items() if isinstance(model, cls)), None)
    if svm_type is None:
        raise _refusal(f"a {type(model).__name__}")
    if whole.info.status >= Status.OVERFLOW:
        raise ValueError(f"this model's fit failed: {whole.info.status}")
    kernel_type, parameters = _kernel_terms(model.kernel)
    model = model.compact()
    rows, coef = csr_array(model.support_vectors), np.asarray(model.expansion.coef.joined(), np.float64)
    first = int(not (getattr(model, "zero_based", False) if zero_based is None else zero_based))
    vectors = csr(rows.data, rows.indices.astype(np.int64) + first, rows.indptr, rows.shape[1] + first)
    contents = Contents(svm_type, kernel_type, parameters, vectors, coef, -model.offsets.joined(), first)
    if not isinstance(model, SVCModel):
        return contents

    labels, present = _integer_labels(model.labels), np.asarray(model.present)
    places = np.asarray(model.places) if isinstance(model, LibsvmSVCModel) else None
    if model.scheme.pairwise or len(labels) == 1:
        contents = contents._replace(labels=labels, classes=np.asarray(model.expansion.group))
    elif len(labels) == 2:  # Its function is positive for the second class.
        contents = contents._replace(labels=labels[::-1], classes=(coef[:, 0] < 0).astype(np.int32))
        places = None if places is None else places[::-1]
    else:
        raise _refusal('a model with multiclass="ovr"')
    if isinstance(whole, CalibratedModel):
        contents = contents._replace(sigmoids=(-whole.slopes.joined(), -whole.levels.joined()))
    # A class without weight never wins, and LIBSVM has no way to say so but to leave it out.
    return _reordered(contents, np.flatnonzero(present) if places is None else np.argsort(places))


def _kernel_terms(kernel: Kernel) -> tuple[str, dict[str, Any]]:
    name = next((name for name, cls in _KERNELS.items() if type(kernel) is cls), None)
    if name is None:
        raise _refusal(f"a {type(kernel).__name__} kernel (it has Linear, Polynomial, RBF and Sigmoid)")
    if np.size(getattr(kernel, "gamma", 0)) > 1:
        raise _refusal("a per-feature gamma")
    return name, {key: np.asarray(getattr(kernel, key)).item() for key in KERNEL_PARAMETERS[name]}


def _integer_labels(labels: Labels) -> np.ndarray:
    for label in labels.values:
        is_number = labels.dtype.kind not in "Mm" and isinstance(label, numbers.Real | np.bool_)
        if not is_number or label != int(label) or int(label) not in INT_RANGE:
            kind = "string label" if isinstance(label, str | bytes) else "label"
            raise _refusal(f"the {kind} {label!r} (its labels are 32-bit integers)")
    return np.array([int(label) for label in labels.values], np.int64)


def _reordered(contents: Contents, order: np.ndarray) -> Contents:
    """The same classifier, with its classes in this order. One that is left out must have no vectors."""
    assert contents.labels is not None and contents.classes is not None
    old, new = Scheme(len(contents.labels), pairwise=True), Scheme(len(order), pairwise=True)
    first, second = (order[classes] for classes in new.pairs)
    pair, sign = old.pair_of[first, second], np.where(first < second, 1.0, -1.0)

    place = np.zeros(old.classes, np.int32)
    place[order] = np.arange(new.classes)
    own, column = contents.classes[:, None], np.arange(new.columns)
    classes = place[contents.classes]
    other = order[column + (column >= classes[:, None])]
    coef = np.take_along_axis(contents.coef, other - (other > own), axis=1) * new.by_cell(sign, classes)
    sigmoids = contents.sigmoids and (contents.sigmoids[0][pair], sign * contents.sigmoids[1][pair])
    return contents._replace(
        labels=contents.labels[order],
        classes=classes,
        coef=coef,
        rho=sign * contents.rho[pair],
        sigmoids=sigmoids,
    )


def _model(contents: Contents, probability: bool) -> Any:
    if contents.labels is None:
        fields = _fields(contents, PLAIN)
        if contents.svm_type == "one_class":
            return LibsvmOneClassModel(**fields, **one_class_fields())
        return LibsvmSVRModel(**fields, epsilon=np.float64(np.nan))

    places, scheme = np.argsort(contents.labels), Scheme.of(len(contents.labels), "ovo")
    labels, present = (
        Labels(tuple(contents.labels[places].tolist()), np.dtype(int)),
        np.ones(len(places), bool),
    )
    if len(labels) == 1:
        contents = _as_constant(contents)
    else:
        contents = _reordered(contents, places if scheme.pairwise else places[::-1])
    model = LibsvmSVCModel(
        **_fields(contents, scheme),
        present=present,
        labels=labels,
        squared_norms=np.zeros(scheme.problems),  # With these kernels, `margin` works them out.
        places=places.astype(np.int32),
    )
    if not probability or contents.sigmoids is None:
        return model
    slopes, levels = (Double(-part) for part in contents.sigmoids)
    return CalibratedModel(model, slopes, levels, present, model.info.code, labels, scheme)


def _as_constant(contents: Contents) -> Contents:
    """A single class has no pair to decide. It gets a function against the rest, which is 1 everywhere."""
    sigmoids = contents.sigmoids and (np.zeros(1), np.zeros(1))
    return contents._replace(coef=np.zeros((len(contents.coef), 1)), rho=-np.ones(1), sigmoids=sigmoids)


def _fields(contents: Contents, scheme: Scheme) -> dict[str, Any]:
    """Those of a `LibsvmModel`."""
    kernel, vectors = _KERNELS[contents.kernel_type](**contents.parameters), contents.vectors
    used, indices = np.unique(vectors.indices, return_inverse=True)
    rows = csr(vectors.data, indices, vectors.indptr, len(used) + 1)
    if Sparse.suits(rows):
        points: Any = padded(rows)
    else:
        check_padding(rows, rows.shape[1])
        points = rows.toarray()
    count, coef, intercept = len(points), contents.coef, -contents.rho
    group = np.asarray(contents.classes if scheme.pairwise else np.zeros(count), np.int32)
    with np.errstate(over="ignore", invalid="ignore"):  # A prediction reports what overflows.
        precision, terms = (
            np.int32(_precision(kernel, points)),
            {"normals": None, "offsets": Double(intercept)},
        )
        if scheme.groups * scheme.columns * sum(rows.shape) <= NORMAL_ENTRIES:
            terms = linear_terms(kernel, scheme, points, None, coef, group, intercept)
    unknown = np.float64(np.nan)
    return terms | {
        "expansion": Expansion(
            kernel, carried(points), Double(coef), group, None, precision, precision, scheme.groups, False
        ),
        "support": np.arange(count),
        "info": Info(np.int32(Status.CONVERGED), unknown, unknown, np.int64(0)),
        "scheme": scheme,
        "features": vectors.shape[1] - contents.first_feature,
        "columns": None,
        "used": (used - contents.first_feature).astype(np.int32),
        "zero_based": contents.first_feature == 0,
    }


def _precision(kernel: Kernel, points: Any) -> Precision:
    """A file has no tolerance to spend on float32. Distances that a product would lose are subtracted."""
    if not isinstance(kernel, RBF) or not len(points):
        return Precision.WIDE
    centred = entries(points) if isinstance(points, Sparse) else points - points.mean(axis=0)
    amplification = 2 * kernel.gamma * (centred**2).sum(axis=1).max()
    return Precision.WIDE if amplification <= AMPLIFICATION_LIMIT else Precision.EXACT
