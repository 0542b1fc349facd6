"""The named cases. Real ones read `<name>.npz` (X_train, y_train) from a folder; generated ones need none."""

__lazy_modules__ = ["sklearn.datasets"]

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_svmlight_file


class Case(NamedTuple):
    """An RBF problem. `load` takes the data folder and gives float64 rows and their labels."""

    load: Callable
    C: float
    gamma: float | None


def standard(X):
    deviation = X.std(axis=0)
    return (X - X.mean(axis=0)) / np.where(deviation > 0, deviation, 1)


def pixels(X):
    return X / 255


def real(name, prepare=None, relabel=None, rows=None, parts=("train",)):
    def load(folder):
        with np.load(Path(folder) / f"{name}.npz") as data:
            X, y = (np.concatenate([data[f"{kind}_{part}"] for part in parts])[:rows] for kind in "Xy")
        X = X.astype(np.float64)
        return prepare(X) if prepare else X, relabel(y) if relabel else y

    return load


def libsvm_text(folder, name, features):
    X, y = load_svmlight_file(str(Path(folder) / "libsvm-text" / name))
    return X.toarray()[:, :features], y


def splits(folder, name):
    """Each split's training rows and labels, and test rows and labels."""
    with np.load(Path(folder) / f"{name}.npz") as data:
        if "train_idx" not in data:
            return [[data[f"{kind}_{part}"] for part in ("train", "test") for kind in "Xy"]]
        pairs = zip(data["train_idx"], data["test_idx"], strict=True)
        return [
            [data[f"{kind}_pool"][rows] for rows, kind in itertools.product(pair, "Xy")] for pair in pairs
        ]


def generated(rows, features, classes, spread):
    """Overlapping clusters, four to a class, near a subspace of at most eight dimensions."""

    def load(_):
        random, latent = np.random.default_rng(0), min(features, 8)
        cluster = random.integers(4 * classes, size=rows)
        points = random.normal(size=(4 * classes, latent))[cluster] + spread * random.normal(
            size=(rows, latent)
        )
        X = points @ random.normal(size=(latent, features)) + random.normal(size=(rows, features)) / 2
        return standard(X), cluster % classes

    return load


def lower_half(y):
    classes, index = np.unique(y, return_inverse=True)
    return index < len(classes) // 2


HEADLINE = {
    "spambase": Case(real("spambase", standard), 10, 1 / 57),
    "magic": Case(real("magic04", standard), 10, 0.1),
    "letter-halves": Case(real("letter", standard, lower_half), 10, 0.25),
    "codrna": Case(real("codrna", standard), 10, 0.125),
    "a9a": Case(real("a9a"), 1, 6 / 123),
    "w8a": Case(real("w8a"), 8, 0.05),
    "mnist-parity": Case(real("mnist", pixels, lambda y: y % 2, rows=12_000), 10, 0.02),
    "letter": Case(real("letter", standard), 10, 0.25),
    "covtype": Case(real("covtype_15k", standard), 100, 0.05),
    "mnist": Case(real("mnist", pixels), 10, 0.02),
}
FURTHER = {
    "abalone": Case(real("abalone", standard, lambda y: np.digitize(y, [9, 11])), 100, 0.125),
    "banana": Case(real("ida_banana", parts=("pool",)), 100, 1),
    "waveform": Case(real("ida_waveform", parts=("pool",)), 1, 0.05),
    "splice": Case(real("splice", standard, parts=("train", "test")), 10, 1 / 60),
    "phishing": Case(real("phishing"), 10, 0.1),
    "pendigits": Case(real("pendigits", standard), 10, 0.1),
    "usps": Case(real("usps"), 10, 0.03),
}
LARGE = {
    "a9a-hard": Case(real("a9a"), 100, None),
    "codrna-all": Case(real("codrna", standard, parts=("train", "test")), 10, 0.125),
}
GENERATED = {
    "small": Case(generated(500, 10, 2, 0.8), 1, None),
    "narrow": Case(generated(20_000, 6, 2, 0.6), 10, None),
    "wide": Case(generated(10_000, 400, 2, 0.8), 10, None),
    "many": Case(generated(15_000, 30, 12, 0.5), 10, None),
}
GROUPS = {"headline": HEADLINE, "further": FURTHER, "large": LARGE, "generated": GENERATED}
CASES = HEADLINE | FURTHER | LARGE | GENERATED


def sample(name, folder, shape):
    """Float32 rows spread over a case, their labels, and whether they are real.

    `shape` is the rows, features and classes of the generated stand-in, for when the folder lacks the case.
    """
    with contextlib.suppress(FileNotFoundError):
        if folder:
            X, y = CASES[name].load(folder)
            rows = np.linspace(0, len(y) - 1, min(shape[0], len(y))).round().astype(int)
            return X.astype(np.float32)[rows], y[rows], True
    X, y = generated(*shape, 0.7)(None)
    return X.astype(np.float32), y, False
