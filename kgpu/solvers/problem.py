"""The one quadratic program behind every SVM, and its optimality conditions.

Minimise b'Kb/2 - p'b + tube sum |b| over signed coefficients b, with lower <= b <= upper, and with the sum
of b fixed over no, one or two groups. Throughout, `gradient` is p - Kb: the way uphill for the dual.
"""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array
from kgpu.core.loops import take
from kgpu.core.pytree import pytree, replace, static
from kgpu.gram.survey import Errors
from kgpu.solvers.status import LEAST_MARGIN, Status

# The true error of a gradient is taken to be below this many times its estimate.
SAFETY = 5.0
# A coefficient this close to a bound, relatively, is on it: it has been carried as a `Double`, or scaled.
SNAP = 1e-12


class Extremes(NamedTuple):
    """Per group: the highest gradient among variables that can rise, the lowest among those that can fall."""

    top: Array
    bottom: Array

    @property
    def gap(self) -> Array:
        """The largest violation of the optimality conditions, as in LIBSVM."""
        return jnp.maximum(self.top - self.bottom, 0).max()

    @property
    def middle(self) -> Array:
        """The middle of each interval, or its finite end."""
        top = jnp.where(
            jnp.isfinite(self.top), self.top, jnp.where(jnp.isfinite(self.bottom), self.bottom, 0)
        )
        return (top + jnp.where(jnp.isfinite(self.bottom), self.bottom, top)) / 2


@pytree
class DualProblem:
    """The variables of one problem. One with lower = upper = 0 is absent.

    Attributes:
        rows: each variable's row of the Gram matrix. Rows may repeat.
        linear: p.
        count: how many variables come before the padding.
        sums: how many sums are fixed: 0, 1 or 2.
        group: with two sums, which of them (0 or 1) each variable is in.
        total: the value of each sum; None for zero. Solvers hold the sums where they start.
        tube: None for zero. Otherwise zero is a corner for each variable, and holds it as a bound does.
    """

    rows: Array
    linear: Array
    lower: Array
    upper: Array
    count: Array
    sums: int = static(default=1)
    group: Array = None
    total: Array = None
    tube: Array = None

    def subset(self, index: Array) -> Self:
        return self.each(lambda vector: take(vector, index))

    def each(self, function: Callable[[Array], Array]) -> Self:
        """The problem with `function` applied to whatever has an entry per variable."""
        vectors = {name: getattr(self, name) for name in ("rows", "linear", "lower", "upper", "group")}
        return replace(
            self, **{name: function(vector) for name, vector in vectors.items() if vector is not None}
        )

    @property
    def constraints(self) -> Self:
        """The problem with only its bounds and groups."""
        return replace(self, rows=None, linear=None, count=None, total=None)

    @property
    def present(self) -> Array:
        return self.lower < self.upper

    def is_free(self, coef: Array) -> Array:
        inside = (coef > self.lower) & (coef < self.upper)
        return inside if self.tube is None else inside & (coef != 0)

    def slopes(self, coef: Array, gradient: Array) -> tuple[Array, Array]:
        """The gradient with the tube's share: for a variable that rises, and for one that falls."""
        if self.tube is None:
            return gradient, gradient
        above, below = gradient - self.tube, gradient + self.tube
        return jnp.where(coef >= 0, above, below), jnp.where(coef > 0, above, below)

    def gain(self, coef: Array) -> Array:
        """Each variable's share of p'b - tube sum |b|."""
        return coef * self.slopes(coef, self.linear)[0]

    def snapped(self, coef: Array) -> Array:
        """`coef`, with what only rounding keeps off a bound put on it."""
        dust = SNAP * jnp.minimum(self.upper - self.lower, jnp.abs(coef).max())
        if self.tube is not None:  # Coefficients of one sign that sum to zero are all dust.
            coef = jnp.where((jnp.abs(coef) <= dust) | (coef.min() >= 0) | (coef.max() <= 0), 0, coef)
        return jnp.where(
            coef - self.lower <= dust, self.lower, jnp.where(self.upper - coef <= dust, self.upper, coef)
        )

    def frozen(self, which: Array, coef: Array) -> Self:
        """The problem with some variables held where they are."""
        return replace(
            self, lower=jnp.where(which, coef, self.lower), upper=jnp.where(which, coef, self.upper)
        )

    def violation(self, coef: Array, gradient: Array, levels: Array) -> Array:
        """How far each gradient is on the wrong side of its group's level; negative on the right side."""
        rise, fall = self.slopes(coef, gradient - self.of_group(levels))
        return jnp.maximum(
            jnp.where(coef < self.upper, rise, -jnp.inf), jnp.where(coef > self.lower, -fall, -jnp.inf)
        )

    def by_group(self, values: Array, fill: float) -> Array:
        """A row of `values` for each group, with `fill` at the variables of the other."""
        return (
            jnp.where(self.group == jnp.arange(2)[:, None], values, fill) if self.sums == 2 else values[None]
        )

    def of_group(self, values: Array) -> Array:
        """For each variable, its group's entry of `values`."""
        return jnp.where(self.group == 0, values[0], values[1]) if self.sums == 2 else values[0]

    def each_pull(self, coef: Array, gradient: Array) -> list[Array]:
        """By group, the gradient where a variable can rise; then its negative where one can fall."""
        rise, fall = self.slopes(coef, gradient)
        pulls = [jnp.where(coef < self.upper, rise, -jnp.inf), jnp.where(coef > self.lower, -fall, -jnp.inf)]
        if self.sums < 2:
            return pulls
        return [jnp.where(self.group == group, pull, -jnp.inf) for pull in pulls for group in range(2)]

    def pulls(self, coef: Array, gradient: Array) -> Array:
        return jnp.stack(self.each_pull(coef, gradient))

    def extremes_of(self, strongest: Array) -> Extremes:
        """The extremes, from the maximum of each row of `pulls`."""
        # No fixed sum is the same as one more variable, unbounded and with zero gradient, that takes it up.
        strongest = jnp.maximum(strongest, 0) if self.sums == 0 else strongest
        return Extremes(strongest[: len(strongest) // 2], -strongest[len(strongest) // 2 :])

    def extremes(self, coef: Array, gradient: Array) -> Extremes:
        return self.extremes_of(self.pulls(coef, gradient).max(axis=1))

    def levels(self, coef: Array, gradient: Array) -> Array:
        """Each sum's multiplier (with one sum, the intercept): the mean gradient of the free variables.

        With none free, it is the middle of the interval that the optimality conditions allow.
        """
        if self.sums == 0:
            return jnp.zeros(1)
        coef = self.snapped(coef)
        free = self.by_group(self.is_free(coef), False)
        count, total = free.sum(axis=1), jnp.where(free, self.slopes(coef, gradient)[0], 0).sum(axis=1)
        return jnp.where(count > 0, total / jnp.maximum(count, 1), self.extremes(coef, gradient).middle)


class Problems(abc.ABC):
    """A numbered family of problems on one Gram matrix, each built when its turn comes.

    Their coefficients share one table, with a row for each row of the Gram matrix.
    """

    # Whether runs of problems have the same rows, and so share kernel values.
    is_chain: ClassVar[bool] = False
    # Whether K b is wanted too, in a table like that of the coefficients.
    wants_products: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def count(self) -> int:
        """How many problems there are."""

    @property
    @abc.abstractmethod
    def largest(self) -> int:
        """The most variables that any of them has."""

    @property
    @abc.abstractmethod
    def table_shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def build(self, index: Array, size: int) -> tuple[DualProblem, Array]:
        """Problem `index`, padded at the end to `size` variables, and their cells in the flattened table.

        The variables come in random order, and padding has a cell past the end of the table.
        """

    @abc.abstractmethod
    def start(self, index: Array, problem: DualProblem, cells: Array, last: Array) -> Array:
        """Feasible coefficients to start from. `last` is None, or any coefficients to stay close to."""

    @property
    def room(self) -> int:
        """The most problems that one compiled program serves."""
        return self.count

    @property
    def run(self) -> int:
        """How many problems in a row have the same rows."""
        return 1

    def follows(self, index: Array) -> Array:
        """Whether this problem has the rows of the one before it; None if this is no chain."""
        return None


class Limits(NamedTuple):
    """When to stop."""

    tol: Array  # the gap that counts as converged
    goal: Array  # the gap to work towards, which is less where a derivative is taken
    max_steps: Array


class Verdict(NamedTuple):
    """Whether to stop, judged on a gradient that is up to date."""

    status: Array
    gap: Array
    target: Array  # the goal, or the least gap that float64 can resolve if that is larger
    rounding: Array  # the estimated error of the gradient, in units of eps

    @classmethod
    def pending(cls) -> "Verdict":
        return cls(np.int32(Status.RUNNING), np.float64(np.inf), np.float64(0), np.float64(0))

    @property
    def running(self) -> Array:
        return self.status == Status.RUNNING

    @property
    def aim(self) -> Array:
        """A little below the target, so that rounding does not call for another pass."""
        return 0.9 * self.target


def judge(
    problem: DualProblem,
    coef: Array,
    gradient: Array,
    errors: Errors,
    squared_radius: Array,
    steps: Array,
    limits: Limits,
) -> Verdict:
    """The stopping rule of every solver. `errors` are those of the problem's rows."""
    noise, reach = errors
    gap = problem.extremes(coef, gradient).gap
    terms = [
        (coef * noise) ** 2,
        coef * (problem.linear - gradient),
        coef * problem.linear,
        0 * (gradient + reach),
    ]
    squared_noise, squared_norm, gain, poison = jnp.stack(terms).sum(axis=1)
    rounding = jnp.sqrt(squared_noise) * jnp.where(problem.present, reach, 0).max()
    floor = 2 * SAFETY * np.finfo(np.float64).eps * rounding
    target = jnp.maximum(limits.goal, floor)

    # Without bounds, 2 |w| / p'b is an upper bound on the margin at every feasible point.
    unbounded = ~(problem.present & jnp.isfinite(problem.upper - problem.lower)).any()
    is_narrow = 2 * jnp.sqrt(jnp.maximum(squared_norm, 0)) <= LEAST_MARGIN * gain * jnp.sqrt(squared_radius)
    # Where all the rows coincide, |w| is only rounding.
    is_point = (squared_radius <= 0) & (squared_norm <= floor * gain)
    hopeless = unbounded & (gain > 0) & (is_narrow | is_point)

    is_spent = steps >= limits.max_steps
    status = jnp.where(is_spent, Status.MAX_STEPS, Status.RUNNING)
    status = jnp.where(
        (gap <= target) | (is_spent & (gap <= limits.tol)),
        jnp.where(floor > limits.tol, Status.IMPRECISE, Status.CONVERGED),
        status,
    )
    status = jnp.where(hopeless & (status != Status.CONVERGED), Status.NOT_SEPARABLE, status)
    # A maximum may drop a NaN, but a sum does not.
    status = jnp.where(jnp.isfinite(poison + squared_norm), status, Status.OVERFLOW)
    return Verdict(status.astype(jnp.int32), gap, target, rounding)


def squared_radius(diagonal: Array, first: Array) -> Array:
    """A quarter of the greatest squared distance in feature space from a block's `first` row."""
    return (first[0] + diagonal - 2 * first).max() / 4
