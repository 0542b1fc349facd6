"""A thread for each core, for work that spends its time in compiled programs."""

import concurrent.futures
import contextlib
import contextvars
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from kgpu.core.devices import choices, choosing
from kgpu.core.scope import float64_scope

# Items shorter than this many seconds are mostly Python, which threads only slow down.
WORTH_A_THREAD = 0.004
# Items that each take a whole memory budget, and may use every core themselves, run this many at once.
OVERLAP = 4
# The time between two looks at work that cannot pause.
TICK_SECONDS = 0.2


class _Place(NamedTuple):
    """Where the current thread stands, within any calls of `spread`."""

    stops: tuple[threading.Event, ...] = ()
    sharers: int = 1
    spares: dict[Any, Any] | None = None


_place = contextvars.ContextVar("place", default=_Place())  # noqa: B039


class _Abandoned(Exception):
    """Another thread has failed, or the user has pressed Ctrl-C."""


def count_cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_sharers() -> int:
    """How many threads, or members of a batch, share the cores and the memory budget."""
    return _place.get().sharers


def count_threads() -> int:
    """How many threads are worth starting here."""
    # Hosts must start their shared programs in the same order, which threads would not.
    is_alone = choices().lanes > 1 or jax.process_count() > 1
    return 1 if is_alone else max(1, count_cores() // count_sharers())


@contextlib.contextmanager
def sharing(members: int) -> Iterator[None]:
    """Count each sharer as this many, for work that is traced once and run for several."""
    token = _place.set(_place.get()._replace(sharers=count_sharers() * members))
    try:
        yield
    finally:
        _place.reset(token)


def spares() -> dict[Any, Any]:
    """Where this thread may leave buffers for its next item. They are freed when the `spread` ends."""
    kept = _place.get().spares
    return {} if kept is None else kept


def heed_stop() -> None:
    """Long work calls this now and then, so that it ends when a `spread` that it is part of does."""
    if any(stop.is_set() for stop in _place.get().stops):
        raise _Abandoned


def _as_here[T](function: Callable[[], T]) -> Callable[[], T]:
    """`function`, for one other thread to call with this one's context and settings."""
    device, x64, chosen = jax.default_device.value, jax.enable_x64.value, choosing.value

    def call() -> T:
        with jax.default_device(device), jax.enable_x64(x64), choosing(chosen):
            return function()

    return functools.partial(contextvars.copy_context().run, call)


def watched[T](function: Callable[[], T], tick: Callable[[], None]) -> T:
    """Call a function that cannot pause. Meanwhile this thread calls `tick`, and heeds Ctrl-C.

    If it is interrupted, the function runs on to its end in the background.
    """
    pool = concurrent.futures.ThreadPoolExecutor(1)
    future = pool.submit(_as_here(function))
    pool.shutdown(wait=False)
    while not concurrent.futures.wait([future], TICK_SECONDS).done:
        heed_stop()
        tick()
    return future.result()


def spread[T](function: Callable[[int], T], count: int, threads: int, *, share: bool = True) -> list[T]:
    """`[function(i) for i in range(count)]`, taken in order by `threads` threads, this one among them.

    All see this thread's context, device and x64 setting. An error or Ctrl-C stops them all. With `share`,
    they count as `threads` sharers, even if there are fewer items.
    """
    items, results, stop, outer = iter(range(count)), {}, threading.Event(), _place.get()
    place = _Place((*outer.stops, stop), outer.sharers * (threads if share else 1))

    def work() -> None:
        token = _place.set(
            place._replace(spares=outer.spares if threads == 1 and outer.spares is not None else {})
        )
        try:
            for item in items:
                heed_stop()
                results[item] = function(item)
        except _Abandoned:
            pass
        except BaseException:
            stop.set()
            raise
        finally:
            _place.reset(token)

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        try:
            others = [pool.submit(_as_here(work)) for _ in range(min(threads, count) - 1)]
            work()
            for other in others:
                other.result()
        finally:
            stop.set()
    heed_stop()
    return [results[item] for item in range(count)]


def spread_if_slow[T](function: Callable[[int], T], count: int) -> list[T]:
    """`spread` in `float64_scope`, if the first item, which also compiles for the rest, shows that it pays.

    Each item runs just as it would alone, so the threads only fill the time that it leaves cores idle.
    """

    def scoped(item: int) -> T:
        with float64_scope():
            return function(item)

    began = time.monotonic()
    first = scoped(0)
    is_worth_it = time.monotonic() - began > WORTH_A_THREAD and not _place.get().stops
    threads = min(count_threads(), OVERLAP) if is_worth_it else 1
    return [first, *spread(lambda item: scoped(item + 1), count - 1, threads, share=False)]
