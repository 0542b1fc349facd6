"""A problem small enough to be one block, stored in float64."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array
from kgpu.gram.operator import Gram
from kgpu.gram.precision import epsilon
from kgpu.solvers.method import Method
from kgpu.solvers.problem import DualProblem, Limits, Verdict, judge, squared_radius
from kgpu.solvers.stepper import Block, Stepper

# Rounds' worth of steps between two recomputations of the gradient.
BURST = 4


class State(NamedTuple):
    coef: Array
    gradient: Array
    verdict: Verdict
    steps: Array
    work: Array
    memory: Any


@dataclasses.dataclass(frozen=True)
class WholeBlock(Method):
    size: int
    stepper: Stepper

    def workspace(self, gram: Gram, problem: DualProblem) -> Array:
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
        return State(
            start, problem.linear, Verdict.pending(), np.int64(0), work, self.stepper.blank_memory(self.size)
        )

    def step(self, gram: Gram, problem: DualProblem, workspace: Array, limits: Limits, state: State) -> State:
        gradient = problem.linear - workspace @ state.coef
        errors, radius = gram.errors(problem.rows), squared_radius(workspace.diagonal(), workspace[0])
        verdict = judge(problem, state.coef, gradient, errors, radius, state.steps, limits)
        most = jnp.minimum(BURST * self.stepper.round_steps(self.size), limits.max_steps - state.steps)
        limit = jnp.where(verdict.running, most, 0)
        rounding = epsilon(gram.careful) * errors.noise * errors.reach
        block = Block(workspace, problem, state.coef, gradient, rounding)
        coef, steps, memory = self.stepper(block, verdict.aim, limit, state.memory)
        work = state.work + steps * self.stepper.cost(self.size)
        return State(coef, gradient, verdict, state.steps + steps, work, memory)
