"""Scoring one learner on held-out folds."""

import dataclasses
from typing import Any

import numpy as np

from kgpu.core.folds import Fold
from kgpu.core.labels import Labels, index_of_decisions
from kgpu.core.progress import Progress
from kgpu.selection.study import Study
from kgpu.selection.trials import Trials


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CrossValidation:
    """What `cross_validate` returns.

    Attributes:
        metrics: by name, each metric's score on each fold.
        converged: for each fold.
        folds: the (train, test) row numbers, which can be passed as `cv` again.
        fold_decisions: for each fold, the decision values of the rows that it holds out.
    """

    metrics: dict[str, np.ndarray]
    converged: np.ndarray
    folds: list[Fold]
    fold_decisions: list[np.ndarray]
    _labels: Labels | None
    _rows: int

    @property
    def scores(self) -> np.ndarray:
        """The first metric on each fold."""
        return next(iter(self.metrics.values()))

    @property
    def decisions(self) -> np.ndarray:
        """Each row's decision values, from the model that did not train on it."""
        tested = np.concatenate([fold.test for fold in self.folds])
        if (np.bincount(tested, minlength=self._rows) != 1).any():
            raise ValueError("cv does not hold out each row exactly once: see fold_decisions and folds")
        return np.concatenate(self.fold_decisions)[np.argsort(tested)]

    @property
    def predictions(self) -> np.ndarray:
        """Each row's label or value, from the model that did not train on it."""
        return self._labels.name(index_of_decisions(self.decisions)) if self._labels else self.decisions

    def table(self) -> dict[str, np.ndarray]:
        """Columns with a row for each fold, for `pandas.DataFrame`."""
        return {"fold": np.arange(len(self.folds)), **self.metrics, "converged": self.converged}

    def __repr__(self) -> str:
        scores = ", ".join(
            f"{name} {each.mean():.4g} +- {each.std():.2g}" for name, each in self.metrics.items()
        )
        return f"CrossValidation({len(self.folds)} folds; {scores})"


def cross_validate(
    learner: Any,
    X: Any,
    y: Any = None,
    *,
    metric: Any = None,
    cv: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> CrossValidation:
    """Fit `learner` on each fold, and score it on the rows held out.

    Args:
        metric: a name as scikit-learn spells it, a function of (y, decisions), or a list of those. Higher is
            better. None is accuracy for a classifier, and r2 for a regressor.
        cv: a number of shuffled folds (stratified for a classifier), a list of (train, test) row numbers, or
            a scikit-learn splitter.
        groups: a label for each row. No group is both trained on and held out.
        sample_weight: weighs the fits and the named metrics, and a function that has this keyword.
        seed: for the shuffle.
        progress: whether to show a bar. None shows one for long work in a terminal or notebook.
    """
    study = Study.of(learner, X, y, cv, groups, sample_weight, seed, metric)
    trials = Trials(study, [learner], keep_decisions=True)
    with Progress(progress, "cross_validate") as bar:
        trials.run(bar.update)
    scores, infos, _, decisions = zip(*trials.results[0], strict=True)
    max(infos, key=lambda info: info.status).report()
    metrics, converged = (
        dict(zip(study.metrics, np.transpose(scores), strict=True)),
        [info.converged for info in infos],
    )
    return CrossValidation(
        metrics, np.array(converged), study.folds, list(decisions), study.labels, len(study.weight)
    )
