"""The ends of a symmetric matrix's spectrum, from its products with a few vectors at a time."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array

# The basis holds this many vectors, or this many blocks if that is more. When full, it drops its lower half.
LEAST_VECTORS, LEAST_BLOCKS = 64, 8
# A new vector that overlaps the basis by more than this was only rounding within its span, and is dropped.
MOST_OVERLAP = 1e-13
# Rounding keeps a residual from following eigenvalues below this share of the largest in size.
LEAST_SHARE = 1e-4


class Ritz(NamedTuple):
    """Estimates of the largest eigenvalues and their vectors, and of the least eigenvalue."""

    values: Array
    vectors: Array
    least: Array
    residual: Array  # the worst, each relative to its eigenvalue


class _State(NamedTuple):
    basis: Array  # Ritz vectors as rows, largest first, and then zeros
    images: Array  # the matrix times each
    block: Array  # what joins the basis next
    filled: Array
    passes: Array
    found: Ritz


def lanczos(matrix: Array, count: int, width: int, passes: int, residual: float) -> Ritz:
    """Block Lanczos with thick restarts, until `count` vectors have this `residual` or the passes run out.

    It finds at most `width` copies of a repeated eigenvalue.
    """
    size, passes = len(matrix), min(passes, len(matrix) // width)
    blocks = min(max(LEAST_BLOCKS, LEAST_VECTORS // width), passes)
    room = blocks * width

    def extend(state: _State) -> _State:
        block, basis, images = state.block, state.basis, state.images
        # If the block was already spanned, the first pass leaves only rounding.
        block = lax.fori_loop(0, 2, lambda _, new: jnp.linalg.qr((new - new @ basis.T @ basis).T)[0].T, block)
        block *= jnp.linalg.norm(block @ basis.T, axis=1, keepdims=True) < MOST_OVERLAP
        start = jnp.where(state.filled < room, state.filled, blocks // 2 * width)
        is_kept, filled, image = (jnp.arange(room) < start)[:, None], start + width, block @ matrix
        basis = lax.dynamic_update_slice_in_dim(is_kept * basis, block, start, 0)
        images = lax.dynamic_update_slice_in_dim(is_kept * images, image, start, 0)
        projected = basis @ images.T
        # This sorts the empty rows last.
        below = jnp.where(jnp.arange(room) < filled, 0, -2 * jnp.abs(projected).sum(axis=1).max())
        values, turns = jnp.linalg.eigh(projected + jnp.diag(below))
        values, turns = values[::-1], turns[:, ::-1].T
        basis, images, least = turns @ basis, turns @ images, values[filled - 1]
        floor = LEAST_SHARE * jnp.maximum(values[0], -least) + np.finfo(np.float64).tiny
        scale = jnp.maximum(jnp.abs(values[:count, None]), floor)
        errors = (images[:count] - values[:count, None] * basis[:count]) / scale
        found = Ritz(values[:count], basis[:count].T, least, jnp.linalg.norm(errors, axis=1).max())
        return _State(basis, images, image, filled, state.passes + 1, found)

    zeros, none = jnp.zeros((room, size)), np.int32(0)
    block = jnp.cos(jnp.arange(width * size, dtype=jnp.float64) ** 2).reshape(width, size)
    unknown = Ritz(jnp.zeros(count), zeros[:count].T, np.float64(0), np.float64(np.inf))
    return lax.while_loop(
        lambda state: (state.passes < passes) & (state.found.residual > residual),
        extend,
        _State(zeros, zeros, block, none, none, unknown),
    ).found
