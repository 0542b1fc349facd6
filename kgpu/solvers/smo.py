"""The default solver, and how it fits its shapes to a problem's size."""

from typing import Any

from kgpu.core.arrays import ceil_div, size_class
from kgpu.core.pytree import pytree, static
from kgpu.gram.operator import Tile
from kgpu.solvers.method import Method, Solver
from kgpu.solvers.whole import WholeBlock
from kgpu.solvers.working_set import WorkingSet, T

# Up to this many variables a problem is one block. Its program compiles in a third of the time.
WHOLE_LIMIT = int(T("WL", 768))


@pytree
class SMO(Solver):
    """Sequential minimal optimisation on working sets, with shrinking.

    Attributes:
        tol: the gap at which to stop, as in LIBSVM.
        max_steps: the most pair steps for each two-class problem. None allows 100,000 per row, from
            20 million up to 2 billion.
        memory_mb: the most memory to spend on stored kernel values.
    """

    tol: Any = 1e-3
    max_steps: Any = None
    memory_mb: float = static(default=512)

    def default_steps(self, variables: int) -> int:
        return min(max(100_000 * variables, 20_000_000), 2_000_000_000)

    def method(self, variables: int, features: int, workers: int) -> Method:
        size = size_class(variables + 1)  # Pair steps may need a spare variable.
        if size <= WHOLE_LIMIT:
            return WholeBlock(size)
        tile = Tile(int(T("H", 256 if size <= 2048 else 1024)), int(T("W", 128)))
        return WorkingSet(ceil_div(size, tile.height) * tile.height, int(T("Q", 256 if size <= 2048 else 512)), tile)
