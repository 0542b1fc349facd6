"""Several fits on one Gram matrix, as one family of problems."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, pad_rows
from kgpu.core.loops import pick
from kgpu.core.pytree import pytree, static
from kgpu.solvers.problem import DualProblem, Problems


@pytree
class Chain(Problems):
    """Families whose problems have the same rows, and differ in their bounds or linear terms.

    Each problem is solved for all the *links* in turn. A link keeps the kernel values that the last one
    stored, and may start from its solution. The table has the links' tables one under another.
    """

    is_chain = True
    wants_products = True

    links: Problems  # stacked, and padded so that their number never calls for a new program
    is_warm: Array  # by link: whether the last link's solution is a good start
    length: Array
    shape: tuple[int, int] = static()  # of a link's table

    @classmethod
    def of(cls, links: Sequence[Problems], is_warm: Sequence[bool], room: int) -> Self:
        stacked = jax.tree.map(lambda *leaves: pad_rows(np.stack(leaves), room), *links)
        return cls(stacked, pad_rows(np.array(is_warm), room), np.int32(len(links)), links[0].table_shape)

    @property
    def count(self) -> int:
        return self.links.count * self.run

    @property
    def run(self) -> int:
        return int(np.asarray(self.length))

    @property
    def room(self) -> int:
        return self.links.count * len(self.is_warm)

    @property
    def largest(self) -> int:
        return self.links.largest

    @property
    def table_shape(self) -> tuple[int, int]:
        return len(self.is_warm) * self.shape[0], self.shape[1]

    def build(self, index: Array, size: int) -> tuple[DualProblem, Array]:
        problem, cells = self._link(index).build(lax.div(index, self.length), size)
        each, link = self.shape[0] * self.shape[1], lax.rem(index, self.length).astype(cells.dtype)
        return problem, jnp.where(cells < each, cells + link * each, len(self.is_warm) * each)

    def start(self, index: Array, problem: DualProblem, cells: Array, last: Array) -> Array:
        last = None if last is None else jnp.where(pick(self.is_warm, lax.rem(index, self.length)), last, 0)
        return self._link(index).start(lax.div(index, self.length), problem, cells, last)

    def follows(self, index: Array) -> Array:
        return lax.rem(index, self.length) > 0 if self.is_chain else None

    def _link(self, index: Array) -> Problems:
        return jax.tree.map(lambda leaf: pick(leaf, lax.rem(index, self.length)), self.links)


@pytree
class Bundle(Chain):
    """The same problems for lockstep, where none can wait for another."""

    is_chain = False
