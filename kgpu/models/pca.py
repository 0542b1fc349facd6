"""Kernel principal component analysis."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, Tree, constant, is_traced
from kgpu.core.checks import Checks, check_integer
from kgpu.core.compile import program
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.results import Result
from kgpu.kernels.base import Kernel
from kgpu.kernels.radial import RBF
from kgpu.models.inputs import Weighed
from kgpu.models.model import Model, unchanged
from kgpu.models.spectral import Answer, Rows, SpectralLearner
from kgpu.spectral.space import MARGIN, Space
from kgpu.spectral.spectrum import Spectrum

# Projections whose two ends are this close in size, relatively, tie. Then a component keeps its sign.
SIGN_TIE = 1e-9


@pytree
class KernelPCA(SpectralLearner):
    """The directions of most variance in feature space. It needs no y.

    Attributes:
        n_components: how many. None is all that are not zero; under a transformation, all.
        basis: fit on at most this many rows, chosen to span the data, in memory of rows x basis.
    """

    kernel: Kernel = RBF()
    n_components: int | None = static(default=None)
    basis: int | None = static(default=None)

    target = None

    @property
    def eigenvalues_used(self) -> int | None:
        return self.n_components

    def checked(self, data: Weighed, checks: Checks) -> "KernelPCA":
        most = min(len(data.weight), self.basis or np.inf)
        if self.n_components is not None:
            check_integer("n_components", self.n_components, 1)
        elif not is_traced(data):
            return self
        return replace(self, n_components=int(min(self.n_components or most, most)))

    def needs_spectrum(self, size: int, is_shared: bool) -> bool:
        return True

    def answer(self, space: Space, spectrum: Any, rows: Rows, data: Weighed) -> Answer:
        count = self.n_components or max(1, int(_rank(spectrum, rows.weight)))
        return _answer(count, self.n_components is None, space, spectrum, rows.weight)

    def model(self, fields: dict[str, Any], rest: Tree, data: Weighed) -> "PCAModel":
        return PCAModel(**fields, eigenvalues=rest)


@program()
def _rank(spectrum: Spectrum, weight: Array) -> Array:
    return (spectrum.values >= spectrum.floor(jnp.count_nonzero(weight))).sum()


@program(static_argnums=(0, 1))
def _answer(count: int, is_all: bool, space: Space, spectrum: Spectrum, weight: Array) -> Answer:
    values, vectors = spectrum.leading(space.matrix, min(count, len(space.matrix)))
    is_real = jnp.arange(len(values)) < _rank(spectrum, weight)
    solution = is_real * space.unit_directions(jnp.where(is_real, values, 1), vectors)
    # As in scikit-learn, the training row that projects furthest does so on the positive side.
    projections = jnp.where(weight[:, None] > 0, space.values(solution) / space.root[:, None], 0)
    solution *= jnp.sign(
        projections.max(axis=0) + projections.min(axis=0) + SIGN_TIE * projections.max(axis=0)
    )
    solution, values = (
        jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, count - len(values))])
        for part in (solution, is_real * values)
    )
    # What rounding hides matters only if it is among the components that were asked for.
    shift = 0 if is_all else constant(values[-1]) / MARGIN
    error = space.limits.error(spectrum.floor(jnp.count_nonzero(weight)), shift, is_typical=True)
    return Answer(solution, 0.0, values.sum(), error, values)


@pytree
class PCAModel(Model):
    """What `KernelPCA.fit` returns.

    Attributes:
        eigenvalues: of the centred Gram matrix, largest first: each component's sum of squares. Components
            beyond the rank are zero.
    """

    eigenvalues: Array

    def transform(self, X: Any) -> Result:
        """Shape (rows, components): the coordinates on each component."""
        return self._evaluate(X, unchanged)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """The variance that the components capture: the rows' mean squared length in the projection."""
        squares, checks = self._evaluate(X, _squared_length), Checks()
        weight = checks.weights(sample_weight, len(squares))
        score = checks.or_nan(
            weight @ (squares if is_traced(squares) else np.asarray(squares)) / weight.sum()
        )
        return score if is_traced(score) else float(score)

    def _describe(self) -> str:
        return f"{np.shape(self.eigenvalues)[-1]} components"


def _squared_length(values: Array) -> Array:
    return (values**2).sum(axis=1)
