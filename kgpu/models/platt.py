"""From decision values to probabilities: Platt's sigmoid, and Wu, Lin and Weng's pairwise coupling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, constant, namespace
from kgpu.core.compile import program
from kgpu.models.class_problems import Scheme

# Of Newton's method, those that are halved included.
MOST_STEPS = 200
# Newton's method ends when a step promises to lower the mean loss by less than this.
LEAST_GAIN = 1e-18
# Held-out decisions of a tiny class can point the wrong way. The slope stays above this, per deviation.
LEAST_SLOPE = 1e-3
# Pairwise probabilities stay this far from 0 and 1, which keeps the coupling's system regular.
LEAST_PROBABILITY = 1e-7
# Added to the Hessian's diagonal, which is singular where the decisions are all alike.
RIDGE = 1e-12
# A step may raise the mean loss by this much, which is rounding.
LOSS_ROUNDING = 1e-15
# How far below the others' a class without weight has its log probability: about as far as float64 reaches.
ABSENT_DROP = 700


class _Newton(NamedTuple):
    """A point of each problem, and the step from it."""

    point: Array  # the slopes, then the levels
    loss: Array
    step: Array
    promise: Array  # twice the gain that the quadratic model expects


class _Search(NamedTuple):
    at: _Newton
    steps: Array


@program(static_argnums=0)
def fit_sigmoids(scheme: Scheme, decisions: Array, label: Array, weight: Array) -> tuple[Array, Array]:
    """For each problem, the slope and level with which sigmoid(slope * decision + level) fits best."""
    if scheme.pairwise:
        is_positive = jnp.arange(scheme.columns) >= label[:, None]
    else:
        is_positive = label[:, None] == jnp.arange(scheme.classes)[-scheme.columns :]
    weight = jnp.broadcast_to(weight[:, None], is_positive.shape)

    def total(table: Array) -> Array:
        return scheme.total(weight * table, label)

    def each(values: Array) -> Array:
        return scheme.by_cell(values, label)

    # The targets stop short of 0 and 1, as if each class had one more row of either kind.
    positives, negatives = total(is_positive), total(~is_positive)
    target = jnp.where(is_positive, each((positives + 1) / (positives + 2)), each(1 / (negatives + 2)))
    count, values = jnp.maximum(positives + negatives, 1e-300), scheme.own(decisions, label)
    centre = constant(total(values) / count)
    unit = constant(jnp.sqrt(total((values - each(centre)) ** 2) / count))
    unit = jnp.where(unit > 0, unit, 1)
    values = (values - each(centre)) / each(unit)

    def newton(point: Array) -> _Newton:
        odds = each(point[0]) * values + each(point[1])
        probability = jax.nn.sigmoid(odds)
        error, curve = probability - target, probability * (1 - probability)
        terms = jnp.stack(
            [
                jnp.logaddexp(0, odds) - target * odds,
                error * values,
                error,
                curve * values**2,
                curve * values,
                curve,
            ]
        )
        loss, by_slope, by_level, a, b, c = jax.vmap(total)(terms) / count
        a, c = a + RIDGE, c + RIDGE
        step = jnp.stack([b * by_level - c * by_slope, b * by_slope - a * by_level]) / (a * c - b * b)
        return _Newton(point, loss, step, -(step[0] * by_slope + step[1] * by_level))

    def improve(search: _Search) -> _Search:
        at = search.at
        found, halved = newton(at.point + at.step), at._replace(step=at.step / 2, promise=at.promise / 2)
        is_better = found.loss <= at.loss + LOSS_ROUNDING
        at = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), found, halved)
        return constant(_Search(at, search.steps + 1))

    def is_due(search: _Search) -> Array:
        return (search.at.promise > LEAST_GAIN).any() & (search.steps < MOST_STEPS)

    mean = jnp.clip(total(target) / count, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    flat, endless = (
        jnp.stack([jnp.full_like(mean, LEAST_SLOPE), jax.scipy.special.logit(mean)]),
        jnp.full_like(mean, jnp.inf),
    )
    start = _Search(_Newton(flat, loss=endless, step=0 * flat, promise=endless), jnp.int32(0))
    point = lax.while_loop(is_due, improve, constant(start)).at.point
    # At the optimum, one more step changes nothing, and has the optimum's derivative. Two have its second.
    point = lax.fori_loop(0, 2, lambda _, point: point + newton(point).step, point)
    slope, level = jnp.where(point[0] < LEAST_SLOPE, flat, point)
    return slope / unit, level - slope * centre / unit


def log_probabilities(odds: Array, scheme: Scheme, present: Array) -> Array:
    """Each class's, from each problem's log odds. A class without weight gets next to none."""
    xp = namespace(odds)
    if scheme.classes == 2:
        return -xp.logaddexp(0, odds * np.array([1, -1]))
    if scheme.pairwise:
        scores = xp.log(xp.maximum(_couple(xp.exp(-xp.logaddexp(0, -odds)), scheme, present), 1e-300))
    else:
        scores = -xp.logaddexp(0, -odds)
    scores = xp.where(present, scores, constant(scores).min(axis=1, keepdims=True) - ABSENT_DROP)
    scores = scores - constant(scores).max(axis=1, keepdims=True)
    return scores - xp.log(xp.exp(scores).sum(axis=1, keepdims=True))


def _couple(wins: Array, scheme: Scheme, present: Array) -> Array:
    """The p of sum one that minimises sum (r_ji p_i - r_ij p_j)^2, where i beats j with chance r_ij."""
    xp, eye = namespace(wins), np.eye(scheme.classes)
    r = xp.clip(wins, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)[:, scheme.pair_of]
    both = present & present[:, None]
    r = xp.where(np.tri(scheme.classes, dtype=bool), 1 - r, r) * (both * (1 - eye))
    # Adding (sum p)^2 leaves the direction of the minimum as it is, and makes the matrix definite.
    Q = eye * ((r**2).sum(axis=1) + ~present)[:, None] - r * r.transpose(0, 2, 1) + both
    p = xp.linalg.solve(Q, xp.broadcast_to(present[:, None] * 1.0, (len(Q), scheme.classes, 1)))[..., 0]
    return p / p.sum(axis=1, keepdims=True)
