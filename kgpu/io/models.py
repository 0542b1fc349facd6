"""Each kind of model in the format.

The names in the file are fixed here and in docs/saving.md. When a class changes, these functions change
with it, and the file does not.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kgpu.core.labels import Labels
from kgpu.core.precision import Double
from kgpu.io.expansions import (
    STATUSES,
    read_columns,
    read_expansion,
    read_name,
    write_columns,
    write_expansion,
    write_name,
)
from kgpu.io.libsvm_models import LibsvmOneClassModel, LibsvmSVCModel, LibsvmSVRModel
from kgpu.io.record import Record, Store
from kgpu.io.values import read_dtype, write_dtype, write_value
from kgpu.kernels.base import Kernel
from kgpu.models.calibrated import CalibratedModel
from kgpu.models.class_problems import Scheme
from kgpu.models.gda import GDAModel, Rule
from kgpu.models.model import PLAIN
from kgpu.models.nu import OneClassModel, one_class_fields
from kgpu.models.pca import PCAModel
from kgpu.models.perceptron import PerceptronModel
from kgpu.models.ridge import RidgeModel
from kgpu.models.scaled import ScaledModel, Scaling
from kgpu.models.svc_model import SVCModel
from kgpu.models.svr import SVRModel
from kgpu.solvers.status import Status

Fields = dict[str, Any]


def write_model(model: Any, store: Store) -> Fields:
    """The description of a model. Its arrays go to `store`."""
    for name, kind in KINDS.items():
        if type(model) is kind.cls:
            return {"kind": name} | kind.write(model, store)
    raise ValueError(f"the format has no place for a {type(model).__name__}")


def read_model(record: Record, like: Kernel | None) -> Any:
    kind = KINDS[record.choice("kind", KINDS)]
    return kind.cls(**kind.read(record, like))


def _write_labels(labels: Labels) -> Fields:
    return {"classes": write_value(labels.values), "class_dtype": write_dtype(labels.dtype)}


def _read_labels(record: Record, least: int = 2) -> Labels:
    values, name = record.value("classes"), record.get("class_dtype", str)
    with record.blame("classes"):
        labels = Labels(values, read_dtype(name, len(values)))
        is_held = labels.dtype.kind == "O" or tuple(labels.array.tolist()) == values
        is_sorted = all(a < b for a, b in itertools.pairwise(values))
    if not (type(values) is tuple and len(values) >= least and is_held and is_sorted):
        record.refuse("classes", f"must be {least} or more sorted labels of dtype {name}")
    return labels


def _read_present(record: Record, classes: int) -> np.ndarray:
    return record.array("present", (classes,), kind="boolean")


def _write_classifier(model: Any, store: Store) -> Fields:
    multiclass = "ovo" if model.scheme.pairwise else "binary" if len(model.labels) == 2 else "ovr"
    own = _write_labels(model.labels) | {"multiclass": multiclass} | store.add(present=model.present)
    return own | write_expansion(model, store)


def _read_classifier(record: Record, like: Kernel | None, width: int | None = None) -> Fields:
    labels = _read_labels(record, 1 if record.get("kind", str) == "libsvm_svc" else 2)
    schemes = {1: ("ovr",), 2: ("binary",)}.get(len(labels), ("ovo", "ovr"))
    scheme = Scheme.of(len(labels), record.choice("multiclass", schemes))
    own = {"labels": labels, "present": _read_present(record, len(labels))}
    return own | read_expansion(record, like, scheme, scheme.columns, width)


def _write_svc(model: SVCModel, store: Store) -> Fields:
    return _write_classifier(model, store) | store.add(squared_norms=model.squared_norms)


def _read_svc(record: Record, like: Kernel | None, width: int | None = None) -> Fields:
    fields = _read_classifier(record, like, width)
    return fields | {"squared_norms": record.array("squared_norms", (fields["scheme"].problems,))}


def _read_one_class(record: Record, like: Kernel | None, width: int | None = None) -> Fields:
    return one_class_fields() | read_expansion(record, like, PLAIN, 1, width)


def _write_svr(model: SVRModel, store: Store) -> Fields:
    return write_expansion(model, store) | store.add(epsilon=model.epsilon)


def _read_svr(record: Record, like: Kernel | None, width: int | None = None) -> Fields:
    return read_expansion(record, like, PLAIN, 1, width) | {"epsilon": record.array("epsilon", ())}


def _write_ridge(model: RidgeModel, store: Store) -> Fields:
    return write_expansion(model, store) | {"vector_target": bool(model.is_vector)}


def _read_ridge(record: Record, like: Kernel | None) -> Fields:
    is_vector = record.get("vector_target", bool)
    return read_expansion(record, like, PLAIN, 1 if is_vector else None) | {"is_vector": is_vector}


def _write_pca(model: PCAModel, store: Store) -> Fields:
    return write_expansion(model, store) | store.add(eigenvalues=model.eigenvalues)


def _read_pca(record: Record, like: Kernel | None) -> Fields:
    eigenvalues = record.array("eigenvalues", (None,))
    return read_expansion(record, like, PLAIN, len(eigenvalues)) | {"eigenvalues": eigenvalues}


def _write_gda(model: GDAModel, store: Store) -> Fields:
    own = store.add(
        present=model.rule.present,
        axes=model.rule.axes,
        slopes=model.rule.slopes,
        levels=model.rule.levels,
        inertia=model.inertia,
        ridge=model.ridge,
        rank=model.known_rank,
        point_weights=model.weight,
    )
    return _write_labels(model.labels) | own | write_expansion(model, store)


def _read_gda(record: Record, like: Kernel | None) -> Fields:
    labels, inertia = _read_labels(record), record.array("inertia", (None,))
    classes, has_rank = len(labels), record.has("rank")
    fields = read_expansion(record, like, PLAIN, classes - 1)
    shapes = {"axes": (classes - 1, len(inertia)), "slopes": (classes - 1, classes), "levels": (classes,)}
    finite = fields["info"].status < Status.OVERFLOW
    rule = {key: Double(record.array(key, shape, finite=finite)) for key, shape in shapes.items()}
    return fields | {
        "labels": labels,
        "rule": Rule(**rule, present=_read_present(record, classes)),
        "inertia": inertia,
        "ridge": record.array("ridge", ()),
        "known_rank": record.array("rank", (), kind="integer") if has_rank else None,
        "weight": None if has_rank else record.array("point_weights", fields["support"].shape),
    }


def _write_scaled(model: ScaledModel, store: Store) -> Fields:
    by = model.scaling
    own = store.add(origin=by.origin, unit=by.unit, start=by.start) | write_columns(model.columns)
    return own | {"model": write_model(model.model, store)}


def _read_scaled(record: Record, like: Kernel | None) -> Fields:
    model = core = read_model(record.child("model"), like)
    while isinstance(core, ScaledModel | CalibratedModel):
        core = core.model
    finite = model.info.status < Status.OVERFLOW
    origin, unit, start = (
        record.array(key, (core.features,), finite=finite) for key in ("origin", "unit", "start")
    )
    if finite and not unit.all():
        record.refuse("unit", "contains zero")
    scaling = Scaling(Double(origin), Double(unit), Double(start))
    return {"model": model, "scaling": scaling, "columns": read_columns(record, core.features)}


def _write_calibrated(model: CalibratedModel, store: Store) -> Fields:
    if model.present is None:
        raise ValueError(f"this model's fit failed before it was calibrated: {model.info.status}")
    own = store.add(slopes=model.slopes, levels=model.levels, present=model.present)
    return own | {
        "fold_status": write_name(STATUSES, model.fold_code),
        "model": write_model(model.model, store),
    }


def _read_calibrated(record: Record, like: Kernel | None) -> Fields:
    model, code = read_model(record.child("model"), like), read_name(record, "fold_status", STATUSES)
    if not hasattr(model, "labels"):
        record.refuse("model", "must be a classifier")
    scheme, finite = (
        Scheme(len(model.labels), model.scheme.pairwise),
        max(int(code), model.info.status) < Status.OVERFLOW,
    )
    return {
        "model": model,
        **{key: Double(record.array(key, (scheme.problems,), finite=finite)) for key in ("slopes", "levels")},
        "present": _read_present(record, scheme.classes),
        "fold_code": code,
        "labels": model.labels,
        "sigmoids": scheme,
    }


class _Kind(NamedTuple):
    cls: type
    write: Callable[[Any, Store], Fields]
    read: Callable[..., Fields]


def _from_libsvm(
    cls: type, write_base: Callable[[Any, Store], Fields], read_base: Callable[..., Fields]
) -> _Kind:
    """The kind for a model that `load_libsvm` gave."""

    def write(model: Any, store: Store) -> Fields:
        order = {"class_places": model.places} if cls is LibsvmSVCModel else {}
        numbering = {"zero_based": True} if model.zero_based else {}
        return write_base(model, store) | store.add(used_features=model.used, **order) | numbering

    def read(record: Record, like: Kernel | None) -> Fields:
        used = record.indices("used_features", None, record.integer("features", 0))
        if (np.diff(used) <= 0).any():
            record.refuse("used_features", "must rise")
        record.child("kernel").choice("kind", ("linear", "polynomial", "rbf", "sigmoid"))
        fields: Fields = read_base(record, like, len(used) + 1) | {
            "used": used,
            "zero_based": record.flag("zero_based"),
        }
        if cls is LibsvmSVCModel:
            if len(fields["labels"]) > 2:
                record.choice("multiclass", ("ovo",))
            fields["places"] = record.indices("class_places", len(fields["labels"]), len(fields["labels"]))
        return fields

    return _Kind(cls, write, read)


KINDS = {
    "svc": _Kind(SVCModel, _write_svc, _read_svc),
    "perceptron": _Kind(PerceptronModel, _write_classifier, _read_classifier),
    "one_class": _Kind(OneClassModel, write_expansion, _read_one_class),
    "svr": _Kind(SVRModel, _write_svr, _read_svr),
    "ridge": _Kind(RidgeModel, _write_ridge, _read_ridge),
    "pca": _Kind(PCAModel, _write_pca, _read_pca),
    "gda": _Kind(GDAModel, _write_gda, _read_gda),
    "scaled": _Kind(ScaledModel, _write_scaled, _read_scaled),
    "calibrated": _Kind(CalibratedModel, _write_calibrated, _read_calibrated),
    "libsvm_svc": _from_libsvm(LibsvmSVCModel, _write_svc, _read_svc),
    "libsvm_one_class": _from_libsvm(LibsvmOneClassModel, write_expansion, _read_one_class),
    "libsvm_svr": _from_libsvm(LibsvmSVRModel, _write_svr, _read_svr),
}
