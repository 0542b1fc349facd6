"""What the learners that run on the solvers' driver share."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

from kgpu.core.checks import Checks
from kgpu.core.pytree import replace
from kgpu.models.inputs import Data, Weighed
from kgpu.models.learner import Fitted, Learner, Request, by_matrix
from kgpu.models.model import DualModel
from kgpu.models.runs import fit_runs
from kgpu.models.task import Task, fit_task
from kgpu.solvers.method import Solver


class DualLearner(Learner):
    """A learner that checks its own numbers and makes a `Task` of them."""

    @abc.abstractmethod
    def task(self, data: Weighed, checks: Checks) -> Task: ...

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        init: Any = None,
        progress: bool | None = None,
        classes: Any = None,
    ) -> Any:
        """Fit a model to the rows of X and their labels or targets y.

        Args:
            sample_weight: a factor on each row's cost. A weight of 2 is the same as the row given twice.
            init: an earlier model of the same rows to start from. It changes the time; with an indefinite
                kernel, also which optimum is found.
            progress: whether to show a bar. None shows one for long work in a terminal or notebook.
            classes: a classifier's possible labels; needed only when y is traced.
        """
        checks = Checks()
        data = Data.of(X, y, self, classes, checks).weigh(self.kernel, sample_weight, checks)
        task, warm = self.task(data, checks), None
        if init is not None:
            if not isinstance(init, DualModel):
                raise TypeError(
                    f"init must be a model fitted by {type(self).__name__}, but is a {type(init).__name__}"
                )
            init.require_single()
            if init.scheme != task.scheme or init.expansion.coef.shape[1] != task.scheme.columns:
                raise ValueError(
                    "init must be a model with the same number of classes and the same multiclass"
                )
            warm = init.support, init.expansion.coef
        model = fit_task(replace(task, valid=checks.passed & task.valid), warm, progress)
        model.info.report()
        return model

    @classmethod
    def fit_each(cls, requests: Sequence[Request], X: Any, y: Any, *, many: bool = False) -> Iterator[Fitted]:
        data, runs = Data.of(X, y, requests[0].learner, None, Checks()), []
        for run in by_matrix(requests):
            weighed = data.weigh(run[0].learner.kernel, run[0].weight, Checks())
            runs.append([learner.task(weighed, Checks(is_lenient=True)) for learner, _ in run])
        return fit_runs(runs, many)


def checked_solver(solver: Any, checks: Checks) -> Solver:
    if not isinstance(solver, Solver):
        raise TypeError(
            f"solver must be kgpu.SMO(), ADMM(), ProjectedGradient() or Auto(), but is {solver!r}"
        )
    return solver.resolve(checks)
