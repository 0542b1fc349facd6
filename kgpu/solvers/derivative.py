"""The derivative of a solution, by one rule for every solver and SVM. No solver's loop is differentiated.

Near a solution, variables at a bound move with it, and the free ones move so that their gradients stay
level and the sums stay fixed. That is one linear system, on the free variables.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, ceil_div, constant, size_class
from kgpu.core.derivatives import with_derivative_of, with_tangent
from kgpu.core.devices import choices
from kgpu.core.loops import put, take, to_front
from kgpu.core.pytree import replace
from kgpu.gram.operator import Gram
from kgpu.gram.precision import Precision, only
from kgpu.gram.tiles import Columns
from kgpu.kernels.base import Kernel
from kgpu.solvers.driver import Solutions
from kgpu.solvers.free_system import FreeSystem
from kgpu.solvers.loop import Report
from kgpu.solvers.method import Solver
from kgpu.solvers.problem import DualProblem, Problems


class _Roles(NamedTuple):
    """What each variable does as the problem changes a little."""

    at_lower: Array
    at_upper: Array
    signs: Array  # of the witnesses
    is_live: Array  # its coefficient is not zero, or may cease to be
    system: FreeSystem
    witnesses: Array  # by group: two variables whose gradients give its level
    shares: Array  # and their weights in it


def differentiable(
    solver: Solver,
    kernel: Kernel,
    X: Array,
    problems: Problems,
    solutions: Solutions,
    careful: Precision | None,
) -> Solutions:
    """`solutions`, which `solve` gave for these arguments, as a function of them. Call it in `in_float64`.

    `careful` is the precision that they need, if it is known.
    """
    smooth = functools.partial(_all_problems, solver.budget, careful)
    values = solutions.table, solutions.reports
    return Solutions(*with_derivative_of(smooth, values, kernel, X, problems, *values))


def _all_problems(
    budget: float,
    careful: Precision | None,
    kernel: Kernel,
    X: Array,
    problems: Problems,
    table: Array,
    reports: Report,
) -> tuple[Array, Report]:
    gram, size = Gram.of(kernel, X, problems.largest, float32=False).surveyed(), size_class(problems.largest)
    gram = replace(gram, ladder=only(gram.ladder, careful))
    size = size if size <= (side := choices().product_tile) else ceil_div(size, side) * side

    @jax.checkpoint
    def one(numbered: tuple[Array, Report]) -> tuple[Array, Array, Report]:
        index, report = numbered
        problem, cells = problems.build(index, size)
        coef = table.ravel().at[cells].get(mode="fill", fill_value=0)
        levels = jnp.stack([report.level, report.last_level])[: max(problem.sums, 1)]
        roles = _find_roles(constant(gram), constant(problem), coef, levels, cells < table.size)
        coef = with_tangent(coef, functools.partial(_change, budget), gram, problem, roles)
        levels = with_derivative_of(_levels, levels, gram, problem, roles, coef)
        squared_norm = with_derivative_of(_squared_norm, report.squared_norm, gram, problem, roles, coef)
        objective = problem.gain(coef).sum() - squared_norm / 2
        return (
            cells,
            coef,
            report._replace(
                objective=objective, squared_norm=squared_norm, level=levels[0], last_level=levels[-1]
            ),
        )

    cells, coef, reports = lax.map(one, (jnp.arange(problems.count, dtype=jnp.int32), reports))
    return jnp.zeros(table.size).at[cells].add(coef, mode="drop").reshape(table.shape), reports


def _find_roles(gram: Gram, problem: DualProblem, coef: Array, levels: Array, is_real: Array) -> _Roles:
    snapped = problem.snapped(coef)
    at_lower, at_upper = snapped == problem.lower, snapped == problem.upper
    system, is_absent = FreeSystem.of(problem, problem.is_free(snapped)), is_real & ~problem.present
    has_free = system.member.any(axis=1) if problem.sums else jnp.ones(1, bool)

    # Gradients matter only where no free variable fixes the level, and for a row of zero weight: if its
    # bounds part, it follows the one that its gradient points to.
    order, count = to_front(is_absent | (problem.present & ~problem.of_group(has_free)))
    products = gram.product(take(problem.rows, order), count, Columns.of(problem.rows, coef))
    gradient = problem.linear - put(products, order, products)
    rise, fall = problem.slopes(snapped, gradient - problem.of_group(levels))
    at_lower, at_upper = jnp.where(is_absent, fall < 0, at_lower), jnp.where(is_absent, rise > 0, at_upper)

    # The level is an anchor's gradient, or else the middle of the extremes, as in `DualProblem.levels`.
    pulls = problem.pulls(snapped, gradient)
    ends, exists = pulls.argmax(axis=1).reshape(2, -1), jnp.isfinite(pulls.max(axis=1)).reshape(2, -1)
    if problem.sums:
        ends, exists = jnp.where(has_free, take(system.order, system.anchors), ends), exists | has_free
    shares = exists / jnp.maximum(exists.sum(axis=0), 1.0)
    # At zero, the highest witness is one that would rise, and the lowest one that would fall.
    signs = jnp.where(snapped[ends] == 0, np.array([[1], [-1]]), jnp.sign(snapped[ends]))
    return _Roles(at_lower, at_upper, signs, (coef != 0) | is_absent, system, ends.astype(jnp.int32), shares)


def _change(
    budget: float, coef: Array, linearise: Tree, gram: Gram, problem: DualProblem, roles: _Roles
) -> Array:
    """The tangent of the coefficients."""
    system = roles.system

    def follow_bounds(gram: Gram, problem: DualProblem, roles: _Roles) -> tuple[Array, Array]:
        """The coefficients if only the anchors make way, and the free variables' gradient then."""
        moved = jnp.where(roles.at_upper, problem.upper, jnp.where(roles.at_lower, problem.lower, coef))
        excess = problem.by_group(moved, 0).sum(axis=1) - (0 if problem.total is None else problem.total)
        moved += system.restore_order(system.cancel(excess[: problem.sums]))
        products = gram.product(system.rows, system.count, Columns.at(problem.rows, moved, roles.is_live))
        return moved, take(problem.slopes(coef, problem.linear)[0], system.order) - products

    change, imbalance = linearise(follow_bounds)
    return change + system.restore_order(system.solve(gram, imbalance, budget))


def _levels(gram: Gram, problem: DualProblem, roles: _Roles, coef: Array) -> Array:
    if not problem.sums:
        return jnp.zeros(1)
    rows, linear = take((problem.rows, problem.linear), roles.witnesses.ravel())
    gradient = linear - gram.product(rows, len(rows), Columns.at(problem.rows, coef, roles.is_live))
    return (roles.shares * problem.slopes(roles.signs, gradient.reshape(2, -1))[0]).sum(axis=0)


def _squared_norm(gram: Gram, problem: DualProblem, roles: _Roles, coef: Array) -> Array:
    columns = Columns.at(problem.rows, coef, roles.is_live)
    return columns.weights @ gram.product(columns.rows, columns.length, columns)
