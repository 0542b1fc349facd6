"""What GDA, kernel PCA and kernel ridge share: from data to a `Space`, and from a solution to a model."""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kgpu.core.arrays import Array, Tree, ceil_div, constant, is_traced, namespace, pad_rows
from kgpu.core.checks import Checks, check_integer
from kgpu.core.compile import program
from kgpu.core.derivatives import is_differentiated, with_scaled_tangents
from kgpu.core.devices import device_memory
from kgpu.core.placement import fetch
from kgpu.core.precision import Double
from kgpu.core.progress import Progress
from kgpu.core.pytree import replace
from kgpu.core.seal import in_float64
from kgpu.core.sparse import Sparse
from kgpu.core.threads import heed_stop, watched
from kgpu.gram.operator import Gram
from kgpu.gram.precision import SMALL, Precision
from kgpu.kernels.precomputed import Precomputed
from kgpu.models.expansion import Expansion
from kgpu.models.inputs import Data, Weighed
from kgpu.models.learner import Fitted, Learner, Request, by_matrix
from kgpu.models.model import PLAIN, model_fields, origin_for, points_of
from kgpu.solvers.status import Info, Status
from kgpu.spectral.primal import make_primal
from kgpu.spectral.rounding import probes_for, unit_of_rounding
from kgpu.spectral.routes import Route, make_space
from kgpu.spectral.space import MOST_ERROR, Space
from kgpu.spectral.spectrum import EPS, Spectrum, is_few, most_eigh_rows
from kgpu.spectral.twins import find_twins

# From this many rows, a fit may take a second.
LONG_ROWS = 2000
# Rows are padded to a multiple of this, or of the power of two that gives so many sizes to an octave.
LEAST_STEP, OCTAVE_SIZES = 32, 64


class Answer(NamedTuple):
    """What a learner makes of a space. `rest` is for its model's own fields."""

    solution: Array
    intercept: Array  # besides that of the centring
    objective: Array
    error: Array  # roughly, the relative error that rounding may have caused
    rest: Tree
    dual: Array = None  # for `Space.expand`


class Rows(NamedTuple):
    """The rows of a space, with padding of no weight."""

    index: Array
    weight: Array
    target: Array
    twins: Array  # from `find_twins`, if the learner holds rows out


class SpectralLearner(Learner):
    """Its methods but for `checked` run inside `in_float64`."""

    basis: int | None

    holds_out: ClassVar[bool] = False

    @property
    def is_centred(self) -> bool:
        return True

    @property
    def eigenvalues_used(self) -> int | None:
        """How many of the largest, if not all."""
        return None

    @abc.abstractmethod
    def checked(self, data: Weighed, checks: Checks) -> Any:
        """This learner, with its numbers checked."""

    @abc.abstractmethod
    def needs_spectrum(self, size: int, is_shared: bool) -> bool:
        """Whether to decompose a matrix of this size. `is_shared` says that other fits would use that too."""

    @abc.abstractmethod
    def answer(self, space: Space, spectrum: Spectrum | None, rows: Rows, data: Weighed) -> Answer: ...

    @abc.abstractmethod
    def model(self, fields: dict[str, Any], rest: Tree, data: Weighed) -> Any: ...

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        init: Any = None,
        progress: bool | None = None,
        classes: Any = None,
    ) -> Any:
        """Fit a model to the rows of X and their labels or targets y.

        The fit is direct, so it has no use for `init`, and its `progress` bar shows only the time.

        Args:
            sample_weight: a weight of 2 is the same as the row given twice.
            classes: a classifier's possible labels; needed only when y is traced.
        """
        checks = Checks()
        data = Data.of(X, y, self, classes, checks).weigh(self.kernel, sample_weight, checks)
        rows = np.arange(len(data.weight)) if is_traced(data.weight) else np.flatnonzero(data.weight)
        (learner,), route = _admit([self], data, rows, checks)
        is_compact = not is_traced(self, data)
        arguments = learner, route, data, rows, checks.passed, is_differentiated(data.weight), is_compact
        if is_compact:
            model = _patiently(len(rows), progress, _fit, *arguments)
        else:
            model = in_float64(_fit, *arguments)
        model.info.report()
        return replace(model, expansion=replace(model.expansion, kernel=data.kernel))

    @classmethod
    def fit_each(cls, requests: Sequence[Request], X: Any, y: Any, *, many: bool = False) -> Iterator[Fitted]:
        plain = Data.of(X, y, requests[0].learner, None, Checks())
        for run in by_matrix(requests):
            data = plain.weigh(run[0].learner.kernel, run[0].weight, Checks())
            rows = np.flatnonzero(data.weight)
            learners, route = _admit([learner for learner, _ in run], data, rows, Checks())
            heed_stop()
            shared = _patiently(len(rows), False, _decompose, learners, route, data, rows, np.False_)
            finish = functools.partial(_finish, shared)  # Not an argument, so its arrays stay on the device.
            for learner in learners:
                model = in_float64(finish, learner, data, np.True_, np.False_, True)
                yield Fitted(replace(model, expansion=replace(model.expansion, kernel=data.kernel)))


def _patiently(rows: int, progress: bool | None, function: Callable[..., Tree], *args: Tree) -> Tree:
    """`in_float64` for known values. If that may take long, it shows a bar and gives way to Ctrl-C."""
    call = functools.partial(in_float64, function, *args)
    with Progress(progress, "fit") as bar:
        if rows < LONG_ROWS:
            return call()
        return watched(lambda: jax.block_until_ready(call()), functools.partial(bar.update, 0))


def _admit(
    learners: Sequence[Any], data: Weighed, rows: np.ndarray, checks: Checks
) -> tuple[list[Any], Route]:
    """These learners checked, and the route that they share. Work beyond the device is refused."""
    first, count, width = learners[0], len(rows), data.X.shape[1]
    if first.basis is not None:
        check_integer("basis", first.basis, 1)
    learners = [replace(learner.checked(data, checks), kernel=None) for learner in learners]
    route = Route.of(data.kernel, data.X.value, rows, first.basis, first.is_centred)
    needed, side = route.bytes(count, width, first.basis), route.side(_padded(count), width, first.basis)
    if needed > (available := device_memory()):
        fault = f"needs about {needed / 1e9:,.1f} GB, but the device has {available / 1e9:,.1f} GB free"
    elif side > most_eigh_rows() and (used := _eigenvalues_used(learners, side)) and not is_few(used, side):
        fault = _beyond_eigh()
    else:
        return learners, route
    raise _refusal(first, count, fault)


def _beyond_eigh() -> str:
    return f"needs every eigenvalue, which a GPU finds for at most {most_eigh_rows():,} rows"


def _refusal(learner: SpectralLearner, rows: int, fault: str) -> ValueError:
    way_out = "basis=2000, say, to fit on that many rows" if learner.basis is None else "a smaller basis"
    return ValueError(f"{type(learner).__name__} on {rows:,} rows {fault}: pass {way_out}")


def _padded(count: int) -> int:
    """A little padding lets folds share a program. A size class would treble the time of `eigh`."""
    step = max(LEAST_STEP, (1 << count.bit_length()) // (2 * OCTAVE_SIZES))
    return ceil_div(count, step) * step


def _eigenvalues_used(learners: Sequence[SpectralLearner], side: int) -> int:
    """How many of the largest these learners need, of a matrix with this side."""
    is_needed = any(learner.needs_spectrum(side, len(learners) > 1) for learner in learners)
    return is_needed * max(learner.eigenvalues_used or side for learner in learners)


class _Shared(NamedTuple):
    space: Space
    spectrum: Spectrum | None
    is_finite: Array
    careful: Array
    rows: Rows
    origin: Array


def _decompose(
    learners: Sequence[SpectralLearner], route: Route, data: Weighed, rows: np.ndarray, weight_moves: Array
) -> _Shared:
    first, X, count, size = learners[0], data.X, len(rows), _padded(len(rows))
    is_centred, basis = first.is_centred, first.basis and min(first.basis, size)
    weight = pad_rows(data.weight[rows], size)
    index = namespace(rows).pad(rows, (0, size - count), mode="edge").astype(np.int32)
    origin, is_given = (
        origin_for(data.kernel, X, data.weight, is_centred),
        isinstance(data.kernel, Precomputed),
    )
    unit = unit_of_rounding(X, rows) if is_given or route is Route.PRIMAL else np.float64(EPS)
    if route is Route.PRIMAL:
        dense, centre = _dense(fetch(X, index)), np.zeros(X.shape[1]) if origin is None else origin
        space, is_finite = make_primal(is_centred, basis, dense - centre, centre, index, weight, unit)
        careful = np.int32(Precision.WIDE)
    else:
        gram = Gram.of(data.kernel, X if origin is None else X - origin, count, float32=False)
        probes = None if is_given else probes_for(X, data.weight, rows)
        space, is_finite, careful = make_space(
            route, is_centred, basis, gram, index, weight, weight_moves, unit, probes
        )
    used = _eigenvalues_used(learners, len(space.matrix))
    spectrum = space.spectrum(used) if used or space.is_diagonal else None
    twins = find_twins(X, index, unit if is_given else EPS) if first.holds_out else None
    return _Shared(
        space, spectrum, is_finite, careful, Rows(index, weight, data.target[index], twins), origin
    )


def _dense(X: Array) -> Array:
    if not isinstance(X, Sparse):
        return X
    if not is_traced(X):
        return X.to_scipy().toarray()
    return jnp.zeros((len(X), X.width + 1)).at[np.arange(len(X))[:, None], X.index].add(X.values)[:, :-1]


def _fit(
    learner: SpectralLearner,
    route: Route,
    data: Weighed,
    rows: np.ndarray,
    valid: Array,
    weight_moves: Array,
    is_compact: bool,
) -> Any:
    if is_traced(valid):  # An invalid fit's matrix is zeroed, which would leave its derivatives zero too.
        learner, data = with_scaled_tangents((learner, data), jnp.where(valid, 1.0, np.nan))
    shared = _decompose([learner], route, data, rows, weight_moves)
    return _finish(shared, learner, data, valid, weight_moves, is_compact)


def _finish(
    shared: _Shared,
    learner: SpectralLearner,
    data: Weighed,
    valid: Array,
    weight_moves: Array,
    is_compact: bool,
) -> Any:
    rows, origin = shared.rows, shared.origin
    answer = learner.answer(shared.space, shared.spectrum, rows, data)
    directions = _expand(shared.space, answer.solution, rows.index, answer.dual)
    found = directions, answer._replace(solution=None, dual=None), shared.is_finite, shared.careful
    (support, coef, intercept, normals), answer, is_finite, careful = (
        found if is_traced(found) else jax.device_get(found)
    )
    xp = namespace(coef)
    if learner.basis is None:
        coef = xp.where(is_finite & ((rows.weight > 0)[:, None] | weight_moves), coef, 0)
    is_solved = xp.isfinite(coef.sum()) & ~xp.isnan(answer.error)
    if is_compact and is_finite and not is_solved and len(shared.space.matrix) > most_eigh_rows():
        raise _refusal(learner, int(np.count_nonzero(rows.weight)), _beyond_eigh())
    status = xp.where(answer.error > MOST_ERROR, Status.IMPRECISE, Status.CONVERGED)
    status = xp.where(valid, xp.where(is_finite & is_solved, status, Status.OVERFLOW), Status.INVALID_INPUT)
    failure = xp.where(status < Status.OVERFLOW, 1.0, np.nan)
    if is_compact:
        kept = np.flatnonzero(coef.any(axis=1))
        kept = kept[np.argsort(support[kept])]
        support, coef = support[kept], coef[kept]
    points, group = fetch(points_of(data.kernel, data.X), support), 0 * support
    expansion = Expansion(
        kernel=None,  # type: ignore[arg-type]
        points=points,
        coef=coef,
        group=group,
        dormant=None if is_compact else weight_moves & (data.weight[support] == 0),
        precision=careful,
        careful=careful,
        groups=1,
        is_small=len(rows.index) < SMALL,
    )
    gap = xp.where(status == Status.IMPRECISE, xp.minimum(constant(answer.error), 1), 0) * failure
    info = Info(status.astype(np.int32), gap, answer.objective * failure, np.int32(0))
    intercept = (intercept + answer.intercept) * failure
    fields = model_fields(data, PLAIN, origin, support, expansion, intercept, info)
    if normals is not None:
        offsets = intercept if origin is None else intercept - normals @ origin
        fields |= {"normals": Double(normals * failure), "offsets": Double(offsets)}
    return learner.model(fields, answer.rest, data)


@program()
def _expand(space: Space, solution: Array, rows: Array, dual: Array) -> tuple[Array, Array, Array, Array]:
    return *space.expand(solution, rows, dual), space.normals(solution)
