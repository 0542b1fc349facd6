"""Temperature scaling: the one factor on a classifier's scores that best fits rows it has not seen."""

import jax
import jax.numpy as jnp
from jax import lax

from kgpu.core.arrays import Array, constant

# The search keeps a typical margin between these sizes. The factor is positive, so no prediction changes.
LEAST_MARGIN, MOST_MARGIN = 1e-3, 1e3
# Halvings of that range, in its logarithm. A Newton step then doubles the digits.
HALVINGS = 24
# Keeps a tie from making the harmonic mean of the margins zero, as a share of their mean.
TIE = 1e-12


def log_loss(scores: Array, member: Array, present: Array, share: Array) -> Array:
    """The mean, by `share`, of minus the log probability of each row's class."""
    return share @ (jax.nn.logsumexp(scores, axis=1, where=present) - (member * scores).sum(axis=1))


def inverse_temperature(scores: Array, member: Array, present: Array, share: Array, count: Array) -> Array:
    """The t that minimises the log loss of t * scores on `count` observations, under a weak prior.

    The prior is t / (1 + t * margin)^2. It keeps t finite where no row is wrong, as Platt's soft targets do,
    and positive where a few rows happen to show no skill. Its margin is the harmonic mean, so that a class
    far from all the others has no say.
    """
    scores -= (member * scores).sum(axis=1, keepdims=True)
    margin = jnp.abs(jnp.where(present & ~member, scores, -jnp.inf).max(axis=1))
    mean = share @ margin
    mean = jnp.where(mean > 0, mean, 1)
    scores, narrow = scores / mean, 1 / (share @ (1 / (margin / mean + TIE)))

    def slopes(t: Array, scores: Array, share: Array, count: Array, narrow: Array) -> tuple[Array, Array]:
        """The first and second derivatives by t."""
        chance = jax.nn.softmax(t * scores, where=present)
        expected, prior = (chance * scores).sum(axis=1), narrow / (1 + t * narrow)
        variance = (chance * (scores - expected[:, None]) ** 2).sum(axis=1)
        return count * share @ expected + 2 * prior - 1 / t, count * share @ variance - 2 * prior**2 + t**-2

    def halve(_: Array, ends: Array) -> Array:
        middle = jnp.sqrt(ends.prod())
        is_past = slopes(middle, *constant((scores, share, count, narrow)))[0] >= 0
        return jnp.where(is_past, ends.at[1].set(middle), ends.at[0].set(middle))

    low, high = lax.fori_loop(0, HALVINGS, halve, jnp.array([LEAST_MARGIN, MOST_MARGIN / constant(narrow)]))
    # At the optimum, a Newton step has the optimum's derivative.
    slope, curve = slopes(low, scores, share, count, narrow)
    is_inside = (low > LEAST_MARGIN) & (jnp.abs(slope) < 2 * (high - low) * curve)
    return (low - is_inside * slope / jnp.where(is_inside, constant(curve), 1)) / mean
