"""Compiling the library's own programs for the machine at hand."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import jax

from kgpu.core.arrays import is_traced
from kgpu.core.fork import refuse_if_forked
from kgpu.core.threads import count_sharers

# These apply to one program each and change no global setting; other backends ignore them. Full-width
# vectors speed up pair steps on AVX-512.
_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512, "xla_llvm_disable_expensive_passes": True}

# A function's programs for a device are all dropped when it needs more than this many. Each holds megabytes,
# and hundreds of the memory mappings of which a process may have only so many.
MOST_PROGRAMS = 32


class _Full(Exception):
    """A function has all the programs that it may."""


class _Programs:
    """A function's compiled programs, which JAX frees along with this object."""

    def __init__(self, function: Callable[..., Any], settings: dict[str, Any]) -> None:
        traces = itertools.count()

        @functools.wraps(function)
        def counted(*args: Any) -> Any:
            if next(traces) >= MOST_PROGRAMS:
                raise _Full
            return function(*args)

        self._call = jax.jit(counted, compiler_options=_OPTIONS, **settings)
        self._compiling: dict[Any, threading.Lock | None] = {}

    def __call__(self, *args: Any) -> Any:
        if count_sharers() == 1:
            return self._call(*args)
        # Threads that need the same program wait for the first, rather than each compile it.
        leaves, structure = jax.tree.flatten(args)
        key = structure, *((leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else leaf for leaf in leaves)
        if lock := self._compiling.setdefault(key, threading.Lock()):
            with lock:
                if self._compiling[key]:
                    result, self._compiling[key] = self._call(*args), None
                    return result
        return self._call(*args)


def program(**settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit(**settings)` with the options above, which JAX allows only outside a transformation."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        nested = jax.jit(function, **settings)
        by_device: dict[Any, _Programs] = {}

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            refuse_if_forked()
            if is_traced(args):
                return nested(*args)
            device = jax.default_device.value
            alone = by_device.get(device) or by_device.setdefault(device, _Programs(function, settings))
            try:
                return alone(*args)
            except _Full:
                if by_device.get(device) is alone:
                    by_device.pop(device, None)
            return call(*args)

        return call

    return decorate
