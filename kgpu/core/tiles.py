"""A sum over tiles whose number depends on the data, with derivatives in both directions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree
from kgpu.core.loops import cut, paste, take
from kgpu.core.routine import Derivative, Ports, Routine


class Window(NamedTuple):
    """`size` rows from `start`."""

    start: Array
    size: int


def tile_sum(
    function: Callable[..., Array],
    parts: Sequence[Tree],
    locate: Callable[[Tree, Array], Sequence[Window | Array | None]],
    guide: Tree,
    count: Array,
    shape: tuple[int, ...],
) -> Array:
    """Add `function(*pieces of parts)` for each of `count` tiles into float64 zeros of `shape`.

    `locate(guide, tile)` gives the rows of each part and, last, those of the result: a `Window`, a vector of
    indices, or None for all. Neither function may capture a tracer. A derivative recomputes each tile.
    """
    guides, guide_structure = jax.tree.flatten((count, guide))
    leaves, structure = jax.tree.flatten(tuple(parts))
    owners = [at for at, part in enumerate(parts) for _ in jax.tree.leaves(part)]
    routine = _Tiled(
        function=lambda ports: [function(*jax.tree.unflatten(structure, ports[len(guides) :]))],
        locate=lambda ports, tile: locate(jax.tree.unflatten(guide_structure, ports[: len(guides)])[1], tile),
        inputs=[None] * len(guides) + owners,
        outputs=[-1],
        like=[jax.ShapeDtypeStruct(shape, np.float64)],
    )
    return routine([jnp.asarray(leaf) for leaf in (*guides, *leaves)])[0]


@dataclasses.dataclass
class _Tiled(Routine):
    """The first port is the number of tiles."""

    function: Callable[[Ports], Ports]
    locate: Callable[[Ports, Array], Sequence[Window | Array | None]]
    inputs: Sequence[int | None]  # for each port, which of the places that `locate` gives is its own
    outputs: Sequence[int | None]
    like: Ports

    def run(self, ports: Ports) -> Ports:
        def visit(tile: Array, totals: Ports) -> Ports:
            places = self.locate(ports, tile)
            sources, targets = (
                [None if at is None else places[at] for at in side] for side in (self.inputs, self.outputs)
            )
            return list(map(_add, totals, targets, self.function(list(map(_read, ports, sources)))))

        return lax.fori_loop(
            np.int32(0), ports[0].astype(np.int32), visit, [jnp.zeros_like(port) for port in self.like]
        )

    def derived(self, derivative: Derivative, like: Ports) -> Routine:
        inputs, outputs = derivative.arrange(self.inputs, self.outputs)
        return _Tiled(functools.partial(derivative.of, self.function), self.locate, inputs, outputs, like)


def _read(array: Array, place: Window | Array | None) -> Array:
    return array if place is None else cut(array, *place) if isinstance(place, Window) else take(array, place)


def _add(total: Array, place: Window | Array | None, piece: Array) -> Array:
    if place is None:
        return total + piece
    if isinstance(place, Window):
        return paste(total, cut(total, *place) + piece, place.start)
    return total.at[place].add(piece, mode="promise_in_bounds", wrap_negative_indices=False)
