"""The six test counts of Hsu, Chang and Lin's "A Practical Guide to Support Vector Classification"."""

import kgpu
from bench.cases import libsvm_text

# Per set: features, the tuned C and gamma, and the accepted counts: raw, scaled, and scaled and tuned.
SETS = {
    "svmguide1": (4, (2, 2), ({2677}, {3845, 3846}, {3875})),
    "svmguide3": (21, (128, 0.125), ({1}, {5}, {36})),
}


def run(names, folder, peers):
    print("| set | setting | correct | expected |\n|---|---|--:|--:|")
    is_right = True
    for name in names:
        features, (C, gamma), expected = SETS[name]
        (X, y), (X_test, y_test) = (libsvm_text(folder, file, features) for file in (name, f"{name}.t"))
        plain, tuned = kgpu.SVC(kgpu.RBF(1 / features)), kgpu.SVC(kgpu.RBF(gamma), C=C)
        learners = {"raw": plain, "scaled": kgpu.Scaled(plain, "range"), "tuned": kgpu.Scaled(tuned, "range")}
        for (setting, learner), counts in zip(learners.items(), expected, strict=True):
            correct = int((learner.fit(X, y).predict(X_test) == y_test).sum())
            is_right &= correct in counts
            print(
                f"| {name} | {setting} | {correct} / {len(y_test)} | "
                f"{' or '.join(map(str, sorted(counts)))} |"
            )
    return is_right
