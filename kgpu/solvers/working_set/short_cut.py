"""Handing a slow linear problem to Newton's method, once. It changes only the coefficients."""

import jax.numpy as jnp
import numpy as np

from kgpu.core.loops import select
from kgpu.gram.operator import Gram
from kgpu.solvers.newton import Newton
from kgpu.solvers.problem import Limits
from kgpu.solvers.working_set.review import review
from kgpu.solvers.working_set.state import Shapes, Stage, State

# The time of an iteration for each variable, in units of the square of `Gram.cost`.
ITERATION_COST = 100.0


def review_or_begin_newton(shapes: Shapes, gram: Gram, limits: Limits, state: State) -> State:
    state = review(shapes, gram, limits, state)
    epoch, problem = state.epoch, state.epoch.problem
    assert state.newton is not None
    is_due = (
        (state.stage == Stage.ROUND)
        & shapes.is_slow(state.steps)
        & (state.newton.iterations == 0)
        & jnp.isfinite((problem.upper - problem.lower).sum())  # Without bounds there is no band.
    )
    begun = Newton.at(problem, state.coef, state.gradient, gram.features)
    return state._replace(
        stage=jnp.where(is_due, np.int32(Stage.NEWTON), state.stage),
        epoch=epoch._replace(tiles=jnp.where(is_due, 0, epoch.tiles)),  # So that every tile will catch up.
        newton=select(is_due, begun, state.newton),
    )


def take_newton(shapes: Shapes, gram: Gram, limits: Limits, state: State) -> State:
    assert state.newton is not None
    problem = state.epoch.problem
    newton = state.newton.iterate(gram.rows, problem, limits.goal, shapes.tile)
    goes_on = newton.is_due & (state.steps + 1 < limits.max_steps)
    return state._replace(
        coef=newton.solution(problem, state.coef),
        newton=newton,
        steps=state.steps + 1,
        work=state.work + ITERATION_COST * gram.cost**2 * problem.count,
        stage=jnp.where(goes_on, np.int32(Stage.NEWTON), np.int32(Stage.CATCH_UP)),
    )
