"""Running the library's programs on the CPU with counters, and costing them for a card."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from bench.launches.cards import compile_for
from bench.launches.kernels import cost_of
from bench.launches.model import Cost
from bench.launches.trips import Trips, label, run_counting
from kgpu.core import compile as compiling
from kgpu.core.scope import float64_scope
from kgpu.solvers import driver


class Program:
    """A function of the library, for arguments of one shape."""

    def __init__(self, traced):
        self.jaxpr, self.sites, size = label(traced.jaxpr)
        self.counts, self.calls = np.zeros(size, np.int64), 0
        arguments = jax.tree.leaves(traced.args_info)
        self.donated = tuple(index for index, each in enumerate(arguments) if each.donated)
        self._outputs = jax.tree.structure(traced.out_info)
        self._run = jax.jit(
            functools.partial(run_counting, self.jaxpr), donate_argnums=[1 + index for index in self.donated]
        )

    def __call__(self, arguments):
        self.counts, outputs = self._run(self.counts, *arguments)
        self.calls += 1
        return self._outputs.unflatten(outputs)

    def cost(self, card):
        """That of a mean call."""
        with float64_scope():
            text = compile_for(card, jaxpr_as_fun(self.jaxpr), self.jaxpr.in_avals, self.donated)
        return cost_of(text, card, Trips(self.sites, np.asarray(self.counts).tolist()))


@contextlib.contextmanager
def recording():
    """Give a dictionary that fills with the `Program`s that the library calls. Use it once in a process."""
    programs = {}

    def counted(function, settings):
        jitted, static = jax.jit(function, **settings), np.ravel(settings.get("static_argnums", ()))

        def call(*arguments):
            traced = jitted.trace(*arguments)
            if traced.jaxpr not in programs:  # JAX caches a trace, so the same jaxpr comes again.
                programs[traced.jaxpr] = Program(traced)
            dynamic = [each for index, each in enumerate(arguments) if index not in static]
            return programs[traced.jaxpr](jax.tree.leaves(dynamic))

        return call

    # The driver paces its returns to Python by the clock. Here each stretch is the longest that it allows.
    with (
        mock.patch.object(compiling, "_Programs", counted),
        mock.patch.object(driver, "STRETCH_SECONDS", 1e9),
    ):
        yield programs


def total_cost(programs, card):
    total = Cost()
    for program in programs.values():
        total.add(program.cost(card), program.calls)
    return total
