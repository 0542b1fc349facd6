"""Cross-validating a grid of candidates."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from kgpu.core.folds import Fold
from kgpu.core.progress import Progress
from kgpu.selection.names import with_params
from kgpu.selection.shares import on_mesh
from kgpu.selection.study import Study
from kgpu.selection.trials import Results, Trials
from kgpu.solvers.status import Info, Status

# Mean scores this close, relatively, are the same sum in another order.
TIE = 1e-12


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sweep:
    """What `sweep` returns. Its arrays have an axis for each entry of the grid (one for a list), then folds.

    Attributes:
        axes: the grid's values by name, or None for a list of candidates.
        candidates: each candidate's values, in the order of the flattened grid and of `table()`.
        metrics: by name, each metric's scores. They are NaN where a fit gave no model.
        status: how each fit ended, as `Status` codes.
        support: each model's number of support vectors.
        best_index: the winner's place in `candidates`.
        best_model: `best_learner`, fitted on all rows.
        folds: the (train, test) row numbers, which can be passed as `cv` again.
    """

    axes: dict[str, list[Any]] | None
    candidates: list[dict[str, Any]]
    metrics: dict[str, np.ndarray]
    status: np.ndarray
    support: np.ndarray
    best_index: int
    best_learner: Any
    best_model: Any
    folds: list[Fold]

    @property
    def scores(self) -> np.ndarray:
        """The first metric, which selects."""
        return next(iter(self.metrics.values()))

    @property
    def converged(self) -> np.ndarray:
        return self.status == Status.CONVERGED

    @property
    def best_params(self) -> dict[str, Any]:
        return dict(self.candidates[self.best_index])

    @property
    def best_score(self) -> float:
        """The winner's mean over the folds. Having been chosen as the highest, it is a little optimistic."""
        return float(self.scores.mean(axis=-1).ravel()[self.best_index])

    def table(self) -> dict[str, Any]:
        """Columns with a row for each candidate, for `pandas.DataFrame`. Scores are means over the folds."""
        names = dict.fromkeys(name for candidate in self.candidates for name in candidate)
        columns: dict[str, Any] = {
            name: [candidate.get(name) for candidate in self.candidates] for name in names
        }
        for name, scores in self.metrics.items():
            name = f"{name}_score" if name in names else name
            columns |= {name: scores.mean(axis=-1).ravel(), f"{name}_std": scores.std(axis=-1).ravel()}
        return columns | {
            "support": self.support.mean(axis=-1).ravel(),
            "converged": self.converged.all(axis=-1).ravel(),
        }

    def __repr__(self) -> str:
        failed = (~self.converged.all(axis=-1)).sum()
        return (
            f"Sweep({len(self.candidates)} candidates x {len(self.folds)} folds; "
            f"best {next(iter(self.metrics))} {self.best_score:.4g} at {self.best_params}"
            f"{f'; {failed} did not converge' if failed else ''})"
        )


def sweep(
    learner: Any,
    X: Any,
    y: Any,
    grid: Any,
    *,
    metric: Any = None,
    mesh: Any = None,
    cv: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Sweep:
    """Cross-validate every candidate of `grid`, and fit the best on all rows.

    A candidate that did not converge on some fold wins only if none did. Ties go to fewer support vectors.
    The keywords are those of `cross_validate`; of several metrics, the first selects.

    Args:
        grid: a dict of value lists, for all their combinations; or a list of candidates, each a dict of
            single values. A key is a field of the learner, kernel or solver, or its dotted path.
        mesh: a `jax.sharding.Mesh` whose devices share the candidates. With several hosts, each makes the
            same call, and gets the whole result.
    """
    study = Study.of(learner, X, y, cv, groups, sample_weight, seed, metric)
    axes, candidates = _expand(grid)
    learners = [with_params(learner, candidate) for candidate in candidates]
    trials = Trials(study, learners)
    with Progress(progress, "sweep") as bar:
        if mesh is None:
            trials.run(bar.update)
        table = trials.table() if mesh is None else on_mesh(study, learners, mesh, bar)
        status, gaps, steps, support, scores = Results.of(table)
        best = _choose(scores[..., 0].mean(axis=1), status.max(axis=1), support.mean(axis=1))
        model = trials.refit(best, X)
    worst = best, status[best].argmax()
    max(
        model.info, Info(status[worst], gaps[worst], np.nan, int(steps[worst])), key=lambda info: info.status
    ).report()
    shape = (*(map(len, axes.values()) if axes else [len(candidates)]), len(study.folds))
    metrics = {name: scores[..., at].reshape(shape) for at, name in enumerate(study.metrics)}
    return Sweep(
        axes,
        candidates,
        metrics,
        status.reshape(shape),
        support.reshape(shape),
        best,
        learners[best],
        model,
        study.folds,
    )


def _expand(grid: Any) -> tuple[dict[str, list[Any]] | None, list[dict[str, Any]]]:
    if isinstance(grid, Mapping) and grid:
        axes = {name: _values(name, values) for name, values in grid.items()}
        return axes, [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    candidates = list(grid) if np.iterable(grid) else []
    if not candidates or not all(isinstance(each, Mapping) for each in candidates):
        raise ValueError(
            f"grid must be a dict of value lists, or a list of dicts, and not empty, but is {grid!r}"
        )
    for name, value in (item for candidate in candidates for item in candidate.items()):
        if isinstance(value, list) and str(name).split(".")[-1] not in (
            "gamma",
            "class_weight",
            "params",
            "cv",
        ):
            raise ValueError(
                f"in a list of candidates, {name} must be one value, but is {value}: pass one dict for a grid"
            )
    return None, [{name: _plain(value) for name, value in candidate.items()} for candidate in candidates]


def _values(name: str, values: Any) -> list[Any]:
    values = np.asarray(values) if isinstance(values, jax.Array) else values
    if isinstance(values, str | Mapping) or not np.iterable(values) or not (values := list(values)):
        raise ValueError(f"grid[{name!r}] must be a list of one or more values, but is {values!r}")
    return list(map(_plain, values))


def _plain(value: Any) -> Any:
    """A single number as Python's own, which prints plainly and may be a static field."""
    return (
        value.item() if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim else value
    )


def _choose(score: np.ndarray, status: np.ndarray, support: np.ndarray) -> int:
    eligible = ~np.isnan(score)
    if not eligible.any():
        cause = Status(status.min()) if status.min() >= Status.OVERFLOW else "the metric is NaN"
        raise ValueError(f"no candidate of grid has a score: {cause}")
    if (converged := eligible & (status == Status.CONVERGED)).any():
        eligible = converged
    tied = np.flatnonzero(eligible & np.isclose(score, score[eligible].max(), rtol=TIE, atol=0))
    return int(tied[support[tied].argmin()])
