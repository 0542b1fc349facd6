"""Compiling the library's own programs for the machine at hand."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax

from kgpu.core.arrays import is_traced
from kgpu.core.threads import count_sharers

# These apply to one program each and change no global setting; other backends ignore them. Full-width
# vectors speed up pair steps on AVX-512. The older code generator, gone after jax 0.10, compiles faster.
_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False


# A function's programs are all dropped when it has this many. Each holds megabytes, and hundreds of the
# memory mappings of which a process may have only so many.
MOST_PROGRAMS = 32


class _Programs:
    """A function's compiled programs, which JAX frees along with this object."""

    def __init__(self, function: Callable[..., Any], settings: dict[str, Any]) -> None:
        traces: list[None] = []

        @functools.wraps(function)
        def counted(*args: Any) -> Any:
            traces.append(None)
            return function(*args)

        self.call, self._traces = jax.jit(counted, compiler_options=_OPTIONS, **settings), traces
        self.compiling: dict[Any, threading.Lock | None] = {}

    @property
    def count(self) -> int:
        return len(self._traces)


def program(**settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit(**settings)` with the options above, which JAX allows only outside a transformation."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        nested, current = jax.jit(function, **settings), [_Programs(function, settings)]

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            if is_traced(args):
                return nested(*args)
            if current[0].count > MOST_PROGRAMS:
                current[0] = _Programs(function, settings)
            alone, compiling = current[0].call, current[0].compiling
            if count_sharers() == 1:
                return alone(*args)
            # Threads that need the same program wait for the first, rather than each compile it.
            leaves, structure = jax.tree.flatten(args)
            key = (
                structure,
                *((leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else leaf for leaf in leaves),
            )
            if lock := compiling.setdefault(key, threading.Lock()):
                with lock:
                    if compiling[key]:
                        result, compiling[key] = alone(*args), None
                        return result
            return alone(*args)

        return call

    return decorate
