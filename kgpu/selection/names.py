"""Hyperparameters by name: a field, or as much of its dotted path as makes it plain."""

import dataclasses
import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from kgpu.core.pytree import replace

type Path = tuple[str, ...]


def _children(node: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return node if isinstance(node, dict) and all(isinstance(key, str) for key in node) else {}


def paths(node: Any) -> Iterator[Path]:
    """The path of every field under `node`, each before those under it."""
    for name, child in _children(node).items():
        yield (name,)
        yield from ((name, *rest) for rest in paths(child))


def matches(learner: Any, name: str) -> list[Path]:
    """The paths that `name` could mean. A whole path wins, as does one that holds all the others."""
    tail = tuple(name.split("."))
    found = [path for path in paths(learner) if path[-len(tail) :] == tail]
    if tail in found:
        return [tail]
    return found[:1] if all(path[: len(found[0])] == found[0] for path in found) else found


def locate(learner: Any, name: Any) -> Path:
    found = matches(learner, name) if isinstance(name, str) else []
    if len(found) > 1:
        raise ValueError(
            f"{name!r} is ambiguous: write {' or '.join(repr('.'.join(path)) for path in found)}"
        )
    if not found:
        known = list(dict.fromkeys(path[-1] for path in paths(learner)))
        by_lower_case = {each.lower(): each for each in known}
        close = difflib.get_close_matches(
            str(name).lower().replace("__", ".").split(".")[-1], by_lower_case, 1
        )
        advice = f"did you mean {by_lower_case[close[0]]!r}? It has" if close else "it has"
        raise ValueError(f"{learner!r} has no hyperparameter {name!r}: {advice} {', '.join(known)}")
    return found[0]


def shortest_name(learner: Any, path: Path) -> str:
    names = (".".join(path[start:]) for start in reversed(range(len(path))))
    return next(name for name in names if matches(learner, name) == [path])


def get(node: Any, path: Path) -> Any:
    return get(_children(node)[path[0]], path[1:]) if path else node


def put(node: Any, path: Path, value: Any) -> Any:
    """A copy of `node` with `value` at `path`."""
    if not path:
        return value
    change = {path[0]: put(_children(node)[path[0]], path[1:], value)}
    return node | change if isinstance(node, dict) else replace(node, **change)


def with_params(learner: Any, params: Mapping[str, Any]) -> Any:
    """A copy of `learner` with these values. A new kernel or solver goes in first, so it can be changed."""
    for name in sorted(
        params,
        key=lambda name: (
            not _children(params[name]) and not dataclasses.is_dataclass(params[name]),
            str(name).count("."),
        ),
    ):
        learner = put(learner, locate(learner, name), params[name])
    return learner
