"""How a fit ended."""

import contextlib
import contextvars
import enum
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from kgpu.core.arrays import Array, constant, is_traced
from kgpu.core.pytree import pytree

# With C = inf, classes count as inseparable once the margin is below this fraction of the data's radius
# in feature space. The steps needed to tell grow as its inverse.
LEAST_MARGIN = 1e-5


class ConvergenceWarning(UserWarning):
    """A fit stopped short of the optimum. The message says why, and what to try."""


_is_quiet = contextvars.ContextVar("is_quiet", default=False)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """In this thread, give no `ConvergenceWarning`: the caller reads `info`."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


class Status(enum.IntEnum):
    """Why a fit ended. It prints its meaning. With many classes, a model reports the highest code."""

    RUNNING = -1
    CONVERGED = 0
    MAX_STEPS = 1
    MAX_EPOCHS = 2
    IMPRECISE = 3
    NOT_SEPARABLE = 4
    OVERFLOW = 5
    INVALID_INPUT = 6

    def __str__(self) -> str:
        return _MEANINGS[self]

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __repr__(self) -> str:
        return f"<{self.name}: {self}>"


_SCALE = "try scaling the features (kgpu.Scaled)"
_MEANINGS = {
    Status.RUNNING: "still running",
    Status.CONVERGED: "converged",
    Status.MAX_STEPS: f"stopped at max_steps; {_SCALE}, a smaller C, or a larger max_steps",
    Status.MAX_EPOCHS: "some rows are still wrong at max_epochs; try more epochs, another kernel, or SVC",
    Status.IMPRECISE: (
        f"float64 cannot resolve the solution at these kernel values; {_SCALE}, a smaller C or gamma, "
        "or a larger tol, alpha or ridge"
    ),
    Status.NOT_SEPARABLE: (
        f"the classes are not separable (by a margin above {LEAST_MARGIN:g} of the data's radius); "
        "try a finite C or another kernel; with NuSVC, a larger nu or a smaller tol"
    ),
    Status.OVERFLOW: f"the kernel values overflow or are NaN; {_SCALE}, or a smaller degree or gamma",
    Status.INVALID_INPUT: (
        "invalid input, such as NaN in X, C <= 0, or a column too far from zero for float32; "
        "fit the same JAX arrays outside jit to see the cause"
    ),
}


@pytree
class Info:
    """The outcome of a fit. With many classes: the worst status and gap, and the total objective and steps.

    Attributes:
        code: the `Status`, as an integer.
        gap: the largest violation of the optimality conditions, which LIBSVM compares with `tol`.
        objective: the dual objective, as a maximum.
        steps: pair steps of SMO, or iterations of projected gradient.
    """

    code: Array
    gap: Array
    objective: Array
    steps: Array

    @property
    def converged(self) -> Any:
        """Whether the gap, recomputed in float64, is at most twice `tol`."""
        return self.status == int(Status.CONVERGED)

    @property
    def status(self) -> Any:
        """A `Status`; an array of codes under a transformation, and for a stack of models."""
        return Status(int(self.code)) if self._is_single else self.code

    @property
    def _is_single(self) -> bool:
        return not is_traced(self.code) and np.ndim(self.code) == 0

    def report(self) -> None:
        """Outside a transformation, raise if there is no model and warn if it stopped short."""
        if not self._is_single or self.converged:
            return
        if self.status >= Status.OVERFLOW:
            raise ValueError(f"cannot fit X: {self.status}")
        gap = constant(self.gap)
        is_direct = self.status == Status.IMPRECISE and self.steps == 0
        fault = "is imprecise" if is_direct else f"did not converge (gap {gap:.3g} after {self.steps} steps)"
        message = f"The fit {fault}: {self.status}."
        if not _is_quiet.get():
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def __repr__(self) -> str:
        if not self._is_single or is_traced(self):
            return f"Info(status={self.code}, gap={self.gap}, objective={self.objective}, steps={self.steps})"
        return f"Info({self.status}; gap={self.gap:.3g}, objective={self.objective:.8g}, steps={self.steps})"
