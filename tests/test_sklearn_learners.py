"""A native learner, handed to scikit-learn in place of an estimator."""

import copy
import inspect
import pickle

import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kgpu
from tests.support import blobs

X, y = blobs(30)
USES = {
    "last step": lambda learner: make_pipeline(StandardScaler(), learner).fit(X, y),
    "first step": lambda learner: make_pipeline(learner, StandardScaler()).fit(X, y),
    "search": lambda learner: GridSearchCV(learner, {"kernel": [None]}).fit(X, y),
    "search of a pipeline": lambda learner: GridSearchCV(
        make_pipeline(learner), {f"{type(learner).__name__.lower()}__kernel": [None]}
    ).fit(X, y),
    "cross_val_score": lambda learner: cross_val_score(learner, X, y),
    "named score": lambda learner: cross_val_score(learner, X, y, scoring="accuracy"),
    "cross_val_predict": lambda learner: cross_val_predict(learner, X, y),
    "calibration": lambda learner: CalibratedClassifierCV(learner).fit(X, y),
    "one against the rest": lambda learner: OneVsRestClassifier(learner).fit(X, y),
    "clone": clone,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_error_points_to_the_estimators(use):
    for learner in (kgpu.KernelRidge(), kgpu.SVC(), kgpu.KernelPCA(), kgpu.Scaled(kgpu.SVC())):
        with pytest.raises(TypeError, match=rf"kgpu\.{type(learner).__name__} is a learner.*kgpu\.sklearn"):
            use(learner)


def test_a_learner_may_be_a_parameter_of_a_users_estimator():
    class Adapter(BaseEstimator):
        def __init__(self, learner):
            self.learner = learner

    adapter = clone(Adapter(kgpu.KernelRidge(alpha=3.0)))
    assert adapter.get_params()["learner"].alpha == 3
    assert "KernelRidge" in repr(adapter)


def test_a_learner_is_still_an_ordinary_object():
    learner = kgpu.SVC(C=3.0)
    assert pickle.loads(pickle.dumps(learner)).C == copy.deepcopy(learner).C == 3
    assert dict(inspect.getmembers(learner))["C"] == 3
    assert not hasattr(learner, "gamma")
