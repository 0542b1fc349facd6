"""The support vector classifier."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kgpu.core.arrays import Array, constant, count_values, namespace
from kgpu.core.checks import Checks, check_choice, column_names
from kgpu.core.labels import Labels, encode
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, static
from kgpu.kernels.base import Kernel, Sample
from kgpu.kernels.custom import resolve_for_fit
from kgpu.kernels.dot import Linear
from kgpu.kernels.radial import RBF
from kgpu.models.class_problems import ClassProblems, Scheme
from kgpu.models.learner import Fitted, Learner, Request, by_weight
from kgpu.models.svc_model import SVCModel, class_scores
from kgpu.models.task import Outcome, Task, fit_runs, fit_task
from kgpu.solvers.driver import Report
from kgpu.solvers.method import Solver
from kgpu.solvers.smo import SMO


@pytree
class SVC(Learner):
    """Support vector classification: minimise |w|^2 / 2 + C sum_i weight_i max(0, 1 - y_i f(x_i)).

    Attributes:
        kernel: any kernel.
        C: the cost of a margin violation; `inf` is the hard margin.
        class_weight: a factor on C for each class: a dict by label (1 for those left out), an array in the
            order of the sorted classes, or "balanced" to give every class the same total weight.
        multiclass: "ovo" (one against one, as LIBSVM) or "ovr" (one against the rest).
        fit_intercept: whether f has a constant term.
        solver: `SMO()` or `ProjectedGradient()`.
    """

    kernel: Kernel = RBF()
    C: Any = 1.0
    class_weight: Any = None
    multiclass: str = static(default="ovo")
    fit_intercept: bool = static(default=True)
    solver: Solver = SMO()

    target = "classes"
    cheap_fields = ("C", "class_weight")

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        init: SVCModel | None = None,
        progress: bool | None = None,
        classes: Any = None,
    ) -> SVCModel:
        """Fit a model to the rows of X and their labels y.

        Args:
            sample_weight: a factor on C for each row. A weight of 2 is the same as the row given twice.
            init: an earlier model of the same rows to start from. It changes the time, not the answer.
            progress: whether to show a bar. None shows one for long work in a terminal or notebook.
            classes: the possible labels; needed only when y is traced.
        """
        checks = Checks()
        task = self._task(_Data.of(X, y, classes, checks), sample_weight, checks)
        model = fit_task(task, _warm_start(init, task.scheme, len(task.target)), progress)
        model.info.report()
        return model

    @classmethod
    def fit_each(cls, requests: Sequence[Request], X: Any, y: Any, *, many: bool = False) -> Iterator[Fitted]:
        data, runs = _Data.of(X, y, None, Checks()), []
        for (first, weight), *others in by_weight(requests):
            task = first._task(data, weight, Checks())
            runs.append([task, *(other._task(data, weight, Checks(), task.kernel) for other, _ in others)])
        return fit_runs(runs, many)

    def _task(
        self, data: "_Data", sample_weight: Any, checks: Checks, kernel: Kernel | None = None
    ) -> "_Task":
        """Check this learner against the data. `kernel` is its own, if that has been resolved already."""
        check_choice("multiclass", self.multiclass, ("ovo", "ovr"))
        check_choice("fit_intercept", self.fit_intercept, (True, False))
        if not isinstance(self.solver, Solver):
            raise TypeError(f"solver must be kgpu.SMO() or kgpu.ProjectedGradient(), but is {self.solver!r}")
        weight = checks.weights(sample_weight, len(data.label))
        totals = count_values(data.label, len(data.labels), weight)
        C = checks.number("C", self.C, sign="positive", infinite=True)
        class_weight = _class_weights(self.class_weight, data.labels, totals, checks)
        solver = self.solver.resolve(checks)
        kernel = kernel or resolve_for_fit(self.kernel, Sample(data.X.value, weight, checks))
        present = totals * class_weight > 0
        checks.require(
            present.sum() >= 2,
            "y has fewer than two classes whose rows have positive sample_weight and class_weight",
        )
        scheme = Scheme(len(data.labels), pairwise=self.multiclass == "ovo" and len(data.labels) > 2)
        return _Task(
            kernel=kernel,
            solver=solver,
            X=data.X,
            weight=weight,
            valid=checks.passed,
            target=data.label,
            C=C,
            class_weight=class_weight,
            present=present,
            labels=data.labels,
            columns=data.columns,
            scheme=scheme,
            sums=int(self.fit_intercept),
            variables=ClassProblems.most_variables(scheme, data.label),
        )


class _Data(NamedTuple):
    X: Double
    columns: tuple[Any, ...] | None
    labels: Labels
    label: Array

    @classmethod
    def of(cls, X: Any, y: Any, classes: Any, checks: Checks) -> "_Data":
        matrix = checks.matrix("X", X)
        return cls(matrix, column_names(X), *encode(y, classes, matrix.shape[0], checks))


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


def _warm_start(init: Any, scheme: Scheme, rows: int) -> tuple[Array, Double] | None:
    if init is None:
        return None
    if not isinstance(init, SVCModel):
        raise TypeError(f"init must be a model fitted by SVC, but is a {type(init).__name__}")
    if init.scheme != scheme:
        raise ValueError("init must be a model with the same number of classes and the same multiclass")
    init.require_single()
    return init.support, init.expansion.coef


@pytree
class _Task(Task):
    kernel: Kernel
    solver: Solver
    X: Any
    weight: Array
    valid: Array
    target: Array
    C: Array
    class_weight: Array
    present: Array
    labels: Labels = static()
    columns: tuple[Any, ...] | None = static()
    scheme: Scheme = static()
    sums: int = static()
    variables: int = static()

    @property
    def table_columns(self) -> int:
        return self.scheme.columns

    @property
    def origin(self) -> Array:
        """A linear model with an intercept does not depend on the origin, but its rounding does."""
        is_centred = isinstance(self.kernel, Linear) and self.sums
        return constant(self.weight @ self.X / self.weight.sum()) if is_centred else None

    @property
    def cost(self) -> Array:
        xp, weight = namespace(self.X), self.weight * self.class_weight[self.target]
        is_hard = xp.isinf(self.C)  # Apart, so that no derivative meets 0 x inf.
        return xp.where(is_hard & (weight > 0), np.inf, xp.where(is_hard, 0, self.C) * weight)

    def problems(self, initial: Array, included: Array) -> ClassProblems:
        return ClassProblems.of(
            self.scheme, self.target, self.cost, included, initial, self.sums, self.variables
        )

    def decisions(self, model: SVCModel, products: Array, reports: Report) -> Array:
        return (
            None
            if self.scheme.pairwise
            else class_scores(self.scheme, products + reports.level, self.present)
        )

    def model(self, outcome: Outcome) -> SVCModel:
        group, intercept, normals = (
            self.target[outcome.support] * self.scheme.pairwise,
            outcome.reports.level,
            None,
        )
        if isinstance(self.kernel, Linear):
            origin = 0.0 if self.origin is None else self.origin
            normals = self.scheme.combine((self.X[outcome.support] - origin).T, outcome.coef, group).T
            intercept = intercept - (normals * origin).sum(axis=1)
        return SVCModel(
            expansion=outcome.expansion(group, self.scheme.groups),
            offsets=Double(intercept * outcome.failure),
            normals=None if normals is None else Double(normals),
            support=outcome.support,
            squared_norms=outcome.reports.squared_norm * outcome.failure,
            present=self.present,
            info=outcome.info,
            labels=self.labels,
            scheme=self.scheme,
            features=self.X.shape[1],
            columns=self.columns,
        )
