"""A fit that also tells each problem's steps, which a model keeps only as a total."""

import functools
from typing import Any

import numpy as np

from kgpu.core.checks import Checks
from kgpu.core.pytree import pytree
from kgpu.models.inputs import Data
from kgpu.models.svm import DualLearner
from kgpu.models.task import Outcome, fit_task
from kgpu.sklearn.base import Training


def fit_with_steps(learner: DualLearner, training: Training, progress: bool) -> tuple[Any, np.ndarray]:
    checks = Checks()
    data = Data.of(training.matrix, training.target, learner, None, checks)
    task = learner.task(data.weigh(learner.kernel, training.weight, checks), checks)
    model, steps = fit_task(_counting(type(task))(**vars(task)), None, progress)
    model.info.report()
    return model, steps.astype(np.int32)


@functools.cache
def _counting(kind: Any) -> Any:
    @pytree
    class Counting(kind):
        def model(self, outcome: Outcome) -> tuple[Any, np.ndarray]:
            return super().model(outcome), outcome.reports.steps

    return Counting
