"""Rows that repeat. Leave-one-out holds them out together, or each would be predicted from its own copy."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, constant, is_traced, namespace
from kgpu.core.placement import to_host
from kgpu.core.sparse import Sparse

# Rows are compared by this many random projections, which agree to within this many units of rounding.
KEYS, ROUNDINGS = 3, 64
# Copies that number more than this, and make up more than this share of the weight, come from discrete data.
# There a new row is a copy too, so no more than that is held out.
MOST_COPIES, MOST_SHARE = 8, 0.02
# Rounding can take the leverage of a row that is fitted exactly to 1 or beyond.
LEAST_SPARE = 1e-14


def find_twins(X: Array, rows: Array, unit: Array) -> Array:
    """A number below `len(rows)` for each of these rows, the same for those that differ only by rounding."""
    X = constant(X)
    mix = np.random.default_rng(0).normal(size=(X.shape[1] + 1, KEYS))
    if isinstance(X, Sparse):
        keys = (X.values[..., None] * namespace(X).asarray(mix)[X.index]).sum(axis=1)
    else:  # In slabs, since NumPy would copy a float32 matrix to float64 whole.
        step = 1024 if isinstance(X, np.ndarray) else len(X)
        slabs = [X[start : start + step] @ mix[:-1] for start in range(0, len(X), step)]
        keys = slabs[0] if is_traced(X) else np.concatenate([to_host(slab) for slab in slabs])
    xp = namespace(keys, rows, unit)
    keys = xp.asarray(keys)[rows]
    order = xp.argsort(keys[:, 0])
    keys = keys[order]
    with np.errstate(invalid="ignore"):
        is_new = xp.abs(keys[1:] - keys[:-1]).max(axis=1) > ROUNDINGS * unit * xp.abs(keys[1:]).max(axis=1)
    return xp.pad(xp.cumsum(is_new), (1, 0))[xp.argsort(order)].astype(np.int32)


class HeldOut(NamedTuple):
    """How much of the weight at each row's point is held out with that row."""

    twins: Array
    weight: Array
    amount: Array
    share: Array  # of the weight at that point

    @classmethod
    def of(cls, twins: Array, member: Array, weight: Array) -> Self:
        by_class = jax.ops.segment_sum(weight[:, None] * member, twins, len(twins))
        total = by_class.sum(axis=1)[twins]
        counts = constant(by_class) > 0
        amount = jnp.minimum(total, jnp.maximum(MOST_COPIES, MOST_SHARE * weight.sum()))
        # Twins with different labels are separate observations, so only the weight of one is held out.
        amount = jnp.where(counts.sum(axis=1)[twins] > 1, jnp.where(counts, by_class, jnp.inf).min(), amount)
        return cls(twins, weight, amount, amount / jnp.where(total > 0, total, 1))

    @property
    def count(self) -> Array:
        """How many observations the rows amount to: Kish's effective sample size."""
        return self.weight.sum() / (self.weight / self.weight.sum() @ self.amount)

    def errors(self, residual: Array, leverage: Array) -> Array:
        """Each row's residual in a fit without it, from those and the leverages in the fit with all."""
        pooled = jax.ops.segment_sum(leverage, self.twins, len(self.twins))[self.twins]
        return residual / jnp.maximum(1 - pooled * self.share, LEAST_SPARE)[:, None]
