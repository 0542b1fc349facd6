"""Fitting and scoring every candidate on every fold, with the work shared and spread over the cores."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from kgpu.core.devices import choices
from kgpu.core.precision import is_float
from kgpu.core.pytree import fingerprint
from kgpu.core.results import on_host
from kgpu.core.threads import spread
from kgpu.models.expansion import KernelOverflow
from kgpu.models.learner import Fitted, Request, Wrapping
from kgpu.selection.names import get, matches, put
from kgpu.selection.study import Study, decisions_of
from kgpu.solvers.status import Info, Status

# With this many kernels for each thread, each keeps its folds together, and they share its Gram matrix.
KERNELS_PER_THREAD = 3
# At first a fit gets this fraction of the solver's default steps. Those that need more wait for the rest.
FIRST_TRY = 1 / 20


class Trial(NamedTuple):
    """One candidate on one fold."""

    scores: list[float]  # by metric; NaN if there is no model
    info: Info
    support: int
    decisions: np.ndarray | None


class Results(NamedTuple):
    """Each has shape (candidates, folds), and the scores a further axis for the metrics."""

    status: np.ndarray
    gap: np.ndarray
    steps: np.ndarray
    support: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, table: np.ndarray) -> Self:
        """From `Trials.table`."""
        status, gap, steps, support, *scores = np.moveaxis(table, -1, 0)
        return cls(status.astype(np.int32), gap, steps.astype(int), support.astype(int), np.stack(scores, -1))


class Trials:
    """`results[candidate][fold]`, once `run` has been called."""

    def __init__(self, study: Study, candidates: Sequence[Any], keep_decisions: bool = False) -> None:
        self.results: list[list[Any]] = [[None] * len(study.folds) for _ in candidates]
        self._study, self._candidates, self._keep_decisions = study, candidates, keep_decisions
        self._kin = alike(candidates, same_kernel=choices().lanes == 1)
        kernels, threads = max(len(self._kin), 1), study.threads
        bundles = 1 if kernels >= KERNELS_PER_THREAD * threads else threads // math.gcd(kernels, threads)
        self._bundles = np.array_split(range(len(study.folds)), min(bundles, len(study.folds)))
        self._threads = min(threads, kernels * len(self._bundles))
        self.done, self.total = 0, len(candidates) * len(study.folds)

    def run(self, report: Callable[[float], None]) -> None:
        """`report` hears the share of the fits that are done."""
        rows, self._report = len(self._study.weight), report
        hasty = [_hasty(candidate, rows) for candidate in self._candidates]
        jobs = [(kin, folds) for kin in self._kin for folds in self._bundles]
        spread(lambda job: self._fit(hasty, *jobs[job]), len(jobs), self._threads)

        def is_unfinished(at: int, fold: int) -> bool:
            return (
                hasty[at] is not self._candidates[at]
                and self.results[at][fold].info.status == Status.MAX_STEPS
            )

        def finish(at: int) -> None:
            """A candidate that fails on one fold cannot win, so the others are left as they are."""
            for fold in range(len(self._study.folds)):
                if is_unfinished(at, fold):
                    self._fit(self._candidates, [at], [fold])
                if not self.results[at][fold].info.converged:
                    return

        spread(finish, len(self._candidates), self._threads)

    def table(self) -> np.ndarray:
        """The `Results` as one array, which devices can exchange."""
        rows = [
            [trial.info.code, trial.info.gap, trial.info.steps, trial.support, *trial.scores]
            for trials in self.results
            for trial in trials
        ]
        numbers = len(Results._fields) - 1 + len(self._study.metrics)
        return np.reshape(rows, (len(self.results), len(self._study.folds), numbers))

    def refit(self, at: int, X: Any) -> Any:
        """A candidate's model of all rows, made by the programs that the folds have compiled."""
        learner, study = self._candidates[at], self._study
        models = learner.fit_each([Request(learner, study.weight)], X, study.y, many=self._is_many(at))
        return spread(lambda _: next(models).model, 1, self._threads)[0]

    def _is_many(self, at: int) -> bool:
        return any(at in kin and len(kin) > 1 for kin in self._kin)

    def _fit(self, learners: Sequence[Any], kin: Sequence[int], folds: Any) -> None:
        study = self._study
        weights = {fold: study.folds[fold].weight(study.weight) for fold in folds}
        requests = [Request(learners[at], weights[fold]) for fold in folds for at in kin]
        models = learners[kin[0]].fit_each(requests, study.X, study.y, many=self._is_many(kin[0]))
        for fold in folds:
            rows = study.rows(study.folds[fold].test)
            for at in kin:
                self.results[at][fold] = self._judge(next(models), fold, rows)
                self.done = min(self.done + 1, self.total)
                self._report(self.done / self.total)

    def _judge(self, fitted: Fitted, fold: int, rows: Any) -> Trial:
        model, known, _ = fitted
        support, info = len(getattr(model, "support", ())), model.info
        try:
            if info.status < Status.OVERFLOW:
                decisions = (
                    on_host(decisions_of, model, rows)
                    if known is None
                    else known[self._study.folds[fold].test]
                )
                decisions = np.asarray(decisions, np.float64)
                return Trial(
                    self._study.score(fold, decisions),
                    info,
                    support,
                    decisions if self._keep_decisions else None,
                )
        except KernelOverflow:
            info = Info(np.int32(Status.OVERFLOW), np.nan, np.nan, info.steps)
        return Trial([np.nan] * len(self._study.metrics), info, support, None)


def alike(candidates: Sequence[Any], same_kernel: bool) -> list[list[int]]:
    """The candidates that differ only in cheap fields and, unless `same_kernel`, in their kernels' numbers.

    Each group is in order of kernel, and then rises in those fields.
    """
    groups: dict[Any, list[tuple[list[float], int]]] = {}
    kernels: dict[Any, int] = {}
    for at, candidate in enumerate(candidates):
        core, order = candidate.core, []
        home = ("learner",) * _depth(candidate)
        for name in core.cheap_fields:
            value, candidate = getattr(core, name), put(candidate, (*home, name), None)
            order.append(
                float(value)
                if isinstance(value, int | float | np.number | jax.Array) and not np.ndim(value)
                else 0
            )
        order.append(kernels.setdefault(fingerprint(core.kernel), len(kernels)))
        if not same_kernel:
            candidate = put(candidate, (*home, "kernel"), jax.tree.map(_shape_if_float, core.kernel))
        groups.setdefault(fingerprint(candidate), []).append((order[::-1], at))
    return [[at for _, at in sorted(group)] for group in groups.values()]


def _shape_if_float(leaf: Any) -> Any:
    return str(np.shape(leaf)) if is_float(leaf) or isinstance(leaf, int) else leaf


def _depth(learner: Any) -> int:
    return 1 + _depth(learner.learner) if isinstance(learner, Wrapping) else 0


def _hasty(learner: Any, rows: int) -> Any:
    """The learner with fewer steps, unless its user has set their number."""
    for path in matches(learner, "solver.max_steps"):
        if get(learner, path) is None:
            return put(learner, path, FIRST_TRY * get(learner, path[:-1]).default_steps(rows))
    return learner
