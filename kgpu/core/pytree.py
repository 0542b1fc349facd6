"""Immutable records that JAX can flatten."""

import copy
import dataclasses
import inspect
from typing import Any, dataclass_transform

import jax
import numpy as np

from kgpu.core.arrays import is_key, read_only

# The most entries of an array, and characters of a collection, that a record prints.
SHOWN_ENTRIES, SHOWN_CHARACTERS = 6, 100


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that is part of the tree's structure. Each new value compiles anew."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields are pytree children, unless declared `static()`.

    A string is always static, so that a field such as `class_weight` can hold numbers or a choice.
    So are the properties that the class lists as `remembered`: facts about its known values. Those that it
    lists as `derived` travel as children, so that records which differ in them can be stacked.
    """
    record: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    if record.__repr__ is object.__repr__:
        record.__repr__ = _describe
    fields = [(field.name, field.metadata.get("static", False)) for field in dataclasses.fields(record)]
    fields += [(name, True) for name in getattr(cls, "remembered", ())]
    fields += [(name, False) for name in getattr(cls, "derived", ())]

    def flatten(self: T) -> tuple[list[Any], Any]:
        names, children, fixed = [], [], []
        for name, is_static in fields:
            value = getattr(self, name)
            if is_static or isinstance(value, str):
                fixed.append((name, value))
            else:
                names.append(name)
                children.append(value)
        return children, (tuple(names), tuple(fixed))

    def flatten_with_keys(self: T) -> tuple[list[Any], Any]:
        children, structure = flatten(self)
        return list(zip(map(jax.tree_util.GetAttrKey, structure[0]), children, strict=True)), structure

    def unflatten(structure: Any, children: Any) -> T:
        self = object.__new__(record)
        self.__dict__.update(zip(structure[0], children, strict=True))
        self.__dict__.update(structure[1])
        return self

    jax.tree_util.register_pytree_with_keys(record, flatten_with_keys, unflatten, flatten)
    return record


def replace[T](record: T, **changes: Any) -> T:
    """A copy of a pytree record with some fields changed."""
    return dataclasses.replace(record, **changes)  # type: ignore[type-var]


def own_fields(record: Any) -> None:
    """Give a new record copies of the arrays and collections in its fields, which their owner may change."""
    for field in dataclasses.fields(record):
        if not field.metadata.get("static"):
            vars(record)[field.name] = snapshot(getattr(record, field.name))


def snapshot(value: Any) -> Any:
    """A copy of `value`'s collections, and a read-only one of each of its NumPy arrays."""
    if isinstance(value, np.ndarray):
        return read_only(value.copy())
    if isinstance(value, dict):  # Labels as keys may be of types that JAX could not sort.
        value = copy.copy(value)
        value.update({key: snapshot(each) for key, each in value.items()})
        return value
    if isinstance(value, list | tuple):
        return jax.tree.map(snapshot, value, is_leaf=lambda node: node is not value)
    return value.copy() if hasattr(value, "to_numpy") and hasattr(value, "copy") else value


def _describe(self: Any) -> str:
    fields = (f"{field.name}={_brief(getattr(self, field.name))}" for field in dataclasses.fields(self))
    return f"{type(self).__name__}({', '.join(fields)})"


def _brief(value: Any) -> str:
    """`repr`, but for functions by name, and large arrays and collections by size."""
    if getattr(value, "size", 0) > SHOWN_ENTRIES and hasattr(value, "shape"):
        return f"<array of shape {value.shape}>"
    if isinstance(value, dict | list | tuple) and len(repr(value)) > SHOWN_CHARACTERS:
        return f"<{type(value).__name__} of {len(value)}>"
    return value.__name__ if inspect.isfunction(value) else repr(value)


def fingerprint(tree: Any) -> Any:
    """A hashable value that is equal for trees of known values just when they are."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *(
        (
            np.shape(leaf),
            leaf.dtype,
            np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).tobytes(),
        )
        if hasattr(leaf, "dtype")
        else leaf
        for leaf in leaves
    )
