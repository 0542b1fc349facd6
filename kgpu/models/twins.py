"""Rows that repeat, target and all. The solver sees one of each, with their total weight."""

import math
from typing import NamedTuple

import numpy as np

from kgpu.solvers.problem import SNAP

# Below this many rows, looking costs more than merging saves.
LEAST_ROWS = 2048
# First look at this many rows per square root of their number, and go on only if so many of those repeat.
# That finds repeats once they are about one row in twenty.
SAMPLE, EVIDENCE = 16, 6


class Twins(NamedTuple):
    rows: np.ndarray  # those that have a twin, with each set together
    sets: np.ndarray  # the number of each one's set
    first: np.ndarray  # where each set begins

    @classmethod
    def find(cls, X: np.ndarray, target: np.ndarray, weight: np.ndarray) -> "Twins | None":
        if len(X) < LEAST_ROWS:
            return None
        random = np.random.default_rng(0)
        mix = random.uniform(size=(X.shape[1],)).astype(X.dtype)
        sample = random.choice(len(X), SAMPLE * math.isqrt(len(X)), replace=False)
        with np.errstate(all="ignore"):  # `einsum` sums each row alike, where BLAS might not.
            if len(sample) - len(np.unique(np.einsum("ij,j->i", X[sample], mix))) < EVIDENCE:
                return None
            key = np.einsum("ij,j->i", X, mix)
        order = np.lexsort((target, key))
        order = order[weight[order] > 0]
        repeats = np.flatnonzero(
            (key[order[1:]] == key[order[:-1]]) & (target[order[1:]] == target[order[:-1]])
        )
        is_repeat = np.zeros(len(order) + 1, bool)
        for part in np.array_split(repeats, 1 + len(repeats) * X.shape[1] // 2**16):
            is_repeat[part + 1] = (X[order[part + 1]] == X[order[part]]).all(axis=1)
        is_twin = is_repeat[:-1] | is_repeat[1:]
        is_first = ~is_repeat[:-1][is_twin]
        return (
            cls(order[is_twin], np.cumsum(is_first) - 1, np.flatnonzero(is_first)) if is_twin.any() else None
        )

    def merge(self, values: np.ndarray) -> np.ndarray:
        """`values`, with each set's total at its first row and zeros at the others."""
        merged = values.copy()
        merged[self.rows] = 0
        merged[self.rows[self.first]] = np.add.reduceat(values[self.rows], self.first)
        return merged

    def deal(self, table: np.ndarray, below: np.ndarray, above: np.ndarray) -> np.ndarray:
        """Undo `merge` for coefficients from -`below` to `above`. Twins fill up one after another."""
        totals = table[self.rows[self.first]][self.sets]
        cost = np.where(totals < 0, below[self.rows, None], above[self.rows, None])
        cost = np.where(np.isinf(cost) | (cost == 0), np.abs(totals).max(axis=1, keepdims=True) + 1, cost)
        room = np.add.reduceat(cost, self.first)[self.sets]
        # In shares of a set's room, so that no set's rounding swamps another's.
        before = np.cumsum(cost / room, axis=0) - cost / room
        before = (before - before[self.first][self.sets]) * room
        size = np.where(np.abs(totals) >= room * (1 - SNAP), cost, np.clip(np.abs(totals) - before, 0, cost))
        size = np.where(size <= SNAP * np.abs(totals), 0, np.where(size >= cost * (1 - SNAP), cost, size))
        dealt = table.copy()
        dealt[self.rows] = np.sign(totals) * size
        return dealt
