"""The shapes of the working-set method, and what its loop carries."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array
from kgpu.core.loops import put, steps_to_cover
from kgpu.gram.cache import RowCache
from kgpu.gram.survey import Errors
from kgpu.gram.tiles import Columns, Tile
from kgpu.solvers.newton import Newton
from kgpu.solvers.problem import DualProblem, Verdict
from kgpu.solvers.stepper import Stepper


class Shapes(NamedTuple):
    size: int  # variables, padding included
    block: int  # variables in the working set
    widest: int  # the most that it may grow to
    tile: Tile
    cached: int  # pieces of rows, each a tile high, that the cache holds; 0 for no cache
    stepper: Stepper
    patience: int  # the work of steps after which Newton's method takes over; 0 for never

    def is_slow(self, steps: Array) -> Array:
        return (self.patience > 0) & (steps * self.stepper.cost(self.block) >= self.patience)

    @property
    def most_doubt(self) -> float:
        """The share of its gap that an epoch may add in doubt, before float32 is given up.

        Wide steps move many coefficients far along flat directions, where a small error misleads them.
        """
        return 0.03 if self.stepper.is_wide else 1.0

    def tiles_for(self, variables: Array) -> Array:
        return steps_to_cover(variables, self.tile.height)


class Stage(enum.IntEnum):
    """What to do once the debt is paid."""

    NEWTON = -1
    ROUND = 0
    CATCH_UP = 1
    REVIEW = 2


class Debt(NamedTuple):
    """`K @ change` has yet to be subtracted from the gradient, on tiles `first` up to `last`."""

    change: Columns
    first: Array
    last: Array
    precision: Array


class Epoch(NamedTuple):
    """What a review decides."""

    problem: DualProblem  # in the state's order
    order: Array  # the problem's variable at each position
    errors: Errors  # in the state's order
    doubt: Array
    settled: Array  # the coefficients that the gradient reflects on the tiles that will catch up
    tiles: Array  # how many are active
    is_recheck: Array  # no rounds: the active gradients are recomputed in float64 instead
    is_sample: Array  # the active variables are a random sample
    precision: Array
    gap: Array  # at the start
    price: Array  # the work after which it may end early

    @property
    def positions(self) -> Array:
        """Where each of the problem's variables is."""
        return put(self.order, self.order, jnp.arange(len(self.order), dtype=jnp.int32))


class Tally(NamedTuple):
    """What an epoch's rounds have done so far."""

    rounds: Array = np.int32(0)
    work: Array = np.float64(0)
    squared_travel: Array = np.float64(0)  # the sum of (change x noise)^2


class State(NamedTuple):
    coef: Array
    gradient: Array
    verdict: Verdict
    steps: Array
    work: Array
    stage: Array
    epoch: Epoch
    tally: Tally
    debt: Debt
    kept: Array  # the positions that stay in the working set
    squared_radius: Array
    cache: RowCache | None
    newton: Newton | None
