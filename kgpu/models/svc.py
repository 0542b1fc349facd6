"""The support vector classifier."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgpu.core.arrays import Array, namespace
from kgpu.core.checks import Checks, check_choice
from kgpu.core.labels import Labels
from kgpu.core.pytree import pytree, static
from kgpu.kernels.base import Kernel
from kgpu.kernels.radial import RBF
from kgpu.models.class_problems import ClassProblems, Scheme
from kgpu.models.inputs import Weighed, check_classes
from kgpu.models.svc_model import SVCModel, class_scores
from kgpu.models.svm import DualLearner, checked_solver
from kgpu.models.task import Outcome, Task
from kgpu.solvers.auto import Auto
from kgpu.solvers.method import Solver


@pytree
class SVC(DualLearner):
    """Support vector classification: minimise |w|^2 / 2 + C sum_i weight_i max(0, 1 - y_i f(x_i)).

    Attributes:
        kernel: any kernel.
        C: the cost of a margin violation; `inf` is the hard margin.
        class_weight: a factor on C for each class: a dict by label (1 for those left out), an array in the
            order of the sorted classes, or "balanced" to give every class the same total weight.
        multiclass: "ovo" (one against one, as LIBSVM) or "ovr" (one against the rest).
        fit_intercept: whether f has a constant term.
        solver: `SMO()`, `ADMM()` or `ProjectedGradient()`. `Auto()` suits the device.
    """

    kernel: Kernel = RBF()
    C: Any = 1.0
    class_weight: Any = None
    multiclass: str = static(default="ovo")
    fit_intercept: bool = static(default=True)
    solver: Solver = Auto()

    target = "classes"
    cheap_fields = ("C", "class_weight")

    def task(self, data: Weighed, checks: Checks) -> Task:
        check_choice("multiclass", self.multiclass, ("ovo", "ovr"))
        check_choice("fit_intercept", self.fit_intercept, (True, False))
        C, totals = checks.number("C", self.C, sign="positive", infinite=True), data.class_totals
        class_weight = _class_weights(self.class_weight, data.labels, totals, checks)
        solver, present = checked_solver(self.solver, checks), check_classes(totals * class_weight, checks)
        scheme = Scheme.of(len(data.labels), self.multiclass)
        variables = ClassProblems.most_variables(scheme, data.target)
        return _Task(
            data, solver, checks.passed, scheme, C, class_weight, present, self.fit_intercept, variables
        )


def _class_weights(class_weight: Any, labels: Labels, totals: Array, checks: Checks) -> Array:
    if class_weight is None:
        return np.ones(len(labels))
    if isinstance(class_weight, str):
        check_choice("class_weight", class_weight, ("balanced",))
        return totals.sum() / ((totals > 0).sum() * namespace(totals).where(totals > 0, totals, 1))
    if isinstance(class_weight, Mapping) or hasattr(class_weight, "keys"):
        by_label = dict(class_weight)
        # Spare keys are harmless if every class has one: a fold may lack a rare class.
        if (unknown := [key for key in by_label if key not in labels.values]) and not set(
            labels.values
        ) <= set(by_label):
            raise ValueError(f"class_weight names {unknown}, but the classes are {list(labels.values)}")
        class_weight = [by_label.get(label, 1.0) for label in labels.values]
    shape = (len(class_weight),) if isinstance(class_weight, list | tuple) else np.shape(class_weight)
    if shape != (len(labels),):
        raise ValueError(f"class_weight must have one entry per class ({len(labels)}), but has shape {shape}")
    weights = [checks.number("class_weight", weight, sign="non-negative") for weight in class_weight]
    return namespace(weights).stack(weights)


@pytree
class _Task(Task):
    C: Array
    class_weight: Array
    present: Array
    fit_intercept: bool = static()
    variables: int = static()

    @property
    def is_shift_invariant(self) -> bool:
        return self.fit_intercept

    @property
    def weights(self) -> Any:
        return self.data.weight, self.class_weight

    @property
    def cost(self) -> Array:
        xp, weight = namespace(self), self.data.weight * self.class_weight[self.data.target]
        is_hard = xp.isinf(self.C)  # Apart, so that no derivative meets 0 x inf.
        return xp.where(is_hard & (weight > 0), np.inf, xp.where(is_hard, 0, self.C) * weight)

    def problems(self, initial: Array, included: Array) -> ClassProblems:
        sums = int(self.fit_intercept)
        return ClassProblems.of(
            self.scheme, self.data.target, self.cost, included, initial, sums, self.variables
        )

    def decisions(self, values: Array) -> Array:
        return class_scores(values, self.scheme, self.present)

    def model(self, outcome: Outcome) -> SVCModel:
        return SVCModel(
            **outcome.fields,
            present=self.present,
            labels=self.data.labels,
            squared_norms=outcome.squared_norms,
        )
