"""The support vector classifier."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from kgpu.core.arrays import Array, count_values, is_traced, namespace, scatter_rows
from kgpu.core.checks import Checks, check_choice, column_names
from kgpu.core.labels import Labels, encode
from kgpu.core.precision import Double, default_float, in_float64
from kgpu.core.pytree import pytree, replace, static
from kgpu.gram.precision import Precision
from kgpu.kernels.base import Kernel, Sample
from kgpu.kernels.custom import Precomputed, resolve_for_fit
from kgpu.kernels.dot import Linear
from kgpu.kernels.radial import RBF
from kgpu.models.class_problems import ClassProblems, Scheme
from kgpu.models.expansion import Expansion
from kgpu.models.svc_model import SVCModel
from kgpu.solvers.driver import solve
from kgpu.solvers.method import Solver
from kgpu.solvers.smo import SMO
from kgpu.solvers.status import Info, Status


@pytree
class SVC:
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
        check_choice("multiclass", self.multiclass, ("ovo", "ovr"))
        check_choice("fit_intercept", self.fit_intercept, (True, False))
        if not isinstance(self.solver, Solver):
            raise TypeError(f"solver must be kgpu.SMO() or kgpu.ProjectedGradient(), but is {self.solver!r}")
        checks = Checks()
        matrix = checks.matrix("X", X)
        rows = matrix.shape[0]
        labels, label = encode(y, classes, rows, checks)
        weight = checks.weights(sample_weight, rows)
        totals = count_values(label, len(labels), weight)
        learner = replace(
            self,
            C=checks.number("C", self.C, sign="positive", infinite=True),
            class_weight=_class_weights(self.class_weight, labels, totals, checks),
            solver=self.solver.resolve(checks),
            kernel=resolve_for_fit(self.kernel, Sample(matrix.value, weight, checks)),
        )
        present = totals * learner.class_weight > 0
        checks.require(
            present.sum() >= 2,
            "y has fewer than two classes whose rows have positive sample_weight and class_weight",
        )
        scheme = Scheme(len(labels), pairwise=self.multiclass == "ovo" and len(labels) > 2)
        variables = ClassProblems.most_variables(scheme, label)
        fit = functools.partial(_fit, scheme, labels, variables, default_float(), progress)
        model = in_float64(
            fit, learner, matrix, label, weight, present, _warm_start(init, scheme, rows), checks.passed
        )
        model.info.report()
        return replace(model, columns=column_names(X))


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


def _fit(
    scheme: Scheme,
    labels: Labels,
    variables: int,
    dtype: np.dtype,
    progress: bool | None,
    learner: SVC,
    X: Array,
    label: Array,
    weight: Array,
    present: Array,
    warm: tuple[Array, Array] | None,
    valid: Array,
) -> SVCModel:
    """The fit behind the door, in float64. `dtype` is the caller's float type."""
    xp, kernel = namespace(X), learner.kernel
    weight = weight * learner.class_weight[label]
    cost = xp.where(weight > 0, learner.C, 0) * weight
    initial = None if warm is None else scatter_rows(len(X), warm[0], warm[1].astype(np.float64))
    problems = ClassProblems.of(scheme, label, cost, initial, int(learner.fit_intercept), variables)
    # A linear model with an intercept does not depend on the origin, but its rounding does.
    is_centred = isinstance(kernel, Linear) and learner.fit_intercept
    origin = weight @ X / weight.sum() if is_centred else 0.0
    training = X - origin if is_centred else X
    table, reports, ladder = solve(learner.solver, kernel, training, problems, valid, progress)

    support = xp.arange(len(X)) if is_traced(X) else np.flatnonzero(table[: len(X)].any(axis=1))
    coef, group = table[support], label[support] * scheme.pairwise
    intercept, normals = reports.level, None
    if isinstance(kernel, Linear):
        normals = scheme.combine(training[support].T, coef, group).T
        intercept = intercept - (normals * origin).sum(axis=1)

    status = reports.status.max()
    if is_traced(X):  # The model must survive in the caller's float type.
        largest, limits = xp.abs(coef).max(), np.finfo(dtype)
        is_lost = (largest > limits.max) | ((largest > 0) & (largest < limits.tiny / limits.eps**2))
        status = xp.where(valid, xp.where(is_lost, Status.OVERFLOW, status), Status.INVALID_INPUT)
    failure = xp.where(status >= Status.OVERFLOW, np.nan, 0.0)
    steps = xp.minimum(reports.steps.sum(), 2**31 - 1) if is_traced(X) else reports.steps.sum()
    info = Info(
        status.astype(np.int32),
        reports.gap.max() + failure,
        reports.objective.sum() + failure,
        steps.astype(np.int64),
    )

    careful = reports.careful.max().astype(np.int32)
    is_narrow = np.finfo(np.float32).eps * reports.rounding.max() <= learner.solver.tol / 2
    expansion = Expansion(
        kernel=kernel,
        points=Double(X[support, :0] if isinstance(kernel, Precomputed) else X[support], dtype),
        coef=Double(coef, dtype),
        group=group.astype(np.int32),
        precision=xp.where(is_narrow & (careful == Precision.WIDE), Precision.NARROW, careful).astype(
            np.int32
        ),
        careful=careful,
        groups=scheme.groups,
        ladder=ladder,
    )
    return SVCModel(
        expansion=expansion,
        offsets=Double(intercept + failure, dtype),
        normals=None if normals is None else Double(normals, dtype),
        support=support,
        squared_norms=reports.squared_norm + failure,
        present=present,
        info=info,
        labels=labels,
        scheme=scheme,
        features=X.shape[1],
    )
