"""The textbook's objects as float64 NumPy arrays, for teaching and for checking a fit."""

from kgpu.theory.feature_space import Mercer, feature_map, gram, mercer, norm
from kgpu.theory.hyperplane import Hyperplane, canonical, class_margins
from kgpu.theory.polynomial import polynomial_map
from kgpu.theory.primal import QP, primal_qp
from kgpu.theory.rows import row_kinds, slacks, soft_output

__all__ = [
    "QP",
    "Hyperplane",
    "Mercer",
    "canonical",
    "class_margins",
    "feature_map",
    "gram",
    "mercer",
    "norm",
    "polynomial_map",
    "primal_qp",
    "row_kinds",
    "slacks",
    "soft_output",
]
