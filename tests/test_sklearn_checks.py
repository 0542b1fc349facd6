"""scikit-learn's own checks of an estimator."""

import pytest
from sklearn.utils.estimator_checks import check_estimator, check_sample_weight_equivalence_on_dense_data

from kgpu.sklearn import GDA, SVC, SVR, KernelPerceptron, NuSVC, NuSVR, OneClassSVM

# scikit-learn's SVMs fail these too. They ask for 1e-7 of a fit to 1e-3, and "scale" ignores the weights.
EQUIVALENCE = {f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("estimator", "failures"),
    [
        (SVC(), EQUIVALENCE),
        (NuSVC(), EQUIVALENCE | {"check_class_weight_classifiers"}),  # Like scikit-learn's, it ignores them.
        (SVR(), EQUIVALENCE),
        (NuSVR(), EQUIVALENCE),
        (OneClassSVM(), EQUIVALENCE),
        (GDA(), EQUIVALENCE),
        (KernelPerceptron(), EQUIVALENCE),  # Its answer depends on the order of the rows.
    ],
    ids=lambda value: "" if isinstance(value, set) else type(value).__name__,
)
def test_check_estimator(estimator, failures):
    results = check_estimator(estimator, on_fail=None)
    failed = {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"}
    assert {name: error for name, error in failed.items() if name not in failures} == {}
    assert sum(each["status"] == "passed" for each in results) > 40


def test_gda_takes_weights_as_repeats_once_its_numbers_are_fixed():
    check_sample_weight_equivalence_on_dense_data("GDA", GDA(gamma=0.5, ridge=1e-3))
