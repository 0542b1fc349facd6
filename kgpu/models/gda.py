"""Generalised discriminant analysis: Fisher's discriminant in feature space.

With Y the classes' centred indicators in an orthonormal basis, Z = (K + r)^-1 Y spans the discriminant axes,
and M = Y'K Z has the inertias as its eigenvalues. Fisher's rule needs only Z and M, not M's eigenvectors, so
it stays smooth where inertias tie. Its scores are then scaled to fit the rows' leave-one-out projections,
which scatter as new rows will.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, constant, is_traced, namespace
from kgpu.core.checks import Checks, check_integer
from kgpu.core.compile import program
from kgpu.core.labels import Labels
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, replace, static
from kgpu.core.results import Result
from kgpu.kernels.base import Kernel, root_of_weights
from kgpu.kernels.precomputed import Precomputed
from kgpu.kernels.radial import RBF
from kgpu.models.classifier import Classifier, without_absent
from kgpu.models.inputs import Weighed, check_classes
from kgpu.models.model import Model
from kgpu.models.pca import KernelPCA
from kgpu.models.spectral import Answer, Rows, SpectralLearner
from kgpu.spectral.regression import by_cholesky, by_spectrum, held_out_errors
from kgpu.spectral.space import Space
from kgpu.spectral.spectrum import Spectrum
from kgpu.spectral.temperature import inverse_temperature, log_loss
from kgpu.spectral.twins import HeldOut

# Without a ridge, and with this many rows for each dimension, Fisher's own probabilities stand, as in LDA,
# unless they are so sure that their held-out log loss exceeds the best by this factor and this much.
CLASSICAL_ROWS, CLASSICAL_FACTOR, CLASSICAL_LOSS = 4, 1.1, 0.02
# Up to this size `eigh` is quick, and gives the rank as well.
CHOLESKY_SIZE = 512
# The least share of the scatter along an axis that counts as within the classes.
LEAST_SCATTER = 1e-10
# Axes with less inertia than this do not exist.
LEAST_INERTIA = 1e-12


@pytree
class GDA(SpectralLearner):
    """The axes in feature space with the greatest inertia: between-class scatter over total scatter.

    Attributes:
        n_components: how many axes to keep, and to classify on. None is one fewer than the classes.
        cutoff: drop the centred Gram matrix's eigenvalues below this share of the largest. None keeps its
            numerical rank.
        ridge: added to those eigenvalues, as a share of the largest. None picks it by leave-one-out. With a
            ridge and no cutoff, a large fit uses a Cholesky factor, and is many times faster.
        basis: fit on at most this many rows, chosen to span the data, in memory of rows x basis.
    """

    kernel: Kernel = RBF()
    n_components: int | None = static(default=None)
    cutoff: Any = None
    ridge: Any = None
    basis: int | None = static(default=None)

    target = "classes"
    cheap_fields = ("ridge", "cutoff", "n_components")
    holds_out = True

    def checked(self, data: Weighed, checks: Checks) -> "GDA":
        check_classes(data.class_totals, checks)
        count = len(data.labels) - 1 if self.n_components is None else self.n_components
        check_integer("n_components", count, 1)
        if count >= len(data.labels):
            raise ValueError(
                f"n_components is {count}, but {len(data.labels)} classes "
                f"give at most {len(data.labels) - 1} axes"
            )
        cutoff, ridge = (
            None if value is None else checks.number(name, value, sign="non-negative")
            for name, value in (("cutoff", self.cutoff), ("ridge", self.ridge))
        )
        if cutoff is not None:
            checks.require(
                constant(cutoff) <= 1, "cutoff is a share of the largest eigenvalue, so it must be at most 1"
            )
        elif isinstance(data.kernel, Precomputed):  # Its model could not find its rank later.
            cutoff = np.float64(0)
        return replace(self, n_components=count, cutoff=cutoff, ridge=ridge)

    def needs_spectrum(self, size: int, is_shared: bool) -> bool:
        return (
            is_shared
            or size <= CHOLESKY_SIZE
            or self.ridge is None
            or self.cutoff is not None
            or self.basis is not None
        )

    def answer(self, space: Space, spectrum: Spectrum | None, rows: Rows, data: Weighed) -> Answer:
        return _answer(self, len(data.labels), space, spectrum, rows)

    def model(self, fields: dict[str, Any], rest: Tree, data: Weighed) -> "GDAModel":
        rule, inertia, ridge, rank = rest
        weight = data.weight[fields["support"]] if rank is None else None
        return GDAModel(
            **fields,
            rule=Rule(Double(rule.axes), Double(rule.slopes), Double(rule.levels), rule.present),
            inertia=inertia,
            ridge=ridge,
            known_rank=rank,
            weight=weight,
            labels=data.labels,
        )


class Rule(NamedTuple):
    """From the expansion's values z: the projection is z @ axes, and the log odds z @ slopes + levels."""

    axes: Any
    slopes: Any
    levels: Any
    present: Array


@program(static_argnums=1)
def _answer(learner: GDA, classes: int, space: Space, spectrum: Spectrum | None, rows: Rows) -> Answer:
    member, weight = rows.target[:, None] == jnp.arange(classes), rows.weight
    totals = weight @ member
    present, prior = totals > 0, totals / totals.sum()
    # A reflection that takes the first axis to the priors' roots has the contrasts as its other columns.
    normal = root_of_weights(prior).at[0].add(1)
    contrasts = (jnp.eye(classes) - jnp.outer(normal, normal) / normal[0])[:, 1:]
    contrasts *= (present * lax.rsqrt(jnp.where(present, totals, 1)))[:, None]
    Y = space.root[:, None] * (member @ contrasts)
    held_out = HeldOut.of(rows.twins, member, weight)
    if spectrum is None:
        fit = by_cholesky(learner.ridge, space, Y, held_out)
    else:
        fit = by_spectrum(learner.ridge, learner.cutoff, space, spectrum, Y, held_out, member - prior)
    solution = fit.solution

    between = Y.T @ space.values(solution)
    between = (between + between.T) / 2
    inertia, turn = Spectrum.of(between).leading(between, learner.n_components or 0)
    exists = inertia > LEAST_INERTIA
    lengths = space.squared_norms(solution @ turn)
    # The later classes lie on the positive side, on the whole.
    sign = jnp.where(jnp.sqrt(jnp.arange(classes)) * prior @ (contrasts @ turn) < 0, -1, 1)
    axes = turn * sign * exists * lax.rsqrt(jnp.where(exists, lengths, 1))
    if learner.n_components == classes - 1:
        within = jnp.linalg.inv((1 + LEAST_SCATTER) * jnp.eye(classes - 1) - between)
    else:
        within = turn / (1 + LEAST_SCATTER - inertia) @ turn.T
    slopes = totals.sum() * within @ contrasts.T
    levels = jnp.log(jnp.where(present, prior, 1)) - ((between @ contrasts.T) * slopes).sum(axis=0) / 2

    scores = (member @ contrasts - held_out_errors(space, held_out, fit.smoothed)) @ slopes + levels
    observed = member, present, weight / totals.sum()
    factor = inverse_temperature(scores, *observed, held_out.count)
    stands = ~exists.any()
    if learner.ridge is not None:
        own, best = (log_loss(constant(t * scores), *constant(observed)) for t in (1, factor))
        is_classical = (fit.ridge == 0) & (CLASSICAL_ROWS * fit.rank <= held_out.count)
        stands |= is_classical & ((factor >= 1) | (own <= CLASSICAL_FACTOR * best + CLASSICAL_LOSS))
    factor = jnp.where(stands, 1, factor)
    rule, inertia = Rule(axes, factor * slopes, factor * levels, present), jnp.clip(inertia * exists, 0, 1)
    rank = None if spectrum is None else fit.rank
    return Answer(solution, 0.0, inertia.sum(), fit.error, (rule, inertia, fit.ridge, rank))


@pytree
class GDAModel(Model, Classifier):
    """What `GDA.fit` returns.

    Attributes:
        inertia: of each axis, largest first. An axis that the data cannot give has none, and is zero.
        ridge: the one used.
    """

    rule: Rule
    inertia: Array
    ridge: Array
    known_rank: Array
    weight: Array  # of the points, if the rank has yet to be found
    labels: Labels = static()

    @functools.cached_property
    def rank(self) -> Any:
        """How many eigenvalues were kept. After a Cholesky fit, asking for it costs a decomposition."""
        rank = self.known_rank
        if rank is None:
            self.require_single()
            rank = (
                KernelPCA(self.kernel).fit(self.expansion.points, sample_weight=self.weight).eigenvalues > 0
            ).sum()
        return rank if is_traced(rank) or np.ndim(rank) else int(rank)

    def compact(self) -> "GDAModel":
        model = super().compact()
        kept = self.expansion.coef.value.any(axis=1)
        return model if self.weight is None else replace(model, weight=np.asarray(self.weight)[kept])

    def transform(self, X: Any) -> Result:
        """Shape (rows, axes): the projection on unit axes in feature space, about the training mean."""
        return self._evaluate(X, _project, self.rule)

    def decision_function(self, X: Any) -> Result:
        """Fisher's rule in the projection: the log odds of `classes[1]`, or each class's log probability."""
        return self._evaluate(X, _decisions, self.rule)

    def predict_proba(self, X: Any) -> Result:
        """Shape (rows, classes), from Fisher's rule, at the temperature that fits held-out rows."""
        return self._evaluate(X, _probabilities, self.rule)

    def _describe(self) -> str:
        return f"{len(self.labels)} classes, {np.shape(self.inertia)[-1]} axes"


def _project(values: Array, rule: Rule) -> Array:
    return values @ rule.axes


def _log_probabilities(values: Array, rule: Rule) -> Array:
    xp, scores = namespace(values), without_absent(values @ rule.slopes + rule.levels, rule.present)
    scores = scores - constant(scores).max(axis=1, keepdims=True)
    return scores - xp.log((rule.present * xp.exp(scores)).sum(axis=1, keepdims=True))


def _decisions(values: Array, rule: Rule) -> Array:
    scores = _log_probabilities(values, rule)
    return scores[:, 1] - scores[:, 0] if len(rule.present) == 2 else scores


def _probabilities(values: Array, rule: Rule) -> Array:
    return rule.present * namespace(values).exp(_log_probabilities(values, rule))
