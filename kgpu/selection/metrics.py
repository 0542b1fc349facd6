"""Scores of held-out rows, with scikit-learn's names and values. Higher is better."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kgpu.core.labels import Labels, index_of_decisions
from kgpu.models.regressor import r2


class HeldOut(NamedTuple):
    """A fold's held-out rows. `truth` is class indices or target values; `y` is as the user gave it."""

    y: np.ndarray
    truth: np.ndarray
    weight: np.ndarray
    labels: Labels | None


type Metric = Callable[[HeldOut, np.ndarray], float]


def _tallies(rows: HeldOut, decisions: np.ndarray) -> list[np.ndarray]:
    """By class: the weight that is in it, predicted to be, and both."""
    predicted, classes = index_of_decisions(decisions), len(rows.labels or ())
    parts = (
        (rows.truth, rows.weight),
        (predicted, rows.weight),
        (predicted, rows.weight * (predicted == rows.truth)),
    )
    return [np.bincount(index, weight, classes) for index, weight in parts]


def _accuracy(rows: HeldOut, decisions: np.ndarray) -> float:
    actual, _, right = _tallies(rows, decisions)
    return right.sum() / actual.sum()


def _balanced_accuracy(rows: HeldOut, decisions: np.ndarray) -> float:
    actual, _, right = _tallies(rows, decisions)
    return np.mean(right[actual > 0] / actual[actual > 0])


def _positive(rows: HeldOut) -> int:
    """The class labelled 1, as in scikit-learn, or else the second."""
    return int(rows.labels is None or rows.labels.values[0] != 1)


def _f1(rows: HeldOut, decisions: np.ndarray) -> float:
    actual, predicted, right = (tally[_positive(rows)] for tally in _tallies(rows, decisions))
    return 2 * right / (actual + predicted) if right else 0.0


def _f1_macro(rows: HeldOut, decisions: np.ndarray) -> float:
    actual, predicted, right = _tallies(rows, decisions)
    seen = actual + predicted > 0
    return np.mean(2 * right[seen] / (actual + predicted)[seen])


def _ranking(rows: HeldOut, decisions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight of positive and of negative rows at each distinct decision value, most positive first."""
    positive = _positive(rows)
    rank = np.unique(-decisions if positive else decisions, return_inverse=True)[1]
    hits, misses = (
        np.bincount(rank, rows.weight * ((rows.truth == positive) == side)) for side in (True, False)
    )
    return hits, misses


def _roc_auc(rows: HeldOut, decisions: np.ndarray) -> float:
    hits, misses = _ranking(rows, decisions)
    return misses @ (hits.cumsum() - hits / 2) / (hits.sum() * misses.sum())


def _average_precision(rows: HeldOut, decisions: np.ndarray) -> float:
    hits, misses = _ranking(rows, decisions)
    found = hits > 0
    return hits[found] @ (hits.cumsum()[found] / (hits + misses).cumsum()[found]) / hits.sum()


def _mean_error(power: int) -> Metric:
    return lambda rows, values: (
        -np.average(
            np.abs(values - rows.truth.reshape(values.shape)) ** power, axis=0, weights=rows.weight
        ).mean()
    )


def _r2(rows: HeldOut, values: np.ndarray) -> float:
    return float(r2(rows.truth, values, rows.weight))


_FOR_TARGET: dict[str | None, dict[str, Metric]] = {
    "classes": {
        "accuracy": _accuracy,
        "balanced_accuracy": _balanced_accuracy,
        "f1": _f1,
        "f1_macro": _f1_macro,
        "roc_auc": _roc_auc,
        "average_precision": _average_precision,
    },
    "values": {
        "r2": _r2,
        "neg_mean_squared_error": _mean_error(2),
        "neg_mean_absolute_error": _mean_error(1),
    },
    None: {},
}


def choose_metrics(metric: Any, target: str | None, held_out: list[HeldOut]) -> dict[str, Metric]:
    """The metrics that the user's `metric` names, by name, after checking that they suit the data."""
    known = _FOR_TARGET[target]
    chosen: dict[Any, Metric] = {}
    given = [metric] if metric is None or isinstance(metric, str) or callable(metric) else metric
    if not isinstance(given, list | tuple) or not given:
        raise ValueError(
            f"metric must be a name, a function of (y, decisions), or a list of those, but is {metric!r}"
        )
    for each in given:
        if callable(each):
            name, function = getattr(each, "__name__", "metric").strip("<>"), _wrapped(each)
        elif (name := next(iter(known), None) if each is None else each) in known:
            function = known[name]
            _check_folds(name, held_out)
        else:
            names = "".join(f"{name!r}, " for name in known)
            raise ValueError(
                f"for this learner, metric must be {names}a function of (y, decisions), but is {each!r}"
            )
        chosen[name if name not in chosen else f"{name}_{len(chosen)}"] = function
    return chosen


def _check_folds(name: str, held_out: list[HeldOut]) -> None:
    is_ranked = name in ("roc_auc", "average_precision")
    if (is_ranked or name == "f1") and (classes := len(held_out[0].labels or ())) != 2:
        raise ValueError(
            f"metric {name!r} needs two classes, but y has {classes}: try 'f1_macro' or 'balanced_accuracy'"
        )
    for number, rows in enumerate(held_out):
        if is_ranked and len(np.unique(rows.truth[rows.weight > 0])) < 2:
            raise ValueError(
                f"metric {name!r} needs both classes in every fold, "
                f"but fold {number} holds out only one: use fewer folds"
            )
        if name == "r2" and np.count_nonzero(rows.weight) < 2:  # Every model would score 0.
            raise ValueError(
                f"metric 'r2' needs two rows in every fold, but fold {number} holds out only one: "
                "use fewer folds, or metric='neg_mean_squared_error'"
            )


def _wrapped(function: Callable[..., Any]) -> Metric:
    signature = inspect.signature(function)
    takes_weight = "sample_weight" in signature.parameters
    try:
        signature.bind(None, None, **({"sample_weight": None} if takes_weight else {}))
        fits = "estimator" not in signature.parameters
    except TypeError:  # A scorer may call its three arguments anything.
        fits = False
    if not fits:
        raise ValueError(
            "metric must be a name or a function of (y, decisions), not a scorer of (estimator, X, y), "
            f"but takes ({', '.join(signature.parameters)})"
        )

    def metric(rows: HeldOut, decisions: np.ndarray) -> float:
        try:
            value = function(rows.y, decisions, **({"sample_weight": rows.weight} if takes_weight else {}))
        except ValueError as error:
            error.add_note("A metric function is given decision values, not predicted labels.")
            raise
        if np.shape(value):
            raise ValueError(f"metric must return one number, but returned shape {np.shape(value)}")
        return float(value)

    return metric
