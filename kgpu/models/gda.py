"""Generalised discriminant analysis: Fisher's discriminant in feature space.

With Y the classes' centred indicators in an orthonormal basis, Z = (K + r)^-1 Y spans the discriminant axes,
and M = Y'K Z has the inertias as its eigenvalues. Fisher's rule needs only Z and M, not M's eigenvectors, so
it stays smooth where inertias tie.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kgpu.core.arrays import Array, Tree, constant, is_traced, namespace
from kgpu.core.checks import Checks, check_integer
from kgpu.core.compile import program
from kgpu.core.labels import Labels
from kgpu.core.precision import Double
from kgpu.core.pytree import pytree, replace, static
from kgpu.kernels.base import Kernel, root_of_weights
from kgpu.kernels.precomputed import Precomputed
from kgpu.kernels.radial import RBF
from kgpu.models.classifier import Classifier, without_absent
from kgpu.models.inputs import Weighed, check_classes
from kgpu.models.model import Model
from kgpu.models.pca import KernelPCA
from kgpu.models.spectral import Answer, SpectralLearner
from kgpu.spectral.space import Space, Whole
from kgpu.spectral.spectrum import Spectrum, cholesky_solve, extremes

# What leave-one-out chooses from.
RIDGES = 10.0 ** np.arange(-12, 0.25, 0.5)
# From this ridge up, the null space of the matrix does no harm and needs no cutting.
SAFE_RIDGE = 1e-9
# Up to this size `eigh` is quick, and gives the rank as well.
CHOLESKY_SIZE = 512
# The least share of the scatter along an axis that counts as within the classes.
LEAST_SCATTER = 1e-10
# Axes with less inertia than this do not exist.
LEAST_INERTIA = 1e-12
# Entries of the eigenvectors that leave-one-out holds at a time.
SLAB_ENTRIES = 1 << 22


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

    def answer(
        self, space: Space, spectrum: Spectrum | None, target: Array, weight: Array, data: Weighed
    ) -> Answer:
        return _answer(self, len(data.labels), space, spectrum, target, weight)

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
def _answer(
    learner: GDA, classes: int, space: Space, spectrum: Spectrum | None, label: Array, weight: Array
) -> Answer:
    member = label[:, None] == jnp.arange(classes)
    totals, matrix = weight @ member, space.matrix
    present, prior = totals > 0, totals / totals.sum()
    # A reflection that takes the first axis to the priors' roots has the contrasts as its other columns.
    normal = root_of_weights(prior).at[0].add(1)
    contrasts = (jnp.eye(classes) - jnp.outer(normal, normal) / normal[0])[:, 1:]
    contrasts *= (present * lax.rsqrt(jnp.where(present, totals, 1)))[:, None]
    Y = space.root[:, None] * (member @ contrasts)
    right, rows, ridge, rank = space.lift(Y), jnp.count_nonzero(weight), learner.ridge, None

    def by_spectrum(spectrum: Spectrum, ridge: Array) -> tuple[Array, Array, Array]:
        floor, largest = spectrum.floor(rows), spectrum.largest(matrix)
        cut = 0.0 if learner.cutoff is None else constant(learner.cutoff * largest)
        kept = spectrum.values >= jnp.maximum(floor, cut)
        if ridge is None:
            ridge = _leave_one_out(
                constant(space), spectrum, kept, constant(member - prior), constant(weight)
            )
        is_uncut = (cut == 0) & (ridge >= SAFE_RIDGE) & (largest > floor)
        used = kept | (is_uncut & (spectrum.values > -floor))
        return spectrum.solve(matrix, ridge * largest, used, right), ridge, kept.sum()

    if spectrum is not None:
        solution, ridge, rank = by_spectrum(spectrum, ridge)
    else:
        largest, least = extremes(matrix)
        solution, works = cholesky_solve(matrix, ridge * largest, right)
        works &= (ridge >= SAFE_RIDGE) & (least > -SAFE_RIDGE * largest)
        solution = lax.cond(
            works, lambda: solution, lambda: by_spectrum(Spectrum.of(matrix, space.noise), ridge)[0]
        )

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
    inertia = jnp.clip(inertia * exists, 0, 1)
    return Answer(solution, 0.0, inertia.sum(), (Rule(axes, slopes, levels, present), inertia, ridge, rank))


def _leave_one_out(space: Space, spectrum: Spectrum, kept: Array, indicators: Array, weight: Array) -> Array:
    """The ridge whose regression on the centred indicators best predicts each row from the others."""
    values = jnp.where(kept, spectrum.values, 1)
    targets, shifts = space.root[:, None] * indicators, RIDGES * spectrum.values[0]
    is_whole = isinstance(space, Whole)
    # The left singular vectors of F, which on a basis are made a few rows at a time.
    turn: Any = None if is_whole else kept * spectrum.vectors * lax.rsqrt(values)
    parts = (kept * spectrum.vectors if is_whole else turn).T @ space.lift(targets)
    missed = kept[:, None] * shifts / (values[:, None] + shifts)
    missed_parts = (missed[:, :, None] * parts[:, None]).reshape(len(parts), -1)

    def errors(row: tuple[Array, Array, Array]) -> Array:
        vector, target, own = row
        vector = kept * vector if is_whole else vector @ turn
        residual = target - vector @ parts + (vector @ missed_parts).reshape(len(RIDGES), -1)
        # Of a row with more weight than one, only one is left out.
        copies = jnp.maximum(own, 1)
        spare = jnp.maximum(copies - own / weight.sum() - vector @ vector, 0) + vector**2 @ missed
        return jnp.where(own > 0, (residual**2).sum(axis=1) * (copies / spare) ** 2, 0)

    source = spectrum.vectors if is_whole else space.features.T  # type: ignore[attr-defined]
    batch = min(len(weight), max(1, SLAB_ENTRIES // max(missed_parts.shape)))
    totals = lax.map(errors, (source, targets, weight), batch_size=batch).sum(axis=0)
    return jnp.asarray(RIDGES)[jnp.where(jnp.isnan(totals), jnp.inf, totals).argmin()]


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

    def transform(self, X: Any) -> jax.Array:
        """Shape (rows, axes): the projection on unit axes in feature space, about the training mean."""
        return self._evaluate(X, _project, self.rule)

    def decision_function(self, X: Any) -> jax.Array:
        """Fisher's rule in the projection: the log odds of `classes[1]`, or each class's log probability."""
        return self._evaluate(X, _decisions, self.rule)

    def predict_proba(self, X: Any) -> jax.Array:
        """Shape (rows, classes), from Gaussian classes with one covariance in the projection."""
        return self._evaluate(X, _probabilities, self.rule)

    def _describe(self) -> str:
        return f"{len(self.labels)} classes, {np.shape(self.inertia)[-1]} axes"


def _project(values: Array, rule: Rule) -> Array:
    return values @ rule.axes


def _log_probabilities(values: Array, rule: Rule) -> Array:
    xp, scores = namespace(values), without_absent(values @ rule.slopes + rule.levels, rule.present)
    scores = scores - scores.max(axis=1, keepdims=True)
    return scores - xp.log((rule.present * xp.exp(scores)).sum(axis=1, keepdims=True))


def _decisions(values: Array, rule: Rule) -> Array:
    scores = _log_probabilities(values, rule)
    return scores[:, 1] - scores[:, 0] if len(rule.present) == 2 else scores


def _probabilities(values: Array, rule: Rule) -> Array:
    return rule.present * namespace(values).exp(_log_probabilities(values, rule))
