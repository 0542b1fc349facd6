"""From scikit-learn's arguments to kgpu's, and from kgpu's errors to scikit-learn's."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from kgpu.core.checks import Checks, as_floats
from kgpu.kernels.base import Kernel, Sample
from kgpu.kernels.dot import Linear, Polynomial, Sigmoid
from kgpu.kernels.precomputed import Precomputed
from kgpu.kernels.radial import RBF
from kgpu.selection.names import paths, put

NO_WEIGHT = "sample_weight is all zero"
ONE_CLASS = "fewer than two classes"
INFEASIBLE = "nu is infeasible"
# A phrase of a kgpu error, and what scikit-learn says for the same fault.
WORDING = {
    NO_WEIGHT: "Invalid input - all samples have zero or negative weights.",
    ONE_CLASS: "Invalid input - all samples with positive weights belong to the same class.",
    INFEASIBLE: "specified nu is infeasible",
    "overflow": (
        "The dual coefficients or intercepts are not finite. "
        "The input data may contain large values and need to be preprocessed."
    ),
}


@contextlib.contextmanager
def reworded(wording: Mapping[str, str]) -> Iterator[None]:
    """Open each known error with scikit-learn's words, which programs match on. The cause follows them."""
    try:
        yield
    except ValueError as error:
        for phrase, words in wording.items():
            if phrase in str(error):
                raise ValueError(f"{words} ({error})") from None
        raise


def is_function(kernel: Any) -> bool:
    """Whether this is a user's function from two collections of samples to their Gram matrix."""
    return callable(kernel) and not isinstance(kernel, Kernel)


def is_precomputed(kernel: Any) -> bool:
    return isinstance(kernel, Precomputed) or kernel == "precomputed"


def kernel_for(kernel: Any, gamma: Any, degree: int, coef0: float, X: Any) -> Kernel:
    """The kernel that scikit-learn's four parameters name. X is what `Checks.matrix` returns."""
    if isinstance(kernel, Kernel):
        if (gamma, degree, coef0) != ("scale", 3, 0):
            warnings.warn(
                "a kgpu kernel ignores gamma, degree and coef0: set its own, as in kernel__gamma",
                stacklevel=3,
            )
        return kernel
    if is_function(kernel) or is_precomputed(kernel):
        return Precomputed()
    if kernel == "linear":
        return Linear()
    gamma = _gamma_for(gamma, X)
    if kernel == "poly":
        return Polynomial(int(degree), gamma, coef0)
    return Sigmoid(gamma, coef0) if kernel == "sigmoid" else RBF(gamma)


def _gamma_for(gamma: Any, X: Any) -> float:
    """The number that `gamma` stands for. Unlike kgpu's, scikit-learn's "scale" ignores the weights."""
    if gamma == "scale":
        return float(Sample(X.value, np.ones(X.shape[0]), Checks()).gamma(None))
    return 1 / X.shape[1] if gamma == "auto" else gamma


def with_field(kernel: Any, path: str, value: Any) -> Kernel:
    """`kernel` with another value for a field. The path to one in a part is as "left__gamma"."""
    steps, known = tuple(path.split("__")), list(paths(kernel))
    if steps not in known:
        valid = ["__".join(each) for each in known]
        raise ValueError(f"Invalid parameter {path!r} for kernel {kernel!r}. Valid parameters are: {valid}.")
    return put(kernel, steps, value)


def gram_of(function: Any, X: Any, training: Any) -> np.ndarray:
    """A callable kernel's matrix, with a row for each sample of X and a column for each of `training`."""
    gram, shape = function(X, training), (count_samples(X), count_samples(training))
    gram = np.asarray(gram.toarray() if sparse.issparse(gram) else gram, np.float64)
    if gram.shape != shape:
        raise ValueError(f"kernel must return a matrix of shape {shape}, but returned shape {gram.shape}")
    return gram


def count_samples(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def weights_for(sample_weight: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A weight for each row of an X of this shape. As in scikit-learn's SVMs, a negative one is zero."""
    if sample_weight is None:
        return np.ones(shape[0])
    weight = as_floats("sample_weight", sample_weight)
    if weight.shape != shape[:1]:
        raise ValueError(f"sample_weight and X have incompatible shapes: {weight.shape} vs {shape}")
    if (weight < 0).any() and (weight > 0).any():
        warnings.warn("sample_weight has negative values: those rows are left out", stacklevel=3)
    return np.maximum(weight, 0)
