"""Kernel ridge regression."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array, Tree, constant
from kgpu.core.checks import Checks, check_choice
from kgpu.core.compile import program
from kgpu.core.pytree import pytree, replace, static
from kgpu.kernels.base import Kernel
from kgpu.kernels.radial import RBF
from kgpu.models.inputs import Weighed
from kgpu.models.model import DualModel
from kgpu.models.regressor import Regressor
from kgpu.models.spectral import Answer, Rows, SpectralLearner
from kgpu.spectral.indefinite import Projected
from kgpu.spectral.space import Space
from kgpu.spectral.spectrum import EPS, Spectrum, cholesky_solve

# Below this share of the matrix's trace, rounding swamps alpha, and a Cholesky factor cannot be trusted.
LEAST_ALPHA = 100 * EPS
# Below this share of the least eigenvalue, the residuals over alpha are too coarse to be dual coefficients.
LEAST_DUAL_ALPHA = 1e-9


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

    def answer(self, space: Space, spectrum: Spectrum | None, rows: Rows, data: Weighed) -> Answer:
        return _answer(self, space, rows.target, rows.weight)

    def model(self, fields: dict[str, Any], rest: Tree, data: Weighed) -> "RidgeModel":
        return RidgeModel(**fields, is_vector=data.target.ndim == 1)


@program()
def _answer(learner: KernelRidge, space: Space, target: Array, weight: Array) -> Answer:
    target, matrix, alpha = target.reshape(len(target), -1), space.matrix, learner.alpha
    mean = learner.fit_intercept * weight @ target / weight.sum()
    centred = space.root[:, None] * (target - mean)
    solve = _solve_by_sign if isinstance(space, Projected) else _solve
    solution, error = solve(
        space, alpha, space.lift(centred), jnp.count_nonzero(weight), learner.fit_intercept
    )
    residual, dual = centred - space.values(solution), None
    if space.is_diagonal:
        values = jnp.diagonal(matrix)
        is_clear = alpha > LEAST_DUAL_ALPHA * jnp.where(values > 0, values, values.max()).min()
        dual = is_clear * residual / jnp.where(is_clear, alpha, 1)
    return Answer(solution, mean, (centred * residual).sum(), error, None, dual)


def _solve(space: Space, alpha: Array, right: Array, rows: Array, is_centred: bool) -> tuple[Array, Array]:
    """(matrix + alpha)^-1 right, and its error."""
    matrix, limits, shift = space.matrix, space.limits, constant(alpha)
    solution, works, _ = cholesky_solve(matrix, alpha, right)

    def by_spectrum() -> tuple[Array, Array]:
        """For an indefinite kernel, or an alpha that rounding swamps: the least-norm solution."""
        spectrum = space.spectrum()
        floor, shifted = spectrum.floor(rows), jnp.abs(spectrum.values + shift)
        kept = (shifted > floor) & (jnp.maximum(jnp.abs(spectrum.values), shift) > floor)
        # At full rank nothing is hidden, and the least eigenvalue steadies the fit as alpha would.
        least = jnp.where(kept.sum() >= rows - is_centred, jnp.where(kept, shifted, jnp.inf).min(), 0)
        return spectrum.solve(matrix, alpha, kept, right), limits.error(floor, shift + least)

    # The factor of a diagonal matrix keeps each entry's own digits.
    swamped = 0 if space.is_diagonal else jnp.maximum(LEAST_ALPHA * jnp.trace(matrix), limits.noise)
    return lax.cond(works & (alpha > swamped), lambda: (solution, limits.error(0.0, shift)), by_spectrum)


def _solve_by_sign(space: Space, alpha: Array, right: Array, rows: Array, _: bool) -> tuple[Array, Array]:
    """The same with alpha taken from the negative eigenvalues, so that it brings none of them near zero.

    Those of a basis are estimates, and one that fell near -alpha would blow the fit up.
    """
    spectrum = space.spectrum()
    floor = spectrum.floor(rows)
    parts = (
        spectrum.solve(space.matrix, sign * alpha, sign * spectrum.values > floor, right) for sign in (1, -1)
    )
    return sum(parts), space.limits.error(floor, constant(alpha))


@pytree
class RidgeModel(DualModel, Regressor):
    """What `KernelRidge.fit` returns. `info.objective` is the minimum."""

    is_vector: bool = static()

    @property
    def _is_single_function(self) -> bool:
        return self.is_vector
