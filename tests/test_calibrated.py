import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

import kgpu
from kgpu.models.class_problems import Scheme
from kgpu.models.platt import log_probabilities
from tests.support import assert_close, blobs


def test_two_classes_match_scikit_learn():
    (X, y), weight, cv = blobs(150, spread=1.5), np.resize([1.0, 2, 3], 150), StratifiedKFold(4)
    model = kgpu.Calibrated(kgpu.SVC(kgpu.RBF(0.2), solver=kgpu.SMO(1e-7)), cv).fit(
        X, y, sample_weight=weight
    )
    peer = CalibratedClassifierCV(SVC(gamma=0.2, tol=1e-7), cv=cv, ensemble=False).fit(
        X, y, sample_weight=weight
    )
    assert_close(model.predict_proba(X), peer.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize(
    "learner", [kgpu.SVC(), kgpu.Scaled(kgpu.SVC(multiclass="ovr")), kgpu.GDA()], ids=["ovo", "ovr", "gda"]
)
def test_many_classes_are_as_well_calibrated(learner):
    X, y = blobs(1500, classes=4)
    model, peer = (
        each.fit(X[:500], y[:500])
        for each in (kgpu.Calibrated(learner), CalibratedClassifierCV(SVC(), ensemble=False))
    )
    assert log_loss(y[500:], model.predict_proba(X[500:])) < 1.02 * log_loss(
        y[500:], peer.predict_proba(X[500:])
    )


def test_coupling_minimises_its_sum_of_squares():
    odds, scheme = np.random.default_rng(0).normal(size=(1, 6)), Scheme(4, True)
    (first, second), wins = scheme.pairs, 1 / (1 + np.exp(-odds[0]))
    best = minimize(
        lambda p: (((1 - wins) * p[first] - wins * p[second]) ** 2).sum(),
        np.full(4, 0.25),
        constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
        tol=1e-14,
    )
    assert_close(np.exp(log_probabilities(odds, scheme, np.ones(4, bool)))[0], best.x, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_three_tiny_classes(seed):
    X, y = blobs(9, classes=3, seed=seed, spread=0.05)
    labels = np.array(["c", "a", "b"])[y]
    model = kgpu.Calibrated(kgpu.SVC(C=10)).fit(X, labels)
    probabilities = np.asarray(model.predict_proba(X))
    assert_close(probabilities.sum(axis=1), 1, atol=1e-6)
    assert list(model.classes[probabilities.argmax(axis=1)]) == list(model.predict(X)) == list(labels)


def test_what_it_cannot_calibrate():
    with pytest.raises(TypeError, match="must be a classifier"):
        kgpu.Calibrated(kgpu.SVR()).fit(*blobs(20))
    with pytest.raises(ValueError, match="at least two rows"):
        kgpu.Calibrated(kgpu.SVC()).fit(blobs(20)[0], np.arange(20) == 0)


def test_weights_that_sum_to_one_do_not_flatten_the_probabilities():
    X, y = blobs(120)
    plain = kgpu.Calibrated(kgpu.SVC()).fit(X, y)
    weighted = kgpu.Calibrated(kgpu.SVC(C=120.0)).fit(X, y, sample_weight=np.full(120, 1 / 120))
    assert_close(weighted.predict_proba(X), plain.predict_proba(X), atol=1e-3)
