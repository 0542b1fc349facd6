"""The border between the caller's float type and float64.

Whatever crosses it under a transformation has the caller's type, and arrays that need more digits cross as
a `Double`. So do their tangents and cotangents: at a large C, both cancel as badly as the values do.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, is_key, is_traced, namespace
from kgpu.core.compile import program
from kgpu.core.devices import choices
from kgpu.core.fork import refuse_if_forked
from kgpu.core.lockstep import in_lockstep, room_for_fits
from kgpu.core.placement import mesh_of
from kgpu.core.precision import Double, default_float, is_double, is_float
from kgpu.core.routine import Derivative, Ports, Routine, members
from kgpu.core.scope import at_once


def in_float64(
    function: Callable[..., Tree], *args: Tree, rowwise: bool = False, lockstep: float = 0
) -> Tree:
    """Call `function` where float64 is allowed. Its derivatives are taken there too.

    Float leaves arrive as float64. A `Double` arrives as one array with all its digits, which is float32
    if that is all it had. Leaves that are neither arrays nor floats are static, and must be hashable.

    With known arguments the call runs at once, on NumPy arrays, even inside `jit`. With traced ones the
    float results come back in the caller's type, but for those wrapped in a `Double`. Outside `jit`, even
    `vmap` and `grad` call `function` on NumPy arrays, and a derivative is compiled once for each `function`.

    `rowwise` promises that a result's rows depend only on the same rows of the first argument.
    `lockstep` is the memory in which a batch of fits with no derivative may advance together, on a GPU.
    """
    if not is_traced(args):
        with at_once():
            return function(
                *jax.tree.map(lambda leaf: _widen(leaf) if _is_data(leaf) else leaf, args, is_leaf=is_double)
            )
    refuse_if_forked()
    leaves, form = _Form.of(args)
    traced = tuple(map(is_traced, leaves))
    known = [leaf for leaf, is_so in zip(leaves, traced, strict=True) if not is_so]
    routine = _Sealed(_Plan(function, form, traced), known, default_float(), rowwise and traced[0])
    if choices().lanes > 1 and not any(is_double(leaf) and mesh_of(leaf.value) for leaf in known):
        routine.lockstep = lockstep
    outputs = routine([leaf for leaf, is_so in zip(leaves, traced, strict=True) if is_so])
    return routine.results.fill(outputs)


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, Double | float | jax.Array | np.ndarray | np.generic)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Form:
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
    lockstep: float = 0
    results: Any = None  # the form of the outputs, once it has run

    def run(self, ports: Ports) -> Ports:
        known = self.known_for(ports)
        if self.like is not None:
            return list(
                map(_narrow_like, _differentiate(self.plan, known, list(map(_widen, ports))), self.like)
            )
        outputs, self.results = _evaluate(self.plan, self.dtype, known, ports)
        return outputs

    def known_for(self, ports: Ports) -> Ports:
        # Code inside sees only tracers, and XLA does not fold constants at length.
        return lax.optimization_barrier(self._widened) if is_traced(ports) else self._widened

    @functools.cached_property
    def _widened(self) -> Ports:
        return [_widen(leaf) for leaf in self.known]

    def mapped(self, batched: Sequence[bool]) -> Routine:
        return _Lockstep(self, (tuple(batched),)) if self.lockstep else super().mapped(batched)

    def derived(self, derivative: Derivative, like: Ports) -> Routine:
        plan = self.plan._replace(derivatives=(*self.plan.derivatives, derivative))
        return _Sealed(plan, self.known, self.dtype, like=like)


@dataclasses.dataclass
class _Lockstep(Routine):
    """Nested batches of a sealed function, as one program even outside `jit`."""

    sealed: _Sealed
    batches: tuple[tuple[bool, ...], ...]  # the innermost first

    def run(self, ports: Ports) -> Ports:
        sealed = self.sealed
        outputs, sealed.results = _together(
            sealed.plan, sealed.dtype, sealed.lockstep, self.batches, sealed.known_for(ports), ports
        )
        return outputs

    def mapped(self, batched: Sequence[bool]) -> Routine:
        return _Lockstep(self.sealed, (*self.batches, tuple(batched)))

    def derived(self, derivative: Derivative, like: Ports) -> Routine:
        raise NotImplementedError("a function that runs in lockstep has no derivative")


def _evaluate(plan: _Plan, dtype: np.dtype, known: Ports, ports: Ports) -> tuple[Ports, _Form]:
    outputs, form = plan.evaluate(known, list(map(_widen, ports)))
    return [_narrow(output, dtype) for output in outputs], form


@program(static_argnums=(0, 1, 2, 3))
def _together(
    plan: _Plan,
    dtype: np.dtype,
    budget: float,
    batches: tuple[tuple[bool, ...], ...],
    known: Ports,
    ports: Ports,
) -> tuple[Ports, _Form]:
    forms = []

    def alone(ports: Ports) -> Ports:
        outputs, form = _evaluate(plan, dtype, known, ports)
        forms.append(form)
        return outputs

    def level(depth: int, ports: Ports) -> Ports:
        if depth == 0:
            return alone(ports)
        slices, member = members(functools.partial(level, depth - 1), batches[depth - 1], ports)
        return in_lockstep(member, slices, room_for_fits(budget, member_bytes))

    member_bytes = sum(leaf.nbytes for leaf in known) + sum(
        leaf.dtype.itemsize * math.prod(leaf.shape[sum(flags) :])
        for port, *flags in zip(ports, *batches, strict=True)
        for leaf in jax.tree.leaves(port)
    )
    return level(len(batches), ports), forms[0]


@program(static_argnums=0)
def _differentiate(plan: _Plan, known: Ports, ports: Ports) -> Ports:
    function: Callable[[Ports], Ports] = lambda ports: list(map(_widen, plan.evaluate(known, ports)[0]))  # noqa: E731
    for derivative in plan.derivatives:
        function = functools.partial(derivative.of, function)
    return function(ports)


def _widen(leaf: Any) -> Array:
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf":  # The usual case, and sooner.
        return np.asarray(leaf, np.float64 if leaf.dtype.kind == "f" else None).view()
    if is_double(leaf):
        if leaf.is_resident:
            return leaf.joined()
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
