"""The other learners, beside scikit-learn and oneDAL; and GDA's errors, which have no peer."""

__lazy_modules__ = [
    "scipy.sparse",
    "sklearn.calibration",
    "sklearn.decomposition",
    "sklearn.discriminant_analysis",
    "sklearn.pipeline",
    "sklearn.preprocessing",
]

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

from bench import libraries
from bench.cases import CASES, pixels, real, splits, standard
from bench.timing import PATIENCE, best_time, megabytes, timed
from bench.worker import in_own_process

QUERY_ROWS = 2000


class Match(NamedTuple):
    """`ours` takes kgpu, `theirs` a module of SVMs, and `answer` a model with rows and their labels."""

    load: Callable
    ours: Callable
    theirs: Callable | None
    answer: Callable
    within: float = 0.0  # how far answers may be apart on average, relative to their size
    onedal: bool = True


def all_rows(load):
    """Fit on all the rows, and compare on some of them."""

    def split(folder):
        X, y = load(folder)
        some = np.random.default_rng(0).permutation(len(y))[:QUERY_ROWS]
        return X, y, X[some], y[some]

    return split


def with_test(name, prepare=None, rows=None):
    return lambda folder: (
        *real(name, prepare, rows=rows)(folder),
        *real(name, prepare, parts=("test",))(folder),
    )


def most_rows(load):
    def split(folder):
        X, y = load(folder)
        test, train = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 5])
        return X[train], y[train], X[test], y[test]

    return split


def reuters(folder):
    with np.load(Path(folder) / "reuters_r8.npz") as data:
        parts = tuple(data[f"X_train_{part}"] for part in ("data", "indices", "indptr"))
        return normalize(csr_matrix(parts, data["X_train_shape"], dtype=float)), data["y_train"]


def values(model, X, y):
    return model.predict(X)


def decisions(model, X, y):
    return model.decision_function(X)


def accuracy(model, X, y):
    return model.score(X, y)


def log_loss(model, X, y):
    return -np.log(
        np.asarray(model.predict_proba(X))[np.arange(len(y)), np.unique(y, return_inverse=True)[1]]
    ).mean()


def pca_then_lda(_):
    return make_pipeline(KernelPCA(kernel="rbf", gamma=0.03), LinearDiscriminantAnalysis())


def calibrated(name):
    case = CASES[name]

    def theirs(svm):
        return CalibratedClassifierCV(svm.SVC(C=case.C, gamma=case.gamma), ensemble=False)

    return Match(
        most_rows(case.load), lambda k: k.Calibrated(k.SVC(k.RBF(case.gamma), case.C)), theirs, log_loss, 0.02
    )


def svm(load, name, gamma, answer, **options):
    return Match(
        all_rows(load),
        lambda kgpu: getattr(kgpu, name)(kgpu.RBF(gamma), **options),
        lambda module: getattr(module, name)(gamma=gamma, **options),
        answer,
        0.01,
        name != "OneClassSVM",
    )


HOUSING, MAGIC, USPS = (
    real("california_housing", standard, standard),
    real("magic04", standard),
    with_test("usps", rows=4000),
)
MATCHES = {
    "svr-housing": svm(HOUSING, "SVR", 0.125, values, C=10, epsilon=0.1),
    "nusvr-housing": svm(HOUSING, "NuSVR", 0.125, values, C=10, nu=0.5),
    "nusvc-magic": svm(MAGIC, "NuSVC", 0.1, decisions, nu=0.4),
    "nusvc-letter": svm(CASES["letter"].load, "NuSVC", 0.25, accuracy, nu=0.1),
    "oneclass-magic": svm(MAGIC, "OneClassSVM", 0.1, decisions, nu=0.2),
    "reuters": svm(reuters, "SVC", 1.0, accuracy, C=10),
    "calibrated-spambase": calibrated("spambase"),
    "calibrated-magic": calibrated("magic"),
    "calibrated-pendigits": calibrated("pendigits"),
    "gda-usps": Match(USPS, lambda k: k.GDA(k.RBF(0.03)), pca_then_lda, accuracy, 0.02, False),
    "gda-ridge-usps": Match(
        USPS, lambda k: k.GDA(k.RBF(0.03), ridge=1e-4), pca_then_lda, accuracy, 0.02, False
    ),
    "gda-basis-mnist": Match(with_test("mnist", pixels), lambda k: k.GDA(basis=2000), None, accuracy),
    "gda-error-usps": Match(with_test("usps", rows=2000), lambda k: k.GDA(), None, accuracy),
    **{
        f"gda-error-{name}": Match(
            lambda folder, name=name: splits(folder, f"ida_{name}")[0], lambda k: k.GDA(), None, accuracy
        )
        for name in ("german", "image", "waveform")
    },
}


def measure(library, name, folder):
    match = MATCHES[name]
    X, y, *test = match.load(folder)
    learner = (match.ours if library == "kgpu" else match.theirs)(libraries.load(library))
    X, test[0] = (libraries.fastest_input(library, rows) for rows in (X, test[0]))
    first, model = timed(lambda: learner.fit(X, y))
    answer, peak = np.asarray(match.answer(model, *test)), megabytes("VmHWM")
    is_long = first > PATIENCE and library != "kgpu"
    return {
        "first": first,
        "warm": first if is_long else best_time(lambda: learner.fit(X, y)),
        "answer": answer,
        "peak": peak,
    }


def run(names, folder, peers):
    print("| case | library | first, s | warm, s | over kgpu's | peak MB | answer |")
    print("|---|---|--:|--:|--:|--:|--:|")
    is_right = True
    for name in names:
        match, ours = MATCHES[name], None
        rivals = {peer: peers[peer] for peer in peers if match.theirs and (match.onedal or peer != "onedal")}
        for library, python in libraries.with_kgpu(rivals).items():
            result = in_own_process(measure, library, name, folder, python=python)
            ours, answer = ours or result, result["answer"]
            apart = np.abs(answer - ours["answer"]).mean() / np.abs(answer).mean()
            is_better = not answer.ndim and (ours["answer"] < answer) == (match.answer is log_loss)
            # LIBSVM is the reference: oneDAL rounds to float32.
            is_right &= (agrees := apart <= match.within or is_better or library == "onedal")
            shown = f"{apart:.1e} apart" if answer.ndim else f"{match.answer.__name__} {answer:.4f}"
            print(
                f"| {name} | {library} | {result['first']:.2f} | {result['warm']:.3f} "
                f"| {result['warm'] / ours['warm']:.1f} | {result['peak']:.0f} "
                f"| {shown}{'' if agrees else ' DISAGREES'} |",
                flush=True,
            )
    return is_right
