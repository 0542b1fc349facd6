"""The default solver."""

from typing import Any

from kgpu.core.devices import choices
from kgpu.core.pytree import pytree, static
from kgpu.gram.operator import Gram
from kgpu.solvers.admm import ADMM
from kgpu.solvers.method import Method, Solver
from kgpu.solvers.problem import Problems
from kgpu.solvers.smo import SMO


@pytree
class Auto(Solver):
    """The solver that suits the device: `SMO` on a CPU, and `ADMM` on a GPU. Its fields are theirs."""

    tol: Any = 1e-3
    max_steps: Any = None
    memory_mb: float | None = static(default=None)

    def default_steps(self, variables: int) -> int:
        return SMO().default_steps(variables)

    def uses_float32(self, problems: Problems, workers: int) -> bool:
        return self._chosen.uses_float32(problems, workers)

    def method(self, problems: Problems, gram: Gram, workers: int) -> Method:
        return self._chosen.method(problems, gram, workers)

    @property
    def _chosen(self) -> Solver:
        return (SMO if choices().lanes == 1 else ADMM)(memory_mb=self.memory_mb)
