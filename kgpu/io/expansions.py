"""The part of the format that every model but a wrapper has: functions that are sums of kernel values."""

from typing import Any

import numpy as np

from kgpu.core.arrays import Array
from kgpu.core.precision import Double
from kgpu.core.sparse import Sparse, carried
from kgpu.gram.precision import Precision
from kgpu.io.kernels import needs_like, read_kernel, write_kernel
from kgpu.io.probe import PROBE_POINTS, check_probe, probe
from kgpu.io.record import Record, Store
from kgpu.io.rows import csr, padded
from kgpu.io.values import write_value
from kgpu.kernels.base import Kernel
from kgpu.kernels.dot import Linear
from kgpu.kernels.precomputed import Precomputed
from kgpu.models.class_problems import Scheme
from kgpu.models.expansion import Expansion
from kgpu.models.model import Model
from kgpu.solvers.status import Info, Status

STATUSES = {
    "running": Status.RUNNING,
    "converged": Status.CONVERGED,
    "max_steps": Status.MAX_STEPS,
    "max_epochs": Status.MAX_EPOCHS,
    "imprecise": Status.IMPRECISE,
    "not_separable": Status.NOT_SEPARABLE,
    "overflow": Status.OVERFLOW,
    "invalid_input": Status.INVALID_INPUT,
}
PRECISIONS = {"float32": Precision.NARROW, "float64": Precision.WIDE, "formula": Precision.EXACT}


def write_name(names: dict[str, Any], code: Array) -> str:
    return {int(member): name for name, member in names.items()}[int(code)]


def read_name(record: Record, key: str, names: dict[str, Any]) -> np.int32:
    return np.int32(names[record.choice(key, names)])


def write_columns(columns: tuple[Any, ...] | None) -> dict[str, Any]:
    return {"columns": write_value(columns)}


def read_columns(record: Record, features: int) -> tuple[Any, ...] | None:
    columns = record.value("columns")
    if columns is not None and (type(columns) is not tuple or len(columns) != features):
        record.refuse("columns", f"must name {features} columns")
    return columns


def write_expansion(model: Model, store: Store) -> dict[str, Any]:
    expansion, info, points = model.expansion, model.info, model.expansion.points.joined()
    has_probe = needs_like(model.kernel) and len(points) and info.status < Status.OVERFLOW
    return {
        "features": int(model.features),
        **write_columns(model.columns),
        "kernel": write_kernel(model.kernel, store),
        "points": _write_points(points, store),
        **store.add(
            support=model.support,
            coefficients=expansion.coef,
            intercepts=model.offsets,
            point_classes=expansion.group if model.scheme.pairwise else None,
            normals=model.normals,
            probe=probe(model.kernel, points) if has_probe else None,
        ),
        "fit": {
            "status": write_name(STATUSES, info.code),
            **store.add(gap=info.gap, objective=info.objective, steps=info.steps),
        },
        "arithmetic": {
            "fastest": write_name(PRECISIONS, expansion.precision),
            "careful": write_name(PRECISIONS, expansion.careful),
            "few_rows": bool(expansion.is_small),
        },
    }


def read_expansion(
    record: Record, like: Kernel | None, scheme: Scheme, columns: int | None, width: int | None = None
) -> dict[str, Any]:
    """The fields of a `Model` whose coefficients have this many columns; None is any number.

    `width` is that of the points, where it is not the number of features.
    """
    fit, arithmetic = record.child("fit"), record.child("arithmetic")
    info = Info(
        read_name(fit, "status", STATUSES),
        fit.array("gap", ()),
        fit.array("objective", ()),
        fit.array("steps", (), kind="integer"),
    )
    finite = info.status < Status.OVERFLOW  # A fit that failed under `jit` is full of NaN.
    features = record.integer("features", int(width is None))
    width = width or features
    kernel = read_kernel(record.child("kernel"), like, width, finite)
    is_gram = isinstance(kernel, Precomputed)
    support = record.indices("support", None, features if is_gram else 2**63)
    count = len(support)
    points = _read_points(record.child("points"), kernel, count, 0 if is_gram else width, finite)
    coef = record.array("coefficients", (count, columns), finite=finite)
    if not (functions := scheme.problems if scheme.pairwise else coef.shape[1]):
        record.refuse("coefficients", "has no columns")
    offsets, normals = Double(record.array("intercepts", (functions,), finite=finite)), None
    if record.has("normals"):
        if not isinstance(kernel, Linear):
            record.refuse("normals", "belongs only to the linear kernel")
        normals = Double(record.array("normals", (functions, width), finite=finite))
    if record.has("probe"):
        check_probe(kernel, points, record.array("probe", (min(count, PROBE_POINTS),) * 2))
    group = record.indices("point_classes", count, scheme.classes) if scheme.pairwise else 0 * support
    expansion = Expansion(
        kernel=kernel,
        points=carried(points),
        coef=Double(coef),
        group=group.astype(np.int32),
        dormant=None,  # It matters only to a derivative of the fit, which is over.
        precision=read_name(arithmetic, "fastest", PRECISIONS),
        careful=read_name(arithmetic, "careful", PRECISIONS),
        groups=scheme.groups,
        is_small=arithmetic.get("few_rows", bool),
    )
    return {
        "expansion": expansion,
        "offsets": offsets,
        "normals": normals,
        "support": support,
        "info": info,
        "scheme": scheme,
        "features": features,
        "columns": read_columns(record, features),
    }


def _write_points(points: Any, store: Store) -> dict[str, Any]:
    if not isinstance(points, Sparse):
        return {"layout": "dense", "values": store.add(points=points)["points"]}
    matrix = points.to_scipy()
    return {"layout": "csr"} | store.add(values=matrix.data, indices=matrix.indices, starts=matrix.indptr)


def _read_points(record: Record, kernel: Kernel, count: int, width: int, finite: bool) -> Any:
    if record.choice("layout", ("dense", "csr") if kernel.takes_sparse else ("dense",)) == "dense":
        return record.array("values", (count, width), finite=finite)
    values = record.array("values", (None,), finite=finite)
    indices, starts = (
        record.indices("indices", len(values), width),
        record.indices("starts", count + 1, len(values) + 1),
    )
    if starts[0] != 0 or starts[-1] != len(values) or (np.diff(starts) < 0).any():
        record.refuse("starts", f"must rise from 0 to {len(values)}")
    return padded(csr(values, indices, starts, width))
