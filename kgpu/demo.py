"""A first look: `python -m kgpu.demo` fits, sweeps and tunes on generated data, and draws the results."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import kgpu
from kgpu import plot

LEARNER = kgpu.SVC(kgpu.RBF(gamma=8.0), C=10.0)
ROWS, TEST_ROWS = 400, 5000
NOISE_FEATURES = 4


def spirals(rows: int, arms: int, seed: int, noise_features: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Noisy spiral arms in the plane, one for each class. Any further features say nothing of the class."""
    random = np.random.default_rng(seed)
    arm, radius = random.integers(arms, size=rows), random.uniform(0.1, 1, rows)
    angle = 2 * np.pi * (arm / arms + radius)
    X = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    X += 0.075 * random.normal(size=X.shape)
    return np.hstack([X, X.std() * random.normal(size=(rows, noise_features))]), arm


def fit(*panels: Axes) -> None:
    print("  rows  classes  support vectors  test accuracy  first fit   warm fit  status")
    for (rows, arms), ax in zip([(ROWS, 2), (600, 3), (20_000, 2)], [*panels, None], strict=True):
        (X, y), seconds = spirals(rows, arms, seed=0), []
        for _ in range(2):
            start = time.perf_counter()
            model = LEARNER.fit(X, y)
            seconds.append(time.perf_counter() - start)
        accuracy = model.score(*spirals(TEST_ROWS, arms, seed=1))
        print(
            f"{rows:6} {arms:8} {len(model.support):16} {accuracy:14.1%} "
            f"{seconds[0]:8.3f} s {seconds[1]:8.3f} s  {model.info.status}"
        )
        if ax is not None:
            plot.boundary(model, X, y, ax=ax, legend=False)
            ax.set_title(f"SVC: {arms} classes, {len(model.support)} support vectors (ringed)")
    print("A first fit includes compilation.\n")


def discriminate(ax: Axes) -> None:
    (X, y), (X_test, y_test) = spirals(ROWS, 3, seed=0), spirals(TEST_ROWS, 3, seed=1)
    model = kgpu.GDA(LEARNER.kernel).fit(X, y)
    inertias = " and ".join(f"{inertia:.3f}" for inertia in model.inertia)
    print(
        f"GDA    3 classes on 2 axes, of inertia {inertias}: test accuracy {model.score(X_test, y_test):.1%}"
    )
    plot.projection(model, X, y, X_test[:ROWS], y_test[:ROWS], ax=ax).set_title("GDA: the three classes")


def sweep(ax: Axes) -> None:
    grid = {"C": [0.1, 1, 10, 100, 1000], "gamma": [0.1, 0.3, 1, 3, 10, 30]}
    result = kgpu.sweep(LEARNER, *spirals(ROWS, 2, seed=0), grid, progress=False)
    accuracy = result.best_model.score(*spirals(TEST_ROWS, 2, seed=1))
    print(f"sweep  {result.scores.size} fits choose {result.best_params}: test accuracy {accuracy:.1%}")
    plot.sweep(result, ax=ax).set_title("sweep: accuracy over five folds")


def tune(course: Axes, bars: Axes) -> None:
    train, test = spirals(ROWS // 2, 2, 0, NOISE_FEATURES), spirals(TEST_ROWS, 2, 1, NOISE_FEATURES)
    learner = kgpu.SVC(kgpu.RBF(gamma=np.ones(2 + NOISE_FEATURES)), C=10.0)
    result = kgpu.tune(learner, *train, steps=12, progress=False)
    before, after = learner.fit(*train).score(*test), result.model.score(*test)
    print(
        f"tune   a gamma for each feature, {NOISE_FEATURES} of them noise: "
        f"test accuracy {before:.1%} before, {after:.1%} after"
    )
    plot.history(result, ax=course).set_title("tune: gradients through the fit")
    plot.relevance(result, ax=bars).set_title("tune: only features 0 and 1 hold the spirals")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kgpu.demo", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("kgpu-demo.png"), help="where to write the picture")
    path = parser.parse_args().out
    if not path.parent.is_dir():
        parser.error(f"--out: the folder {path.parent} does not exist")
    figure = Figure(figsize=(15, 8.6), layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if path.is_dir() or path.suffix[1:].lower() not in formats:
        parser.error(f"--out must be a file name that ends in one of {', '.join(formats)}, but is {path}")

    device = jax.devices()[0]
    print(
        f"kgpu {kgpu.__version__}, jax {jax.__version__}, device: {device.platform} ({device.device_kind})\n"
    )
    top, bottom = figure.subplots(2, 3)
    fit(*top[:2])
    discriminate(top[2])
    sweep(bottom[0])
    tune(*bottom[1:])
    figure.savefig(path, dpi=100)
    print(f"\nThe picture is in {path}.")


if __name__ == "__main__":
    main()
