"""A model's methods through `jax.export`: exported, serialised, read back and called."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import export

import kgpu
from tests.formats import zoo
from tests.support import assert_close, rbf


def serialised(function, shape, dtype=np.float32):
    return export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, dtype)).serialize()


def golden(name):
    return kgpu.load(zoo.HERE / "v1" / f"{name}.npz")


@pytest.mark.parametrize("name", ["binary", "nu_svc"])
def test_decisions_in_either_float_type(name, x64):
    model, rows = golden(name), zoo.NEW.astype(float if x64 else np.float32)
    found = export.deserialize(serialised(model.decision_function, rows.shape, rows.dtype)).call(rows)
    assert found.dtype == rows.dtype
    assert_close(found, model.decision_function(rows), atol=1e-12 if x64 else 1e-6)


@pytest.mark.parametrize(("name", "method"), [("scaled", "predict_proba"), ("libsvm_svc", "predict")])
def test_other_models_and_methods(name, method):
    function, rows = getattr(golden(name), method), zoo.NEW.astype(np.float32)
    assert_close(export.deserialize(serialised(function, rows.shape)).call(rows), function(rows), atol=1e-6)


def test_any_number_of_rows_in_a_process_without_kgpu(tmp_path):
    model = golden("binary")
    tile = export.deserialize(serialised(model.decision_function, (8, 3)))

    def in_tiles(X):
        count = (X.shape[0] + 7) // 8
        tiles = jax.numpy.pad(X, ((0, 8 * count - X.shape[0]), (0, 0))).reshape(count, 8, 3)
        return jax.lax.map(tile.call, tiles).reshape(-1)[jax.numpy.arange(X.shape[0])]

    (tmp_path / "function").write_bytes(serialised(in_tiles, export.symbolic_shape("rows, 3")))
    np.save(tmp_path / "X.npy", zoo.X.astype(np.float32))
    program = (
        "import sys, jax, numpy as np; f = jax.export.deserialize(bytearray(open('function', 'rb').read()));"
        "np.save('out.npy', np.concatenate([f.call(part) for part in np.split(np.load('X.npy'), [1])]));"
        "assert 'kgpu' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    expected = rbf(zoo.X, model.support_vectors, model.kernel.gamma) @ model.dual_coef + model.intercept
    assert_close(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
