"""A basis for an indefinite kernel, which has no feature space for pivots to span.

The basis is drawn at random. With C the kernel values against it, K is about C M C', where M fits the
values among a larger sample by least squares. Nystrom's inverse of the basis's own Gram matrix would blow up
wherever one of its eigenvalues happens to lie near zero.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, constant
from kgpu.core.pytree import pytree
from kgpu.gram.operator import Gram
from kgpu.spectral.basis import kernel_columns
from kgpu.spectral.space import Dual, Limits
from kgpu.spectral.spectrum import EPS

# Rows in the sample for each in the basis. More steady the fit, at the square of their number in memory.
OVERSAMPLING = 2
# Combinations of the basis whose values cancel to this share of the largest are dropped.
LEAST_SHARE = 1e-8
# Centring can leave the features dependent. This share of their scatter keeps its Cholesky factor finite.
JITTER = 64 * EPS


@pytree
class Projected(Dual):
    """Its matrix is the centred Gram matrix, in an orthonormal `frame` for its range."""

    frame: Array  # by vector, then by row
    rows: Array
    to_coef: Array  # from a solution to the coefficients of those rows

    def lift(self, targets: Array) -> Array:
        return self.frame @ targets

    def on_rows(self, vectors: Array) -> Array:
        return (vectors.T @ self.frame).T

    def expand(self, solution: Array, rows: Array, dual: Array) -> tuple[Array, Array, Array]:
        coef = self.to_coef @ solution
        return self.rows, coef, -self.mean @ coef


def project(
    gram: Gram, rows: Array, weight: Array, root: Array, share: Array, size: int, unit: Array, signals: Array
) -> Projected:
    """The space of these rows, on a basis of at most `size` of them."""
    odds = jnp.log(constant(weight)) + jax.random.gumbel(jax.random.key(0), weight.shape, jnp.float32)
    drawn = lax.top_k(odds.astype(jnp.float32), min(OVERSAMPLING * size, len(rows)))[1]
    counts = weight[drawn] > 0
    C = kernel_columns(gram, rows, rows[drawn[:size]]) * counts[:size, None]
    among = gram.block(rows[drawn], gram.careful)

    left, values, _ = jnp.linalg.svd(constant(jnp.nan_to_num(C[:, drawn]) * counts), full_matrices=False)
    is_used = values > jnp.maximum(LEAST_SHARE, unit) * values[0]
    whiten = left * is_used / jnp.where(is_used, values, 1) * counts[:size, None]
    features, unused = whiten.T @ C, jnp.diag(~is_used)
    sample = features[:, drawn] * counts
    inverse = jnp.linalg.solve(sample @ sample.T + unused, sample)
    core = inverse @ among @ inverse.T

    features = (features - (features @ share)[:, None]) * root
    scatter = features @ features.T
    jitter = constant(JITTER * jnp.trace(scatter) + EPS * weight.max())
    factor = jnp.linalg.cholesky(scatter + unused + jitter * jnp.eye(size))
    frame = jax.scipy.linalg.solve_triangular(factor, features, lower=True)
    matrix = factor.T @ core @ factor
    noise = constant(jitter * jnp.linalg.norm(core) + unit * jnp.linalg.norm(matrix))
    limits = Limits(noise, np.float64(0), signals, np.float64(0))
    return Projected(
        (matrix + matrix.T) / 2, root, C @ share, limits, frame, rows[drawn[:size]], whiten @ core @ factor
    )
