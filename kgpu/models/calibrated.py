"""Probabilities for any classifier."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from kgpu.core.arrays import Array, constant, count_values, is_traced, namespace
from kgpu.core.checks import Checks
from kgpu.core.devices import choices
from kgpu.core.folds import deal_rows, make_folds
from kgpu.core.labels import Labels, index_of_decisions
from kgpu.core.placement import fetch
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.results import Result, as_result, on_host
from kgpu.core.seal import in_float64
from kgpu.core.sparse import carried
from kgpu.core.threads import OVERLAP, count_threads, spread
from kgpu.models.class_problems import Scheme
from kgpu.models.classifier import Classifier
from kgpu.models.expansion import map_rows
from kgpu.models.inputs import Data
from kgpu.models.learner import Fitted, Learner, Request, Wrapping
from kgpu.models.model import PLAIN
from kgpu.models.platt import fit_sigmoids, log_probabilities
from kgpu.solvers.status import Info, Status, quietly


class _Folds(NamedTuple):
    """Each field has a row for each fold."""

    trains: Array  # how often it trains on each row
    tests: Array  # the rows that it holds out, repeated to the length of the longest
    is_real: Array  # which of those are not repeats


@pytree
class Calibrated(Wrapping):
    """A classifier with probabilities: Platt's sigmoids, fitted to out-of-fold decision values.

    The model itself is fitted on all rows. One-vs-one probabilities are coupled; others are normalised.

    Attributes:
        cv: a number of shuffled, stratified folds; or, with known labels, whatever `cross_validate` takes.
    """

    learner: Any
    cv: Any = static(default=5)

    target = "classes"

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        init: Any = None,
        progress: bool | None = None,
        classes: Any = None,
    ) -> "CalibratedModel":
        """Fit the learner on each fold and on all rows. The keywords are the learner's."""
        data, weight, folds = self._admit(X, y, classes, sample_weight)
        init = init.model if isinstance(init, CalibratedModel) else init
        model = self.learner.fit(
            X, y, sample_weight=sample_weight, init=init, progress=progress, classes=classes
        )
        return _calibrate(model, data, weight, folds, *self._fit_folds(data, y, weight, folds, progress))

    def calibrate(self, model: Any, X: Any, y: Any, sample_weight: Any = None) -> "CalibratedModel":
        """Probabilities for `model`, the learner's fit to these rows, as LIBSVM makes them: the weights
        reach the folds' fits, but the sigmoids count each row once. The folds do not warn; read `info`.
        """
        data, weight, folds = self._admit(X, y, model.classes, sample_weight)
        with quietly():
            held_out = self._fit_folds(data, y, weight, folds, False)
        return _calibrate(model, data, 1.0 * (weight > 0), folds, *held_out)

    def _fit_folds(
        self, data: Any, y: Any, weight: Array, folds: _Folds, progress: bool | None
    ) -> Iterable[Any]:
        """The folds' held-out decisions, and their status codes."""

        def held_out(train: Array, test: Array) -> tuple[Array, Array]:
            fold = self.learner.fit(
                data.X, y, sample_weight=weight * train, progress=progress, classes=data.labels.array
            )
            return judged(fold, test)

        def judged(fold: Any, test: Array) -> tuple[Array, Array]:
            return _inputs(fold, in_float64(_rows, data.X, test)), fold.info.code

        if is_traced(self, data.X, y, weight):  # Under `jit`, this compiles the fit once for all the folds.
            return jax.vmap(held_out)(folds.trains, folds.tests)
        if choices().lanes > 1 and len(np.unique(data.target)) == len(data.labels):  # As one batch.
            requests = [Request(self.learner, weight * train) for train in folds.trains]
            models = [fitted.model for fitted in self.learner.fit_each(requests, data.X, y)]
            if all(model.info.status < Status.OVERFLOW for model in models):  # Or else `fit` names the cause.
                for model in models:
                    model.info.report()
                return zip(*map(judged, models, folds.tests), strict=True)
        threads = min(count_threads(), OVERLAP)
        found = spread(
            lambda at: held_out(folds.trains[at], folds.tests[at]), len(folds.trains), threads, share=False
        )
        return zip(*found, strict=True)

    @classmethod
    def fit_each(cls, requests: Sequence[Request], X: Any, y: Any, *, many: bool = False) -> Iterator[Fitted]:
        for learner, weight in requests:
            data, weight, folds = learner._admit(X, y, None, weight)
            inner = [Request(learner.learner, weight * train) for train in (1, *folds.trains)]
            model, *models = (fitted.model for fitted in learner.learner.fit_each(inner, X, y))
            codes = [each.info.code for each in (model, *models)]
            if max(codes) >= Status.OVERFLOW:
                nothing = Double(np.float64(np.nan))
                yield Fitted(
                    CalibratedModel(model, nothing, nothing, None, np.max(codes), data.labels, PLAIN)
                )
            else:
                decisions = [
                    _inputs(each, _rows(data.X.value, test))
                    for each, test in zip(models, folds.tests, strict=True)
                ]
                yield Fitted(_calibrate(model, data, weight, folds, decisions, codes))

    def _admit(self, X: Any, y: Any, classes: Any, sample_weight: Any) -> tuple[Any, Array, _Folds]:
        """The checked data, their weights, and the folds."""
        if not isinstance(self.learner, Learner) or self.learner.target != "classes":
            raise TypeError(f"learner must be a classifier such as kgpu.SVC(), but is {self.learner!r}")
        checks = Checks()  # What is traced and invalid reaches the learner as it is, and fails there.
        data = Data.of(X, y, self, classes, checks)
        weight, rows = checks.weights(sample_weight, len(data.target)), len(data.target)
        strata = namespace(data.target, constant(weight)).where(
            constant(weight) > 0, data.target, len(data.labels or ())
        )
        if is_traced(strata):
            tests = deal_rows(strata, self.cv, 0)
            trains = [1 - count_values(test, rows) for test in tests]
        else:
            folds = make_folds(self.cv, np.empty((rows, 0)) if is_traced(X) else X, y, strata, None, 0)
            trains, tests = [fold.weight(np.ones(rows)) for fold in folds], [fold.test for fold in folds]
            if any(len(np.unique(data.target[fold.train])) < 2 for fold in folds):
                raise ValueError(
                    "a fold of cv trains on only one class: Calibrated needs at least two rows of each"
                )
        xp, place = namespace(tests), np.arange(max(map(len, tests)))
        padded = xp.stack([test[place % len(test)] for test in tests])
        is_real = np.array([place < len(test) for test in tests])
        return data, weight, _Folds(xp.stack(trains), padded, is_real)


def _rows(X: Array, index: Array) -> Double:
    return carried(fetch(X, index))


def _inputs(model: Any, X: Any) -> Array:
    """The values that get a sigmoid each."""
    return model.pairwise_decisions(X) if model.scheme.pairwise else model.decision_function(X)


def _calibrate(
    model: Any, data: Any, weight: Array, folds: _Folds, decisions: Any, codes: Any
) -> "CalibratedModel":
    scheme, xp = Scheme(len(data.labels), model.scheme.pairwise), namespace(decisions, codes)
    slopes, levels, present = in_float64(
        _sigmoids, scheme, xp.asarray(decisions), data.target, weight, folds.tests, folds.is_real
    )
    return CalibratedModel(model, slopes, levels, present, xp.asarray(codes).max(), data.labels, scheme)


def _sigmoids(
    scheme: Scheme, decisions: Array, label: Array, weight: Array, tests: Array, is_real: Array
) -> tuple[Double, Double, Array]:
    rows, xp = tests.ravel(), namespace(weight)
    # Platt's targets count rows. Weights below one are worth their effective number: (sum w)^2 / sum w^2.
    typical = (weight * (weight / weight.sum())).sum()
    weight = weight / xp.where(typical < 1, typical, 1)
    slopes, levels = fit_sigmoids(
        scheme, decisions.reshape(len(rows), -1), label[rows], weight[rows] * is_real.ravel()
    )
    return Double(slopes), Double(levels), count_values(label, scheme.classes, weight) > 0


@pytree
class CalibratedModel(Classifier):
    """What `Calibrated.fit` returns. `predict` is the most probable class, which may not be `model`'s choice.

    Attributes:
        model: the learner's own model.
    """

    model: Any
    slopes: Double
    levels: Double
    present: Array
    fold_code: Array  # the worst `Status` of the folds
    labels: Labels = static()
    sigmoids: Scheme = static()

    scheme = PLAIN

    @property
    def kernel(self) -> Any:
        return self.model.kernel

    @property
    def support(self) -> Array:
        return self.model.support

    @property
    def info(self) -> Info:
        """The model's, with the worst status of it and the folds."""
        info = self.model.info
        codes = (
            (info.code, self.fold_code)
            if is_traced(self.fold_code, info.code)
            else jax.device_get((info.code, self.fold_code))
        )
        return replace(info, code=namespace(codes).maximum(*codes))

    def predict_proba(self, X: Any) -> Result:
        """Shape (rows, classes), in the order of `classes`."""
        return self._evaluate(X, _probabilities)

    def decision_function(self, X: Any) -> Result:
        """The log odds of `classes[1]`, or each class's log probability."""
        return self._evaluate(X, _decisions)

    def predict_index(self, X: Any) -> Array:
        return index_of_decisions(on_host(self.predict_proba, X))

    def compact(self) -> Self:
        return replace(self, model=self.model.compact())

    def require_single(self) -> None:
        self.model.require_single()

    def _evaluate(self, X: Any, summarise: Any) -> Result:
        inputs = on_host(_inputs, self.model, X)
        inputs = (inputs if is_traced(inputs) else np.asarray(inputs)).reshape(
            len(inputs), self.sigmoids.problems
        )
        terms = summarise, self.slopes, self.levels, self.sigmoids, self.present
        width = len(self.labels) ** 2  # Coupling solves a system for each row.
        return as_result(in_float64(map_rows, inputs, width, _from_inputs, *terms, rowwise=True), X)

    def __repr__(self) -> str:
        return f"CalibratedModel({self.model!r})"


def _from_inputs(
    inputs: Array, summarise: Any, slopes: Array, levels: Array, scheme: Scheme, present: Array
) -> Array:
    return summarise(log_probabilities(inputs * slopes + levels, scheme, present))


def _probabilities(logarithms: Array) -> Array:
    return namespace(logarithms).exp(logarithms)


def _decisions(logarithms: Array) -> Array:
    return logarithms[:, 1] - logarithms[:, 0] if logarithms.shape[1] == 2 else logarithms
