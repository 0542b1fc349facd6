"""SMO for a problem small enough to be one block, stored in float64."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array
from kgpu.gram.operator import Gram
from kgpu.solvers.method import Method
from kgpu.solvers.pairs import pair_steps, step_cost
from kgpu.solvers.problem import DualProblem, Limits, Verdict, judge, squared_radius

# Pair steps per variable between two recomputations of the gradient, each of which costs about one.
BURST = 32


class State(NamedTuple):
    coef: Array
    gradient: Array
    verdict: Verdict
    steps: Array
    work: Array


@dataclasses.dataclass(frozen=True)
class WholeBlock(Method):
    """LIBSVM's algorithm, less the cache and the shrinking that a small problem has no use for."""

    size: int
    pallas: bool

    def workspace(self, gram: Gram, problem: DualProblem, old: Array) -> Array:
        return gram.block(problem.rows, gram.careful)

    def init(
        self,
        gram: Gram,
        problem: DualProblem,
        workspace: Array,
        start: Array,
        old: State | None,
        follows: Array,
    ) -> State:
        work = np.float64(gram.cost * self.size**2)
        return State(start, problem.linear, Verdict.pending(), np.int64(0), work)

    def step(self, gram: Gram, problem: DualProblem, workspace: Array, limits: Limits, state: State) -> State:
        gradient = problem.linear - workspace @ state.coef
        errors, radius = gram.errors(problem.rows), squared_radius(workspace.diagonal(), workspace[0])
        verdict = judge(problem, state.coef, gradient, errors, radius, state.steps, limits)
        limit = jnp.where(verdict.running, jnp.minimum(BURST * self.size, limits.max_steps - state.steps), 0)
        coef, steps = pair_steps(workspace, problem, state.coef, gradient, verdict.aim, limit, self.pallas)
        return State(coef, gradient, verdict, state.steps + steps, state.work + steps * step_cost(self.size))
