"""The pair steps of a round as one GPU kernel. Under `vmap`, each problem gets a thread block of its own.

The vectors stay in the registers of one warpgroup, and each step reads two rows of the block. Registers
cannot be indexed, so single entries are read from copies in shared memory. A step then has two reductions.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu

from kgpu.core.arrays import Array
from kgpu.solvers.problem import DualProblem
from kgpu.solvers.walk import Access, Walk, walk

# Threads in a warpgroup. Every vector is dealt out evenly among them.
THREADS = 128
# Steps between two looks at the gap, which here wait for nothing.
BURST = 8
# The most vectors of floats whose entries a step reads.
COPIES = 6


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
        *outputs, group_copy = refs[len(leaves) : -COPIES]
        copies = iter(refs[-COPIES:])

        def entries(vector: Array) -> Callable[[Array], Array]:
            copy = next(copies) if vector.dtype == np.float64 else group_copy
            copy[...] = vector
            return lambda index: copy[index.astype(np.int32)]

        inputs = [ref[...] if ref.shape[0] == size else ref[0] for ref in refs[: len(leaves)]]
        access = Access(lambda index: block[index.astype(np.int32)], entries, BURST)
        for ref, value in zip(outputs, walk(access, *jax.tree.unflatten(structure, inputs)), strict=True):
            ref[...] = jnp.broadcast_to(value, ref.shape)

    like = [jax.ShapeDtypeStruct((size,), dtype) for dtype in (np.float64, np.float64, np.int32)]
    semantics = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Warpgroup)
    shared = [mosaic_gpu.SMEM((size,), dtype) for dtype in (np.int32, *[np.float64] * COPIES)]
    kernel = mosaic_gpu.kernel(
        body, out_type=like, scratch_types=shared, compiler_params=semantics, interpret=interpret
    )
    coef, gradient, steps = kernel(jnp.pad(block, (extra, 0)), *padded)
    return Walk(coef[extra:], gradient[extra:], steps[0].astype(limit.dtype))
