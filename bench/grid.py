"""LIBSVM's customary grid, on scaled and raw data: is every claim of convergence true?"""

import itertools
import warnings

import numpy as np
from sklearn.svm import SVC

import kgpu
from bench.cases import generated, libsvm_text, real, standard
from bench.reference import TOL, gap_and_objective
from bench.solvers import SOLVERS
from bench.timing import timed

CS, GAMMAS = 2.0 ** np.arange(-5, 16, 2), 2.0 ** np.arange(-15, 4, 2)
# LIBSVM's own limit on iterations, which scikit-learn lifts.
LIBSVM_STEPS = 10_000_000
SETS = {
    "svmguide1": lambda folder: libsvm_text(folder, "svmguide1", 4),
    "svmguide3": lambda folder: libsvm_text(folder, "svmguide3", 21),
    "heart": lambda folder: libsvm_text(folder, "heart_scale", 13),
    "diabetis": real("ida_diabetis"),
    "banana": real("ida_banana", parts=("pool",), rows=2000),
    "spambase": real("spambase"),
    "abalone": real("abalone", relabel=lambda y: np.digitize(y, [9, 11]), rows=2000),
    "generated": generated(1500, 5, 2, 0.8),
}


def libsvm_converges(X, y, C, gamma):
    return SVC(C=C, gamma=gamma, max_iter=LIBSVM_STEPS).fit(X, y).fit_status_ == 0


def run(names, folder, peers, solver="default"):
    print(
        "| set | scaling | fits | converged | worst true gap "
        "| false claims | only LIBSVM converged | seconds | slowest |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    warnings.simplefilter("ignore")
    is_right = True
    for name, scaling in itertools.product(names, ("raw", "standard")):
        X, y = SETS[name](folder)
        X = standard(X) if scaling == "standard" else X
        gaps, times, missed = [], [], 0
        for C, gamma in itertools.product(CS, GAMMAS):
            learner = kgpu.SVC(kgpu.RBF(gamma), C=C, solver=SOLVERS[solver])
            seconds, model = timed(lambda learner=learner, X=X, y=y: learner.fit(X, y))
            times.append(seconds)
            if model.info.converged:
                gaps.append(gap_and_objective(X, y, model.support, model.dual_coef, C, gamma)[0])
            else:
                missed += libsvm_converges(X, y, C, gamma)
        false = sum(gap > 2 * TOL for gap in gaps)
        is_right &= false == missed == 0
        print(
            f"| {name} | {scaling} | {len(times)} | {len(gaps)} | {max(gaps):.2e} | {false} | {missed} "
            f"| {sum(times):.1f} | {max(times):.1f} |",
            flush=True,
        )
    return is_right
