"""Compiling the library's own programs for the machine at hand."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax

from kgpu.core.arrays import is_traced

# These apply to one program each and change no global setting; other backends ignore them. Full-width
# vectors speed up pair steps on AVX-512. The older code generator, gone after jax 0.10, compiles faster.
_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False


def count_cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def program(**settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit(**settings)` with the options above, which JAX allows only outside a transformation."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        alone, nested = (
            jax.jit(function, compiler_options=_OPTIONS, **settings),
            jax.jit(function, **settings),
        )

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return (nested if is_traced(args) else alone)(*args)

        return call

    return decorate
