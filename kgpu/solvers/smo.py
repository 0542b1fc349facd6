"""Sequential minimal optimisation."""

from typing import Any

from kgpu.core.pytree import pytree, static
from kgpu.solvers.decomposition import Decomposition
from kgpu.solvers.pairs import PairSteps


@pytree
class SMO(Decomposition):
    """Sequential minimal optimisation on working sets, with shrinking.

    Attributes:
        tol: the gap at which to stop, as in LIBSVM.
        max_steps: the most pair steps for each two-class problem. None allows 100,000 per row, but at
            least 20 million and at most 2 billion.
        memory_mb: the most memory, in MiB, to spend on kernel values. None is 512 on a CPU (or a quarter
            of its memory, if that is less), and half of what JAX has on a GPU.
        pallas: on an NVIDIA GPU, take each round's pair steps in one Pallas kernel. See the devices page.
    """

    tol: Any = 1e-3
    max_steps: Any = None
    memory_mb: float | None = static(default=None)
    pallas: bool = static(default=False)

    def default_steps(self, variables: int) -> int:
        return min(max(100_000 * variables, 20_000_000), 2_000_000_000)

    @property
    def stepper(self) -> PairSteps:
        return PairSteps(self.pallas)
