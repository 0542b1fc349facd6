"""How the solvers cut a problem into blocks, and fit their shapes to its size."""

import abc

import numpy as np

from kgpu.core.arrays import ceil_div, power_of_two, size_class
from kgpu.core.devices import choices
from kgpu.core.sparse import Sparse
from kgpu.core.threads import count_cores
from kgpu.gram.operator import Gram
from kgpu.gram.precision import SMALL
from kgpu.gram.tiles import Tile
from kgpu.solvers.method import Method, Solver
from kgpu.solvers.problem import Problems
from kgpu.solvers.stepper import Stepper
from kgpu.solvers.stored import Stored
from kgpu.solvers.whole import WholeBlock
from kgpu.solvers.working_set.method import WorkingSet
from kgpu.solvers.working_set.state import Shapes

# Up to this many variables a working set is halved, and on a CPU a tile has so many rows.
MODEST, MODEST_HEIGHT = 2048, 256
# The variables in a working set, and the tile, for a problem that shares the cores. XLA spreads a large tile
# over them, which then only gets in the way.
SHARING_BLOCK, SHARING_TILE = 256, Tile(512, 64)
# Below this `Gram.cost`, a cache saves too little to repay its compilation.
CACHE_COST = 5.0
# Fresh memory costs as much to get as a cheap kernel does to evaluate. So a problem gets a cache as large
# as its whole matrix only at this `Gram.cost`, and less by the square below it, down to the floor.
FULL_CACHE_COST = 18.0
CACHE_FLOOR = 8_000_000
# A precomputed matrix is read by whole rows, unless they are this many times longer than the problem.
GIVEN_SHARE = 4
# Newton's method needs this many variables for each feature, and at most so many products in an iteration,
# which cannot be interrupted.
NEWTON_SHAPE, NEWTON_WORK = 4, 5e10
# It takes over once steps have done this much work: a fixed part, and for each variable a part for each
# feature and for each pair of them. With many features, steps alone are often done sooner than it is.
NEWTON_FIXED, NEWTON_FEATURE, NEWTON_PAIR = 2e6, 5.0, 0.7


class Decomposition(Solver):
    """A solver that works on one block of variables at a time."""

    @property
    @abc.abstractmethod
    def stepper(self) -> Stepper: ...

    def wide_blocks(self, problems: Problems, workers: int) -> tuple[int, int]:
        """For a stepper that needs wide working sets: their first size, and the most. Otherwise zeros."""
        return 0, 0

    def uses_float32(self, problems: Problems, workers: int) -> bool:
        return not (self._is_one_block(problems, workers) or self._stores(problems, workers))

    def _is_one_block(self, problems: Problems, workers: int) -> bool:
        return problems.largest < max(SMALL, self.wide_blocks(problems, workers)[0])

    def _stores(self, problems: Problems, workers: int) -> bool:
        """Whether to store the whole Gram matrix: only a chain of narrow working sets repays that."""
        fits = 8 * (problems.largest + 1) ** 2 * workers <= min(self.budget, 2**33)
        return problems.is_chain and fits and not any(self.wide_blocks(problems, workers))

    def method(self, problems: Problems, gram: Gram, workers: int) -> Method:
        size = size_class(problems.largest + 1)  # Pair steps may need a spare variable.
        if self._is_one_block(problems, workers):
            return WholeBlock(size, self.stepper)
        wide, widest = self.wide_blocks(problems, workers)
        if gram.is_given and choices().lanes == 1 and gram.size <= GIVEN_SHARE * size and not wide:
            return Stored(size, self.stepper, is_given=True)
        if self._stores(problems, workers) and not (gram.mesh or _patience(gram, size)):
            return Stored(size, self.stepper)
        block, tile = self._working_shapes(gram, size, workers, wide)
        size, entries = ceil_div(size, tile.height) * tile.height, 0
        block, widest = (wide, min(widest, power_of_two(size))) if wide else (block, block)

        if gram.cost >= CACHE_COST and not (choices().stores_whole or gram.mesh or gram.is_linear):
            worthwhile = (size * gram.cost / FULL_CACHE_COST) ** 2 * problems.room / workers
            budget = self.budget / np.dtype(gram.cached_type).itemsize / workers
            entries = int(min(max(worthwhile, CACHE_FLOOR), size * (size + 2 * block), budget))
        cached = entries // tile.height
        cached = cached if cached >= 2 * block else 0
        return WorkingSet(Shapes(size, block, widest, tile, cached, self.stepper, _patience(gram, size)))

    def _working_shapes(self, gram: Gram, size: int, workers: int, wide: int) -> tuple[int, Tile]:
        halving = 2 if size <= MODEST else 1
        if choices().lanes > 1:
            return choices().block // halving, Tile.within(size, gram.features, self.budget / workers, wide)
        is_sharing = workers > 1 and 2 * workers > count_cores()
        block, tile = (
            (SHARING_BLOCK, SHARING_TILE) if is_sharing else (choices().block, Tile(*choices().tile))
        )
        return block // halving, tile._replace(height=MODEST_HEIGHT) if size <= MODEST else tile


def _patience(gram: Gram, size: int) -> int:
    features = gram.features
    is_plain = gram.is_linear and not (gram.mesh or isinstance(gram.rows, Sparse))
    if not (is_plain and NEWTON_SHAPE * features <= size <= NEWTON_WORK * choices().pace / features**2):
        return 0
    return int(NEWTON_FIXED + size * features * (NEWTON_FEATURE + NEWTON_PAIR * features))
