"""What `grad` costs in warm fits, and `vmap` beside a loop. A fifth of the rows are held out for the loss.

Each call takes turns with what it is measured in, since a shared machine's speed drifts.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import kgpu
from bench.cases import CASES
from bench.timing import REPEATS, timed

BATCH = 6


def beside(call, unit):
    """The first and the warm time of `call`, the median of its time over `unit`'s, and its result."""

    def time(function):
        return timed(lambda: jax.block_until_ready(function()))

    first, result = time(call)
    own, other = np.transpose([(time(call)[0], time(unit)[0]) for _ in range(2 * REPEATS)])
    return first, own.min(), np.median(own / other), result


def measure(name, folder):
    case = CASES[name]
    X, y = case.load(folder)
    order, y = np.random.default_rng(0).permutation(len(y)), np.unique(y, return_inverse=True)[1]
    test, train = np.split(order, [len(y) // 5])
    X, y, new, truth = X[train], y[train], X[test], y[test]
    C, gamma = float(case.C), case.gamma or 1 / X.shape[1]
    first, second = (1, 0) if y.max() == 1 else np.triu_indices(y.max() + 1, 1)
    sign = (truth[:, None] == first) * 1.0 - (truth[:, None] == second)

    def loss(C, gamma):
        decisions = kgpu.SVC(kgpu.RBF(gamma), C=C).fit(X, y).pairwise_decisions(new)
        return (abs(sign) * jax.nn.softplus(-sign * decisions)).mean()

    def fit():
        return kgpu.SVC(kgpu.RBF(gamma), C=C).fit(X, y).info

    yield "fit", *beside(fit, fit)[:2], "", True
    expected, slope = loss(C, gamma), jax.value_and_grad(loss, (0, 1))
    for label, function in ("value_and_grad", slope), ("jit(value_and_grad)", jax.jit(slope)):
        for kind, widths in ("one gamma", gamma), ("a gamma per feature", jnp.full(X.shape[1], gamma)):
            first, warm, cost, (value, _) = beside(partial(function, C, widths), fit)
            yield f"{label}, {kind}", first, warm, f"{cost:.2f} fits", np.isclose(value, expected, rtol=1e-2)

    Cs = C * np.geomspace(0.1, 3, BATCH, dtype=np.float32)
    for label, compiled in ("vmap(loss)", lambda function: function), ("jit(vmap(loss))", jax.jit):
        loop = partial(lambda single: [single(each, gamma) for each in Cs], compiled(loss))
        expected = loop()
        first, warm, cost, values = beside(partial(compiled(jax.vmap(loss, (0, None))), Cs, gamma), loop)
        yield label, first, warm, f"{cost:.2f} loops", np.allclose(values, expected, rtol=1e-2)


def run(names, folder, peers):
    print("| case | call | first, s | warm, s | cost |\n|---|---|--:|--:|--:|")
    is_right = True
    for name in names:
        for call, first, warm, cost, agrees in measure(name, folder):
            is_right &= agrees
            print(
                f"| {name} | {call} | {first:.2f} | {warm:.4f} | {cost}{'' if agrees else ' DISAGREES'} |",
                flush=True,
            )
    return is_right
