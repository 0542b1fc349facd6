"""Kernel methods on JAX. Every model is a pure function over pytrees."""

from kgpu.kernels.base import Kernel
from kgpu.kernels.coordinate import ANOVA, BSpline, ChiSquared, Fourier, Laplacian, Spline
from kgpu.kernels.custom import Custom, Precomputed, Warped
from kgpu.kernels.dot import Linear, Polynomial, Sigmoid
from kgpu.kernels.radial import RBF, Exponential, InverseMultiquadric, Matern
from kgpu.models.scaled import Scaled, ScaledModel
from kgpu.models.svc import SVC
from kgpu.models.svc_model import SVCModel
from kgpu.selection.cross_validation import CrossValidation, cross_validate
from kgpu.selection.sweep import Sweep, sweep
from kgpu.selection.tune import Tuning, tune
from kgpu.solvers.projected_gradient import ProjectedGradient
from kgpu.solvers.smo import SMO
from kgpu.solvers.status import ConvergenceWarning, Info, Status

__version__ = "0.1.0"

__all__ = [
    "ANOVA",
    "RBF",
    "SMO",
    "SVC",
    "BSpline",
    "ChiSquared",
    "ConvergenceWarning",
    "CrossValidation",
    "Custom",
    "Exponential",
    "Fourier",
    "Info",
    "InverseMultiquadric",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Polynomial",
    "Precomputed",
    "ProjectedGradient",
    "SVCModel",
    "Scaled",
    "ScaledModel",
    "Sigmoid",
    "Spline",
    "Status",
    "Sweep",
    "Tuning",
    "Warped",
    "cross_validate",
    "sweep",
    "tune",
]
