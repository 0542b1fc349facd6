import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

import kgpu
from tests.support import assert_close, blobs

X, y = blobs(120, classes=3)
X = X * [1, 1000, 0.001, 5] + [1e7, 0, 3, -40]


@pytest.mark.parametrize(
    ("method", "scaler"), [("standard", StandardScaler()), ("range", MinMaxScaler((-1, 1)))]
)
def test_matches_a_pipeline(x64, method, scaler):
    model = kgpu.Scaled(kgpu.SVC(solver=kgpu.SMO(1e-7)), method).fit(X[:90], y[:90])
    peer = make_pipeline(scaler, SVC(tol=1e-7, break_ties=True)).fit(X[:90], y[:90])
    assert_close(model.decision_function(X), peer.decision_function(X), atol=1e-4)
    assert model.score(X, y) == peer.score(X, y)
    assert set(model.support) == set(peer[1].support_)


@pytest.mark.parametrize(
    ("kernel", "interval"), [(kgpu.Spline() + kgpu.RBF(), (0, 1)), (kgpu.Fourier(), (-np.pi / 2, np.pi / 2))]
)
def test_the_range_is_the_kernels(kernel, interval):
    scaled = kgpu.Scaled(kgpu.SVC(kernel), "range").fit(X, y).scale(X)
    assert_close([scaled.min(axis=0), scaled.max(axis=0)], np.repeat(interval, 4).reshape(2, 4), atol=1e-6)


@pytest.mark.parametrize("method", ["standard", "range"])
def test_a_constant_feature_changes_nothing(method):
    learner, wider = kgpu.Scaled(kgpu.SVC(kgpu.RBF(0.3)), method), np.column_stack([X, np.full(120, 0.1)])
    assert_close(
        learner.fit(wider, y).decision_function(wider), learner.fit(X, y).decision_function(X), atol=1e-6
    )


def test_columns_and_warm_start_pass_through():
    frame, learner = pd.DataFrame(X, columns=list("abcd")), kgpu.Scaled(kgpu.SVC())
    model = learner.fit(frame, y)
    assert learner.fit(frame, y, init=model).info.steps == 0
    with pytest.raises(ValueError, match="order differs"):
        model.predict(frame[list("dcba")])
