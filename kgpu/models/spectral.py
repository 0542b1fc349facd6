"""What GDA, kernel PCA and kernel ridge share: from the door to a `Space`, and from a solution to a model."""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from kgpu.core.arrays import Array, Tree, ceil_div, is_traced, namespace, pad_rows
from kgpu.core.checks import Checks, check_integer
from kgpu.core.compile import program
from kgpu.core.derivatives import is_differentiated
from kgpu.core.devices import device_memory
from kgpu.core.placement import fetch
from kgpu.core.progress import Progress
from kgpu.core.pytree import replace
from kgpu.core.seal import in_float64
from kgpu.core.threads import heed_stop, watched
from kgpu.gram.operator import Gram
from kgpu.gram.precision import SMALL
from kgpu.models.expansion import Expansion
from kgpu.models.inputs import Data, Weighed
from kgpu.models.learner import Fitted, Learner, Request, by_matrix
from kgpu.models.model import PLAIN, model_fields, origin_for, points_of
from kgpu.solvers.status import Info, Status
from kgpu.spectral.space import Space, make_space
from kgpu.spectral.spectrum import Spectrum

# Square matrices, and matrices of rows by basis vectors, that a fit holds at once.
SQUARES, SLABS = 5, 2
# From this many rows, a fit may take a second.
LONG_ROWS = 2000
# Rows are padded to a multiple of this, or of the power of two that gives so many sizes to an octave.
LEAST_STEP, OCTAVE_SIZES = 32, 64


class Answer(NamedTuple):
    """What a learner makes of a space. `rest` is for its model's own fields."""

    solution: Array
    intercept: Array  # besides that of the centring
    objective: Array
    rest: Tree


class SpectralLearner(Learner):
    """Its methods but for `checked` run inside `in_float64`."""

    basis: int | None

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
    def answer(
        self, space: Space, spectrum: Spectrum | None, target: Array, weight: Array, data: Weighed
    ) -> Answer: ...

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
        learner, is_compact = _admit(self, data, checks), not is_traced(self, data)
        rows = np.arange(len(data.weight)) if is_traced(data.weight) else np.flatnonzero(data.weight)
        arguments = learner, data, rows, checks.passed, is_differentiated(data.weight), is_compact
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
            learners = [_admit(learner, data, Checks()) for learner, _ in run]
            heed_stop()
            rows = np.flatnonzero(data.weight)
            shared = _patiently(len(rows), False, _decompose, learners, data, rows, np.False_)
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


def _admit(learner: Any, data: Weighed, checks: Checks) -> Any:
    rows = len(data.weight) if is_traced(data.weight) else np.count_nonzero(data.weight)
    if learner.basis is not None:
        check_integer("basis", learner.basis, 1)
    side = rows if learner.basis is None else min(learner.basis, rows)
    needed = 8 * (SQUARES * side**2 + (learner.basis is not None) * SLABS * side * rows)
    if needed > (available := device_memory()):
        way_out = (
            "pass basis=2000, say, to fit on that many rows"
            if learner.basis is None
            else "pass a smaller basis"
        )
        raise ValueError(
            f"{type(learner).__name__} on {rows:,} rows needs about {needed / 1e9:,.0f} GB, "
            f"but the device has {available / 1e9:,.0f} GB: {way_out}"
        )
    return replace(learner.checked(data, checks), kernel=None)


class _Shared(NamedTuple):
    space: Space
    spectrum: Spectrum | None
    is_finite: Array
    careful: Array
    rows: Array
    weight: Array


def _decompose(
    learners: Sequence[SpectralLearner], data: Weighed, rows: np.ndarray, weight_moves: Array
) -> _Shared:
    first, count = learners[0], len(rows)
    # A little padding lets folds share a program. A size class would treble the time of `eigh`.
    step = max(LEAST_STEP, (1 << count.bit_length()) // (2 * OCTAVE_SIZES))
    size = ceil_div(count, step) * step
    weight = pad_rows(data.weight[rows], size)
    rows = namespace(weight).pad(rows, (0, size - count), mode="edge").astype(np.int32)
    origin = origin_for(data.kernel, data.X, data.weight, first.is_centred)
    gram = Gram.of(data.kernel, data.X if origin is None else data.X - origin, count, float32=False)
    space, is_finite, careful = make_space(
        first.is_centred, first.basis and min(first.basis, size), gram, rows, weight, weight_moves
    )
    spectrum, used = None, [learner.eigenvalues_used or size for learner in learners]
    if any(learner.needs_spectrum(len(space.matrix), len(learners) > 1) for learner in learners):
        spectrum = Spectrum.first(max(used), space.matrix, space.noise)
    return _Shared(space, spectrum, is_finite, careful, rows, weight)


def _fit(
    learner: SpectralLearner,
    data: Weighed,
    rows: np.ndarray,
    valid: Array,
    weight_moves: Array,
    is_compact: bool,
) -> Any:
    shared = _decompose([learner], data, rows, weight_moves)
    return _finish(shared, learner, data, valid, weight_moves, is_compact)


def _finish(
    shared: _Shared,
    learner: SpectralLearner,
    data: Weighed,
    valid: Array,
    weight_moves: Array,
    is_compact: bool,
) -> Any:
    target = data.target[shared.rows]
    answer = learner.answer(shared.space, shared.spectrum, target, shared.weight, data)
    found = _expand(shared.space, answer.solution, shared.rows), answer[1:], shared.is_finite, shared.careful
    (support, coef, intercept), (extra, objective, rest), is_finite, careful = (
        found if is_traced(found) else jax.device_get(found)
    )
    xp = namespace(coef)
    if learner.basis is None:
        coef = xp.where((shared.weight > 0)[:, None] | weight_moves, coef, 0)
    status = xp.where(
        valid,
        xp.where(is_finite & xp.isfinite(coef.sum()), Status.CONVERGED, Status.OVERFLOW),
        Status.INVALID_INPUT,
    )
    failure = xp.where(status == Status.CONVERGED, 1.0, np.nan)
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
        is_small=len(shared.rows) < SMALL,
    )
    origin = origin_for(data.kernel, data.X, data.weight, learner.is_centred)
    info = Info(status.astype(np.int32), 0 * failure, objective * failure, np.int32(0))
    fields = model_fields(data, PLAIN, origin, support, expansion, (intercept + extra) * failure, info)
    return learner.model(fields, rest, data)


@program()
def _expand(space: Space, solution: Array, rows: Array) -> tuple[Array, Array, Array]:
    return space.expand(solution, rows)
