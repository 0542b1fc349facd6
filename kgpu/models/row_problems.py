"""A single dual problem, with a variable for each cell of its table."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, namespace, pad_rows, size_class
from kgpu.core.loops import take
from kgpu.core.pytree import pytree
from kgpu.models.class_problems import shuffled
from kgpu.solvers.problem import DualProblem, Problems
from kgpu.solvers.start import at_cells, filled, scaled


@pytree
class RowProblems(Problems):
    """Each column of the table is a group with a fixed sum: `total`, or zero if that is None."""

    linear: Array  # by row
    lower: Array
    upper: Array
    members: Array  # row numbers: shuffled, with those left out last
    included: Array  # how many are not
    initial: Array
    total: Array
    tube: Array = None

    count = 1

    @classmethod
    def of(
        cls, linear: Array, lower: Array, upper: Array, included: Array, initial: Array, total: Array
    ) -> "RowProblems":
        xp, rows = namespace(included), len(linear)
        members = xp.asarray(shuffled(rows))[xp.argsort(~included[shuffled(rows)], stable=True)]
        # One row to spare, which pair steps may need.
        linear, lower, upper, members, initial = jax.tree.map(
            lambda array: pad_rows(array, size_class(rows + 1)), (linear, lower, upper, members, initial)
        )
        return cls(linear, lower, upper, members, included.sum().astype(np.int32), initial, total)

    @property
    def largest(self) -> int:
        return self.lower.shape[-2] * self.lower.shape[-1] - 1

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.lower.shape

    def build(self, index: Array, size: int) -> tuple[DualProblem, Array]:
        position, width = jnp.arange(size, dtype=jnp.int32), np.int32(self.lower.shape[1])
        member, group = lax.div(position, width), lax.rem(position, width)
        real = member < self.included
        rows = take(self.members, jnp.where(real, member, 0))
        cells = rows.astype(jnp.int64) * width + group
        linear, lower, upper = (
            jnp.where(real, part, 0)
            for part in (take(self.linear, rows), *take((self.lower.ravel(), self.upper.ravel()), cells))
        )
        problem = DualProblem(
            rows,
            linear,
            lower,
            upper,
            self.included * width,
            int(width),
            group if width == 2 else None,
            self.total,
            self.tube,
        )
        return problem, jnp.where(real, cells, self.lower.size)

    def start(self, index: Array, problem: DualProblem, cells: Array, last: Array) -> Array:
        if self.initial is not None:
            last = at_cells(self.initial, cells)
        return scaled(problem, last) if self.total is None else filled(problem, last)
