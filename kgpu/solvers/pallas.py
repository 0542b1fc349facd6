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

from kgpu.core.arrays import Array, Tree

# Threads in a warpgroup. Every vector is dealt out evenly among them.
THREADS = 128
# Steps between two looks at the gap, which here wait for nothing.
BURST = 8
# The vectors of floats whose entries a step reads.
COPIES = 6


def in_one_kernel(
    inner_loop: Callable[..., tuple[Array, Array]], block: Array, *operands: Tree, interpret: Any = None
) -> tuple[Array, Array]:
    """SMO's `inner_loop`, by Mosaic GPU. `interpret` is as in `mosaic_gpu.kernel`."""
    extra = -len(block) % THREADS  # Absent variables, which go in front since a spare one must stay last.
    size, (*others, limit) = len(block) + extra, operands
    leaves, structure = jax.tree.flatten((*others, limit.astype(np.int32)))
    padded = [jnp.pad(leaf, (extra, 0)) if jnp.ndim(leaf) else jnp.reshape(leaf, 1) for leaf in leaves]

    def body(block: Any, *refs: Any) -> None:
        *outputs, group_copy = refs[len(leaves) : -COPIES]
        copies = iter(refs[-COPIES:])

        def row(index: Array) -> Array:
            return block[index.astype(np.int32)]

        def indexer(vector: Array) -> Callable[[Array], Array]:
            copy = next(copies) if vector.dtype == np.float64 else group_copy
            copy[...] = vector
            return lambda index: copy[index.astype(np.int32)]

        inputs = jax.tree.unflatten(
            structure, [ref[...] if ref.shape[0] == size else ref[0] for ref in refs[: len(leaves)]]
        )
        for ref, value in zip(outputs, inner_loop(row, indexer, BURST, 1, *inputs), strict=True):
            ref[...] = jnp.broadcast_to(value, ref.shape)

    like = [jax.ShapeDtypeStruct((size,), dtype) for dtype in (np.float64, np.int32)]
    semantics = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Warpgroup)
    shared = [mosaic_gpu.SMEM((size,), dtype) for dtype in (np.int32, *[np.float64] * COPIES)]
    kernel = mosaic_gpu.kernel(
        body, out_type=like, scratch_types=shared, compiler_params=semantics, interpret=interpret
    )
    coef, steps = kernel(jnp.pad(block, (extra, 0)), *padded)
    return coef[extra:], steps[0].astype(limit.dtype)
