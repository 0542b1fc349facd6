"""Labels, column names and other plain values, as JSON that keeps their types.

A file only picks a row of the tables here. It never names what is imported or called.
"""

import datetime
import decimal
import fractions
import functools
import importlib
import operator
import pathlib
import re
import reprlib
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

# The most bytes that an array of text may take, since its width is a number in the file.
MOST_TEXT_BYTES = 1 << 26

_TYPE_CODE = re.compile(r"[<>|](O|b1|[iufcUS]\d{1,9}|[Mm]8(\[\w+\])?)", re.ASCII)
_NAMED_TYPES: dict[str, np.dtype] = {
    "text": np.dtypes.StringDType(),
    **{np.dtype(kind).name: np.dtype(kind) for kind in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2)},
}


class NotPlain(ValueError):
    """A value has no place in the format."""


def write_dtype(dtype: np.dtype) -> str:
    name = "text" if dtype.kind == "T" else dtype.name if dtype.name in _NAMED_TYPES else dtype.str
    if name not in _NAMED_TYPES and not _TYPE_CODE.fullmatch(name):
        raise NotPlain(f"the format cannot hold the dtype {dtype}")
    return name


def read_dtype(name: str, count: int = 1) -> np.dtype:
    """The type of an array that will have `count` entries."""
    if name in _NAMED_TYPES:
        return _NAMED_TYPES[name]
    if not _TYPE_CODE.fullmatch(name):
        raise ValueError(f"unknown dtype {reprlib.repr(name)}")
    if (dtype := np.dtype(name)).kind in "US" and int(name[2:]) * 4 * count > MOST_TEXT_BYTES:
        raise ValueError(f"the dtype {name} is too wide")
    return dtype


def write_value(value: Any) -> Any:
    """None, a boolean or a string as itself; any other value as [tag, *parts]."""
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, np.generic):
        item = str(value) if isinstance(value, np.longdouble) else value.item()
        if not isinstance(item, np.generic):
            return ["numpy", write_dtype(value.dtype), write_value(item)]
    if type(value) is int:  # Many readers of JSON round the larger ones.
        return value if abs(value) < 2**53 else ["int", hex(value)]
    if type(value) is float:
        return ["float", repr(value)]
    # A value of pandas' cannot exist unless pandas is loaded.
    for tag, kind in (_STANDARD | (_of_pandas() if sys.modules.get("pandas") else {})).items():
        if type(value) is kind.type:
            return [tag, *map(write_value, kind.split(value))]
    raise NotPlain(
        f"the format cannot hold {reprlib.repr(value)}, of type {type(value).__qualname__}: "
        "use strings or numbers in its place"
    )


def read_value(written: Any) -> Any:
    """The inverse of `write_value`. For anything else it may raise any kind of error."""
    if written is None or type(written) in (bool, str, int):
        return written
    if type(written) is not list:
        raise ValueError(f"{reprlib.repr(written)} is not a value")
    tag, *parts = written
    build = _BUILDERS.get(tag) or (_of_pandas() if tag.startswith("pandas.") else _STANDARD)[tag].build
    return build(*map(read_value, parts))


class _Kind(NamedTuple):
    type: type
    split: Callable[[Any], Any]  # into simpler values
    build: Callable[..., Any]  # from those


def _float(text: str) -> float:
    # NaN equals nothing, so a column of that name is found only as the very object that pandas uses.
    return np.nan if text == "nan" else float(text)


def _numpy_scalar(name: str, item: Any) -> Any:
    return np.array([item], read_dtype(name)).reshape(())[()]


def _zone_of(moment: Any) -> Any:
    """None, the name of a time zone, or else its offset at this moment."""
    name = getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)
    if name and name in _zone_names():
        return name
    offset = moment.utcoffset()
    return None if offset is None else datetime.timedelta(seconds=offset.total_seconds())


def _zone(zone: Any) -> datetime.tzinfo | None:
    if not isinstance(zone, str):
        return None if zone is None else datetime.timezone(zone)
    if zone not in _zone_names():  # `ZoneInfo` would search for it, in packages too.
        raise ValueError(f"this system does not know the time zone {reprlib.repr(zone)}")
    return zoneinfo.ZoneInfo(zone)


_zone_names = functools.cache(zoneinfo.available_timezones)


def _clock(kind: Any) -> _Kind:
    return _Kind(
        kind,
        lambda value: (value.replace(tzinfo=None).isoformat(), _zone_of(value), value.fold),
        lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=_zone(zone), fold=fold),
    )


def _as_text(kind: Any) -> _Kind:
    return _Kind(kind, lambda value: [str(value)], kind)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "int": lambda text: int(text, 16),
    "float": _float,
    "numpy": _numpy_scalar,
}
_STANDARD = {
    "bytes": _Kind(bytes, lambda value: [value.hex()], bytes.fromhex),
    "complex": _Kind(complex, lambda value: (value.real, value.imag), complex),
    "tuple": _Kind(tuple, tuple, lambda *items: items),
    "frozenset": _Kind(frozenset, lambda value: sorted(value, key=repr), lambda *items: frozenset(items)),
    "decimal": _as_text(decimal.Decimal),
    # From text such as "1e999999999", a `Fraction` would work out every digit.
    "fraction": _Kind(
        fractions.Fraction,
        lambda value: value.as_integer_ratio(),
        lambda top, bottom: fractions.Fraction(operator.index(top), bottom),
    ),
    "uuid": _as_text(uuid.UUID),
    "path": _as_text(type(pathlib.Path())),
    "date": _Kind(datetime.date, lambda value: [value.isoformat()], datetime.date.fromisoformat),
    "time": _clock(datetime.time),
    "datetime": _clock(datetime.datetime),
    "timedelta": _Kind(
        datetime.timedelta, lambda value: (value.days, value.seconds, value.microseconds), datetime.timedelta
    ),
}


def _of_pandas() -> dict[str, _Kind]:
    pd = importlib.import_module("pandas")

    def timestamp(instant: np.datetime64, zone: Any) -> Any:
        stamp = pd.Timestamp(instant)
        return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(_zone(zone))

    return {
        "pandas.Timestamp": _Kind(pd.Timestamp, lambda value: (value.asm8, _zone_of(value)), timestamp),
        "pandas.Timedelta": _Kind(pd.Timedelta, lambda value: [value.asm8], pd.Timedelta),
        "pandas.Period": _Kind(
            pd.Period,
            lambda value: (value.ordinal, value.freqstr),
            lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
        ),
        "pandas.Interval": _Kind(
            pd.Interval, lambda value: (value.left, value.right, value.closed), pd.Interval
        ),
        "pandas.NA": _Kind(type(pd.NA), lambda _: (), lambda: pd.NA),
        "pandas.NaT": _Kind(type(pd.NaT), lambda _: (), lambda: pd.NaT),
    }
