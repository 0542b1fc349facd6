"""What the driver asks of a solver."""

import abc
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, namespace
from kgpu.core.checks import Checks
from kgpu.core.devices import budget_of
from kgpu.core.loops import argmax, pick
from kgpu.core.pytree import replace
from kgpu.gram.operator import Gram
from kgpu.gram.tiles import Tile
from kgpu.solvers.problem import DualProblem, Limits, Problems

# A derivative jumps when a variable meets or leaves a bound, so it needs to know which are free. A looser
# fit is sooner done, but gets that wrong more often.
DERIVATIVE_TOL = 1e-6


class Method(abc.ABC):
    """An algorithm, with all its shapes settled. It is hashable, and static in the compiled program.

    Its state is a named record with at least `coef`, `gradient`, `verdict`, `steps` and `work` (a rough
    count of kernel values, which bounds the time between two returns to Python). A large matrix in it starts
    as uncleared memory, so it must be written before it is read.
    """

    size: int  # variables, padding included
    # Whether `step` leaves a finished state as it is, while others in lockstep go on.
    rests: ClassVar[bool] = False

    @property
    def tile(self) -> Tile:
        """The largest piece of the Gram matrix that it holds."""
        return Tile(self.size, self.size)

    def workspace(self, gram: Gram, problem: DualProblem) -> Any:
        """What depends only on the problem's rows. Outside a chain it is made again after each pause."""
        return None

    @abc.abstractmethod
    def init(
        self, gram: Gram, problem: DualProblem, workspace: Any, start: Array, old: Any, follows: Array
    ) -> Any:
        """The state at the coefficients `start`.

        It may reuse buffers of `old`, a spent state or None; and what they hold, if `Problems.follows`.
        """

    @abc.abstractmethod
    def step(self, gram: Gram, problem: DualProblem, workspace: Any, limits: Limits, state: Any) -> Any:
        """A bounded piece of work. `state.verdict.status` says when no more is needed."""

    def is_outgrown(self, state: Any) -> Array:
        """Whether a fit that can pause should go on by the `grown` method."""
        return np.False_

    def grown(self, state: Any) -> "Method":
        """A method with a wider block, which takes the same state."""
        return self

    def solution(self, state: Any) -> tuple[Array, Array]:
        """The coefficients and gradient, in the problem's order."""
        return state.coef, state.gradient

    def blur(self, state: Any) -> Array:
        """The estimated error of that gradient, beyond float64's."""
        return np.float64(0)


def along_ray(start: Array, coef: Array, *linear_in_it: Array) -> tuple[Array, ...]:
    """The multiple of an old solution that is nearest `start`, and the same multiple of what is linear in it.

    A warm start is mostly such a multiple, so its gradient needs few kernel values or none.
    """
    largest = argmax(jnp.abs(coef))
    ratio = pick(start, largest) / pick(coef, largest)
    coef, *rest = (jnp.where(ratio > 0, ratio * part, 0) for part in (coef, *linear_in_it))
    return jnp.where(
        jnp.abs(start - coef) <= 4 * np.finfo(np.float64).eps * jnp.abs(start), start, coef
    ), *rest


class Solver(abc.ABC):
    """The user's choice of algorithm, with its tolerances."""

    tol: Any
    max_steps: Any
    memory_mb: float | None

    @property
    def budget(self) -> float:
        """`memory_mb` in bytes."""
        return budget_of(self.memory_mb)

    @abc.abstractmethod
    def default_steps(self, variables: int) -> int:
        """`max_steps` when the user gives None."""

    @abc.abstractmethod
    def uses_float32(self, problems: Problems, workers: int) -> bool:
        """Whether these problems start in float32."""

    @abc.abstractmethod
    def method(self, problems: Problems, gram: Gram, workers: int) -> Method:
        """The algorithm for these problems, when `workers` such runs share the device."""

    def resolve(self, checks: Checks) -> Self:
        """This solver with its numbers checked."""
        if self.memory_mb is not None:
            Checks().number("memory_mb", self.memory_mb, sign="positive")
        steps = self.max_steps
        if steps is not None:
            steps = checks.number("max_steps", steps, sign="non-negative", infinite=True)
        return replace(self, tol=checks.number("tol", self.tol, sign="positive"), max_steps=steps)

    def limits(self, variables: int, is_differentiated: Array) -> Limits:
        steps = self.default_steps(variables) if self.max_steps is None else self.max_steps
        xp = namespace(steps, self.tol, is_differentiated)
        goal = xp.where(is_differentiated, xp.minimum(self.tol, DERIVATIVE_TOL), self.tol)
        return Limits(self.tol, goal, xp.asarray(xp.minimum(steps, 2**62)).astype("int64"))
