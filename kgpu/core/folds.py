"""Splitting rows into folds."""

from typing import Any, NamedTuple

import numpy as np

from kgpu.core.arrays import Array, namespace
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
        cv, groups = cv.split(X, y, groups=groups), None
    group = None if groups is None else distinct_values("groups", as_vector("groups", groups, rows))[1]
    if isinstance(cv, str) or not np.iterable(cv):
        tests = deal_rows(strata, cv, seed) if group is None else _deal_groups(strata, group, cv, seed)
        return [
            Fold(np.setdiff1d(np.arange(rows), test, assume_unique=True), np.sort(test)) for test in tests
        ]

    folds = [_checked(number, pair, rows) for number, pair in enumerate(cv)]
    if not folds:
        raise ValueError("cv has no folds; a generator can be used only once")
    for number, (train, test) in enumerate(folds):
        if group is not None and np.isin(group[test], group[train]).any():
            raise ValueError(f"fold {number} of cv trains and tests on rows of the same one of the groups")
    return folds


def deal_rows(strata: Array, count: Any, seed: int) -> list[Array]:
    """The rows that each of `count` folds holds out. The strata may be traced."""
    xp, shuffle = namespace(strata), _random(count, len(strata), "rows", seed).permutation(len(strata))
    order = xp.asarray(shuffle)[xp.argsort(strata[shuffle], stable=True)]
    return [order[fold::count] for fold in range(count)]


def _random(count: Any, units: int, kind: str, seed: int) -> np.random.Generator:
    check_integer("cv", count, 2)
    check_integer("seed", seed, 0)
    if count > units:
        raise ValueError(f"cv asks for {count} folds, but there are only {units} {kind}")
    return np.random.default_rng(seed)


def _deal_groups(strata: np.ndarray, group: np.ndarray, count: Any, seed: int) -> list[np.ndarray]:
    """Largest first, each group goes to the fold that has least of its strata."""
    random = _random(count, group.max() + 1, "groups", seed)
    shares = np.zeros((group.max() + 1, strata.max() + 1))
    np.add.at(shares, (group, strata), 1 / np.bincount(strata)[strata])
    held, fold = np.zeros((count, shares.shape[1])), np.empty(len(shares), int)
    for each in np.lexsort((random.random(len(shares)), -shares.sum(axis=1))):
        fold[each] = np.lexsort((held.sum(axis=1), held @ shares[each]))[0]
        held[fold[each]] += shares[each]
    return [np.flatnonzero(fold[group] == each) for each in range(count)]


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
