"""A classifier's regions and margins, as functions whose level lines can be drawn."""

from typing import Any

import numpy as np

from kgpu.models.svc_model import SVCModel
from kgpu.plot.inputs import Unwrapped

# Rows whose pairwise decisions are held at a time, since many classes have very many pairs.
SLAB_ROWS = 16384


def margins_at(inner: Unwrapped, rows: np.ndarray) -> np.ndarray | None:
    """Shape (rows, classes): the least y g over each class's problems, so 1 on its margin.

    It is None for a model without margins.
    """
    core = inner.core
    if not isinstance(core, SVCModel):
        return None
    rows = inner.inward(rows)
    if not core.scheme.pairwise:
        return _by_class(core.decision_function(rows))
    present, order = np.asarray(core.present), np.arange(core.scheme.classes)

    def least(slab: np.ndarray) -> np.ndarray:
        decisions, columns = np.asarray(core.pairwise_decisions(slab)), []
        for own in order:
            others = order[present & (order != own)]
            signed = decisions[:, core.scheme.pair_of[own, others]] * np.sign(others - own)
            columns.append(signed.min(axis=1) if present[own] else np.full(len(slab), -1.0))
        return np.stack(columns, axis=1)

    return np.concatenate([least(rows[at : at + SLAB_ROWS]) for at in range(0, len(rows), SLAB_ROWS)])


def leads_at(model: Any, inner: Unwrapped, rows: np.ndarray, margins: np.ndarray | None) -> np.ndarray:
    """Shape (rows, classes): positive just for the class that is predicted, and continuous at its border."""
    scores = _by_class(model.decision_function(rows))
    wins = scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])
    second, first = np.sort(scores, axis=1)[:, -2:].T[:, :, None]
    size = first - np.where(wins, second, scores)
    if margins is not None and inner.core.scheme.pairwise and not inner.is_calibrated:
        size = np.minimum(size, np.abs(margins))  # Votes jump at a border, which would draw a staircase.
    return np.where(wins, 1, -1) * np.maximum(size, np.finfo(np.float32).tiny)


def _by_class(decisions: Any) -> np.ndarray:
    decisions = np.asarray(decisions, np.float64)
    return np.stack([-decisions, decisions], axis=1) if decisions.ndim == 1 else decisions
