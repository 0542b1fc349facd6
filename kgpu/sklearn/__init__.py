"""scikit-learn estimators that fit and predict with kgpu. They check, translate and lay out; no more."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        'kgpu.sklearn needs scikit-learn 1.10 or later: pip install "kgpu[sklearn]"', name="sklearn"
    )

from kgpu.sklearn.gda import GDA
from kgpu.sklearn.perceptron import KernelPerceptron
from kgpu.sklearn.svc import SVC, NuSVC
from kgpu.sklearn.svm import SVR, NuSVR, OneClassSVM

__all__ = ["GDA", "SVC", "SVR", "KernelPerceptron", "NuSVC", "NuSVR", "OneClassSVM"]
