"""Kernels in the format, and the trees of parameters that users' own kernels hold.

The names in the file are fixed here and in docs/saving.md. They do not follow the names of the classes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from kgpu.core.arrays import Tree, is_key
from kgpu.io.record import Record, Store
from kgpu.io.values import NotPlain, read_dtype, write_dtype, write_value
from kgpu.kernels.algebra import Multiple, Product, Sum
from kgpu.kernels.base import Kernel
from kgpu.kernels.coordinate import ANOVA, BSpline, ChiSquared, Fourier, Laplacian, Spline
from kgpu.kernels.custom import Custom, Warped
from kgpu.kernels.dot import Linear, Polynomial, Sigmoid
from kgpu.kernels.precomputed import Precomputed
from kgpu.kernels.radial import RBF, Exponential, InverseMultiquadric, Matern

# Each kind's class, and its fields in the order that the class takes them. `_FIELDS` says what each holds.
KINDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "linear": (Linear, ()),
    "rbf": (RBF, ("gamma",)),
    "polynomial": (Polynomial, ("degree", "gamma", "coef0")),
    "sigmoid": (Sigmoid, ("gamma", "coef0")),
    "exponential": (Exponential, ("gamma",)),
    "laplacian": (Laplacian, ("gamma",)),
    "matern": (Matern, ("gamma", "nu")),
    "chi_squared": (ChiSquared, ("gamma",)),
    "inverse_multiquadric": (InverseMultiquadric, ("c",)),
    "spline": (Spline, ("order",)),
    "b_spline": (BSpline, ("order",)),
    "fourier": (Fourier, ("order",)),
    "anova": (ANOVA, ("order",)),
    "precomputed": (Precomputed, ()),
    "sum": (Sum, ("left", "right")),
    "product": (Product, ("left", "right")),
    "multiple": (Multiple, ("weight", "kernel")),
    "custom": (Custom, ("function", "params")),
    "warped": (Warped, ("kernel", "function", "params")),
}
_KIND_OF = {cls: kind for kind, (cls, _) in KINDS.items()}
_KEY_TYPES = ("threefry2x32", "rbg", "unsafe_rbg")
# Stands where `like` has nothing, since None may be a value.
_ABSENT: Any = object()


class _Setting(NamedTuple):
    """What a part of a kernel is read against."""

    like: Any  # the same part of `like`
    features: int | None  # of its rows, unless a user's function decides that
    finite: bool

    def at(self, like: Any) -> "_Setting":
        return self._replace(like=like)


def needs_like(kernel: Kernel) -> bool:
    """Whether any part of the kernel is the user's own code."""
    if type(kernel) not in _KIND_OF or isinstance(kernel, Custom | Warped):
        return True
    return any(needs_like(part) for part in vars(kernel).values() if isinstance(part, Kernel))


def write_kernel(kernel: Kernel, store: Store) -> dict[str, Any]:
    if type(kernel) not in _KIND_OF:
        return _write_object(kernel, store)
    kind = _KIND_OF[type(kernel)]
    return {"kind": kind} | {
        key: _FIELDS[key].write(key, getattr(kernel, _attribute(key)), store) for key in KINDS[kind][1]
    }


def read_kernel(record: Record, like: Kernel | None, features: int, finite: bool) -> Kernel:
    """The kernel of a model with this many features. `like` supplies whatever is code."""
    if record.get("kind", str) == "precomputed":
        return Precomputed()
    return _read_kernel(record, _Setting(_ABSENT if like is None else like, features, finite))


def _attribute(key: str) -> str:
    return "fn" if key == "function" else key


def _read_kernel(record: Record, setting: _Setting) -> Kernel:
    kind = record.choice("kind", [*(kind for kind in KINDS if kind != "precomputed"), "object", "node"])
    if kind not in KINDS:
        if not isinstance(kernel := _read_tree(record, setting), Kernel):
            record.refuse("class", "is not a kernel")
        return kernel
    cls, keys = KINDS[kind]
    like = setting.like if type(setting.like) is cls else _ABSENT
    if cls is Warped:
        setting = setting._replace(features=None)
    return cls(
        *(_FIELDS[key].read(record, key, setting.at(getattr(like, _attribute(key), _ABSENT))) for key in keys)
    )


def _lacks(record: Record, what: str) -> ValueError:
    return ValueError(
        f"{record.place} needs {what}, and a file holds no code: pass the learner that was fitted as like=, "
        "with its kernel put together in the same way"
    )


def _name_of(code: Any) -> str:
    return getattr(code, "__name__", type(code).__name__)


def _read_function(record: Record, key: str, setting: _Setting) -> Any:
    if setting.like is _ABSENT:
        kernel = KINDS[record.get("kind", str)][0].__name__
        raise _lacks(record, f"the function {record.get(key, str)!r} of a {kernel} kernel")
    return setting.like


def _read_number(record: Record, key: str, setting: _Setting) -> np.ndarray:
    shapes = [(), (setting.features,)] if key == "gamma" else [()]
    number = np.asarray(record.array(key, *shapes, finite=setting.finite))
    if setting.finite and key != "coef0" and (number <= 0 if key == "c" else number < 0).any():
        record.refuse(key, "is out of range")
    return number


def _write_tree(tree: Tree, store: Store) -> dict[str, Any]:
    if isinstance(tree, Kernel):
        return {"kind": "kernel", "kernel": write_kernel(tree, store)}
    if is_key(tree):
        data = store.add(data=jax.random.key_data(tree))
        return {"kind": "random_key", "generator": str(jax.random.key_impl(tree))} | data
    if isinstance(tree, jax.Array | np.ndarray):
        # An .npy entry cannot name JAX's short floats, but float32 holds each exactly.
        array = np.asarray(tree) if tree.dtype.isbuiltin != 2 else np.asarray(tree, np.float32)
        if array.dtype.kind in "biufc":
            return {"kind": "array", "dtype": write_dtype(tree.dtype)} | store.add(data=array)
    if type(tree) is dict:
        keys = write_value(tuple(tree))
        return {"kind": "dict", "keys": keys, "items": [_write_tree(item, store) for item in tree.values()]}
    if type(tree) in (list, tuple):
        return {"kind": type(tree).__name__, "items": [_write_tree(item, store) for item in tree]}
    try:
        return {"kind": "value", "value": write_value(tree)}
    except NotPlain:
        return _write_object(tree, store)


def _write_object(tree: Any, store: Store) -> dict[str, Any]:
    """Something of a class that only `like` can supply, with all the data that can be reached in it."""
    name = type(tree).__name__
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        # By field, because a fit may turn a static "scale" into a leaf, or settle a static value.
        kind, parts = "object", {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        keys, items = list(parts), list(parts.values())
    elif jax.tree_util.all_leaves([tree]):
        return {"kind": "supplied", "name": _name_of(tree)}
    else:
        kind, (keys, items, _) = "node", _open(tree)
    written = [_write_tree(item, store) for item in items]
    return {"kind": kind, "class": name, "keys": write_value(tuple(keys)), "items": written}


def _open(node: Any) -> tuple[list[str], list[Any], Any]:
    """The names of a pytree node's own children, those children, and its structure."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return (
        [jax.tree_util.keystr(path, simple=True) for path, _ in pairs],
        [child for _, child in pairs],
        structure,
    )


def _read_tree(record: Record, setting: _Setting) -> Tree:
    setting = setting._replace(features=None)
    return _TREES[record.choice("kind", _TREES)](record, setting)


def _read_array(record: Record, setting: _Setting) -> np.ndarray:
    data, name = record.entry("data"), record.get("dtype", str)
    with record.blame("dtype"):
        dtype = read_dtype(name).newbyteorder("=")
    if data.dtype != (np.float32 if dtype.isbuiltin == 2 else dtype):
        record.refuse("dtype", f"is {dtype}, but its entry is {data.dtype}")
    return data.astype(dtype, copy=False)


def _read_key(record: Record, setting: _Setting) -> jax.Array:
    data, generator = record.entry("data"), record.choice("generator", _KEY_TYPES)
    with record.blame("data"):
        return jax.random.wrap_key_data(jax.device_put(data), impl=generator)


def _read_sequence(record: Record, setting: _Setting) -> Any:
    likes = dict(enumerate(setting.like)) if isinstance(setting.like, list | tuple) else {}
    items = [
        _read_tree(item, setting.at(likes.get(at, _ABSENT)))
        for at, item in enumerate(record.children("items"))
    ]
    return items if record.get("kind", str) == "list" else tuple(items)


def _read_items(record: Record, setting: _Setting, likes: dict[Any, Any]) -> dict[Any, Any]:
    keys, items = record.value("keys"), record.children("items")
    with record.blame("keys"):
        pairs = dict(zip(keys, items, strict=True))
    return {key: _read_tree(item, setting.at(likes.get(key, _ABSENT))) for key, item in pairs.items()}


def _read_dict(record: Record, setting: _Setting) -> dict[Any, Any]:
    return _read_items(record, setting, setting.like if isinstance(setting.like, dict) else {})


def _read_instance(record: Record, setting: _Setting) -> Any:
    like, name, is_node = setting.like, record.get("class", str), record.get("kind", str) == "node"
    if like is _ABSENT or type(like).__name__ != name or dataclasses.is_dataclass(like) == is_node:
        raise _lacks(record, f"the class {name!r}")
    if is_node:
        keys, children, structure = _open(like)
    else:
        keys = [field.name for field in dataclasses.fields(like)]
        children = [getattr(like, key) for key in keys]
    if (saved := record.value("keys")) != tuple(keys):
        raise ValueError(f"{record.place} is a {name} with the parts {saved}, but like's has {tuple(keys)}")
    items = _read_items(record, setting, dict(zip(keys, children, strict=True)))
    if is_node:
        return structure.unflatten(items.values())
    instance = object.__new__(type(like))
    for key, item in items.items():
        object.__setattr__(instance, key, item)
    return instance


def _read_supplied(record: Record, setting: _Setting) -> Any:
    if setting.like is _ABSENT:
        raise _lacks(record, repr(record.get("name", str)))
    return setting.like


_TREES: dict[str, Callable[[Record, _Setting], Tree]] = {
    "value": lambda record, _: record.value("value"),
    "array": _read_array,
    "random_key": _read_key,
    "list": _read_sequence,
    "tuple": _read_sequence,
    "dict": _read_dict,
    "kernel": lambda record, setting: _read_kernel(record.child("kernel"), setting),
    "object": _read_instance,
    "node": _read_instance,
    "supplied": _read_supplied,
}


class _Field(NamedTuple):
    write: Callable[[str, Any, Store], Any]
    read: Callable[[Record, str, _Setting], Any]


_NUMBER = _Field(lambda key, number, store: store.add(**{key: number})[key], _read_number)
_COUNT = _Field(lambda _, count, __: int(count), lambda record, key, _: record.integer(key, 0))
_PART = _Field(
    lambda _, kernel, store: write_kernel(kernel, store),
    lambda record, key, setting: _read_kernel(record.child(key), setting),
)
_FIELDS = {
    **dict.fromkeys(("gamma", "coef0", "c", "weight"), _NUMBER),
    **dict.fromkeys(("degree", "order"), _COUNT),
    **dict.fromkeys(("left", "right", "kernel"), _PART),
    "nu": _Field(lambda _, nu, __: float(nu), lambda record, key, _: record.choice(key, (0.5, 1.5, 2.5))),
    "function": _Field(lambda _, function, __: _name_of(function), _read_function),
    "params": _Field(
        lambda _, params, store: _write_tree(params, store),
        lambda record, key, setting: _read_tree(record.child(key), setting),
    ),
}
