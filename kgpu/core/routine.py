"""Computations that JAX's transformations hand back to us instead of entering.

JAX cannot batch or differentiate float64 code once its scope has closed, and cannot reverse a loop whose
length depends on the data. So such code runs as one primitive, whose derivative, transpose and batch are
each the same primitive again, around another `Routine`.

A routine maps a list of *ports* to another. A port is an array, or a `Double`.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from kgpu.core.arrays import Array, Tree, is_traced
from kgpu.core.devices import check_platforms
from kgpu.core.placement import everywhere, unsharded
from kgpu.core.precision import is_float
from kgpu.core.scope import at_once, float64_scope
from kgpu.core.threads import spread_if_slow

type Ports = list[Tree]


class Derivative(NamedTuple):
    """Which derivative to take. It maps a routine's inputs, and then *seeds*, to tangents or cotangents."""

    moving: tuple[int, ...]  # inputs
    wanted: tuple[int, ...]  # outputs
    reverse: bool

    def split(self, ports: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The inputs and the seeds."""
        at = len(ports) - len(self.wanted if self.reverse else self.moving)
        return list(ports[:at]), list(ports[at:])

    def arrange(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """From something about each input and output of a routine to the same about its derivative's."""
        moving, wanted = [inputs[at] for at in self.moving], [outputs[at] for at in self.wanted]
        return ([*inputs, *wanted], moving) if self.reverse else ([*inputs, *moving], wanted)

    def of(self, function: Callable[[Ports], Ports], ports: Ports) -> Ports:
        """This derivative of `function`, by JAX."""
        inputs, seeds = self.split(ports)

        def part(moved: Ports) -> Ports:
            outputs = function(
                list((dict(enumerate(inputs)) | dict(zip(self.moving, moved, strict=True))).values())
            )
            return [outputs[at] for at in self.wanted]

        start = [inputs[at] for at in self.moving]
        return jax.vjp(part, start)[1](seeds)[0] if self.reverse else jax.jvp(part, (start,), (seeds,))[1]


class Routine(abc.ABC):
    """A computation that can make its own derivatives. It runs in `float64_scope`."""

    # Whether each row of every output depends only on the same row of the first input.
    is_rowwise = False

    @abc.abstractmethod
    def run(self, ports: Ports) -> Ports:
        """The outputs, for ports that are all known or all traced."""

    @abc.abstractmethod
    def derived(self, derivative: Derivative, like: Ports) -> "Routine":
        """The routine for a derivative, whose outputs have the shapes and types of `like`."""

    def mapped(self, batched: Sequence[bool]) -> "Routine":
        """The routine for a batch, which has a leading axis on these inputs and on every output."""
        return Mapped(self, batched)

    def __call__(self, ports: Ports) -> Ports:
        return _Call(self).bind(ports)


@dataclasses.dataclass
class Mapped(Routine):
    """A routine for each member of a batch in turn, so that none waits for the slowest."""

    routine: Routine
    batched: Sequence[bool]  # by input
    stacked: Sequence[bool] | None = None  # by output, where some are summed over the batch instead
    like: Ports | None = None

    def run(self, ports: Ports) -> Ports:
        batches, member = members(self.routine.run, self.batched, ports)
        totals = {
            at: self.like[at] for at, stacked in enumerate(self.stacked or ()) if not stacked and self.like
        }

        def step(totals: dict[int, Tree], slices: Ports) -> tuple[dict[int, Tree], dict[int, Tree]]:
            outputs = dict(enumerate(member(slices)))
            return jax.tree.map(jnp.add, totals, {at: outputs.pop(at) for at in totals}), outputs

        count = len(jax.tree.leaves(batches)[0])
        if is_traced(ports) or count == 0:
            totals, stacks = lax.scan(step, jax.tree.map(jnp.zeros_like, totals), batches)
            return [port for _, port in sorted((totals | stacks).items())]
        batches = jax.tree.map(np.asarray, batches)
        results = spread_if_slow(lambda at: member(jax.tree.map(lambda leaf: leaf[at], batches)), count)
        return [
            jax.tree.map(lambda *parts, at=at: sum(parts) if at in totals else np.stack(parts), *outputs)
            for at, outputs in enumerate(zip(*results, strict=True))
        ]

    def derived(self, derivative: Derivative, like: Ports) -> Routine:
        stacked = self.stacked or [True] * (max(derivative.wanted) + 1)
        batched, stacked = derivative.arrange(self.batched, stacked)
        single = [
            _shapes(port, lambda shape: shape[1:]) if stack else port
            for port, stack in zip(like, stacked, strict=True)
        ]
        return Mapped(self.routine.derived(derivative, single), batched, stacked, like)


def members(
    function: Callable[[Ports], Ports], batched: Sequence[bool], ports: Ports
) -> tuple[Ports, Callable[[Ports], Ports]]:
    """The ports that are batched, and `function` as one of a member's slices of them."""

    def member(slices: Ports) -> Ports:
        rest = iter(slices)
        return function([next(rest) if is_so else port for port, is_so in zip(ports, batched, strict=True)])

    return [port for port, is_so in zip(ports, batched, strict=True) if is_so], member


def _shapes(ports: Tree, change: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(change(leaf.shape), leaf.dtype), ports)


def _varying_alike(leaves: list[Array]) -> list[Array]:
    """In a `shard_map`, all must vary over the same devices. The transpose of this cast sums over them."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return leaves
    axes = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    every = frozenset().union(*axes)
    return [lax.pcast(leaf, tuple(every - own), to="varying") for leaf, own in zip(leaves, axes, strict=True)]


@dataclasses.dataclass(eq=False, repr=False)
class _Call:
    """The primitive's parameter: a routine, or a derivative of it that has yet to be run or transposed."""

    routine: Routine
    derivative: Derivative | None = None
    like: Ports | None = None  # a derivative's outputs, so that one which is only transposed is never traced

    def __post_init__(self) -> None:
        self.outputs: Any = jax.tree.structure(self.like)
        self.inputs: Any = None
        self._traces: dict[Any, Any] = {}

    def bind(self, ports: Ports) -> Ports:
        leaves, self.inputs = jax.tree.flatten(ports)
        outputs = _primitive.bind(*_varying_alike(leaves), call=self)
        return self.outputs.unflatten(outputs)

    def finish(self, outputs: Ports) -> list[Array]:
        leaves, self.outputs = jax.tree.flatten(outputs)
        return leaves

    @property
    def whole(self) -> Routine:
        return self.routine.derived(self.derivative, self.like or []) if self.derivative else self.routine

    def run(self, *leaves: Array) -> list[Array]:
        return self.finish(self.whole.run(self.inputs.unflatten(leaves)))

    def trace(self, avals: Sequence[Any]) -> Any:
        key = tuple(_shapes(list(avals)))
        if key not in self._traces:
            with float64_scope():
                self._traces[key] = jax.make_jaxpr(self.run)(*key)
        return self._traces[key]

    def __repr__(self) -> str:
        return type(self.routine).__name__ + (f".{self.derivative}" if self.derivative else "")


_primitive = Primitive("kgpu_routine")
_primitive.multiple_results = True


@_primitive.def_impl
def _run(*leaves: Array, call: _Call) -> list[Array]:
    mesh = next((leaf.sharding.mesh for leaf in leaves if jax.typeof(leaf).sharding.mesh.explicit_axes), None)
    with at_once():
        return jax.device_put(call.run(*leaves), mesh and everywhere(mesh))


@_primitive.def_abstract_eval
def _types(*avals: Any, call: _Call) -> list[Any]:
    outputs = call.trace(avals).out_avals if call.like is None else jax.tree.leaves(call.like)
    mesh = next((aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty), None)
    place: dict[str, Any] = {}
    if mesh:  # The outputs are whole on each device; in a `shard_map` they vary as the inputs do.
        place = {"sharding": everywhere(mesh), "manual_axis_type": avals[0].manual_axis_type}
    return [jax.core.ShapedArray(output.shape, output.dtype, **place) for output in outputs]


@functools.partial(mlir.register_lowering, _primitive)
def _lower(context: Any, *values: Any, call: _Call) -> Any:
    check_platforms(context.platforms or context.module_context.platforms)
    # Each device of a `shard_map` runs the routine alone, so inside it nothing varies.
    plain = [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in context.avals_in]
    context = context.replace(avals_in=plain)
    with float64_scope():
        return mlir.lower_fun(jaxpr_as_fun(call.trace(context.avals_in)))(context, *values)


def _live(ports: Ports) -> dict[int, Tree]:
    """The tangents or cotangents that are not known to be zero."""
    return {
        at: jax.tree.map(ad.instantiate_zeros, port, is_leaf=_is_zero)
        for at, port in enumerate(ports)
        if not all(map(_is_zero, jax.tree.leaves(port, is_leaf=_is_zero)))
    }


def _is_zero(leaf: Any) -> bool:
    return isinstance(leaf, ad.Zero)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, call: _Call) -> Tree:
    inputs, seeds = call.inputs.unflatten(primals), _live(call.inputs.unflatten(tangents))
    outputs = call.bind(inputs)
    wanted = {at: port for at, port in enumerate(outputs) if is_float(jax.tree.leaves(port)[0])}
    changes = jax.tree.map(lambda leaf: ad.Zero(jax.typeof(leaf).to_tangent_aval()), outputs)
    if seeds and wanted:
        linear = _Call(
            call.whole, Derivative(tuple(seeds), tuple(wanted), False), _shapes([*wanted.values()])
        )
        for at, change in zip(wanted, linear.bind([*inputs, *seeds.values()]), strict=True):
            changes[at] = change
    return jax.tree.leaves(outputs), jax.tree.leaves(changes, is_leaf=_is_zero)


def _transpose(cotangents: Sequence[Array], *leaves: Any, call: _Call) -> list[Array]:
    assert call.derivative is not None
    (moving, wanted, reverse), live = call.derivative, _live(call.outputs.unflatten(cotangents))
    if not live:
        return [None] * len(leaves)
    inputs = call.derivative.split(call.inputs.unflatten(leaves))[0]
    avals = [leaf.aval if ad.is_undefined_primal(leaf) else leaf for leaf in leaves]
    like = _shapes(call.derivative.split(call.inputs.unflatten(avals))[1])
    kept = tuple((moving if reverse else wanted)[at] for at in live)
    flipped = Derivative(kept, wanted, False) if reverse else Derivative(moving, kept, True)
    results = jax.tree.leaves(_Call(call.routine, flipped, like).bind([*inputs, *live.values()]))
    results = [None] * (len(leaves) - len(results)) + results
    return [
        result if ad.is_undefined_primal(leaf) else None for leaf, result in zip(leaves, results, strict=True)
    ]


def _batch(batch: Any, leaves: Sequence[Array], axes: Sequence[int | None], *, call: _Call) -> Tree:
    if all(axis is None for axis in axes):
        results = _primitive.bind(*leaves, call=call)
        return results, [None] * len(results)
    leaves, size = [unsharded(leaf) for leaf in leaves], batch.size
    places, derivative = call.inputs.unflatten(range(len(leaves))), call.derivative
    batched = [any(axes[at] is not None for at in jax.tree.leaves(port)) for port in places]
    if derivative:  # Each member has seeds and derivatives of its own.
        count = len(derivative.split(places)[0])
        batched = [is_so or at >= count or at in derivative.moving for at, is_so in enumerate(batched)]
    ports = [
        jax.tree.map(
            lambda at, is_so=is_so: (
                batching.bdim_at_front(leaves[at], axes[at], size) if is_so else leaves[at]
            ),
            port,
        )
        for port, is_so in zip(places, batched, strict=True)
    ]
    if derivative:
        mapped = Mapped(call.routine, derivative.split(batched)[0])
        outputs = _Call(mapped, derivative, _shapes(call.like, lambda shape: (size, *shape))).bind(ports)
    elif call.routine.is_rowwise and size and not any(batched[1:]):
        rows = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), ports[0])
        outputs = jax.tree.map(
            lambda leaf: leaf.reshape(size, -1, *leaf.shape[1:]), call.routine([rows, *ports[1:]])
        )
    else:
        outputs = (call.routine.mapped(batched) if size else Mapped(call.routine, batched))(ports)
    results = call.finish(outputs)
    return results, [0] * len(results)


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
