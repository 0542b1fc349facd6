"""Kernel methods on JAX. Every model is a pure function over pytrees."""

import importlib
from types import ModuleType

from kgpu import theory
from kgpu.io.libsvm import load_libsvm, save_libsvm
from kgpu.io.npz import load, save
from kgpu.kernels.base import Kernel
from kgpu.kernels.coordinate import ANOVA, BSpline, ChiSquared, Fourier, Laplacian, Spline
from kgpu.kernels.custom import Custom, Warped
from kgpu.kernels.dot import Linear, Polynomial, Sigmoid
from kgpu.kernels.precomputed import Precomputed
from kgpu.kernels.radial import RBF, Exponential, InverseMultiquadric, Matern
from kgpu.models.calibrated import Calibrated, CalibratedModel
from kgpu.models.gda import GDA, GDAModel
from kgpu.models.nu import NuSVC, NuSVR, OneClassModel, OneClassSVM
from kgpu.models.pca import KernelPCA, PCAModel
from kgpu.models.perceptron import KernelPerceptron, PerceptronModel
from kgpu.models.ridge import KernelRidge, RidgeModel
from kgpu.models.scaled import Scaled, ScaledModel
from kgpu.models.svc import SVC
from kgpu.models.svc_model import SVCModel
from kgpu.models.svr import SVR, SVRModel
from kgpu.selection.cross_validation import CrossValidation, cross_validate
from kgpu.selection.sweep import Sweep, sweep
from kgpu.selection.tune import Tuning, tune
from kgpu.solvers.admm import ADMM
from kgpu.solvers.auto import Auto
from kgpu.solvers.projected_gradient import ProjectedGradient
from kgpu.solvers.smo import SMO
from kgpu.solvers.status import ConvergenceWarning, Info, Status

__version__ = "0.1.0"

__all__ = [
    "ADMM",
    "ANOVA",
    "GDA",
    "RBF",
    "SMO",
    "SVC",
    "SVR",
    "Auto",
    "BSpline",
    "Calibrated",
    "CalibratedModel",
    "ChiSquared",
    "ConvergenceWarning",
    "CrossValidation",
    "Custom",
    "Exponential",
    "Fourier",
    "GDAModel",
    "Info",
    "InverseMultiquadric",
    "Kernel",
    "KernelPCA",
    "KernelPerceptron",
    "KernelRidge",
    "Laplacian",
    "Linear",
    "Matern",
    "NuSVC",
    "NuSVR",
    "OneClassModel",
    "OneClassSVM",
    "PCAModel",
    "PerceptronModel",
    "Polynomial",
    "Precomputed",
    "ProjectedGradient",
    "RidgeModel",
    "SVCModel",
    "SVRModel",
    "Scaled",
    "ScaledModel",
    "Sigmoid",
    "Spline",
    "Status",
    "Sweep",
    "Tuning",
    "Warped",
    "cross_validate",
    "load",
    "load_libsvm",
    "save",
    "save_libsvm",
    "sweep",
    "theory",
    "tune",
]

# These load matplotlib and scikit-learn, so each is imported when it is first asked for.
_ON_DEMAND = ("plot", "sklearn")


def __getattr__(name: str) -> ModuleType:
    if name in _ON_DEMAND:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
