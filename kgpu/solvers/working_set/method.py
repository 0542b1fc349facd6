"""The loop of the working-set method."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, power_of_two
from kgpu.core.devices import choices
from kgpu.core.lockstep import highest
from kgpu.core.loops import take, when
from kgpu.gram.cache import RowCache
from kgpu.gram.operator import Gram
from kgpu.gram.tiles import Columns, Tile
from kgpu.solvers.method import Method, along_ray
from kgpu.solvers.newton import Newton
from kgpu.solvers.problem import SAFETY, DualProblem, Limits, Verdict
from kgpu.solvers.working_set.review import catch_up, review
from kgpu.solvers.working_set.rounds import take_round
from kgpu.solvers.working_set.short_cut import review_or_begin_newton, take_newton
from kgpu.solvers.working_set.state import Debt, Epoch, Shapes, Stage, State, Tally

# Kernel values (as `Gram.cost` weighs them) in one payment: some hundredths of a second on a CPU.
PAYMENT = 3e8
# A working set that may grow does so once the free variables outnumber it, and the fit has proved slow,
# since that compiles again: after this many steps times its size, and so many more for each support vector.
GROWTH_WORK, SUPPORT_WORK = 2.5e6, 150
# It then has room for at least this many times the free variables.
GROWTH_ROOM = 1.25


@dataclasses.dataclass(frozen=True)
class WorkingSet(Method):
    shapes: Shapes

    rests = True

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.shapes.size

    @property
    def tile(self) -> Tile:
        return self.shapes.tile

    def init(
        self,
        gram: Gram,
        problem: DualProblem,
        workspace: None,
        start: Array,
        old: State | None,
        follows: Array,
    ) -> State:
        """With no tile active, catching up from zero computes the first gradient."""
        shapes, zeros, none = self.shapes, jnp.zeros(self.size), np.int32(0)
        epoch = Epoch(
            problem=problem,
            order=jnp.arange(self.size, dtype=jnp.int32),
            errors=gram.errors(problem.rows),
            doubt=zeros,
            settled=zeros,
            tiles=none,
            is_recheck=np.False_,
            is_sample=np.False_,
            precision=gram.fastest,
            gap=np.float64(np.inf),
            price=np.float64(0),
        )
        cache = None
        if shapes.cached:
            store = (
                old.cache.store
                if old and old.cache
                else jnp.zeros((shapes.cached, shapes.tile.height), gram.cached_type)
            )
            cache = RowCache.empty(store, self.size)
        gradient = problem.linear
        if problem.sums == 2:  # Where a row's two variables cancel, K b is zero without any work.
            net = jnp.zeros(gram.size).at[problem.rows].add(start)
            epoch = epoch._replace(settled=jnp.where(take(net, problem.rows) == 0, start, 0))
        if old is not None and follows is not None:
            parts = old.coef, old.epoch.problem.linear - old.gradient, old.epoch.doubt
            settled, product, doubt = along_ray(start, *take(parts, old.epoch.positions))
            epoch, gradient = epoch._replace(settled=settled, doubt=doubt), gradient - product
            cache = old.cache and old.cache.emptied(~follows | ~old.cache.is_whole)
        return State(
            coef=start,
            gradient=gradient,
            verdict=Verdict.pending(),
            steps=np.int64(0),
            work=np.float64(0),
            stage=np.int32(Stage.CATCH_UP),
            epoch=epoch,
            tally=Tally(),
            debt=Debt(Columns(problem.rows, zeros, none), none, none, gram.fastest),
            kept=epoch.order[: shapes.widest // 2],
            squared_radius=np.float64(0),
            cache=cache,
            newton=Newton.blank(self.size, gram.features + problem.sums) if shapes.patience else None,
        )

    def step(self, gram: Gram, problem: DualProblem, workspace: None, limits: Limits, state: State) -> State:
        actions = {Stage.REVIEW: review, Stage.ROUND: take_round, Stage.CATCH_UP: catch_up}
        if state.newton is not None:
            actions |= {Stage.REVIEW: review_or_begin_newton, Stage.NEWTON: take_newton}
        for stage, action in actions.items():
            # In lockstep, all wait for the one that is furthest behind, so that they pay at the same times.
            is_behind = (state.stage < stage) | (state.debt.first < state.debt.last)
            is_due = (
                (state.stage == stage) & state.verdict.running & ~highest(is_behind & state.verdict.running)
            )
            state = when(is_due, functools.partial(action, self.shapes, gram, limits), state)
        return self._pay(gram, state)

    def is_outgrown(self, state: State) -> Array:
        block, problem = self.shapes.block, state.epoch.problem
        if block == self.shapes.widest:
            return np.False_
        free, support = jnp.stack([problem.is_free(state.coef), state.coef != 0]).sum(axis=1)
        return (free > block) & (state.steps * block > GROWTH_WORK + SUPPORT_WORK * support)

    def grown(self, state: State) -> Method:
        problem, coef = jax.device_get((state.epoch.problem.constraints, state.coef))
        free = int(problem.is_free(coef).sum(axis=-1).max())
        block = min(2 * power_of_two(GROWTH_ROOM * free), self.shapes.widest)
        return WorkingSet(self.shapes._replace(block=block))

    def solution(self, state: State) -> tuple[Array, Array]:
        return take((state.coef, state.gradient), state.epoch.positions)

    def blur(self, state: State) -> Array:
        return state.epoch.doubt.max() / SAFETY

    def _pay(self, gram: Gram, state: State) -> State:
        debt, tile = state.debt, self.shapes.tile
        per_tile = jnp.maximum(debt.change.length, tile.width) * (gram.cost * tile.height)
        end = jnp.minimum(debt.last, debt.first + 1 + (PAYMENT * choices().pace / per_tile).astype(jnp.int32))
        rows, span = state.epoch.problem.rows, (debt.first, end)
        gradient = gram.subtract_product(state.gradient, rows, span, debt.change, tile, debt.precision)
        work = state.work + per_tile * (end - debt.first)
        return state._replace(gradient=gradient, debt=debt._replace(first=end), work=work)
