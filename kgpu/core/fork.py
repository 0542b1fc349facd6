"""A forked process has none of JAX's threads, so a program that needs them would wait for ever."""

# JAX has no public test for a running backend. Being lazy, this one can fail only at a fork.
__lazy_modules__ = ["jax._src.xla_bridge"]

import os

from jax._src.xla_bridge import backends_are_initialized

_was_running = _is_forked = False


def is_forked() -> bool:
    """Whether this process was forked from one in which JAX had started."""
    return _is_forked


def refuse_if_forked() -> None:
    """Call this before work that needs JAX's threads."""
    if _is_forked:
        raise RuntimeError(
            "JAX cannot compute in a process that was forked after it started: start workers by 'spawn' or "
            "'forkserver', or load and fit models after the fork"
        )


def _before() -> None:
    global _was_running
    _was_running = backends_are_initialized()


def _in_child() -> None:
    global _is_forked
    _is_forked = _was_running


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)
