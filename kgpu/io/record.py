"""The two sides of a description: `Store` collects its arrays, and `Record` reads it with every check."""

import contextlib
import reprlib
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

import numpy as np

from kgpu.core.arrays import Array
from kgpu.core.precision import Double
from kgpu.io.values import read_value

Shape = tuple[int | None, ...]

_TYPES = {
    "float": ("float32", "float64"),
    "integer": ("int32", "int64"),
    "boolean": ("bool",),
}


class Store:
    """The arrays of a model that is being saved."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def add(self, **arrays: Array) -> dict[str, Any]:
        """Keep each array, and return the names of their entries. None stays None."""
        return {key: None if array is None else self._keep(key, array) for key, array in arrays.items()}

    def _keep(self, key: str, array: Array) -> str:
        name, count = key, len(self.arrays)
        if name in self.arrays:
            name = f"{key}_{count}"
        self.arrays[name] = np.asarray(array.joined() if isinstance(array, Double) else array)
        return name


class Record:
    """One JSON object of a description. Whatever it hands out has the type and shape that were asked for."""

    def __init__(self, fields: Any, arrays: dict[str, np.ndarray], place: str = "model") -> None:
        self._fields, self._arrays, self.place = fields, arrays, place
        if not isinstance(fields, dict):
            raise ValueError(f"it is damaged: {place} is not a record")

    def refuse(self, key: str, fault: str) -> NoReturn:
        raise ValueError(f"it is damaged: {self.place}.{key} {fault}")

    def has(self, key: str) -> bool:
        """Whether a field that may be null is not."""
        return self.get(key, object) is not None

    def flag(self, key: str) -> bool:
        """A boolean field that is left out where it is false."""
        return key in self._fields and self.get(key, bool)

    def get(self, key: str, kind: type) -> Any:
        if key not in self._fields:
            self.refuse(key, "is missing")
        value = self._fields[key]
        if kind is not object and type(value) is not kind:
            self.refuse(key, f"must be of type {kind.__name__}, but is {reprlib.repr(value)}")
        return value

    def integer(self, key: str, least: int) -> int:
        if not least <= (value := self.get(key, int)) < 2**31:
            self.refuse(key, f"is out of range: {value}")
        return value

    def choice(self, key: str, choices: Collection[Any]) -> Any:
        if (value := self.get(key, object)) not in list(choices):
            self.refuse(key, f"must be one of {', '.join(map(str, choices))}, but is {reprlib.repr(value)}")
        return value

    def value(self, key: str) -> Any:
        """A value as `write_value` gave it."""
        written = self.get(key, object)
        with self.blame(key):
            return read_value(written)

    @contextlib.contextmanager
    def blame(self, key: str) -> Iterator[None]:
        """Refuse this field if what is built from it fails, in whatever way."""
        try:
            yield
        except ImportError as error:
            raise ValueError(f"{self.place}.{key} needs {error.name}, which is not installed") from None
        except Exception as error:
            self.refuse(key, f"cannot be read ({type(error).__name__}: {error})")

    def child(self, key: str) -> "Record":
        return Record(self.get(key, dict), self._arrays, f"{self.place}.{key}")

    def children(self, key: str) -> list["Record"]:
        return [
            Record(fields, self._arrays, f"{self.place}.{key}[{at}]")
            for at, fields in enumerate(self.get(key, list))
        ]

    def entry(self, key: str) -> np.ndarray:
        """The array that a field names. Each is handed out once, so that none can be multiplied."""
        if (name := self.get(key, str)) not in self._arrays:
            self.refuse(key, f"names the entry {reprlib.repr(name)}, which is missing")
        return self._arrays.pop(name)

    def array(self, key: str, *shapes: Shape, kind: str = "float", finite: bool = False) -> Array:
        """An array with one of these shapes, in which None is any length. Shape () gives a NumPy scalar."""
        array = self.entry(key)
        if array.dtype.name not in _TYPES[kind]:
            self.refuse(key, f"must be {' or '.join(_TYPES[kind])}, but is {array.dtype}")
        if not any(_fits(array.shape, shape) for shape in shapes):
            wanted = " or ".join(map(str, shapes)).replace("None", "any")
            self.refuse(key, f"must have shape {wanted}, but has {array.shape}")
        if finite and not np.isfinite(array).all():
            self.refuse(key, "contains NaN or infinity")
        return array if array.ndim else array[()]

    def indices(self, key: str, length: int | None, limit: int) -> np.ndarray:
        """A vector of integers in 0..limit-1."""
        array = self.array(key, (length,), kind="integer")
        if len(array) and not (array.min() >= 0 and int(array.max()) < limit):
            self.refuse(key, f"has indices outside 0..{limit - 1}")
        return array


def _fits(shape: tuple[int, ...], wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(b in (a, None) for a, b in zip(shape, wanted, strict=True))
