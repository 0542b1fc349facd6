"""A classification task as a family of two-class dual problems."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, count_values, is_traced, namespace, pad_rows, size_class
from kgpu.core.loops import pick, take
from kgpu.core.pytree import pytree, static
from kgpu.solvers.problem import DualProblem, Problems
from kgpu.solvers.start import at_cells, filled, scaled


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How classes become two-class problems, and where their coefficients go.

    One against the rest has a problem and a table column per class; two classes need only the second's.
    One against one has a problem per pair (a, b) with a < b, positive for a. As in LIBSVM, a row of class a
    keeps its coefficient against b in column b - 1, and a row of class b keeps its own in column a.
    """

    classes: int
    pairwise: bool

    @classmethod
    def of(cls, classes: int, multiclass: str) -> "Scheme":
        return cls(classes, pairwise=multiclass == "ovo" and classes > 2)

    @property
    def problems(self) -> int:
        return self.classes * (self.classes - 1) // 2 if self.pairwise else self.columns

    @property
    def columns(self) -> int:
        return self.classes - 1 if self.pairwise or self.classes == 2 else self.classes

    @property
    def groups(self) -> int:
        """Into how many groups the rows fall whose coefficients mean the same thing."""
        return self.classes if self.pairwise else 1

    @property
    def pairs(self) -> tuple[np.ndarray, ...]:
        return _pairs(self.classes)

    @property
    def pair_of(self) -> np.ndarray:
        """The number of the problem for each two classes."""
        (first, second), pair = self.pairs, np.zeros((self.classes, self.classes), np.int32)
        pair[first, second] = pair[second, first] = np.arange(len(first))
        return pair

    def is_posed(self, present: Array) -> Array:
        """Which problems have weight on both sides, given the classes that have any."""
        return present[self.pairs[0]] & present[self.pairs[1]] if self.pairwise else present[-self.columns :]

    def by_cell(self, values: Array, label: Array) -> Array:
        """From a value for each problem to one for each cell of the table, or each of its columns."""
        if not self.pairwise:
            return values
        return values[self.pair_of[~np.eye(self.classes, dtype=bool)].reshape(self.classes, -1)][label]

    def by_problem(self, sums: Array) -> Array:
        """From sums of shape (rows, groups, columns) to shape (rows, problems)."""
        if not self.pairwise:
            return sums[:, 0]
        first, second = self.pairs
        return sums[:, first, second - 1] + sums[:, second, first]

    def combine(self, matrix: Array, coef: Array, group: Array) -> Array:
        """`matrix @ b` for each problem's b, where `matrix` has a column for each row of `coef`."""
        parts = [matrix @ (coef * (group == each)[:, None]) for each in range(self.groups)]
        return self.by_problem(namespace(parts).stack(parts, axis=1))

    def inner_products(self, values: Array, coef: Array, group: Array) -> Array:
        """Each problem's b times its column of `values`, which has a row for each row of `coef`."""
        return self.total(self.own(values, group) * coef, group)

    def own(self, values: Array, label: Array) -> Array:
        """From a column for each problem to the table's layout: each row keeps the problems that it is in."""
        xp = namespace(values, label)
        return (
            xp.take_along_axis(values, self.by_cell(xp.arange(self.problems), label), axis=1)
            if self.pairwise
            else values
        )

    def total(self, table: Array, label: Array) -> Array:
        """Each problem's sum over its cells."""
        member = (label * self.pairwise == np.arange(self.groups)[:, None]).astype(table.dtype)
        return self.by_problem((member @ table)[None])[0]

    def votes(self, decisions: Array, present: Array) -> Array:
        """From pairwise decisions to each class's wins, plus its summed confidence squashed into +-1/3."""
        xp = namespace(decisions)
        sign = np.sign(np.arange(self.classes) - np.arange(self.classes)[:, None]) * present
        # An exact zero goes to the second class, as in LIBSVM.
        wins = (((decisions > 0)[:, self.pair_of] == (sign > 0)) & (sign != 0)).sum(axis=2, dtype=np.int32)
        confidence = xp.einsum("rab,ab->ra", decisions[:, self.pair_of], sign.astype(decisions.dtype))
        return wins + confidence / (3 * (xp.abs(confidence) + 1))


@functools.lru_cache(maxsize=16)
def _pairs(classes: int) -> tuple[np.ndarray, ...]:
    return tuple(index.astype(np.int32) for index in np.triu_indices(classes, 1))


@functools.lru_cache(maxsize=2)
def shuffled(rows: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows).astype(np.int32)


@pytree
class ClassProblems(Problems):
    """The problems of C-SVC: p = y, and b = alpha y between 0 and y times the row's cost.

    With `nu`, p = 0, and each class's alphas sum to nu times half the cost of all.
    """

    label: Array
    cost: Array
    members: Array  # row numbers: shuffled, then sorted by group, with those left out last
    offsets: Array  # where each group begins in `members`, and where the last one ends
    initial: Array  # the table of a warm start, or None
    scheme: Scheme = static()
    sums: int = static()
    variables: int = static()
    nu: Array = None

    @classmethod
    def of(
        cls,
        scheme: Scheme,
        label: Array,
        cost: Array,
        included: Array,
        initial: Array,
        sums: int,
        variables: int,
    ) -> "ClassProblems":
        xp, rows = namespace(label), len(label)
        members = cls.row_order(rows)
        group = xp.where(included, label * scheme.pairwise, scheme.groups).astype(
            np.min_scalar_type(scheme.groups)
        )
        members = xp.asarray(members)[xp.argsort(group[members], stable=True)]
        sizes = count_values(group, scheme.groups + 1)[:-1]
        offsets = xp.concatenate([xp.zeros(1, sizes.dtype), xp.cumsum(sizes)]).astype(np.int32)
        padded = jax.tree.map(
            lambda array: pad_rows(array, size_class(rows)), (label, cost, members, initial)
        )
        label, cost, members, initial = padded
        return cls(label, cost, members, offsets, initial, scheme, sums, size_class(variables + 1) - 1)

    @staticmethod
    def row_order(rows: int) -> np.ndarray:
        return shuffled(rows)

    @staticmethod
    def most_variables(scheme: Scheme, label: Array) -> int:
        """The size of the largest problem. It is a shape, so traced labels must allow for every row."""
        if not scheme.pairwise or is_traced(label):
            return len(label)
        return int(np.sort(count_values(label, scheme.classes))[-2:].sum())

    @property
    def count(self) -> int:
        return self.scheme.problems

    @property
    def largest(self) -> int:
        return self.variables

    @property
    def table_shape(self) -> tuple[int, int]:
        return len(self.label), self.scheme.columns

    def build(self, index: Array, size: int) -> tuple[DualProblem, Array]:
        position = jnp.arange(size, dtype=jnp.int64)
        if self.scheme.pairwise:
            first, second = (pick(jnp.asarray(classes), index) for classes in self.scheme.pairs)
            begin, other = pick(self.offsets, first), pick(self.offsets, second)
            own = pick(self.offsets, first + 1) - begin
            total = own + pick(self.offsets, second + 1) - other
            # Interleave the two classes evenly, so that any run of variables is a fair sample.
            before, after = (
                lax.div(at * own, jnp.maximum(total, 1).astype(at.dtype)) for at in (position, position + 1)
            )
            positive = after > before
            member = jnp.where(positive, begin + before, other + position - before)
            column = jnp.where(positive, second - 1, first)
        else:
            total, member, column = self.offsets[1], position, index
        real = position < total
        rows = take(
            self.members,
            jnp.where(real, member, jnp.clip(member[0], 0, jnp.maximum(self.offsets[-1] - 1, 0))),
        )
        if not self.scheme.pairwise:
            positive = take(self.label, rows) == index + (self.scheme.classes == 2)

        cost = jnp.where(real, take(self.cost, rows), 0)
        lower, upper = jnp.where(positive, 0, -cost), jnp.where(positive, cost, 0)
        height, width = self.table_shape
        cells = jnp.where(real, rows.astype(jnp.int64) * width + column, height * width)
        if self.nu is None:
            return DualProblem(
                rows, 2 * positive.astype(cost.dtype) - 1, lower, upper, total, self.sums
            ), cells
        # A class with no weight leaves the other nothing to do.
        each = jnp.where(upper.any() & lower.any(), self.nu * cost.sum() / 2, 0) * np.array([-1, 1])
        return DualProblem(rows, 0 * cost, lower, upper, total, 2, positive.astype(jnp.int32), each), cells

    def start(self, index: Array, problem: DualProblem, cells: Array, last: Array) -> Array:
        if self.initial is not None:
            last = at_cells(self.initial, cells)
        return scaled(problem, last) if self.nu is None else filled(problem, last)
