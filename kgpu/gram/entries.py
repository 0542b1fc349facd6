"""The entries of the training rows' kernel matrix, in each precision, however the rows are kept."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from kgpu.core.arrays import Array, Tree, constant, is_traced, namespace, pad_rows, pad_with_last, size_class
from kgpu.core.compile import program
from kgpu.core.devices import choices
from kgpu.core.loops import take
from kgpu.core.placement import by_rows, mesh_of, replicated, to_host
from kgpu.core.precision import cast
from kgpu.core.pytree import pytree, replace, static
from kgpu.gram.lattice import Lattice
from kgpu.gram.precision import (
    SMALL,
    Ladder,
    Precision,
    count_features,
    evaluate,
    ladder_for,
    on_ladder,
    prepare,
)
from kgpu.gram.shares import from_owners
from kgpu.gram.store import Store
from kgpu.gram.survey import SURVEY_ROWS, Errors, Survey, look_at
from kgpu.gram.tiles import TILE_UNIT
from kgpu.kernels.base import Kernel, anchor_index
from kgpu.kernels.dot import Linear
from kgpu.kernels.precomputed import Lookup, Precomputed

# Features that add one unit to `cost`: in a matrix product, and in a formula.
PRODUCT_FEATURES, FORMULA_FEATURES = 48, 2


@pytree
class Entries:
    """The kernel matrix of the training rows. Rows are named by index; padding is never named.

    Attributes:
        mesh: the devices that share the rows, if several do. Each computes products for its own.
        matrix: all the values in the lowest precision of the ladder, if they are stored or tabulated.
        lattice: the rows as small integers, if they are such. Where those are exact, `rows` is None.
    """

    kernel: Kernel
    rows: Tree
    count: Array
    anchors: Array
    ladder: Ladder = static()
    features: int = static()
    mesh: Mesh | None = static()
    is_share: bool = static(default=False)  # whether this is one device's view, with its own rows alone
    survey: Survey | None = None
    matrix: Array = None
    lattice: Lattice | None = None

    @classmethod
    def of(
        cls, kernel: Kernel, X: Array, variables: int, float32: bool, lattice: Lattice | None = None
    ) -> Self:
        """The matrix for `X`, padded to its size class. Its problems have up to `variables` variables."""
        count, size, mesh = len(X), size_class(len(X)), mesh_of(X)
        lattice = lattice if lattice and (lattice.is_exact or float32) else None
        if isinstance(kernel, Precomputed):
            kernel, mesh = Lookup.of(to_host(X) if mesh else X), None
            rows = _row_numbers(size, count)
        elif lattice and lattice.is_exact:
            rows = None
        elif mesh:  # Padding would move rows between devices.
            rows = jax.device_put(kernel.warp(X), by_rows(mesh))
        else:
            rows = kernel.warp((pad_with_last if is_traced(X) else pad_rows)(X, size))
        if rows is None:
            ladder = (Precision.NARROW, Precision.WIDE)[not float32 :]
        elif (
            isinstance(kernel, Linear) and variables >= SMALL
        ):  # Its products are too quick to gain by float32.
            ladder = (Precision.WIDE,)
        else:
            ladder = ladder_for(kernel, rows, variables, float32)
        features = lattice.features if lattice else count_features(rows)
        return cls(
            kernel, rows, np.int32(count), anchor_index(count), ladder, features, mesh, lattice=lattice
        )

    def surveyed(self) -> Self:
        """This matrix with its survey, which everything below needs."""
        return self if self.survey is not None else replace(self, survey=_survey(constant(self)))

    def is_worth_storing(self, variables: int, budget: float) -> bool:
        """Whether the matrix fits, and a row of it is read sooner than a problem's part of it is computed."""
        return (
            choices().stores_whole
            and self.mesh is None
            and not (self.is_linear or isinstance(self.kernel, Lookup))
            and self.size**2 * np.dtype(self.cached_type).itemsize <= budget
            and self.size <= 2 * self.cost * variables
        )

    def stored(self) -> Self:
        """This matrix, surveyed, with all its values."""
        return replace(self, matrix=_whole_matrix(self))

    def tabulated(self) -> Self:
        """Only the survey and the careful values, so that one solver's program serves every kernel."""
        matrix, survey = _tabulate(self)
        return type(self)(
            Precomputed(), None, None, None, (Precision.EXACT,), 0, None, survey=survey, matrix=matrix
        )

    @property
    def size(self) -> int:
        """The number of rows, padding included."""
        return len(jax.tree.leaves((self.matrix, self.lattice and self.lattice.codes, self.rows))[0])

    @property
    def is_linear(self) -> bool:
        """Whether a product with the matrix is quicker than reading it would be."""
        return isinstance(self.kernel, Linear)

    @property
    def is_given(self) -> bool:
        """Whether the user's own matrix can serve as a `Store`."""
        return isinstance(self.kernel, Lookup) and self.kernel.is_symmetric

    def given(self, rows: Array) -> Store:
        assert isinstance(self.kernel, Lookup)
        return Store(self.kernel.values, self.kernel.first, self.kernel.side, rows)

    @property
    def cost(self) -> float:
        """The time for one kernel value, in units of a value with no features."""
        return 1 + self.features / (PRODUCT_FEATURES if self.kernel.has_product else FORMULA_FEATURES)

    @property
    def careful(self) -> Array:
        """The precision whose answers count as true."""
        return self._surveyed.careful

    @property
    def fastest(self) -> Array:
        return self._surveyed.fastest

    @property
    def hidden_noise(self) -> Array:
        """The factor by which `errors` understates those of a product, which a prediction may use."""
        return self._surveyed.hidden

    def errors(self, rows: Array) -> Errors:
        return take(self._surveyed.errors, rows)

    def block(self, rows: Array, precision: Array, columns: Array = None) -> Array:
        """K[rows][:, columns], as float64. By default the columns are the rows."""

        def at(rung: Precision) -> Array:
            if self._reads(rung):
                return (
                    self.matrix.at[rows[:, None], rows if columns is None else columns]
                    .get(mode="promise_in_bounds", wrap_negative_indices=False)
                    .astype(jnp.float64)
                )
            side = self._side(rows, rung)
            other = side if columns is None else self._side(columns, rung)
            return self._evaluate(side, other, rung).astype(jnp.float64)

        return on_ladder(self.ladder, precision, at)

    def diagonal(self, rows: Array) -> Array:
        def entry(row: Array) -> Array:
            x = cast(jax.tree.map(lambda leaf: leaf[row], self.rows), jnp.float64)
            return self.kernel.formula(x, x)

        return lax.map(entry, rows, batch_size=min(len(rows), SURVEY_ROWS))

    @property
    def cached_type(self) -> type:
        return np.float32 if self.ladder[0] == Precision.NARROW else np.float64

    def for_cache(self, rows: Array, columns: Array) -> Array:
        """K[rows][:, columns] in the lowest precision of the ladder."""
        rung = self.ladder[0]
        return self._evaluate(self._side(rows, rung), self._side(columns, rung), rung)

    @property
    def _surveyed(self) -> Survey:
        assert self.survey is not None
        return self.survey

    def _reads(self, precision: Precision) -> bool:
        return self.matrix is not None and precision == self.ladder[0]

    def _is_coded(self, precision: Precision) -> bool:
        return self.lattice is not None and (self.lattice.is_exact or precision == Precision.NARROW)

    def _side(self, rows: Array, precision: Precision, is_own: bool = False) -> Tree:
        """What `_evaluate` takes for these rows. With `is_own`, they are places in this device's share."""
        if self.lattice and self._is_coded(precision):
            return take(self.lattice.codes, rows)
        source = self._surveyed.narrow if precision == Precision.NARROW else self.rows
        found = take(source, rows) if is_own else self._fetch(source, rows)
        if precision == Precision.NARROW:
            return found
        return prepare(self.kernel, found, self._fetch(self.rows, self.anchors), precision)

    def _evaluate(self, A: Tree, B: Tree, precision: Precision) -> Array:
        if self.lattice and self._is_coded(precision):
            return self.lattice.evaluate(
                self.kernel, A, B, np.float32 if precision == Precision.NARROW else np.float64
            )
        return evaluate(self.kernel, A, B, precision)

    def _fetch(self, source: Tree, rows: Array) -> Tree:
        return from_owners(source, rows) if self.is_share else replicated(take(source, rows), self.mesh)


def _row_numbers(size: int, count: Array) -> Array:
    """Padding repeats the last row."""
    xp = namespace(count)
    return xp.minimum(xp.arange(size, dtype=np.int32), count - 1)


@program()
def _tabulate(gram: Entries) -> tuple[Array, Survey]:
    gram = gram.surveyed()
    return gram.block(_row_numbers(gram.size, gram.count), gram.careful), gram._surveyed


@program()
def _whole_matrix(gram: Entries) -> Array:
    index = _row_numbers(gram.size, gram.count)
    slabs = index.reshape(-1, math.gcd(gram.size, TILE_UNIT))
    return lax.collapse(lax.map(lambda rows: gram.for_cache(rows, index), slabs), 0, 2)


@program()
def _survey(gram: Entries) -> Survey:
    kernel, lattice, mesh = gram.kernel, gram.lattice, gram.mesh
    if lattice:
        rounding, narrow = lattice.rounding(kernel, take(lattice.codes, gram.anchors)), None
    else:
        narrows, anchors = Precision.NARROW in gram.ladder, gram._fetch(gram.rows, gram.anchors)
        rounding, narrow = look_at(kernel, gram.rows, anchors, narrows, in_tiles=narrows and not mesh)
    if mesh:
        rounding, narrow = replicated(rounding, mesh), lax.with_sharding_constraint(narrow, by_rows(mesh))
    survey = Survey.of(rounding, narrow, gram.count, gram.ladder)
    exact = np.int32(Precision.EXACT)
    return (
        survey if kernel.has_product else survey._replace(fastest=exact, careful=exact, hidden=np.float64(1))
    )
