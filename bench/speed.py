"""Fit and predict beside scikit-learn and oneDAL, and check that the answers agree."""

import math
import signal

import numpy as np

from bench.cases import CASES
from bench.libraries import fastest_input, load, with_kgpu
from bench.reference import TOL, gap_and_objective
from bench.timing import PATIENCE, best_time, killed_after, megabytes, timed
from bench.worker import WorkerError, in_own_process

QUERY_ROWS = 10_000
# The peers get the better of their default kernel cache and a large one, in MB.
CACHES = (200, 4000)
# Two solutions agree if their dual objectives and their labels are this close. Labels differ on rows that
# lie on the boundary, and on tied votes, which LIBSVM gives to the first class.
OBJECTIVE_TOLERANCE = 1e-4
LEAST_AGREEMENT = 0.99
# A peer's first fit is stopped at this many times another peer's, but it always gets so many seconds.
STOP_AFTER, LEAST_LIMIT = 3.0, 10.0
# The times that are compared.
TIMES = ("first", "warm", "predict")


def measure(library, name, folder, caches, limit):
    """One library on one case. The process is killed if its first fit takes over `limit` seconds."""
    case, module = CASES[name], load(library)
    X, y = case.load(folder)
    X = fastest_input(library, X)
    queries = X[np.random.default_rng(0).integers(len(X), size=QUERY_ROWS)]
    if library == "kgpu":
        default, others = module.SVC(module.RBF(case.gamma), C=case.C), []
    else:
        default, *others = (
            module.SVC(C=case.C, gamma=case.gamma or "scale", cache_size=size) for size in caches
        )
    with killed_after(limit):
        first, model = timed(lambda: default.fit(X, y))
    first_predict, labels = timed(lambda: np.asarray(model.predict(queries)))
    peak = megabytes("VmHWM")
    if library == "kgpu":
        warm = best_time(lambda: default.fit(X, y))
        answer = {"support": model.support, "coef": model.dual_coef, "gamma": model.kernel.gamma}
    else:  # A peer compiles nothing, so its first call counts too, and a long one is not repeated.
        again = others if first > PATIENCE else [default, *others]
        warm = min([first, *(best_time(lambda each=each: each.fit(X, y)) for each in again)])
        answer = {"support": model.support_, "coef": model.dual_coef_.T}
    predict = (
        first_predict if first_predict > PATIENCE else best_time(lambda: np.asarray(model.predict(queries)))
    )
    figures = {"first": first, "warm": warm, "predict": predict, "peak": peak, "labels": labels}
    return figures | {key: np.asarray(value) for key, value in answer.items()}


def measure_within(limit, python, library, name, folder):
    """The figures of `measure`, less those of the fits that were stopped at `limit` seconds.

    A peer that is stopped tries again with the large cache, which might yet make its warm fit the fastest.
    """
    for tried in range(len(CACHES)):
        try:
            result = in_own_process(measure, library, name, folder, CACHES[tried:], limit, python=python)
        except WorkerError as error:
            if error.returncode != -signal.SIGALRM:
                raise
        else:
            return {key: value for key, value in result.items() if not (tried and key == "first")}
    return {}


def judge(library, result, ours, X, y, C):
    """Whether the answer is right, and the cells of the table that show it."""
    gap, result["dual"] = gap_and_objective(X, y, result["support"], result["coef"], C, ours["gamma"])
    same = np.mean(result["labels"] == ours["labels"])
    agrees = abs(result["dual"] / ours["dual"] - 1) <= OBJECTIVE_TOLERANCE and same >= LEAST_AGREEMENT
    agrees &= library != "kgpu" or gap <= 2 * TOL
    # A peer that rounds its coefficients has no exact bounds to measure a gap by.
    shown = f"{gap:.1e}" if library != "onedal" else ""
    return agrees, [shown, f"{result['dual']:.2f}", f"{same:.2%}{'' if agrees else ' DISAGREES'}"]


def fastest(results, key):
    return min((result[key] for result in results if key in result), default=math.inf)


def run(names, folder, peers, stop_after=STOP_AFTER):
    print(
        "| case | library | first fit, s | warm fit, s | predict 10,000, s | peak MB "
        "| true gap | dual | same labels |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    ratios, is_right, unfinished = {}, True, []
    for name in names:
        (X, y), ours, theirs = CASES[name].load(folder), None, []
        for library, python in with_kgpu(peers).items():
            limit = max(float(np.ceil(stop_after * fastest(theirs, "first"))), LEAST_LIMIT)
            result = measure_within(limit, python, library, name, folder)
            if library == "kgpu":
                ours = result
            else:
                theirs.append(result)
            cells = [f"{result[key]:.3f}" if key in result else f"over {limit:g} s" for key in TIMES[:2]]
            if result:
                agrees, checks = judge(library, result, ours, X, y, CASES[name].C)
                cells += [f"{result['predict']:.3f}", f"{result['peak']:.0f}", *checks]
                is_right &= agrees
            else:
                cells += [""] * 5
                unfinished.append(f"{library} on {name}")
            print(f"| {name} | {library} | {' | '.join(cells)} |", flush=True)
        if peers:
            ratios[name] = [fastest(theirs, key) / ours[key] for key in TIMES]
    if ratios:
        ratios["geometric mean"] = np.exp(np.log(list(ratios.values())).mean(axis=0))
        print("\n| fastest peer's time over kgpu's | first fit | warm fit | predict |\n|---|--:|--:|--:|")
        for name, row in ratios.items():
            print(f"| {name} | " + " | ".join(f"{ratio:.3g}" for ratio in row) + " |")
    if unfinished:
        print(f"\nStopped with each cache, and so not in the ratio for predict: {', '.join(unfinished)}.")
    return is_right
