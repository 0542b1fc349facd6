"""The border between the caller's float type and float64.

Whatever crosses it under a transformation has the caller's type, and arrays that need more digits cross as
a `Double`. So do their tangents and cotangents: at a large C, both cancel as badly as the values do.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, is_key, is_traced, namespace
from kgpu.core.compile import program
from kgpu.core.precision import Double, default_float, float64_scope, is_double, is_float
from kgpu.core.routine import Derivative, Ports, Routine


def in_float64(function: Callable[..., Tree], *args: Tree, rowwise: bool = False) -> Tree:
    """Call `function` where float64 is allowed. Its derivatives are taken there too.

    Float leaves arrive as float64. A `Double` arrives as one array with all its digits, which is float32
    if that is all it had. Leaves that are neither arrays nor floats are static, and must be hashable.

    With known arguments the call runs at once, on NumPy arrays, even inside `jit`. With traced ones the
    float results come back in the caller's type, but for those wrapped in a `Double`. Outside `jit`, even
    `vmap` and `grad` call `function` on NumPy arrays, and a derivative is compiled once for each `function`.

    `rowwise` promises that a result's rows depend only on the same rows of the first argument.
    """
    if not is_traced(args):
        with float64_scope(), jax.core.eval_context():
            return function(
                *jax.tree.map(lambda leaf: _widen(leaf) if _is_data(leaf) else leaf, args, is_leaf=is_double)
            )
    leaves, form = _Form.of(args)
    traced = tuple(map(is_traced, leaves))
    known = [leaf for leaf, is_so in zip(leaves, traced, strict=True) if not is_so]
    routine = _Sealed(_Plan(function, form, traced), known, default_float(), rowwise and traced[0])
    outputs = routine([leaf for leaf, is_so in zip(leaves, traced, strict=True) if is_so])
    return routine.results.fill(outputs)


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, Double | float | jax.Array | np.ndarray | np.generic)


class _Form(NamedTuple):
    """A tree without its data."""

    structure: Any
    statics: tuple[Any, ...]  # None in the place of data

    @classmethod
    def of(cls, tree: Tree) -> tuple[Ports, "_Form"]:
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_double)
        statics = tuple(None if _is_data(leaf) else leaf for leaf in leaves)
        return list(filter(_is_data, leaves)), cls(structure, statics)

    def fill(self, ports: Ports) -> Tree:
        data = iter(ports)
        return self.structure.unflatten(next(data) if leaf is None else leaf for leaf in self.statics)


class _Plan(NamedTuple):
    """All that a compiled derivative depends on."""

    function: Callable[..., Tree]
    arguments: _Form
    traced: tuple[bool, ...]
    derivatives: tuple[Derivative, ...] = ()

    def evaluate(self, known: Ports, ports: Ports) -> tuple[Ports, _Form]:
        sources = iter(known), iter(ports)
        return _Form.of(self.function(*self.arguments.fill([next(sources[is_so]) for is_so in self.traced])))


@dataclasses.dataclass
class _Sealed(Routine):
    plan: _Plan
    known: Ports
    dtype: np.dtype
    is_rowwise: bool = False
    like: Ports | None = None

    def run(self, ports: Ports) -> Ports:
        known, wide = [_widen(leaf) for leaf in self.known], [_widen(port) for port in ports]
        if is_traced(ports):  # Code inside sees only tracers, and XLA does not fold constants at length.
            known = lax.optimization_barrier(known)
        if self.like is not None:
            return list(map(_narrow_like, _differentiate(self.plan, known, wide), self.like))
        outputs, self.results = self.plan.evaluate(known, wide)
        return [_narrow(output, self.dtype) for output in outputs]

    def derived(self, derivative: Derivative, like: Ports) -> Routine:
        plan = self.plan._replace(derivatives=(*self.plan.derivatives, derivative))
        return _Sealed(plan, self.known, self.dtype, like=like)


@program(static_argnums=0)
def _differentiate(plan: _Plan, known: Ports, ports: Ports) -> Ports:
    function: Callable[[Ports], Ports] = lambda ports: list(map(_widen, plan.evaluate(known, ports)[0]))  # noqa: E731
    for derivative in plan.derivatives:
        function = functools.partial(derivative.of, function)
    return function(ports)


def _widen(leaf: Any) -> Array:
    if is_double(leaf):
        leaf = leaf.joined()
    elif is_float(leaf):
        leaf = namespace(leaf).asarray(leaf, np.float64)
    if is_traced(leaf) or is_key(leaf):
        return leaf
    # JAX remembers by identity how it has converted an array, which may have been with x64 off.
    return np.asarray(leaf).view()


def _narrow(output: Any, dtype: np.dtype) -> Tree:
    if is_double(output):
        return Double.split(output.joined(), dtype)
    output = namespace(output).asarray(output)
    with np.errstate(over="ignore"):
        return output.astype(
            dtype if is_float(output) else np.int32 if output.dtype == np.int64 else output.dtype
        )


def _narrow_like(output: Array, like: Tree) -> Tree:
    dtype, output = jax.tree.leaves(like)[0].dtype, _widen(output)
    if len(jax.tree.leaves(like)) == 2:
        return Double.split(output, dtype)
    return jax.tree.map(lambda _: _narrow(output, dtype), like)
