"""The coordinates that `tune` moves in."""

import dataclasses
from typing import Any

import jax
import numpy as np

from kgpu.core.arrays import Tree
from kgpu.core.precision import is_float
from kgpu.selection.names import Path, get, locate, paths, put, shortest_name

# Fields that may start at zero, because they may be negative.
SIGNED = ("coef0", "params")


@dataclasses.dataclass(frozen=True)
class Space:
    """A point is a dict by name: the logarithm of each positive array, and any other as it is.

    Zeros in an array that is otherwise positive stay zero.
    """

    learner: Any
    paths: dict[str, Path]
    start: dict[str, Tree]  # the values

    @classmethod
    def of(cls, given: Any, kernel: Any, names: Any) -> "Space":
        """None names the kernel's parameters, and C or its like. They start as in `kernel`."""
        learner = put(given, locate(given, "kernel"), kernel)
        if names is None:
            home = locate(learner, "kernel")
            found = [(*home[:-1], name) for name in learner.core.cheap_fields[:1]] + [home]
        elif isinstance(names, str | list | tuple) and names:
            found = [locate(learner, name) for name in ([names] if isinstance(names, str) else names)]
        else:
            raise ValueError(f"params must be a list of one or more names, but is {names!r}")
        chosen: dict[str, Path] = {}
        for path in found:
            inside = [each for each in _numeric(learner, path) if _can_move(each, get(learner, each))]
            if names is not None and not inside:
                raise ValueError(
                    f"cannot tune {'.'.join(path)!r} from {get(learner, path)!r}: "
                    "it must be a positive, finite number"
                )
            chosen |= {shortest_name(learner, each): each for each in inside}
        if not chosen:
            raise ValueError(f"{learner!r} has nothing to tune")
        return cls(given, chosen, {name: _floats(path, get(learner, path)) for name, path in chosen.items()})

    @property
    def is_logarithm(self) -> dict[str, Tree]:
        return jax.tree.map(lambda value: bool((value >= 0).all() and value.any()), self.start)

    @property
    def origin(self) -> dict[str, Tree]:
        """The starting point."""
        return jax.tree.map(
            lambda value, is_log: np.log(np.where(value > 0, value, 1)) if is_log else value,
            self.start,
            self.is_logarithm,
        )

    def values(self, point: dict[str, Tree]) -> dict[str, Tree]:
        with np.errstate(over="ignore"):
            return jax.tree.map(
                lambda at, start, is_log: (
                    np.exp(np.asarray(at, np.float64)) * (start > 0) if is_log else np.asarray(at, np.float64)
                )[()],
                point,
                self.start,
                self.is_logarithm,
            )

    def pull_back(self, gradient: dict[str, Tree], values: dict[str, Tree]) -> dict[str, Tree]:
        """From a gradient by the values to one by the point."""
        return jax.tree.map(
            lambda slope, value, is_log: np.asarray(slope) * (value if is_log else 1.0),
            gradient,
            values,
            self.is_logarithm,
        )

    def learner_at(self, values: dict[str, Tree]) -> Any:
        learner = self.learner
        for name, path in self.paths.items():
            learner = put(
                learner, path, _merge(get(learner, path), values[name]) if "params" in path else values[name]
            )
        return learner

    def spread_of_widths(self, point: dict[str, Tree]) -> dict[str, np.ndarray]:
        """For each per-feature gamma: how far its entries have moved, less their common move."""
        names = [
            name
            for name, path in self.paths.items()
            if path[-1] == "gamma" and "params" not in path and np.ndim(self.start[name])
        ]
        moves = {name: np.asarray(point[name]) - self.origin[name] for name in names}
        return {name: move - move.mean() for name, move in moves.items()}


def _numeric(learner: Any, path: Path) -> list[Path]:
    """The fields at or under `path` that hold numbers. A `params` pytree counts as one."""
    found = [path, *((*path, *rest) for rest in paths(get(learner, path)))]
    return [
        each
        for each in found
        if "params" not in each[len(path) - 1 : -1]
        and not _is_static(learner, each)
        and (each[-1] == "params" or "params" in each or not dataclasses.is_dataclass(get(learner, each)))
    ]


def _is_static(learner: Any, path: Path) -> bool:
    owner = get(learner, path[:-1])
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return any(field.name == path[-1] and field.metadata.get("static") for field in fields)


def _can_move(path: Path, value: Any) -> bool:
    leaves = jax.tree.leaves(_floats(path, value))
    is_finite = bool(leaves) and all(np.isfinite(leaf).all() for leaf in leaves)
    return is_finite and (any(name in SIGNED for name in path) or any(leaf.any() for leaf in leaves))


def _floats(path: Path, value: Any) -> Tree:
    """`value` in float64, with None for what has no gradient. Outside `params`, a whole number has one."""

    def convert(leaf: Any) -> Any:
        is_whole = not isinstance(leaf, str) and "params" not in path and np.asarray(leaf).dtype.kind in "iu"
        return np.asarray(leaf, np.float64) if is_float(leaf) or is_whole else None

    return jax.tree.map(convert, value)


def _merge(old: Tree, new: Tree) -> Tree:
    return jax.tree.map(
        lambda moved, kept: kept if moved is None else moved, new, old, is_leaf=lambda leaf: leaf is None
    )
