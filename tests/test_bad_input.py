"""Each error names the argument and the cause."""

import numpy as np
import pandas as pd
import pytest

import kgpu
from tests.support import blobs

X, y = blobs(30)
ONES = np.ones(30)


def spoilt(array, value):
    array = array.astype(object if value is None or isinstance(value, str) else float)
    array.flat[6] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": spoilt(X, np.nan)}, "X contains NaN at row 1, column 2"),
        ({"X": pd.DataFrame(spoilt(X, np.inf), columns=list("abcd"))}, "X contains infinity.*column 'c'"),
        ({"X": pd.DataFrame(spoilt(X, np.nan)).convert_dtypes()}, "X .*(missing|NaN).* row 1, column 2"),
        ({"X": np.ma.masked_greater(X, 1)}, "X has masked"),
        ({"X": spoilt(X, "red")}, "X must hold only numbers.*red.* row 1, column 2"),
        ({"X": pd.DataFrame(spoilt(X, "red"), columns=list("abcd"))}, "X must hold only .*column 'c'"),
        ({"sample_weight": spoilt(ONES, "red")}, "sample_weight must hold only numbers.* row 6$"),
        ({"X": X + 0j}, "X must hold real numbers"),
        ({"X": [[1, 2], [3]], "y": [0, 1]}, "X must be a rectangular"),
        ({"X": X[:, 0]}, "X must be 2-D.*reshape"),
        ({"X": X[:0], "y": y[:0]}, "X .*no rows"),
        ({"X": X[:, :0]}, "X .*no features"),
        ({"y": None}, "y is missing"),
        ({"y": y[1:]}, "X has 30 rows and y has 29"),
        ({"y": np.eye(2)[y]}, "y must be 1-D"),
        ({"y": 0 * y}, "y .*one class"),
        ({"y": X[:, 0]}, "y has continuous"),
        ({"y": spoilt(y, np.nan)}, "y contains NaN"),
        ({"y": spoilt(y, None)}, "y has missing labels"),
        ({"y": ["a", 1] * 15}, "y .*mixes types"),
        ({"y": pd.Series(["a", "b", None] * 10)}, "y has missing labels"),
        ({"classes": [0, 2]}, "y has labels that are not in classes"),
        ({"sample_weight": 0 * ONES}, "sample_weight is all zero"),
        ({"sample_weight": spoilt(ONES, -1)}, "sample_weight contains negative"),
        ({"sample_weight": spoilt(ONES, np.nan)}, "sample_weight contains NaN"),
        ({"sample_weight": ONES[1:]}, "sample_weight must have one entry per row"),
        ({"sample_weight": y}, "fewer than two classes.*sample_weight"),
        ({"init": kgpu.SVC()}, "init must be a model"),
    ],
)
def test_bad_data(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kgpu.SVC().fit(**{"X": X, "y": y} | arguments)


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (kgpu.SVC(C=0), "C must be positive"),
        (kgpu.SVC(C=np.nan), "C must not be NaN"),
        (kgpu.SVC(C="1"), "C must be a number"),
        (kgpu.SVC(C=[1, 2]), "C must be one number"),
        (kgpu.SVC("rbf"), "kernel must be a kernel"),
        (kgpu.SVC(kgpu.RBF), "kernel must be a kernel"),
        (kgpu.SVC(kgpu.RBF(-1)), "gamma must be non-negative"),
        (kgpu.SVC(kgpu.RBF(np.inf)), "gamma must be finite"),
        (kgpu.SVC(kgpu.RBF([1, 2])), r"gamma must be .* one per feature \(4\)"),
        (kgpu.SVC(kgpu.Polynomial(2.5)), "degree must be an integer"),
        (kgpu.SVC(kgpu.Matern(nu=2)), "nu must be one of"),
        (kgpu.SVC(-1 * kgpu.RBF()), "weight must be non-negative"),
        (kgpu.SVC(kgpu.Custom(lambda _, x, z: x * z)), "fn must return one number"),
        (kgpu.SVC(kgpu.Warped(kgpu.RBF(), lambda _, X: X.sum())), "fn of Warped must return a 2-D"),
        (kgpu.SVC(kgpu.Precomputed()), "X must be a square"),
        (kgpu.SVC(kgpu.Precomputed() + kgpu.RBF()), "Precomputed cannot be part"),
        (kgpu.SVC(class_weight={5: 1}), r"class_weight names \[5\]"),
        (kgpu.SVC(class_weight={0: -1}), "class_weight must be non-negative"),
        (kgpu.SVC(class_weight=[1, 2, 3]), "class_weight must have one entry per class"),
        (kgpu.SVC(class_weight="auto"), "class_weight must be one of"),
        (kgpu.SVC(multiclass="ova"), "multiclass must be one of"),
        (kgpu.SVC(solver="smo"), "solver must be"),
        (kgpu.SVC(solver=kgpu.SMO(tol=0)), "tol must be positive"),
        (kgpu.SVC(solver=kgpu.SMO(max_steps=-1)), "max_steps must be non-negative"),
        (kgpu.SVC(solver=kgpu.SMO(memory_mb=0)), "memory_mb must be positive"),
        (kgpu.Scaled(kgpu.SVC(), "minmax"), "method must be one of"),
        (kgpu.Scaled(kgpu.SVC(kgpu.Precomputed())), "Precomputed"),
    ],
)
def test_bad_settings(learner, message):
    with pytest.raises((ValueError, TypeError), match=message):
        learner.fit(X, y)


def test_bad_matrices_from_the_user():
    with pytest.raises(ValueError, match="symmetric"):
        kgpu.SVC(kgpu.Precomputed()).fit(np.triu(X @ X.T), y)
    with pytest.raises(ValueError, match="NaN"):
        kgpu.SVC(kgpu.Custom(lambda _, x, z: (x @ z) ** 0.5)).fit(X, y)


def test_bad_input_to_a_model():
    model = kgpu.SVC().fit(X, y)
    with pytest.raises(ValueError, match=r"X has 3 features.*fitted on 4"):
        model.predict(X[:, :3])
    with pytest.raises(ValueError, match="X contains NaN"):
        model.predict(spoilt(X, np.nan))
    with pytest.raises(ValueError, match=r"y .*classes"):
        model.score(X, y.astype(str))
    with pytest.raises(ValueError, match=r"init must .* same number of classes"):
        kgpu.SVC().fit(*blobs(30, classes=3), init=model)


@pytest.mark.parametrize(
    "labels", [["a", "a\0"], [b"a", b"a\0"], [2**53, 2**53 + 1, 1.0], [2**63 + 1, 2**63, -1]]
)
def test_labels_that_numpy_would_merge_stay_apart(labels):
    rows = np.arange(len(labels))[:, None]
    model = kgpu.SVC(C=100.0).fit(rows, labels)
    assert model.predict(rows).tolist() == labels
    assert model.score(rows, labels) == 1


def test_a_warp_that_mixes_rows_is_refused():
    X, y = blobs(120)
    with pytest.raises(ValueError, match="must treat each row on its own"):
        kgpu.SVC(kgpu.Warped(kgpu.RBF(), lambda _, rows: rows - rows.mean(axis=0))).fit(X, y)
