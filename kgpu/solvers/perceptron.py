"""The perceptron's rule, as a method for the driver.

It keeps every row's value up to date, so it can go straight to the next mistake. Mistakes within a block of
rows are settled there, and then passed on to all the rows in one product.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, ceil_div, size_class
from kgpu.core.devices import choices
from kgpu.core.loops import cut, paste, pick, steps_to_cover
from kgpu.core.pytree import pytree
from kgpu.gram.operator import Gram
from kgpu.gram.tiles import Columns, Tile
from kgpu.solvers.method import Method, Solver
from kgpu.solvers.problem import DualProblem, Limits, Problems, Verdict
from kgpu.solvers.status import Status

# Rows in a block, and the columns of a tile of the product. Few rows of a block change, so it is narrow.
BLOCK = 128
WIDTH = 16
# The mistakes that a GPU mends in one pass over a block: as many as a tile can pass on.
MISTAKES = WIDTH


@pytree
class Cycling(Solver):
    """`max_steps` counts epochs. A row's update is the size of its bound, and its label is p."""

    max_steps: Any
    tol: Any = 1e-12  # Signs are all that count, so predictions keep every digit.

    memory_mb = None

    def default_steps(self, variables: int) -> int:
        return 1

    def uses_float32(self, problems: Problems, workers: int) -> bool:
        return False

    def method(self, problems: Problems, gram: Gram, workers: int) -> Method:
        size, height = size_class(problems.largest), choices().tile[0]
        unit = 1 if size <= BLOCK else BLOCK if size <= height else height
        return Perceptron(ceil_div(size, unit) * unit)


class State(NamedTuple):
    coef: Array
    gradient: Array  # -K b, with no linear term to round it away
    verdict: Verdict
    steps: Array
    work: Array
    owed: Columns  # what the gradient does not yet reflect
    position: Array  # the next row to visit
    epochs: Array


class _Pass(NamedTuple):
    change: Array
    sums: Array
    intercept: Array
    position: Array


@dataclasses.dataclass(frozen=True)
class Perceptron(Method):
    size: int

    @property
    def tile(self) -> Tile:
        return Tile(min(choices().tile[0], self.size), WIDTH)

    def init(
        self,
        gram: Gram,
        problem: DualProblem,
        workspace: None,
        start: Array,
        old: State | None,
        follows: Array,
    ) -> State:
        none = np.int64(0)
        return State(
            start,
            jnp.zeros(self.size),
            Verdict.pending(),
            none,
            np.float64(0),
            Columns.of(problem.rows, start),
            np.int32(0),
            none,
        )

    def step(self, gram: Gram, problem: DualProblem, workspace: None, limits: Limits, state: State) -> State:
        width, tile = min(BLOCK, self.size), self.tile
        span = np.int32(0), steps_to_cover(problem.count, tile.height)
        gradient = gram.subtract_product(state.gradient, problem.rows, span, state.owed, tile, gram.careful)

        update, intercept = problem.upper + problem.lower, state.coef.sum()
        wrong, index = _is_wrong(intercept - gradient, update), jnp.arange(self.size, dtype=jnp.int32)
        later = jnp.where(wrong & (index >= state.position), index, self.size).min()
        first = jnp.where(later < self.size, later, jnp.where(wrong, index, self.size - 1).min())
        epochs = state.epochs + (later == self.size)
        status = jnp.where(
            wrong.any(),
            jnp.where(epochs < limits.max_steps, Status.RUNNING, Status.MAX_EPOCHS),
            Status.CONVERGED,
        )
        status = jnp.where(
            jnp.isfinite((gradient + gram.errors(problem.rows).reach).sum()), status, Status.OVERFLOW
        )
        verdict = Verdict(
            status.astype(jnp.int32), wrong.sum().astype(jnp.float64), limits.tol, np.float64(np.inf)
        )

        begin = jnp.minimum(first, self.size - width)
        rows, updates = cut(problem.rows, begin, width), cut(update, begin, width) * verdict.running
        start = _Pass(jnp.zeros(width), -cut(gradient, begin, width), intercept, first - begin)
        change, reached = _settle(gram.block(rows, gram.careful), updates, start)
        moved = Columns.of(rows, change)
        return State(
            coef=paste(state.coef, cut(state.coef, begin, width) + change, begin),
            gradient=gradient,
            verdict=verdict,
            steps=state.steps + moved.length,
            work=state.work + gram.cost * (width**2 + (moved.length + tile.width) * self.size),
            owed=Columns(
                paste(state.owed.rows, moved.rows, 0),
                paste(jnp.zeros(self.size), moved.weights, 0),
                moved.length,
            ),
            position=begin + reached,
            epochs=epochs,
        )


def _is_wrong(values: Array, update: Array) -> Array:
    """A value of zero counts as the negative class."""
    return jnp.where(values > 0, update < 0, update > 0)


def _settle(block: Array, updates: Array, start: _Pass) -> tuple[Array, Array]:
    """The change to a block's coefficients from a pass over it, and how far that got."""
    size = len(updates)
    index = jnp.arange(size, dtype=jnp.int32)

    def next_mistake(at: _Pass) -> _Pass:
        wrong = _is_wrong(at.sums + at.intercept, updates) & (index >= at.position)
        return at._replace(position=jnp.where(wrong, index, size).min())

    def mend(at: _Pass) -> _Pass:
        update = jnp.where(at.position < size, pick(updates, at.position), 0)
        change = jnp.where(index == at.position, update, at.change)
        return next_mistake(
            _Pass(change, at.sums + update * pick(block, at.position), at.intercept + update, at.position + 1)
        )

    if choices().lanes == 1:
        end = lax.while_loop(lambda at: at.position < size, mend, next_mistake(start))
    else:  # A fixed number of mistakes, since each look for the end would wait for the host.
        end = lax.fori_loop(0, MISTAKES, lambda _, at: mend(at), next_mistake(start))
    return end.change, end.position
