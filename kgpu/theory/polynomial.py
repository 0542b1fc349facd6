"""The polynomial kernel's feature space, written out."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kgpu.core.checks import Checks
from kgpu.kernels.base import Sample
from kgpu.kernels.dot import Polynomial
from kgpu.theory.inputs import MOST_ENTRIES, as_rows, require_known, require_room


def polynomial_map(kernel: Polynomial, X: Any) -> np.ndarray:
    """phi(x) for each row, with phi(x).phi(z) = (gamma x.z + coef0)^degree.

    The monomials go by degree, then by how many features they involve: (1 + x.z)^2 in two dimensions gives
    (1, sqrt2 x1, sqrt2 x2, x1^2, x2^2, sqrt2 x1 x2). With coef0 = 0 only the highest degree appears.
    A `gamma` of None takes its value from X.
    """
    if not isinstance(kernel, Polynomial):
        raise TypeError(f"kernel must be a kgpu.Polynomial, but is a {type(kernel).__name__}")
    require_known(kernel)
    X, checks = as_rows(X), Checks()
    kernel = kernel.resolve(Sample(X, np.ones(len(X)), checks))
    coef0 = float(checks.number("coef0 of a real feature map", kernel.coef0, sign="non-negative"))
    degree, (rows, features) = int(kernel.degree), X.shape
    width = _count_monomials(features + (coef0 > 0), degree)
    require_room("the polynomial map", rows * width, "lower the degree, or use feature_map")

    mapped, start = np.empty((rows, width)), 0
    with np.errstate(over="ignore", invalid="ignore"):
        X = X * np.sqrt(kernel.gamma)
        for order in range(0 if coef0 else degree, degree + 1):
            for powers, chosen in _monomials(features, order):
                block = mapped[:, start : start + len(chosen)]
                block[:] = _coefficient(powers, degree, coef0)
                for power, columns in zip(powers, chosen.T, strict=True):
                    block *= X[:, columns] ** power
                start += len(chosen)
    checks.require(np.isfinite(mapped), "the polynomial map overflows: scale the data or lower the degree")
    return mapped


def _count_monomials(variables: int, degree: int) -> int:
    """C(variables - 1 + degree, degree), or any count beyond the limit: the exact one can take minutes."""
    count = 1
    for step in range(1, min(variables - 1, degree) + 1):
        count = count * (variables + degree - step) // step
        if count > MOST_ENTRIES:
            break
    return count


def _monomials(features: int, order: int) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each list of positive powers that sum to `order`, with every choice of the features that take them."""
    if order == 0:
        yield [], np.empty((1, 0), np.intp)
    for involved in range(1, min(features, order) + 1):
        chosen = np.fromiter(itertools.combinations(range(features), involved), (np.intp, (involved,)))
        for cuts in reversed(list(itertools.combinations(range(1, order), involved - 1))):
            yield [end - begin for begin, end in itertools.pairwise((0, *cuts, order))], chosen


def _coefficient(powers: list[int], degree: int, coef0: float) -> float:
    """sqrt(coef0^rest degree! / (rest! prod powers!)), with rest = degree - sum powers."""
    rest = degree - sum(powers)
    multinomial = math.lgamma(degree + 1) - sum(math.lgamma(power + 1) for power in (rest, *powers))
    return np.exp((multinomial + (rest * math.log(coef0) if rest else 0)) / 2)
