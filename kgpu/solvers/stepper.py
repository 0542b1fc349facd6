"""What a solver does on one block of the Gram matrix."""

import abc
from typing import Any, ClassVar, NamedTuple

from kgpu.core.arrays import Array
from kgpu.gram.store import Scattered
from kgpu.solvers.problem import DualProblem

# The least curvature of a step, relative to the diagonal entries. It is what duplicate rows and
# indefinite kernels get, so their steps are long but finite.
LEAST_CURVATURE = 1e-15
# The longest step, over the block's diagonal. Without bounds, an indefinite kernel would otherwise overflow
# before the problem is seen to be unbounded.
LONGEST_STEP = 1e20
# Stands in for a diagonal of zeros. Its inverse times the longest step is still finite.
TINY = 1e-200


class Block(NamedTuple):
    """Some variables of a problem, with the others held fixed."""

    values: Array | Scattered  # their part of the Gram matrix
    problem: DualProblem
    coef: Array
    gradient: Array
    rounding: Array = 0.0  # the estimated error of each row's values


class Stepped(NamedTuple):
    coef: Array
    steps: Array
    memory: Any = None  # what a further call on the same block can go on from


class Stepper(abc.ABC):
    """How a solver improves the variables of one block. It is hashable, and static in the program."""

    # Whether a round is a few costly steps on many variables.
    is_wide: ClassVar[bool] = False

    @abc.abstractmethod
    def cost(self, size: int) -> float:
        """The time of a step on a block of `size` variables, in units of `Gram.cost`."""

    @abc.abstractmethod
    def round_steps(self, size: int) -> int:
        """The most steps that a working set is worth."""

    def blank_memory(self, size: int) -> Any:
        return None

    @abc.abstractmethod
    def __call__(self, block: Block, target: Array, limit: Array, memory: Any = None) -> Stepped:
        """Step towards a gap of `target` on the block, at most `limit` times.

        If the problem fixes no sum, its last variable must be absent.
        """
