"""Splitting rows into folds."""

from typing import Any, NamedTuple

import numpy as np

from kgpu.core.checks import check_integer
from kgpu.core.labels import as_vector, distinct_values


class Fold(NamedTuple):
    """Row numbers to train on, and to hold out."""

    train: np.ndarray
    test: np.ndarray

    def weight(self, sample_weight: np.ndarray) -> np.ndarray:
        """The weights that train on this fold alone."""
        return sample_weight * np.bincount(self.train, minlength=len(sample_weight))


def make_folds(cv: Any, X: Any, y: Any, strata: np.ndarray, groups: Any, seed: int) -> list[Fold]:
    """The folds that `cv` asks for. Those made here spread each stratum (0, 1, ...) evenly, and no group."""
    rows = len(strata)
    if hasattr(cv, "split") and not isinstance(cv, str):
        cv, groups = cv.split(X, y, groups), None
    group = None if groups is None else distinct_values("groups", as_vector("groups", groups, rows))[1]
    if isinstance(cv, str) or not np.iterable(cv):
        count: Any = cv
        check_integer("cv", count, 2)
        check_integer("seed", seed, 0)
        units, kind = (rows, "rows") if group is None else (group.max() + 1, "groups")
        if count > units:
            raise ValueError(f"cv asks for {cv} folds, but there are only {units} {kind}")
        random = np.random.default_rng(seed)
        fold = (
            _deal_rows(strata, count, random) if group is None else _deal_groups(strata, group, count, random)
        )
        return [Fold(np.flatnonzero(fold != each), np.flatnonzero(fold == each)) for each in range(count)]

    folds = [_checked(number, pair, rows) for number, pair in enumerate(cv)]
    if not folds:
        raise ValueError("cv has no folds; a generator can be used only once")
    for number, (train, test) in enumerate(folds):
        if group is not None and np.isin(group[test], group[train]).any():
            raise ValueError(f"fold {number} of cv trains and tests on rows of the same one of the groups")
    return folds


def _deal_rows(strata: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    order, fold = np.lexsort((random.random(len(strata)), strata)), np.empty(len(strata), int)
    fold[order] = np.arange(len(strata)) % count
    return fold


def _deal_groups(
    strata: np.ndarray, group: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """Largest first, each group goes to the fold that has least of its strata."""
    shares = np.zeros((group.max() + 1, strata.max() + 1))
    np.add.at(shares, (group, strata), 1 / np.bincount(strata)[strata])
    held, fold = np.zeros((count, shares.shape[1])), np.empty(len(shares), int)
    for each in np.lexsort((random.random(len(shares)), -shares.sum(axis=1))):
        fold[each] = np.lexsort((held.sum(axis=1), held @ shares[each]))[0]
        held[fold[each]] += shares[each]
    return fold[group]


def _checked(number: int, pair: Any, rows: int) -> Fold:
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError("cv must be a number of folds, a splitter, or a list of (train, test) row numbers")
    sides = []
    for name, side in zip(Fold._fields, map(np.asarray, pair), strict=True):
        side = np.flatnonzero(side) if side.dtype == bool and side.shape == (rows,) else side
        if side.size == 0:
            raise ValueError(f"fold {number} of cv has no {name} rows")
        if side.ndim != 1 or side.dtype.kind not in "iu" or side.min() < 0 or side.max() >= rows:
            raise ValueError(
                f"the {name} rows of fold {number} of cv must be row numbers from 0 to {rows - 1}"
            )
        sides.append(side.astype(np.int64))
    return Fold(*sides)
