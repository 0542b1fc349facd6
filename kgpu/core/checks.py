"""The door: users' numbers and matrices are converted and checked here, once."""

import contextlib
import functools
import operator
import sys
from typing import Any

import jax
import numpy as np

from kgpu.core.arrays import Array, constant, copied, is_traced, is_transforming, namespace
from kgpu.core.placement import home, is_resident, settled, to_host, unsharded
from kgpu.core.precision import FLOAT32_WHOLE, Double, default_float
from kgpu.core.scope import at_once
from kgpu.core.sparse import Sparse, carried

# A column beyond `FLOAT32_WHOLE` that spans fewer steps of float32 than this has lost what it held.
LEAST_LEVELS = 8


class Checks:
    """Conditions on the input. One that is known to fail raises; traced ones gather in `passed`."""

    def __init__(self, is_lenient: bool = False) -> None:
        self.passed: Array = np.True_
        self._is_lenient = is_lenient

    def suit(self, condition: Array, message: str) -> None:
        """`require`, for a value that is valid but may not suit these data. A lenient check only notes it."""
        if self._is_lenient:
            self.passed = self.passed & np.all(condition)
        else:
            self.require(condition, message)

    def require(self, condition: Array, message: str) -> None:
        """Require that every entry of `condition` holds."""
        if is_traced(condition):
            self.passed = condition.all() & self.passed
        elif not np.asarray(condition).all():
            raise ValueError(message)

    def or_nan(self, result: Array) -> Array:
        """`result`, or NaN throughout, in its derivatives too, if a traced condition failed."""
        return result * jax.numpy.where(self.passed, 1.0, np.nan) if is_traced(self.passed) else result

    def number(
        self,
        name: str,
        value: Any,
        *,
        sign: str = "any",
        infinite: bool = False,
        features: int | None = None,
    ) -> Array:
        """`value` as a float array. `sign` is "any", "positive" or "non-negative".

        With `features`, one number per feature is allowed too.
        """
        array = as_floats(name, value)
        if array.ndim and features is None:
            raise ValueError(f"{name} must be one number, but has shape {array.shape}; use jax.vmap for many")
        if array.ndim and array.shape != (features,):
            raise ValueError(
                f"{name} must be one number or one per feature ({features}), but has shape {array.shape}"
            )
        plain = constant(array)
        if is_traced(plain):
            self.passed = _and_has_qualities(sign, infinite, plain, self.passed)
            return array
        for quality, holds in _qualities(sign, infinite, plain).items():
            if not holds:
                raise ValueError(f"{name} must {quality}" + f", but is {plain}" * (quality != "not be NaN"))
        return array

    def matrix(self, name: str, value: Any, sparse: bool | None = False, *, empty: bool = False) -> Any:
        """`value` as a finite `Double` of rows by features, in float32 if that loses nothing, else float64.

        It is a `Sparse` instead if `sparse` is True, or is None and `value` is sparse and wide.
        With `empty` it may have no rows, and is then dense.
        """
        if isinstance(value, Sparse):
            return value if sparse is not False else Double(value.to_scipy().toarray())
        if (
            _is_scipy(value)
            and value.ndim == 2
            and value.shape[0]
            and (sparse or (sparse is None and Sparse.suits(value)))
        ):
            if value.dtype.kind not in "biuf" or not np.isfinite(value.tocoo().data).all():
                raise ValueError(
                    f"{name} contains NaN, infinity or complex values; drop or impute such values"
                )
            return Sparse.of(value)
        if sparse:
            dense = self.matrix(name, to_host(value) if is_resident(value) else value, empty=empty)
            return Sparse.of(dense.value) if dense.shape[0] else dense
        matrix = value if isinstance(value, Double) else carried(_as_matrix(name, value, empty))
        if getattr(matrix, "is_checked", False):
            return matrix
        array = constant(matrix.value)
        if is_traced(array):
            self.require(namespace(array).isfinite(array), f"{name} must be finite")
            return matrix
        with np.errstate(over="ignore", invalid="ignore"), _for(array):
            # One pass and no copy, for the usual case. It takes half the time of `sum`.
            suspect = not np.isfinite(home(array).einsum("ij->", array))
        if suspect and (bad := ~np.isfinite(array := to_host(array))).any():
            row, column = np.unravel_index(bad.argmax(), bad.shape)
            kind = "NaN" if np.isnan(array[row, column]) else "infinity (inf)"
            where = _place((row, column), column_names(value))
            raise ValueError(f"{name} contains {kind} at {where}; drop or impute such values")
        matrix.is_checked = True
        return matrix

    def resolved(self, name: str, given: Any, values: Array) -> None:
        """Refuse training data that JAX has rounded to a few levels. `values` is what `given` became."""
        if is_rounded(given):
            values = constant(values)
            with _for(values):
                is_fine = (_compiled_is_resolved if isinstance(values, jax.Array) else is_resolved)(values)
            self.require(
                is_fine,
                f"{name} has a column too far from zero for float32 to tell its values apart: pass {name} as "
                "a NumPy array (under jit, close over it), subtract its offset, or turn on jax_enable_x64",
            )

    def targets(self, value: Any, rows: int) -> Array:
        """A regressor's `y` as floats, with one entry or one row for each row of X."""
        if value is None:
            raise ValueError("y is missing: a regressor needs a target for each row")
        y = as_floats("y", value)
        if y.ndim not in (1, 2) or len(y) != rows:
            raise ValueError(f"y must have one entry per row of X ({rows}), but has shape {y.shape}")
        self.require(namespace(y).isfinite(y), "y contains NaN or infinity; drop those rows")
        return y

    def weights(self, value: Any, rows: int) -> Array:
        """`sample_weight` as one float per row."""
        if not rows:
            raise ValueError("X is empty: it has no rows")
        if value is None:
            return np.ones(rows)
        weight = as_floats("sample_weight", value)
        if weight.shape != (rows,):
            raise ValueError(
                f"sample_weight must have one entry per row of X ({rows}), but has shape {weight.shape}"
            )
        plain = constant(weight)
        self.require(namespace(plain).isfinite(plain), "sample_weight contains NaN or infinity")
        self.require(plain >= 0, "sample_weight contains negative values")
        self.require((plain > 0).any(), "sample_weight is all zero")
        return weight


def _qualities(sign: str, infinite: bool, array: Array) -> dict[str, Array]:
    xp = namespace(array)
    return {
        "not be NaN": ~xp.isnan(array).any(),
        f"be {sign}": sign == "any" or (array > 0 if sign == "positive" else array >= 0).all(),
        "be finite": infinite or xp.isfinite(array).all(),
    }


@jax.jit(static_argnums=(0, 1))
def _and_has_qualities(sign: str, infinite: bool, array: Array, passed: Array) -> Array:
    """One call, since outside `jit` each operation on a batch takes a tenth of a small fit."""
    return functools.reduce(operator.and_, _qualities(sign, infinite, array).values(), passed)


def is_rounded(value: Any) -> bool:
    """Whether JAX, with x64 off, may have taken digits from this array."""
    return (
        isinstance(value, jax.Array)
        and default_float() == np.float32
        and (value.dtype == np.float32 or is_traced(value))
    )


def is_resolved(values: Array) -> Array:
    """Whether float32 can tell apart the values of each column that is far from zero."""
    least, most = values.min(axis=0), values.max(axis=0)
    size = abs(most)
    is_blurred = most / 2 - least / 2 < size * (LEAST_LEVELS * np.finfo(np.float32).eps / 2)
    return ~(is_blurred & (size >= FLOAT32_WHOLE)).any()


_compiled_is_resolved = jax.jit(is_resolved)


def check_integer(name: str, value: Any, least: int) -> None:
    """Refuse a static value that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but is {value!r}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Refuse a static value that is not one of `choices`."""
    if is_traced(value) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")


def as_floats(name: str, value: Any) -> Array:
    """A float64 NumPy copy of `value` where it is known; in the caller's float type where it is traced."""
    if is_traced(value):
        return unsharded(namespace(value).asarray(value, default_float()))
    if value is None or isinstance(value, str):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    return _to_float(name, _to_array(name, value), np.float64).copy()


def column_names(value: Any) -> tuple[Any, ...] | None:
    """The column names of a DataFrame; None for anything else."""
    return tuple(value.columns) if hasattr(value, "columns") else None


def check_columns(value: Any, width: int, expected: tuple[Any, ...] | None, expected_width: int) -> None:
    """Refuse new rows whose columns are not those of the training data."""
    names = column_names(value)
    if names is not None and expected is not None and _comparable(names) != _comparable(expected):
        given, known = set(_comparable(names)), set(_comparable(expected))
        missing = [name for name in expected if _comparable(name) not in given]
        unseen = [name for name in names if _comparable(name) not in known]
        cause = f"missing {missing}, unexpected {unseen}" if missing or unseen else "the order differs"
        raise ValueError(f"X must have the columns seen at fit, {list(expected)}: {cause}")
    if width != expected_width:
        raise ValueError(f"X has {width} features (columns), but the model was fitted on {expected_width}")


def _comparable(name: Any) -> Any:
    """A name, or a tuple of them, in a form in which a missing one equals itself."""
    if isinstance(name, tuple):
        return tuple(map(_comparable, name))
    return name if isinstance(is_itself := name == name, bool | np.bool_) and is_itself else ...


def _as_matrix(name: str, value: Any, empty: bool) -> Array:
    if isinstance(value, jax.core.Tracer):
        array = as_floats(name, value)
    else:
        with _for(value):
            array = settled(value) if is_resident(value) and value.ndim == 2 else _to_array(name, value)
            fits = array.dtype == np.float32 or array.dtype.itemsize <= 2
            array = _to_float(name, array, np.float32 if fits else np.float64, column_names(value))
        if is_transforming() and not isinstance(value, jax.Array):
            array = copied(array)  # A traced model keeps every row, and a derivative may read them later.
    if array.ndim != 2:
        advice = f": use {name}.reshape(-1, 1) for one feature or {name}.reshape(1, -1) for one row"
        raise ValueError(
            f"{name} must be 2-D (rows by features), but has shape {array.shape}"
            + (advice if array.ndim == 1 else "")
        )
    if not (array.shape[1] and (len(array) or empty)):
        raise ValueError(f"{name} is empty: it has no {'features' if len(array) or empty else 'rows'}")
    return array


def _for(value: Any) -> Any:
    """A scope for work on a known array. On a resident one, JAX must do it at once and allow float64."""
    return at_once() if is_resident(value) else contextlib.nullcontext()


def _is_scipy(value: Any) -> bool:
    # A sparse matrix cannot exist unless its module is loaded, and loading it is slow.
    return bool((sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value))


def _to_array(name: str, value: Any) -> np.ndarray:
    if _is_scipy(value):
        return value.toarray()
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise ValueError(f"{name} has masked (missing) values; drop or impute them")
    try:
        return to_host(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def _to_float(name: str, array: Array, dtype: Any, names: tuple[Any, ...] | None = None) -> Array:
    if array.dtype.kind in "cmM":
        raise ValueError(f"{name} must hold real numbers, but has dtype {array.dtype}")
    try:
        return array.astype(dtype, copy=False)
    except (TypeError, ValueError) as error:
        where = f" at {_place(_first_misfit(array), names)}" if array.ndim in (1, 2) else ""
        raise ValueError(f"{name} must hold only numbers, with none missing: {error}{where}") from None


def _first_misfit(array: np.ndarray) -> tuple[int, ...]:
    """The index of the first entry that is no number."""
    for at in range(len(array)):
        try:
            array[at : at + 1].astype(float)
        except (TypeError, ValueError):
            return at, *(_first_misfit(array[at]) if array.ndim > 1 else ())
    return (0,)


def _place(index: tuple[Any, ...], names: tuple[Any, ...] | None) -> str:
    row, *columns = index
    return f"row {row}" + "".join(f", column {names[at] if names else int(at)!r}" for at in columns)
