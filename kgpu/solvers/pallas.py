"""The pair steps of a round as one GPU kernel. Under `vmap`, each problem gets a thread block of its own.

The vectors stay in the registers of one warpgroup, and each step reads two rows of the block.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu

from kgpu.core.arrays import Array
from kgpu.solvers.problem import DualProblem
from kgpu.solvers.walk import Access, Walk, walk

# Threads in a warpgroup. Every vector is dealt out evenly among them.
THREADS = 128
# Steps between two looks at the gap, which here wait for nothing.
BURST = 4


def walk_in_one_kernel(
    block: Array,
    diagonal: Array,
    problem: DualProblem,
    coef: Array,
    gradient: Array,
    target: Array,
    limit: Array,
    interpret: Any = None,
) -> Walk:
    """`walk`, by Mosaic GPU. `interpret` is as in `mosaic_gpu.kernel`."""
    extra = -len(coef) % THREADS  # Absent variables, which go in front since a spare one must stay last.
    size = len(coef) + extra
    leaves, structure = jax.tree.flatten((diagonal, problem, coef, gradient, target, limit.astype(np.int32)))
    padded = [jnp.pad(leaf, (extra, 0)) if jnp.ndim(leaf) else jnp.reshape(leaf, 1) for leaf in leaves]

    def body(block: Any, *refs: Any) -> None:
        inputs = [ref[...] if ref.shape[0] == size else ref[0] for ref in refs[: len(leaves)]]
        end = walk(Access(lambda i: block[i], _pick, _argmax, BURST), *jax.tree.unflatten(structure, inputs))
        for ref, value in zip(refs[len(leaves) :], end, strict=True):
            ref[...] = jnp.broadcast_to(value, ref.shape)

    like = [jax.ShapeDtypeStruct((size,), dtype) for dtype in (np.float64, np.float64, np.int32)]
    semantics = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Warpgroup)
    kernel = mosaic_gpu.kernel(body, out_type=like, compiler_params=semantics, interpret=interpret)
    coef, gradient, steps = kernel(jnp.pad(block, (extra, 0)), *padded)
    return Walk(coef[extra:], gradient[extra:], steps[0].astype(limit.dtype))


def _pick(vector: Array, index: Array) -> Array:
    """Registers cannot be indexed, so the entry is found by a sum."""
    is_it = lax.iota(np.int32, len(vector)) == index
    if vector.dtype == bool:
        return jnp.where(is_it & vector, np.int32(1), np.int32(0)).max() > 0
    return jnp.where(is_it, vector, 0).sum()


def _argmax(values: Array) -> Array:
    """The last of the largest. Among NaN it is the first entry, so that no row is read out of bounds."""
    return jnp.where(values >= values.max(), lax.iota(np.int32, len(values)), np.int32(0)).max()
