"""The default solver, and how it fits its shapes to a problem's size."""

from typing import Any

import numpy as np

from kgpu.core.arrays import ceil_div, size_class
from kgpu.core.devices import choices
from kgpu.core.pytree import pytree, static
from kgpu.core.threads import count_cores
from kgpu.gram.operator import Gram
from kgpu.gram.tiles import Tile
from kgpu.solvers.method import Method, Solver
from kgpu.solvers.problem import Problems
from kgpu.solvers.stored import Stored
from kgpu.solvers.whole import WholeBlock
from kgpu.solvers.working_set.method import WorkingSet
from kgpu.solvers.working_set.state import Shapes

# Up to this many variables a problem is one block, whose program compiles in half the time.
WHOLE_LIMIT = 768
# Below this `Gram.cost`, a cache saves too little to repay its compilation.
CACHE_COST = 5.0
# Fresh memory costs as much to clear as a cheap kernel does to evaluate. So a problem gets a cache as large
# as its whole matrix only at this `Gram.cost`, and less by the square below it, down to the floor.
FULL_CACHE_COST = 18.0
CACHE_FLOOR = 8_000_000


@pytree
class SMO(Solver):
    """Sequential minimal optimisation on working sets, with shrinking.

    Attributes:
        tol: the gap at which to stop, as in LIBSVM.
        max_steps: the most pair steps for each two-class problem. None allows 100,000 per row, but at
            least 20 million and at most 2 billion.
        memory_mb: the most memory, in MiB, to spend on kernel values. None is 512 on a CPU, and half of
            what JAX has on a GPU.
        pallas: on an NVIDIA GPU, take each round's pair steps in one Pallas kernel. See the devices page.
    """

    tol: Any = 1e-3
    max_steps: Any = None
    memory_mb: float | None = static(default=None)
    pallas: bool = static(default=False)

    def default_steps(self, variables: int) -> int:
        return min(max(100_000 * variables, 20_000_000), 2_000_000_000)

    def uses_float32(self, problems: Problems, workers: int) -> bool:
        return problems.largest >= WHOLE_LIMIT and not self._stores(problems, workers)

    def _stores(self, problems: Problems, workers: int) -> bool:
        """Whether to store the whole Gram matrix: only a chain repays that."""
        return problems.is_chain and 8 * (problems.largest + 1) ** 2 * workers <= min(self.budget, 2**33)

    def method(self, problems: Problems, gram: Gram, workers: int) -> Method:
        size = size_class(problems.largest + 1)  # Pair steps may need a spare variable.
        if size <= WHOLE_LIMIT:
            return WholeBlock(size, self.pallas)
        if self._stores(problems, workers) and not gram.mesh:
            return Stored(size)
        if choices().lanes > 1:
            block, tile = (
                256 if size <= 2048 else 512,
                Tile.within(size, gram.features, self.budget / workers),
            )
        # XLA spreads a large tile over the cores, which only gets in the way when each has its own problem.
        elif workers > 1 and 2 * workers > count_cores():
            block, tile = (128, Tile(256, 64)) if size <= 2048 else (256, Tile(512, 64))
        else:
            block, tile = (256, Tile(256, 128)) if size <= 2048 else (512, Tile(*choices().tile))
        size, entries = ceil_div(size, tile.height) * tile.height, 0

        if gram.cost >= CACHE_COST and not (choices().stores_whole or gram.mesh or gram.is_linear):
            worthwhile = (size * gram.cost / FULL_CACHE_COST) ** 2 * problems.room / workers
            budget = self.budget / np.dtype(gram.cached_type).itemsize / workers
            entries = int(min(max(worthwhile, CACHE_FLOOR), size * (size + 2 * block), budget))
        cached = entries // tile.height
        return WorkingSet(Shapes(size, block, tile, cached if cached >= 2 * block else 0, self.pallas))
