"""Kernel ridge regression."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array, Tree, constant
from kgpu.core.checks import Checks, check_choice
from kgpu.core.compile import program
from kgpu.core.pytree import pytree, replace, static
from kgpu.kernels.base import Kernel
from kgpu.kernels.radial import RBF
from kgpu.models.inputs import Weighed
from kgpu.models.model import DualModel, first_column, unchanged
from kgpu.models.regressor import Regressor
from kgpu.models.spectral import Answer, SpectralLearner
from kgpu.spectral.space import Space
from kgpu.spectral.spectrum import EPS, Spectrum, cholesky_solve

# Below this share of the matrix's trace, rounding swamps alpha, and a Cholesky factor cannot be trusted.
LEAST_ALPHA = 100 * EPS


@pytree
class KernelRidge(SpectralLearner):
    """Minimise sum_i weight_i (y_i - f(x_i))^2 + alpha |w|^2. y may have several columns.

    Attributes:
        fit_intercept: whether f has a constant term, which is not penalised. scikit-learn's has none.
        basis: fit on at most this many rows, chosen to span the data, in memory of rows x basis.
    """

    kernel: Kernel = RBF()
    alpha: Any = 1.0
    fit_intercept: bool = static(default=True)
    basis: int | None = static(default=None)

    target = "values"
    cheap_fields = ("alpha",)

    @property
    def is_centred(self) -> bool:
        return self.fit_intercept

    def checked(self, data: Weighed, checks: Checks) -> "KernelRidge":
        check_choice("fit_intercept", self.fit_intercept, (True, False))
        return replace(self, alpha=checks.number("alpha", self.alpha, sign="non-negative"))

    def needs_spectrum(self, size: int, is_shared: bool) -> bool:
        return False  # It would cost as much as dozens of Cholesky factors.

    def answer(self, space: Space, spectrum: None, target: Array, weight: Array, data: Weighed) -> Answer:  # type: ignore[override]
        return _answer(self, space, target, weight)

    def model(self, fields: dict[str, Any], rest: Tree, data: Weighed) -> "RidgeModel":
        return RidgeModel(**fields, is_vector=data.target.ndim == 1)


@program()
def _answer(learner: KernelRidge, space: Space, target: Array, weight: Array) -> Answer:
    target, matrix, alpha = target.reshape(len(target), -1), space.matrix, learner.alpha
    mean = learner.fit_intercept * weight @ target / weight.sum()
    centred = space.root[:, None] * (target - mean)
    right, rows = space.lift(centred), jnp.count_nonzero(weight)
    solution, works = cholesky_solve(matrix, alpha, right)

    def by_spectrum() -> Array:
        """For an indefinite kernel, or an alpha that rounding swamps: the least-norm solution."""
        spectrum = Spectrum.of(matrix, space.noise)
        return spectrum.solve(
            matrix, alpha, jnp.abs(spectrum.values + constant(alpha)) > spectrum.floor(rows), right
        )

    solution = lax.cond(works & (alpha > LEAST_ALPHA * jnp.trace(matrix)), lambda: solution, by_spectrum)
    return Answer(solution, mean, (centred * (centred - space.values(solution))).sum(), None)


@pytree
class RidgeModel(DualModel, Regressor):
    """What `KernelRidge.fit` returns. `info.objective` is the minimum."""

    is_vector: bool = static()

    def predict(self, X: Any) -> jax.Array:
        return self._evaluate(X, first_column if self.is_vector else unchanged)

    @property
    def _is_single_function(self) -> bool:
        return self.is_vector
