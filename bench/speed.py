"""Fit and predict beside scikit-learn and oneDAL, and check that the answers agree."""

import numpy as np

from bench.cases import CASES
from bench.reference import gap_and_objective
from bench.worker import in_own_process

TOL = 1e-3
# Two solutions agree if their dual objectives and their labels are this close. Labels differ on rows that
# lie on the boundary, and on tied votes, which LIBSVM gives to the first class.
OBJECTIVE_TOLERANCE = 1e-4
LEAST_AGREEMENT = 0.99


def run(names, folder, peers):
    print(
        "| case | library | first fit, s | warm fit, s | predict 10,000, s | peak MB "
        "| true gap | dual | same labels |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    ratios, is_right = {}, True
    for name in names:
        results = {
            library: in_own_process("bench.worker", library, name, folder) for library in ("kgpu", *peers)
        }
        ours, (X, y) = results["kgpu"], CASES[name].load(folder)
        for library, result in results.items():
            gap, result["dual"] = gap_and_objective(
                X, y, result["support"], result["coef"], CASES[name].C, ours["gamma"]
            )
            same = np.mean(result["labels"] == ours["labels"])
            agrees = abs(result["dual"] / ours["dual"] - 1) <= OBJECTIVE_TOLERANCE and same >= LEAST_AGREEMENT
            agrees &= library != "kgpu" or gap <= 2 * TOL
            is_right &= agrees
            # A peer that rounds its coefficients has no exact bounds to measure a gap by.
            shown = f"{gap:.1e}" if library != "onedal" else ""
            print(
                f"| {name} | {library} | {result['first']:.3f} | {result['warm']:.3f} "
                f"| {result['predict']:.3f} "
                f"| {result['peak']:.0f} | {shown} | {result['dual']:.2f} "
                f"| {same:.2%}{'' if agrees else ' DISAGREES'} |",
                flush=True,
            )
        if peers:
            ratios[name] = [
                min(results[peer][key] for peer in peers) / ours[key] for key in ("warm", "first", "predict")
            ]
    if ratios:
        ratios["geometric mean"] = np.exp(np.log(list(ratios.values())).mean(axis=0))
        print("\n| fastest peer's time over kgpu's | warm fit | first fit | predict |\n|---|--:|--:|--:|")
        for name, row in ratios.items():
            print(f"| {name} | " + " | ".join(f"{ratio:.2f}" for ratio in row) + " |")
    return is_right
