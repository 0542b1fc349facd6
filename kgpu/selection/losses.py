"""What `tune` minimises on held-out rows, as functions of what a model gives for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, constant
from kgpu.core.results import on_host
from kgpu.selection.metrics import HeldOut
from kgpu.selection.study import Study, decisions_of

# The logistic loss sees decision values times this. A steeper one is closer to the error rate, and noisier.
STEEPNESS = 2.0


def _outputs_of(model: Any, X: Any) -> Array:
    """What the default loss sees. Votes have no gradient, so a one-vs-one model gives its pairs' values."""
    scheme = getattr(model, "scheme", None)
    return model.pairwise_decisions(X) if scheme and scheme.pairwise else decisions_of(model, X)


def default_loss(study: Study, rows: HeldOut, model: Any, X: Any) -> Array:
    """Logistic on decision values; squared error over the targets' variance for a regressor.

    X is the held-out rows, and then padding.
    """
    share, outputs = rows.weight / rows.weight.sum(), _outputs_of(model, X)[: len(rows.y)]
    if study.labels is None:
        spread = np.cov(study.y.T, aweights=study.weight, ddof=0)
        scale = np.sqrt(np.trace(np.atleast_2d(spread))) or 1.0
        # Traced predictions may be float32, in which an offset would swamp the errors.
        exact = np.asarray(on_host(decisions_of, constant(model), X))[: len(rows.y)]
        errors = (exact - rows.truth.reshape(exact.shape)) / scale
        return _squared(outputs, errors, share, scale)
    scheme = getattr(model, "scheme", None)
    if scheme and scheme.pairwise:
        # A row counts in the pairs of its own class.
        first, second = scheme.pairs
        sign = (rows.truth[:, None] == first).astype(np.float32) - (rows.truth[:, None] == second)
        return _logistic(outputs, sign, share, STEEPNESS)
    steepness = 1.0 if hasattr(model, "predict_proba") else STEEPNESS  # Those are log odds already.
    if outputs.ndim == 1:
        return _logistic(outputs[:, None], 2.0 * rows.truth[:, None] - 1, share, steepness)
    return _softmax(outputs, rows.truth, share, steepness)


@jax.jit
def _logistic(decisions: Array, sign: Array, share: Array, steepness: Array) -> Array:
    return (share * (jnp.abs(sign) * jax.nn.softplus(-steepness * sign * decisions)).sum(axis=1)).sum()


@jax.jit
def _softmax(decisions: Array, truth: Array, share: Array, steepness: Array) -> Array:
    return -(
        share * jnp.take_along_axis(jax.nn.log_softmax(steepness * decisions), truth[:, None], axis=1)[:, 0]
    ).sum()


@jax.jit
def _squared(values: Array, errors: Array, share: Array, scale: Array) -> Array:
    """`errors` are those of the `values` over `scale`, but have no derivative."""
    return (share * ((errors + (values - jax.lax.stop_gradient(values)) / scale) ** 2).T).sum() / 2


def users_loss(loss: Callable[[Any, Array], Array], rows: HeldOut, decisions: Array) -> Array:
    """`loss`, which gives one number for the fold, or one for each row."""
    value = jnp.asarray(loss(rows.y, decisions))
    if value.shape not in ((), (len(rows.y),)):
        raise ValueError(
            f"loss must return one number, or one for each row, but returned shape {value.shape}"
        )
    return (value * (rows.weight / rows.weight.sum())).sum() if value.ndim else value
