"""Large buffers on the host. Getting their pages, 4 KB at a time, can take longer than filling them."""

import ctypes
import math
import mmap
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

# From this size, an array of zeros has pages of its own. XLA's CPU client takes those without a copy, and
# those that nothing reads take no memory.
MAPPED_BYTES = 1 << 18
# From this size a buffer asks Linux for huge pages, as NumPy's own arrays do.
HUGE_BYTES = 1 << 22


def paged_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if (length := math.prod(shape) * dtype.itemsize) < MAPPED_BYTES:
        return np.zeros(shape, dtype)
    array = np.frombuffer(mmap.mmap(-1, length, access=mmap.ACCESS_COPY), dtype).reshape(shape)
    _ask_for_huge_pages(array)
    return array


@jax.jit(static_argnums=(0, 1))
def uncleared(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """A buffer that may hold anything. On a CPU, its pages cost nothing until they are written."""

    def leave(context: Any, buffer: Any) -> None:  # There `lax.empty` would write zeros.
        _ask_for_huge_pages(np.asarray(buffer))

    on_cpu = buffer_callback(leave, jax.ShapeDtypeStruct(shape, dtype))
    return lax.platform_dependent(cpu=on_cpu, default=lambda: lax.empty(shape, dtype))


def _ask_for_huge_pages(array: np.ndarray) -> None:
    if array.nbytes >= HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -array.ctypes.data % mmap.PAGESIZE
        start, length = ctypes.c_void_p(array.ctypes.data + skipped), ctypes.c_size_t(array.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
