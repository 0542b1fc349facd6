"""The three ways to evaluate a tile of kernel values, and the error of each."""

import enum
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, is_traced
from kgpu.core.lockstep import highest
from kgpu.core.precision import cast
from kgpu.kernels.base import FEW_FEATURES, Kernel

# Below this many rows a problem is small: one float64 block, whose program compiles in half the time.
SMALL = 768


class Precision(enum.IntEnum):
    """From fastest to most careful. Loops carry it as an integer, so one program serves all three."""

    NARROW = 0  # a float32 product
    WIDE = 1  # a float64 product
    EXACT = 2  # the formula in float64, which nothing cancels in


type Ladder = tuple[Precision, ...]


def count_features(rows: Tree) -> int:
    return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows))


def ladder_for(kernel: Kernel, rows: Tree, size: int, float32: bool) -> Ladder:
    """The precisions worth compiling, for a block of `size` by `size` values."""
    if not kernel.has_product or (size < SMALL and count_features(rows) <= FEW_FEATURES):
        return (Precision.EXACT,)
    return tuple(Precision)[0 if float32 and kernel.tolerates_float32 and size >= SMALL else 1 :]


def if_known(precision: Array) -> Precision | None:
    """A precision as a static value, unless it is traced. A derivative compiles much sooner for one alone."""
    return None if is_traced(precision) else Precision(int(np.asarray(precision).max()))


def only(ladder: Ladder, precision: Precision | None) -> Ladder:
    return ladder if precision is None else (max(precision, ladder[0]),)


def on_ladder(ladder: Ladder, precision: Array, function: Callable[[Precision], Tree]) -> Tree:
    """`function(precision)` for a traced precision, raised to the lowest that the ladder has.

    In lockstep all get the highest that any asks for.
    """
    return lax.switch(
        highest(precision) - int(ladder[0]), [lambda rung=rung: function(rung) for rung in ladder]
    )


def epsilon(precision: Array) -> Array:
    """The unit of rounding."""
    return jnp.where(precision == Precision.NARROW, float(np.finfo("f4").eps), float(np.finfo("f8").eps))


def prepare(kernel: Kernel, rows: Tree, anchors: Tree, precision: Precision) -> Tree:
    """What `evaluate` takes for these rows. Centring happens in float64, before anything is rounded."""
    rows = cast(rows, jnp.float64)
    if precision == Precision.EXACT:
        return rows
    features = kernel.embed(rows, cast(anchors, jnp.float64))
    return cast(features, jnp.float32) if precision == Precision.NARROW else features


def evaluate(kernel: Kernel, A: Tree, B: Tree, precision: Precision) -> Array:
    """The kernel values between two sets of prepared rows."""
    if precision == Precision.EXACT:
        return kernel.pairwise(A, B)
    return (cast(kernel, jnp.float32) if precision == Precision.NARROW else kernel).cross(A, B)


def tile_product(
    precision: Precision, shared: tuple[Kernel, Tree], A: Tree, B: Tree, weights: Array
) -> Array:
    """K(A, B) @ weights, for a kernel and its anchors, in a form whose derivatives are quick."""
    kernel, anchors = shared
    A, B = (prepare(kernel, rows, anchors, precision) for rows in (A, B))
    return evaluate(kernel, A, B, precision) @ weights
