"""`save` and `load`: every model and kernel, users' values, and the files of each format version."""

import collections
import dataclasses
import datetime
import decimal
import enum
import errno
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import kgpu
from kgpu.core.checks import Checks
from kgpu.core.labels import encode
from kgpu.core.precision import Double
from kgpu.core.pytree import replace
from kgpu.core.sparse import Sparse
from kgpu.gram.precision import Precision
from kgpu.io import archive, expansions, kernels, models
from kgpu.kernels.base import Sample
from kgpu.kernels.precomputed import Lookup
from kgpu.models.class_problems import Scheme
from kgpu.models.expansion import Expansion
from kgpu.models.gda import Rule
from kgpu.models.model import Model
from kgpu.models.scaled import Scaling
from tests.formats import zoo
from tests.formats.zoo import X, assert_same
from tests.support import assert_close

GOLDEN = sorted(zoo.HERE.glob("v*/*.npz"))
NEWEST = zoo.HERE / f"v{archive.VERSION}"
both_savers = pytest.mark.parametrize("save", [kgpu.save, kgpu.save_libsvm])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.fixture(scope="module")
def fitted():
    return {name: fit() for name, fit in zoo.FITS.items()}


@pytest.fixture
def model():
    return kgpu.load(NEWEST / "binary.npz")


def reloaded(model, path, like=None):
    kgpu.save(model, path)
    return kgpu.load(path, like)


def with_kernel(model, kernel):
    kernel = kernel.resolve(Sample(X, np.ones(len(X)), Checks()))
    return replace(model, expansion=replace(model.expansion, kernel=kernel))


@pytest.mark.parametrize("name", zoo.FITS)
def test_every_field_comes_back_to_the_last_bit(fitted, path, name, x64):
    assert_same(reloaded(fitted[name], path), fitted[name])


def test_another_process_gives_the_same_results(fitted, tmp_path):
    for name, model in fitted.items():
        kgpu.save(model, tmp_path / f"{name}.npz")
    program = (
        "import json, pathlib, sys; from tests.formats import zoo;"
        "files = pathlib.Path(sys.argv[1]).iterdir();"
        "print(json.dumps({file.stem: zoo.outputs(file.stem, zoo.load(file)) for file in files}))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=zoo.HERE.parent.parent)
    np.testing.assert_equal(json.loads(output), {name: zoo.outputs(name, fitted[name]) for name in fitted})


@pytest.mark.parametrize("file", GOLDEN, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_the_files_of_every_version_give_the_results_that_they_gave(file):
    found = zoo.outputs(file.stem, zoo.load(file))
    for key, expected in json.loads((file.parent / "expected.json").read_text())[file.stem].items():
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(found[key], expected, rtol=1e-5, atol=1e-6, err_msg=key)
        else:
            assert repr(found[key]) == repr(expected), key


@pytest.mark.parametrize("name", zoo.FITS | zoo.SLOW_FITS)
def test_what_is_written_changes_only_with_the_version(name, path):
    kgpu.save(zoo.load(NEWEST / f"{name}.npz"), path)
    with np.load(path, allow_pickle=False) as found, np.load(NEWEST / f"{name}.npz") as expected:
        assert found.files == expected.files
        for key in set(expected.files) - {"probe"}:  # That one is computed anew.
            assert_same(found[key], expected[key], key)


def descendants(cls):
    found = {each for child in cls.__subclasses__() for each in (child, *descendants(child))}
    return {each for each in found if each.__module__.startswith("kgpu.")}


def field_names(cls):
    return {field.name for field in dataclasses.fields(cls)}


def test_the_format_covers_every_class_and_field():
    """If this fails, give the new thing a place in kgpu/io and docs/saving.md, under a new format version."""
    shared = "expansion offsets normals support info scheme features columns"
    classifier = f"{shared} present labels"
    covered = {
        "svc": f"{classifier} squared_norms",
        "perceptron": classifier,
        "one_class": classifier,
        "svr": f"{shared} epsilon",
        "ridge": f"{shared} is_vector",
        "pca": f"{shared} eigenvalues",
        "gda": f"{shared} rule inertia ridge known_rank weight labels",
        "scaled": "model scaling columns",
        "calibrated": "model slopes levels present fold_code labels sigmoids",
        "libsvm_svc": f"{classifier} squared_norms used zero_based places",
        "libsvm_one_class": f"{classifier} used zero_based",
        "libsvm_svr": f"{shared} epsilon used zero_based",
    }
    parts = {models.KINDS[kind].cls: names for kind, names in covered.items()} | {
        Expansion: "kernel points coef group dormant precision careful groups is_small",
        kgpu.Info: "code gap objective steps",
        Scaling: "origin unit start",
        Scheme: "classes pairwise",
        Sparse: "index values count width",
    }
    assert covered.keys() == models.KINDS.keys()
    assert {cls: field_names(cls) for cls in parts} == {
        cls: set(names.split()) for cls, names in parts.items()
    }
    assert Rule._fields == ("axes", "slopes", "levels", "present")
    public = {getattr(kgpu, name) for name in kgpu.__all__ if name.endswith("Model")}
    assert public | {cls for cls in descendants(Model) if not descendants(cls)} <= parts.keys()

    leaves = {cls for cls in descendants(kgpu.Kernel) if not descendants(cls)} - {Lookup}
    assert leaves == {cls for cls, _ in kernels.KINDS.values()}
    for cls, keys in kernels.KINDS.values():
        assert [field.name for field in dataclasses.fields(cls)] == [
            key.replace("function", "fn") for key in keys
        ]
    assert set(expansions.STATUSES.values()) == set(kgpu.Status)
    assert set(expansions.PRECISIONS.values()) == set(Precision)


def test_the_manual_names_every_part_of_the_format():
    def names(node):
        if isinstance(node, dict):
            yield from (*node, node.get("kind", "kind"))
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            yield from names(child)

    manual = (zoo.HERE.parent.parent / "docs/saving.md").read_text("utf-8")
    found = {name for file in GOLDEN for name in names(json.loads(np.load(file)["kgpu_model"].tobytes()))}
    assert found >= models.KINDS.keys() | kernels.KINDS.keys()
    assert not [name for name in found | expansions.STATUSES.keys() if f"`{name}`" not in manual]


@pytest.mark.parametrize("kernel", zoo.KERNELS, ids=lambda kernel: type(kernel).__name__)
def test_every_kernel_with_every_model(fitted, path, kernel):
    for name in ("binary", "ovo", "one_class", "svr", "perceptron", "gda", "pca"):
        model = with_kernel(fitted[name], kernel)
        assert_same(reloaded(model, path), model)


@pytest.mark.parametrize("status", kgpu.Status, ids=lambda status: status.name)
def test_status_is_saved_by_name(model, path, status):
    model = replace(model, info=replace(model.info, code=np.int32(status)))
    assert reloaded(model, path).info.status is status
    assert f'"status": "{status.name.lower()}"'.encode() in path.read_bytes()


def test_a_fit_that_failed_under_jit_stays_failed(fitted, path):
    model = fitted["jit"]
    failed = jax.tree.map(
        lambda leaf: leaf * np.nan if leaf.dtype == np.float32 else leaf, jax.device_get(model)
    )
    with pytest.raises(ValueError, match=r"would not load.*NaN"):
        kgpu.save(failed, path)
    failed = replace(failed, info=replace(failed.info, code=np.int32(kgpu.Status.INVALID_INPUT)))
    assert_same(reloaded(failed, path), failed)
    with pytest.raises(ValueError, match="fit failed"):
        kgpu.save_libsvm(failed, path)


def test_a_gda_model_whose_rank_is_yet_to_be_found(fitted, path):
    model = replace(fitted["gda"], known_rank=None, weight=np.linspace(1, 2, len(fitted["gda"].support)))
    assert_same(reloaded(model, path), model)


@pytest.mark.parametrize("name", ["svr", "sparse"])
def test_a_model_without_support_vectors(name, path):
    model = kgpu.load(NEWEST / f"{name}.npz")
    model = replace(model, expansion=model.expansion.subset(np.arange(0)), support=np.arange(0))
    loaded = reloaded(model, path)
    values = loaded.predict(zoo.NEW) if name == "svr" else loaded.decision_function(zoo.rows_for(name))
    assert_close(values, np.full(6, model.intercept), rtol=1e-6)


def test_a_loaded_model_works_as_init_and_under_jit(fitted, path):
    loaded = reloaded(fitted["svr"], path)
    assert jax.tree.structure(loaded) == jax.tree.structure(fitted["svr"])
    assert kgpu.SVR().fit(X, zoo.TARGET, init=loaded).info.steps < loaded.info.steps
    assert_close(jax.jit(lambda model: model.predict(X))(loaded), fitted["svr"].predict(X), atol=1e-6)


@both_savers
def test_only_one_known_model_is_saved(save, model, path):
    stack = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), model)
    with pytest.raises(ValueError, match=r"stack of models.*pick one"):
        save(stack, path)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda model: save(model, path))(model)
    with pytest.raises(TypeError, match=r"fitted model.*SVC"):
        save(kgpu.SVC(), path)
    assert not path.exists()
    save(jax.tree.map(lambda leaf: leaf[1], stack), path)
    loaded = (kgpu.load if save is kgpu.save else kgpu.load_libsvm)(path)
    assert_close(loaded.decision_function(X), model.decision_function(X), atol=1e-6)


@pytest.mark.parametrize(
    "labels",
    [
        *(np.array([0, 1], dtype) for dtype in (bool, "i1", ">i4", "f2", "f4", np.longdouble, jnp.bfloat16)),
        *(np.array([0, 1], dtype) for dtype in ("M8[ns]", "M8[D]", "M8[s]", "m8[ns]", "m8[h]")),
        *(np.array(["a\0b", "nan"], dtype) for dtype in ("U3", "U40", "S5", object, np.dtypes.StringDType())),
        np.array([1, 2**64 - 1], np.uint64),
        [-(2**63) - 1, 10**400],
        np.array(["a", "a\0"], object),
        np.array([np.int16(1), 2.0], object),
        [decimal.Decimal("1.0"), decimal.Decimal("2")],
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
        pd.Series([("a", 1), ("b", 2)]),
        pd.Series(["x", "y"], dtype="category"),
        pd.cut([0.1, 0.9], 2),
        pd.Series(pd.date_range("2020", periods=2, tz="UTC")),
    ],
    ids=lambda labels: str(np.asarray(labels).dtype),
)
def test_labels_keep_their_values_and_types(model, path, labels):
    model = replace(model, labels=encode(labels, None, 2, Checks())[0])
    loaded = reloaded(model, path)
    assert loaded.labels == model.labels
    assert list(map(type, loaded.labels.values)) == list(map(type, model.labels.values))
    assert loaded.predict(X).dtype == model.predict(X).dtype
    assert loaded.predict(X).tolist() == model.predict(X).tolist()


def test_odd_column_names_keep_their_values_and_types():
    assert_same(kgpu.load(NEWEST / "columns.npz").columns, zoo.ODD_COLUMNS)


@pytest.mark.parametrize(
    "columns",
    [
        pd.RangeIndex(3),
        pd.Index([0.1, 2.0, 1e300]),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
        pd.date_range("2021-10-31", periods=3, freq="h", tz="Europe/London"),
        pd.period_range("2020", periods=3, freq="M"),
        pd.interval_range(0, 3),
    ],
    ids=lambda columns: type(columns).__name__,
)
def test_a_loaded_model_checks_its_columns(model, path, columns):
    loaded, frame = reloaded(replace(model, columns=tuple(columns)), path), pd.DataFrame(X, columns=columns)
    assert_same(loaded.columns, tuple(columns))
    assert np.array_equal(loaded.predict(frame), model.predict(X))
    with pytest.raises(ValueError, match="order differs"):
        loaded.predict(frame.iloc[:, ::-1])


def test_a_value_whose_class_would_be_lost_is_refused(model, path):
    with pytest.raises(ValueError, match=r"model'.*cannot hold.*Colour"):
        kgpu.save(replace(model, columns=tuple(enum.StrEnum("Colour", "red green blue"))), path)
    assert not path.exists()


def test_like_supplies_code_and_nothing_else(path):
    file, kernel = NEWEST / "own_kernel.npz", zoo.own_kernel(0.0)
    model = kgpu.load(file, like=kernel)
    assert_same(jax.tree.leaves(model.kernel.left.params), jax.tree.leaves(zoo.own_kernel().left.params))
    other = replace(kernel, left=replace(kernel.left, kernel=zoo.Cauchy(5.0, power=1)))
    for like in (model, kgpu.Scaled(kgpu.SVR(kernel)), other):
        assert_same(kgpu.load(file, like), model)

    for like, cause in [
        (None, "needs the class 'Cauchy'.*like="),
        (kgpu.SVC(), "like="),
        (replace(kernel, right=kgpu.RBF()), "the function 'bump' of a Custom kernel.*like="),
        (replace(kernel, left=replace(kernel.left, params=None)), "the class 'Layer'"),
        (zoo.own_kernel(fn=lambda params, rows: 3 * zoo.warp(params, rows)), "other values"),
        (zoo.own_kernel(fn=lambda params, rows: params["absent"]), "raises KeyError"),
    ]:
        with pytest.raises(ValueError, match=f"own_kernel.npz.*{cause}"):
            kgpu.load(file, like)
    with pytest.raises(TypeError, match="like must be"):
        kgpu.load(file, like=zoo.warp)


@pytest.mark.parametrize(("gamma", "error"), [(0.3, 1e-3), (2.0, 0.1)], ids=["slightly off", "narrow"])
def test_like_must_have_the_very_function(model, path, gamma, error):
    def bump(factor):
        return kgpu.Custom(lambda params, x, z: zoo.bump(factor * gamma, x, z))

    points = Double(np.outer(np.arange(len(model.support)), [1.0, 0, 0]))
    kgpu.save(with_kernel(replace(model, expansion=replace(model.expansion, points=points)), bump(1)), path)
    kgpu.load(path, like=bump(1 + 6e-8))  # A constant that was rounded to float32.
    with pytest.raises(ValueError, match="other values"):
        kgpu.load(path, like=bump(1 + error))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_like_may_round_otherwise_in_its_own_short_floats(model, path, dtype):
    def product(rounding):
        return kgpu.Custom(lambda params, x, z: (x @ z * rounding).astype(dtype))

    kgpu.save(with_kernel(model, product(1)), path)
    kgpu.load(path, like=product(1 + min(400 * float(jnp.finfo(dtype).eps), 1e-3)))
    with pytest.raises(ValueError, match="other values"):
        kgpu.load(path, like=product(1.05))


def test_params_may_be_any_tree(model, path):
    def product(params, x, z):
        return x @ z

    def params(fill):
        return {
            "z": [fill, 1 / 3, (), {}, None, True, np.float16(fill)],
            "a": {(1, "k"): np.full((2, 0), fill), (2, ""): np.asfortranarray(X) * fill},
            "jax": (jnp.full(2, fill, jnp.bfloat16), jnp.full((), fill, jnp.int8), jax.random.key(fill)),
        }

    model = with_kernel(model, kgpu.Custom(product, params(3)))
    assert_same(reloaded(model, path, kgpu.Custom(product)), model)

    model = with_kernel(model, kgpu.Custom(product, collections.OrderedDict(b=X, a=zoo.Layer(1, None))))
    like = collections.OrderedDict(b=None, a=zoo.Layer(0, 0))
    assert_same(reloaded(model, path, kgpu.Custom(product, like)), model)
    like.move_to_end("b")
    with pytest.raises(ValueError, match="OrderedDict with the parts"):
        kgpu.load(path, kgpu.Custom(product, like))


@both_savers
def test_the_path_is_used_as_given(save, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["model", "model.v1", "é ~.NPZ", "x" * 255]
    for name in (*names, os.fsencode("model")):
        save(model, name)
    assert sorted(os.listdir()) == sorted(names)
    assert len({(tmp_path / name).read_bytes() for name in names}) == 1
    with pytest.raises(FileNotFoundError, match="absent/model"):
        save(model, "absent/model")
    with pytest.raises(IsADirectoryError):
        save(model, tmp_path)


@both_savers
def test_a_link_and_a_mode_outlive_a_save(save, model, path):
    path.write_text("old")
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    save(model, link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert path.stat().st_size > 3


@both_savers
@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_leaves_the_old_file_whole(save, model, path, monkeypatch, step, error):
    def fail(*_):
        raise error

    path.write_text("old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(error)):
        save(model, path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]
