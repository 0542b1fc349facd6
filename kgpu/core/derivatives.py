"""Small tools for saying what a derivative is."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from kgpu.core.arrays import Array, Tree, is_traced, tracers
from kgpu.core.precision import is_float


def is_only_batched(tree: Tree) -> bool:
    """Whether every leaf is known, or a `vmap` over known values. Then no derivative can be asked for."""
    return all(hasattr(leaf, "batch_dim") and is_only_batched(leaf.val) for leaf in tracers(tree))


def is_differentiated(tree: Tree) -> Array:
    """Whether a derivative is being taken with respect to any leaf, even from outside a `jit`."""
    return _is_differentiated(*traced) if (traced := tracers(tree)) else np.False_


@jax.custom_jvp
def _is_differentiated(*leaves: Array) -> Array:
    return jnp.asarray(False)


@functools.partial(_is_differentiated.defjvp, symbolic_zeros=True)
def _(leaves: Tree, tangents: Tree) -> Tree:
    answer = jnp.asarray(True)
    return answer, zero_from_primal(answer, symbolic_zeros=True)


def with_tangent(value: Tree, tangent: Callable[..., Tree], *args: Tree) -> Tree:
    """`value`, with the derivative `tangent(value, linearise, *args)`, which is traced only when needed.

    `linearise(function)` is the change in `function(*args)`. `tangent` must capture no tracer.
    """
    if not is_traced(args):
        return value
    leaves, structure = jax.tree.flatten(args)

    @jax.custom_jvp
    def identity(value: Tree, leaves: list[Array]) -> Tree:
        return value

    @functools.partial(identity.defjvp, symbolic_zeros=True)
    def _(primals: Tree, tangents: Tree) -> Tree:
        value, leaves = identity(*primals), primals[1]
        moving = {at: change for at, change in enumerate(tangents[1]) if not isinstance(change, SymbolicZero)}

        def linearise(function: Callable[..., Tree]) -> Tree:
            def part(moved: dict[int, Array]) -> Tree:
                return function(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moved).values()))

            return jax.jvp(part, ({at: leaves[at] for at in moving},), (moving,))[1]

        return value, tangent(value, linearise, *jax.tree.unflatten(structure, leaves))

    return identity(jax.lax.stop_gradient(value), leaves)


def with_derivative_of(function: Callable[..., Tree], value: Tree, *args: Any) -> Tree:
    """`value`, which is `function(*args)` found some other way, with the derivatives of `function`."""
    return with_tangent(value, lambda value, linearise, *args: linearise(function), *args)


def with_scaled_tangents(tree: Tree, factor: Array) -> Tree:
    """`tree`, with the derivative of each leaf multiplied by a constant `factor`."""
    return jax.tree.map(
        lambda leaf: _scale_tangent(leaf, factor) if is_traced(leaf) and is_float(leaf) else leaf, tree
    )


@jax.custom_jvp
def _scale_tangent(value: Array, factor: Array) -> Array:
    return value


@functools.partial(_scale_tangent.defjvp, symbolic_zeros=True)
def _(primals: Tree, tangents: Tree) -> Tree:
    (value, factor), change = primals, tangents[0]
    if not isinstance(change, SymbolicZero):
        change = change * jax.lax.stop_gradient(factor).astype(value.dtype)
    return _scale_tangent(value, factor), change


def without_derivative(message: str, value: Array, *args: Tree) -> Array:
    """`value`, which depends on `args` in a way that has no derivative. Asking for one is an error."""

    def refuse(*_: Any) -> Tree:
        raise NotImplementedError(message)

    return with_tangent(value, refuse, tracers(args))
