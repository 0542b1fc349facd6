"""The linear kernel's matrix is X X', so products with it go through X and need no kernel values."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array
from kgpu.core.loops import cut, paste, steps_to_cover, take
from kgpu.core.sparse import entries
from kgpu.gram.tiles import Columns


def subtract_scores(
    out: Array, X: Array, rows: Array, normal: Array, span: tuple[Array, Array], height: int
) -> Array:
    """`out - X[rows] @ normal` on the tiles in `range(*span)`."""

    def update(index: Array, out: Array) -> Array:
        start = index * height
        part = take(X, cut(rows, start, height))
        return paste(out, cut(out, start, height) - entries(part * normal).sum(axis=1), start)

    return lax.fori_loop(*span, update, out)


def moments(X: Array, vector: Columns, member: Array, is_counted: Array, width: int) -> tuple[Array, Array]:
    """A' vector, and A'A over the entries that are counted. A is the vector's rows of X, then of `member`."""

    def add(chunk: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, weights, extra, counted = (
            cut(part, chunk * width, width) for part in (*vector[:2], member, is_counted)
        )
        A = jnp.concatenate([take(X, rows).astype(np.float64), extra], axis=1)
        return totals[0] + weights @ A, totals[1] + (A * counted[:, None]).T @ A

    side = X.shape[1] + member.shape[1]
    zeros = jnp.zeros(side), jnp.zeros((side, side))
    return lax.fori_loop(np.int32(0), steps_to_cover(vector.length, width), add, zeros)
