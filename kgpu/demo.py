"""A first look: `python -m kgpu.demo` trains on generated data, prints the results and draws them."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

import kgpu

COLOURS = ("#0072b2", "#e69f00", "#009e73")
GRID_POINTS = 240


def spirals(rows: int, arms: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy spiral arms in the plane, one for each class."""
    random = np.random.default_rng(seed)
    arm, radius = random.integers(arms, size=rows), random.uniform(0.1, 1, rows)
    angle = 2 * np.pi * (arm / arms + radius)
    X = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return X + 0.075 * random.normal(size=X.shape), arm


def draw(fits: list[tuple[kgpu.SVCModel, np.ndarray, np.ndarray]], path: Path) -> None:
    """One panel per model: its regions, its rows, and rings on its support vectors."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(fits), 5.2), layout="constrained")
    plane = np.meshgrid(*[np.linspace(-1.2, 1.2, GRID_POINTS)] * 2)
    points = np.stack(plane, axis=-1).reshape(-1, 2)
    for axes, (model, X, y) in zip(figure.subplots(1, len(fits)), fits, strict=True):
        count = len(model.classes)
        regions = model.predict_index(points).reshape(GRID_POINTS, -1)
        axes.contourf(*plane, regions, np.arange(count + 1) - 0.5, colors=COLOURS[:count], alpha=0.15)
        if count == 2:
            decisions = np.asarray(model.decision_function(points)).reshape(GRID_POINTS, -1)
            axes.contour(
                *plane, decisions, [-1, 0, 1], colors="k", linewidths=0.8, linestyles=[":", "-", ":"]
            )
        axes.scatter(*X.T, c=np.array(COLOURS)[y], s=9)
        axes.scatter(*X[model.support].T, s=40, facecolors="none", edgecolors="k", linewidths=0.5)
        axes.set(title=f"{count} classes, {len(model.support)} support vectors (ringed)", aspect="equal")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kgpu.demo", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("kgpu-demo.png"), help="where to write the picture")
    path = parser.parse_args().out
    if not path.parent.is_dir():
        parser.error(f"--out: the folder {path.parent} does not exist")

    device = jax.devices()[0]
    print(
        f"kgpu {kgpu.__version__}, jax {jax.__version__}, device: {device.platform} ({device.device_kind})\n"
    )
    print("  rows  classes  support vectors  test accuracy  first fit   warm fit  status")
    learner, fits = kgpu.SVC(kgpu.RBF(gamma=8.0), C=10.0), []
    for rows, arms in (400, 2), (600, 3), (20_000, 2):
        (X, y), seconds = spirals(rows, arms, seed=0), []
        for _ in range(2):
            start = time.perf_counter()
            model = learner.fit(X, y)
            seconds.append(time.perf_counter() - start)
        accuracy = model.score(*spirals(5000, arms, seed=1))
        print(
            f"{rows:6} {arms:8} {len(model.support):16} {accuracy:14.1%} "
            f"{seconds[0]:8.3f} s {seconds[1]:8.3f} s  {model.info.status}"
        )
        fits.append((model, X, y))
    draw(fits[:2], path)
    print(f"\nA first fit includes compilation. The picture is in {path}.")


if __name__ == "__main__":
    main()
