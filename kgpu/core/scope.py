"""The settings of JAX under which the library computes."""

import jax

from kgpu.core.arrays import Scopes, untraced
from kgpu.core.devices import stand_in

# What float64 code needs of JAX's settings: every product at its full precision (no TF32), and none of the
# strict modes that a user may have chosen for their own code.
_SETTINGS = (
    (jax.enable_x64, True),
    (jax.default_matmul_precision, "highest"),
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
)
_GUARDS = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_device,
    jax.transfer_guard_device_to_host,
)


def float64_scope() -> Scopes:
    """In this thread, allow float64, on a device that has it, and make the other settings above."""
    cpu = stand_in(jax.default_device.value)
    return Scopes(
        *([jax.default_device(cpu)] if cpu else []),
        *(setting(value) for setting, value in _SETTINGS if setting.value != value),
        *(guard("allow") for guard in _GUARDS if guard.value not in (None, "allow")),
        *([jax.disable_jit(False)] if jax.config.jax_disable_jit else []),
    )


def at_once() -> Scopes:
    """`float64_scope` for known values."""
    return Scopes(float64_scope(), untraced())
