"""`load` on files that are truncated, damaged, foreign or newer."""

import copy
import io
import json
import pickle
import struct
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest

import kgpu
from kgpu.io.archive import VERSION
from tests.formats import zoo

FOLDER = zoo.HERE / "v1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bad.npz"


def opened(name):
    with np.load(FOLDER / f"{name}.npz") as file:
        arrays = dict(file)
    return json.loads(arrays.pop("kgpu_model").tobytes()), arrays


def write(path, description, arrays, savez=np.savez):
    savez(path, kgpu_model=np.frombuffer(json.dumps(description).encode(), np.uint8), **arrays)


def with_entry(path, data, compression=zipfile.ZIP_STORED):
    """The binary model, with other bytes for its points."""
    with zipfile.ZipFile(FOLDER / "binary.npz") as source, zipfile.ZipFile(path, "w", compression) as target:
        for name in sorted(source.namelist(), key="points.npy".__eq__):
            target.writestr(name, data if name == "points.npy" else source.read(name))


def assert_refused(path, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"cannot load '.*bad.npz': .*{cause}"):
            kgpu.load(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"svm_type c_svc\n", "load_libsvm"), (pickle.dumps([1]), "not an .npz archive")],
)
def test_files_of_other_kinds(path, data, cause):
    path.write_bytes(data)
    assert_refused(path, f"not a kgpu model.*{cause}")


def test_an_npz_of_something_else(path):
    np.savez_compressed(path, X=np.zeros(10**6))
    assert_refused(path, "not a kgpu model")
    with pytest.raises(ValueError, match="use load"):
        kgpu.load_libsvm(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        kgpu.load(path.with_name("absent"))


def test_a_newer_format_is_named_before_anything_else_is_read(path):
    np.savez(path, format_version=VERSION + 1, kgpu_model=np.array([None]))
    assert_refused(path, f"format version {VERSION + 1}, which is newer.*upgrade")


def test_a_file_that_another_program_has_repacked(path):
    description, arrays = opened("gda")
    swapped = {name: array.astype(array.dtype.newbyteorder(), order="F") for name, array in arrays.items()}
    write(path, description, swapped, np.savez_compressed)
    zoo.assert_same(kgpu.load(path), kgpu.load(FOLDER / "gda.npz"))


@pytest.mark.parametrize("shape", [(2**40, 3), (2**62, 2**62), (-1, 3), (0, 2**70)])
def test_an_entry_that_claims_a_huge_shape(path, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
    with_entry(path, header.getvalue())
    assert_refused(path, "points.npy")


def test_an_entry_that_holds_a_pickle(path):
    description, arrays = opened("binary")
    write(path, description, arrays | {"points": np.array([{}])})
    assert_refused(path, "object, not numbers")


def test_entries_that_unpack_to_far_more_than_the_file(path):
    with_entry(path, bytes(2**25), zipfile.ZIP_DEFLATED)
    assert_refused(path, "compressed too far")
    data = bytearray(path.read_bytes())
    sizes = data.rindex(b"PK\x01\x02") + 20
    struct.pack_into("<I", data, sizes + 4, 100)  # It now claims to be small.
    path.write_bytes(data)
    assert_refused(path, "CRC")
    struct.pack_into("<I", data, sizes, 2**31 - 1)
    path.write_bytes(data)
    assert_refused(path, "claim to hold")
    with_entry(path, b"", zipfile.ZIP_BZIP2)
    assert_refused(path, "compression")


def test_a_description_without_end(path):
    np.savez(path, format_version=1, kgpu_model=np.frombuffer(b"[" * 10**5, np.uint8))
    assert_refused(path, "nested too deeply")


@pytest.mark.parametrize(
    ("name", "key", "change", "cause"),
    [
        ("ovo", "coefficients", lambda array: array[1:], "coefficients must have shape"),
        ("ovo", "coefficients", lambda array: array * np.nan, "coefficients contains NaN"),
        ("ovo", "points", lambda array: array.astype(int), "must be float32 or float64"),
        ("ovo", "point_classes", lambda array: array + 2, r"point_classes has indices outside 0\.\.2"),
        ("ovo", "gamma", lambda array: np.ones(2), "gamma must have shape"),
        ("ovo", "gamma", np.negative, "gamma is out of range"),
        ("ovo", "format_version", np.negative, "format version is not a positive integer"),
        ("precomputed", "support", lambda array: array + 24, "support has indices outside"),
        ("sparse", "indices", lambda array: array + 1000, "indices has indices outside"),
        ("sparse", "starts", np.flip, "starts must rise"),
        ("scaled", "unit", np.zeros_like, "unit contains zero"),
        ("libsvm_svc", "used_features", np.flip, "used_features must rise"),
    ],
)
def test_arrays_that_do_not_agree(path, name, key, change, cause):
    description, arrays = opened(name)
    write(path, description, arrays | {key: change(arrays[key])})
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kind": "this.s"}, "kind must be one of"),
        ({"kernel": {"kind": "object", "class": "this.s"}}, "needs the class 'this.s'"),
        ({"kernel": {"kind": "custom", "function": "this.s"}}, "needs the function 'this.s'"),
        ({"columns": ["this.s"]}, "columns cannot be read"),
        ({"columns": ["datetime", "2020-01-01", "this/s", 0]}, "time zone"),
        ({"columns": ["fraction", "1e999999999", None]}, "columns cannot be read"),
        ({"columns": ["tuple", "a"]}, "must name 3 columns"),
        ({"class_dtype": "<U400000000"}, "too wide"),
        ({"class_dtype": "(999999999,)f8"}, "unknown dtype"),
        ({"classes": ["tuple", True, False]}, "sorted"),
        ({"features": 10**12}, "features is out of range"),
        ({"intercepts": "squared_norms"}, "missing"),
    ],
)
def test_descriptions_that_are_wrong_or_name_code(path, change, cause):
    description, arrays = opened("binary")
    write(path, description | change, arrays)
    assert_refused(path, cause)
    assert "this" not in sys.modules


def test_every_truncation_is_refused(path):
    data = (FOLDER / "binary.npz").read_bytes()
    for length in [*range(1, len(data), 13), *range(len(data) - 30, len(data))]:
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"bad\.npz.*truncated"):
            kgpu.load(path)


def loads(path):
    try:
        return kgpu.load(path)
    except ValueError as error:
        assert str(error).startswith(f"cannot load '{path}'")
        return None


def test_random_bytes_never_give_another_model(path):
    random, model, refused = np.random.default_rng(0), kgpu.load(FOLDER / "ovo.npz"), 0
    for _ in range(600):
        data = np.fromfile(FOLDER / "ovo.npz", np.uint8)
        data[random.integers(len(data), size=2)] = random.integers(256, size=2)
        data.tofile(path)
        if loaded := loads(path):
            zoo.assert_same(loaded, model)
        refused += loaded is None
    assert 400 < refused < 600


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@pytest.mark.parametrize("name", sorted(file.stem for file in FOLDER.glob("*.npz")))
def test_random_edits_give_a_whole_model_or_a_named_error(path, name):
    random, source = np.random.default_rng(list(name.encode())), opened(name)
    values = [
        None,
        True,
        -1,
        0,
        2,
        10**9,
        1e300,
        "",
        "points",
        "ovr",
        "linear",
        "csr",
        [],
        ["tuple"],
        [[]],
        {},
    ]
    changes = [np.ravel, np.transpose, np.zeros_like, np.ones_like, np.sum, np.atleast_3d, np.logical_not]
    refused = 0
    for trial in range(30):
        description, arrays = copy.deepcopy(source)
        if trial % 3:
            found = list(places(description))
            node, key = found[random.integers(len(found))]
            node[key] = values[random.integers(len(values))]
        else:
            key = random.choice(list(arrays))
            arrays[key] = changes[random.integers(len(changes))](arrays[key])
        write(path, description, arrays)
        if loaded := loads(path):
            kgpu.save(loaded, path)
            zoo.assert_same(kgpu.load(path), loaded)
        refused += loaded is None
    assert refused >= 10
