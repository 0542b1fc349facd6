"""What `cross_validate`, `sweep` and `tune` ask of a learner."""

import abc
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np

from kgpu.core.pytree import fingerprint, own_fields

_ESTIMATOR_METHODS = ("__sklearn_tags__", "decision_function", "predict", "score", "set_params", "transform")


class Request(NamedTuple):
    """One fit of many. A fold is a weight of zero on the rows that it holds out."""

    learner: Any
    weight: np.ndarray


class Fitted(NamedTuple):
    model: Any
    decisions: np.ndarray | None = None  # of every row of X, where the fit has found them on its way
    steps: np.ndarray | None = None  # for each problem of an SVM


class Learner(abc.ABC):
    """Hyperparameters. `fit` returns a model, and changes nothing."""

    kernel: Any
    # The fields that `fit_each` can vary at little cost. The first is the one to tune with the kernel.
    cheap_fields: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        own_fields(self)

    @property
    @abc.abstractmethod
    def target(self) -> str | None:
        """What y holds: "classes", "values", or None if there is none."""

    @abc.abstractmethod
    def fit(
        self, X: Any, y: Any, *, sample_weight: Any = None, init: Any = None, progress: bool | None = None
    ) -> Any:
        """A model of the rows of X."""

    @classmethod
    @abc.abstractmethod
    def fit_each(cls, requests: Sequence[Request], X: Any, y: Any, *, many: bool = False) -> Iterator[Fitted]:
        """The model for each request, made as it is asked for. None warns or raises if its fit fails.

        The learners differ only in their kernels' numbers, and in `cheap_fields`, which rise within each run
        of one weight and kernel. `many` says that other calls have had several requests, so that their
        programs are already compiled.
        """

    @property
    def core(self) -> "Learner":
        """The learner inside any wrappers."""
        return self

    def _refuse_as_estimator(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"kgpu.{type(self).__name__} is a learner, not a scikit-learn estimator: its fit returns a "
            "model, which makes the predictions. In Pipeline, GridSearchCV and the rest of scikit-learn, "
            "use an estimator from kgpu.sklearn. For a learner, kgpu has Scaled, cross_validate and sweep"
        )

    def __sklearn_clone__(self) -> Self:
        # `clone` passes over the parameters of a user's own estimator with safe=False. A learner may be one.
        if sys._getframe(1).f_locals.get("safe"):
            self._refuse_as_estimator()
        return self

    if not TYPE_CHECKING:  # A type checker would take it to allow any attribute.

        def __getattr__(self, name: str) -> Any:
            """Answer what scikit-learn looks for in an estimator, whose own errors would give no remedy."""
            if name in _ESTIMATOR_METHODS:
                return self._refuse_as_estimator
            if name == "_skl_callbacks":  # All that a Pipeline reads before it writes to its last step.
                self._refuse_as_estimator()
            return object.__getattribute__(self, name)


class Wrapping(Learner):
    """A learner around another. That is checked only at fit, so it may be anything until then."""

    learner: Any

    @property
    def kernel(self) -> Any:
        return getattr(self.learner, "kernel", None)

    @property
    def core(self) -> Learner:
        return getattr(self.learner, "core", self.learner)


def by_weight(requests: Sequence[Request]) -> list[list[Request]]:
    """The runs of requests that have one weight."""
    return [list(run) for _, run in itertools.groupby(requests, lambda request: id(request.weight))]


def by_matrix(requests: Sequence[Request]) -> list[list[Request]]:
    """The runs of requests that have one weight and one kernel."""
    return [
        list(run)
        for alike in by_weight(requests)
        for _, run in itertools.groupby(alike, lambda request: fingerprint(request.learner.kernel))
    ]
