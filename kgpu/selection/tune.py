"""Tuning hyperparameters by the gradient of a cross-validation loss."""

__lazy_modules__ = ["optax"]

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from kgpu.core.arrays import Array, Tree, constant
from kgpu.core.checks import Checks, check_integer
from kgpu.core.devices import choices
from kgpu.core.precision import cast, default_float
from kgpu.core.progress import Progress
from kgpu.core.results import on_host
from kgpu.core.threads import spread
from kgpu.models.learner import Request
from kgpu.models.svm import DualLearner
from kgpu.selection.losses import default_loss, users_loss
from kgpu.selection.space import Space
from kgpu.selection.study import Study, decisions_of
from kgpu.solvers.status import Status, quietly

# The default optimizer is Adam at these rates: on logarithms, and on the rest, such as a network's weights.
LOG_RATE, PLAIN_RATE = 0.2, 0.02
# Over the steps, both fall to this share.
LAST_RATE = 0.25
# The pull on a gamma that has moved by t from the others is pull * log(1 + (t / PULL_WIDTH)^2) / rows.
PULL_WIDTH = 0.5
# A step to where a fit fails is halved, at most this often.
RETREATS = 6


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tuning:
    """What `tune` returns.

    Attributes:
        learner: the learner at the step with the least loss.
        model: that learner, fitted on all rows.
        params: its tuned values, by name.
        history: "loss" (with the pull on the gammas), "score", and each parameter, with a row for each step.
            The score is optimistic, the more so with many parameters: the same folds chose them.
        best_step: the row of `history` that `learner` is from.
    """

    learner: Any
    model: Any
    params: dict[str, Any]
    history: dict[str, Any]
    best_step: int

    def __repr__(self) -> str:
        loss, score = (self.history[name][[0, self.best_step]] for name in ("loss", "score"))
        return (
            f"Tuning({', '.join(self.params)}; best at step {self.best_step} of {len(self.history['loss'])}: "
            f"loss {loss[0]:.4g} -> {loss[1]:.4g}, score {score[0]:.4g} -> {score[1]:.4g})"
        )


def tune(
    learner: Any,
    X: Any,
    y: Any,
    *,
    params: Any = None,
    loss: Callable[[Any, Array], Array] | None = None,
    optimizer: Any = None,
    steps: int = 30,
    pull: float = 1.0,
    metric: Any = None,
    cv: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Tuning:
    """Follow the gradient of a loss on held-out folds, and fit the best learner met on all rows.

    The cross-validation score in the result is optimistic. Judge the model on rows that this never saw.
    The keywords from `metric` on are those of `cross_validate`; the metric is only recorded.

    Args:
        params: the names to tune. None is C and all of the kernel's. A `gamma` of None starts from "scale".
        loss: a JAX function of (y, decisions) that gives a fold's loss, or each row's. None is a logistic
            loss for a classifier, and the squared error for a regressor.
        optimizer: an optax optimizer that needs only the loss and its gradient. It sees the logarithms of
            positive parameters. None is Adam.
        steps: how many points to visit, the start included.
        pull: how firmly per-feature gammas are held to their common value. It counts for less with more rows.
    """
    study = Study.of(learner, X, y, cv, groups, sample_weight, seed, metric)
    check_integer("steps", steps, 1)
    if loss is None and learner.target is None:
        raise ValueError("this learner has no target, so tune needs a loss")
    if not (optimizer is None or isinstance(optimizer, optax.GradientTransformation)):
        raise TypeError(f"optimizer must be one of optax, such as optax.adam(0.1), but is {optimizer!r}")
    threads = min(study.threads, len(study.folds))

    def fit_all_rows(learner: Any) -> Any:
        models = learner.fit_each([Request(learner, study.weight)], X, study.y)
        return spread(lambda _: next(models).model, 1, threads)[0]  # With the programs that the folds use.

    with Progress(progress, "tune") as bar:
        first = fit_all_rows(learner)
        space = Space.of(learner, first.kernel, params)
        objective = _Objective(
            study, space, loss, Checks().number("pull", pull, sign="non-negative"), threads, first
        )
        optimizer = _default_optimizer(space, steps) if optimizer is None else optimizer
        visits = _descend(objective, optax.with_extra_args_support(optimizer), steps, bar)
        best = min(range(len(visits)), key=lambda at: (not visits[at].converged, visits[at].loss))
        values = [space.values(visit.point) for visit in visits]
        tuned = space.learner_at(values[best])
        model = fit_all_rows(tuned)
    model.info.report()
    history = {
        "loss": np.array([visit.loss for visit in visits]),
        "score": np.array([visit.score for visit in visits]),
    }
    return Tuning(
        tuned, model, values[best], jax.tree.map(lambda *rows: np.stack(rows), *values) | history, best
    )


def _default_optimizer(space: Space, steps: int) -> Any:
    schedule = optax.cosine_decay_schedule(1.0, steps, alpha=LAST_RATE)

    def adam(rate: float) -> Any:
        return optax.adam(lambda step: rate * schedule(step))

    return optax.partition({True: adam(LOG_RATE), False: adam(PLAIN_RATE)}, space.is_logarithm)


class _Visit(NamedTuple):
    point: Tree
    loss: float
    gradient: Tree
    score: float
    converged: bool


class _Objective:
    """The loss and its gradient at a point. Each fold's fit starts from its last."""

    def __init__(self, study: Study, space: Space, loss: Any, pull: float, threads: int, first: Any) -> None:
        self.space, self._study, self._loss, self._threads = space, study, loss, threads
        self._pull = pull / sum(np.count_nonzero(rows.weight) for rows in study.held_out)
        self._models: list[Any] = [first] * len(study.folds)
        width = choices().lanes if isinstance(space.learner.core, DualLearner) else 1
        self._batches = list(itertools.batched(range(len(study.folds)), width))
        self._last: _Visit | None = None

    def __call__(self, point: Tree) -> _Visit:
        """Where a fit fails or is refused, the loss is infinite, but at the start that is an error."""
        point = jax.tree.map(np.asarray, point)
        if self._last and jax.tree.all(jax.tree.map(np.array_equal, point, self._last.point)):
            return self._last
        values = self.space.values(point)
        try:
            found = spread(
                lambda at: self._on_folds(values, self._batches[at]), len(self._batches), self._threads
            )
            losses, gradients, scores, models = zip(*itertools.chain(*found), strict=True)
            gradient = self.space.pull_back(
                jax.tree.map(lambda *each: np.mean(each, axis=0), *gradients), values
            )
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((losses, gradient))):
                raise ValueError("the loss or its gradient is not finite at the start")
        except ValueError:
            if self._last is None:
                raise
            return _Visit(point, np.inf, jax.tree.map(np.zeros_like, point), np.nan, False)
        total, self._models = float(np.mean(losses)), list(models)
        for name, apart in self.space.spread_of_widths(point).items():
            total += self._pull * np.log1p((apart / PULL_WIDTH) ** 2).sum()
            slope = self._pull * 2 * apart / (PULL_WIDTH**2 + apart**2)
            gradient[name] = gradient[name] + slope - slope.mean()
        converged = all(model.info.status == Status.CONVERGED for model in models)
        self._last = _Visit(point, total, cast(gradient, default_float()), float(np.mean(scores)), converged)
        return self._last

    def _on_folds(self, values: Tree, numbers: Sequence[int]) -> list[tuple[float, Tree, float, Any]]:
        """The loss and gradient, which are the means of these folds'; and each one's score and model."""
        study, longest = self._study, max(len(fold.test) for fold in self._study.folds)
        # One shape, and so one program, for every fold.
        rows = {number: study.rows(np.resize(study.folds[number].test, longest)) for number in numbers}

        def fold_loss(number: int, model: Any) -> Array:
            held_out = study.held_out[number]
            if self._loss is None:
                return default_loss(study, held_out, model, rows[number])
            return users_loss(self._loss, held_out, decisions_of(model, rows[number])[: len(held_out.weight)])

        def loss(values: Tree) -> tuple[Array, Any]:
            models = self._fit(self.space.learner_at(values), numbers)
            return sum(map(fold_loss, numbers, models)) / len(numbers), constant(models)

        def score(number: int, model: Any) -> float:
            decisions = np.asarray(on_host(decisions_of, model, rows[number]))
            return study.score(number, decisions[: len(study.folds[number].test)])[0]

        with quietly():
            (value, models), gradient = jax.value_and_grad(loss, has_aux=True)(cast(values, default_float()))
        return [(float(value), gradient, score(*pair), pair[1]) for pair in zip(numbers, models, strict=True)]

    def _fit(self, learner: Any, numbers: Sequence[int]) -> list[Any]:
        study = self._study

        def fit(weight: Array, last: Any) -> Any:
            init = None if learner.kernel.is_indefinite else last
            return learner.fit(study.X, study.y, sample_weight=weight, init=init, progress=False)

        starts = [(study.folds[number].weight(study.weight), self._models[number]) for number in numbers]
        if len(numbers) > 1:
            models = jax.vmap(fit)(*jax.tree.map(lambda *leaves: np.stack(leaves), *starts))
            if np.max(constant(models.info.code)) < Status.OVERFLOW:  # Or else a fit alone names the cause.
                return [jax.tree.map(operator.itemgetter(at), models) for at in range(len(numbers))]
        return [fit(*start) for start in starts]


def _searches(optimizer: Any, point: Tree) -> bool:
    """Whether the optimizer evaluates the loss for itself."""
    calls = []

    def value_fn(point: Tree) -> Array:
        calls.append(True)
        return sum(leaf.sum() for leaf in jax.tree.leaves(point))

    def update(at: Tree) -> Tree:
        return optimizer.update(at, optimizer.init(at), at, value=0.0, grad=at, value_fn=value_fn)

    try:
        jax.eval_shape(update, point)
    except (AttributeError, TypeError, ValueError) as error:
        raise TypeError(
            "optimizer must work on plain parameters, from the loss and its gradient alone, as optax.adam "
            f"and lbfgs do; lookahead and second-order methods such as sophia do not ({error})"
        ) from error
    return bool(calls)


def _descend(objective: _Objective, optimizer: Any, steps: int, progress: Progress) -> list[_Visit]:
    def visit(point: Tree) -> _Visit:
        with jax.disable_jit(False):
            return objective(point)

    @jax.custom_jvp
    def value_at(point: Tree) -> Array:
        return jax.numpy.asarray(visit(point).loss)

    @value_at.defjvp
    def _(points: tuple[Tree], changes: tuple[Tree]) -> tuple[Array, Array]:
        slopes = jax.tree.map(lambda slope, change: (change * slope).sum(), visit(*points).gradient, *changes)
        return value_at(*points), sum(jax.tree.leaves(slopes))

    start = cast(objective.space.origin, default_float())
    searches = _searches(optimizer, start)
    visits, state = [objective(start)], optimizer.init(jax.device_put(start))
    while len(visits) < steps:
        last = visits[-1]
        progress.update(len(visits) / steps, f"loss {last.loss:.4g}, score {last.score:.4g}")
        with jax.disable_jit(searches):  # So that a line search is a Python loop, which can call `visit`.
            point, value, gradient = jax.device_put((last.point, last.loss, last.gradient))
            update, state = optimizer.update(
                gradient, state, point, value=value, grad=gradient, value_fn=value_at
            )
        tries = (
            objective(
                jax.tree.map(
                    lambda at, by, halved=halved: at + np.asarray(by) / 2**halved, last.point, update
                )
            )
            for halved in range(RETREATS)
        )
        visits.append(next((each for each in tries if np.isfinite(each.loss)), last))
    return visits
