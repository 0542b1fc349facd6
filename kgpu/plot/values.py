"""Short names for hyperparameter values."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kgpu.kernels.algebra import Multiple, Product, Sum

LONGEST = 60
# The entries of an array that are written out.
ENTRIES = 4


def describe(value: Any, digits: int = 3) -> str:
    """A number rounded, an array abridged, and a kernel or solver without its defaults."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {describe(each, digits)}" for key, each in value.items()) + "}"
    if isinstance(value, Sum):
        return f"{describe(value.left, digits)} + {describe(value.right, digits)}"
    if isinstance(value, Product | Multiple):
        parts = (value.left, value.right) if isinstance(value, Product) else (value.weight, value.kernel)
        return " * ".join(
            ("({})" if isinstance(part, Sum) else "{}").format(describe(part, digits)) for part in parts
        )
    if dataclasses.is_dataclass(value):
        fields = [
            (field, describe(getattr(value, field.name), digits)) for field in dataclasses.fields(value)
        ]
        given = [f"{field.name}={text}" for field, text in fields if text != describe(field.default, digits)]
        return f"{type(value).__name__}({', '.join(given)})"
    if isinstance(value, list | tuple) or np.ndim(value):
        entries = [describe(each, digits) for each in value[:ENTRIES]]
        return f"[{', '.join(entries)}{', …' * (len(value) > ENTRIES)}]"
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float):
        return f"{value:.0f}" if 10**digits <= abs(value) < 1e6 else f"{value:.{digits}g}"
    return getattr(value, "__name__", None) or str(value)


def describe_all(values: Sequence[Any], form: Any = describe) -> list[str]:
    """A different name for each value: with more digits if that does it, else with its number."""
    for digits in 3, 6, 9:
        names = [_abridged(form(value, digits)) for value in values]
        if len(set(names)) == len(names):
            return names
    names = [_abridged(form(value, 3)) for value in values]
    counts = Counter(names)
    return [f"{name} #{at}" if counts[name] > 1 else name for at, name in enumerate(names)]


def describe_candidate(candidate: Mapping[str, Any], digits: int = 3) -> str:
    return ", ".join(f"{name}={describe(value, digits)}" for name, value in candidate.items()) or "as given"


def _abridged(text: str) -> str:
    return text if len(text) <= LONGEST else text[: LONGEST - 1] + "…"
