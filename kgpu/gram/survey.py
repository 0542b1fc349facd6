"""What one pass over the training rows tells about the rounding of their kernel values."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree
from kgpu.core.precision import cast
from kgpu.gram.precision import Ladder, Precision, prepare
from kgpu.kernels.base import AMPLIFICATION_LIMIT, Kernel, Rounding

# Kernel values outside this range could overflow float32, or underflow it, in a sum or a square.
FLOAT32_RANGE = (1e-15, 1e15)
# Above this amplification of rounding, float32 values have too few digits to be worth a try.
FLOAT32_AMPLIFICATION = 1e4
# Rows surveyed at a time.
SURVEY_ROWS = 512


class Errors(NamedTuple):
    """Entry (i, j) is rounded by about eps * noise[i] * reach[j]."""

    noise: Array
    reach: Array


class Survey(NamedTuple):
    errors: Errors
    fastest: Array  # the precision to start in
    careful: Array  # the precision to check in
    narrow: Tree  # float32 features, if the ladder has that rung
    hidden: Array  # how much noisier a product would be, if the ladder has none

    @classmethod
    def of(cls, rounding: Rounding, narrow: Tree, count: Array, ladder: Ladder) -> Self:
        """From the rounding of a float product, for rows of which the first `count` are real."""
        size, amplification = rounding
        real, reach = jnp.arange(len(size)) < count, jnp.sqrt(size)
        worst, largest = jnp.where(real, amplification, 0).max(), jnp.where(real, size, 0).max()
        delicate = worst > AMPLIFICATION_LIMIT
        careful = jnp.where(delicate, Precision.EXACT, Precision.WIDE).astype(jnp.int32)
        if ladder == (Precision.EXACT,):
            return cls(Errors(reach, reach), careful, careful, None, worst)
        is_safe = (
            (worst < FLOAT32_AMPLIFICATION) & (largest > FLOAT32_RANGE[0]) & (largest < FLOAT32_RANGE[1])
        )
        fastest = jnp.where(is_safe & (ladder[0] == Precision.NARROW), np.int32(Precision.NARROW), careful)
        noise = reach * jnp.where(delicate, 1, amplification)
        return cls(Errors(noise, reach), fastest, careful, narrow, np.float64(1))


def look_at(
    kernel: Kernel, rows: Tree, anchors: Tree, narrows: bool, in_tiles: bool
) -> tuple[Rounding, Tree]:
    """The rounding of the rows, and if it `narrows`, their float32 features.

    In tiles, the float64 features never exist whole.
    """

    def visit(rows: Tree) -> tuple[Rounding, Tree]:
        features = prepare(kernel, rows, anchors, Precision.WIDE)
        return kernel.rounding(features), cast(features, jnp.float32) if narrows else None

    if not in_tiles:
        return visit(rows)
    height = math.gcd(len(jax.tree.leaves(rows)[0]), SURVEY_ROWS)
    found = lax.map(visit, jax.tree.map(lambda leaf: leaf.reshape(-1, height, *leaf.shape[1:]), rows))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), found)
