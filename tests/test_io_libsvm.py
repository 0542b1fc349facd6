"""LIBSVM's model file, both ways, against LIBSVM itself."""

import codecs
import ctypes
import functools
import gzip
import math
import tracemalloc

import jax
import numpy as np
import pytest
from libsvm import svm, svmutil
from scipy.sparse import csr_array, csr_matrix

import kgpu
from kgpu.core.pytree import replace
from tests.formats import zoo
from tests.support import assert_close, blobs, rbf

X, y = blobs(60, features=3, classes=4, spread=1.5)
X = X.round(4)  # LIBSVM writes vectors to eight digits.
NEW = blobs(30, features=3, seed=1, spread=2)[0]
# They first appear out of order, which is the order in LIBSVM's file.
LABELS = np.array([5, -2, 9, 0])[np.argsort(np.argsort(np.unique(y, return_index=True)[1]))][y]
TARGET = np.sin(X[:, 0]) + X[:, 1]
KERNELS = {
    "-t 0": kgpu.Linear(),
    "-t 1 -d 2 -g 0.3 -r 0.7": kgpu.Polynomial(2, 0.3, 0.7),
    "-t 2 -g 0.4": kgpu.RBF(0.4),
    "-t 3 -g 0.05 -r -0.2": kgpu.Sigmoid(0.05, -0.2),
}
TEXT = f"svm_type {zoo.LIBSVM_HEADERS['svc']}\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "svm.model"


def train(path, options, target, rows=X):
    model = svmutil.svm_train(np.asarray(target, float), rows, f"-q {options}")
    svmutil.svm_save_model(str(path), model)
    return model


def predict(model, rows, probability=False):
    """Through the C functions: `svmutil.svm_predict` overruns its buffer on a nu-SVC of many classes."""
    function = svm.libsvm.svm_predict_probability if probability else svm.libsvm.svm_predict_values
    count = model.get_nr_class() if probability else math.comb(model.get_nr_class(), 2)
    buffer, labels, values = (ctypes.c_double * count)(), [], []
    for row in csr_matrix(rows):
        nodes, _ = svm.gen_svm_nodearray((row.indices, row.data))
        labels.append(function(model, nodes, buffer))
        values.append(buffer[:])
    return np.array(labels), np.array(values)


def in_sorted_order(reference, values):
    """LIBSVM's pairwise decisions as kgpu orders and signs them."""
    labels = reference.get_labels()
    table = np.zeros((len(values), len(labels), len(labels)))
    table[:, *np.triu_indices(len(labels), 1)] = values
    table = (table - table.transpose(0, 2, 1))[:, np.argsort(labels)][:, :, np.argsort(labels)]
    return table[:, *np.triu_indices(len(labels), 1)] * (-1 if len(labels) == 2 else 1)


def assert_agree(model, reference, rows=NEW):
    labels, values = predict(reference, rows)
    if isinstance(model, kgpu.SVCModel):
        assert_close(model.pairwise_decisions(rows), in_sorted_order(reference, values), atol=1e-6, rtol=1e-6)
    else:
        found = model.predict(rows) if isinstance(model, kgpu.SVRModel) else model.decision_function(rows)
        assert_close(found, values[:, 0], atol=1e-6, rtol=1e-6)
    return labels


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("svm_type", range(5))
def test_libsvms_models_load_and_go_back(path, svm_type, kernel):
    # Four classes with two of the kernels, and two classes in either order with all.
    targets = [LABELS > 0, LABELS <= 0, *[LABELS] * (kernel[3] in "02")] if svm_type < 2 else [TARGET]
    for target in targets:
        reference = train(path, f"-s {svm_type} -n 0.9 {kernel}", target)
        model = kgpu.load_libsvm(path)
        assert_close(model.predict(NEW), assert_agree(model, reference), atol=1e-6, rtol=1e-6)
        kgpu.save_libsvm(model, path)
        again = svmutil.svm_load_model(str(path))
        assert again.get_labels() == reference.get_labels()
        assert_close(predict(again, NEW)[1], predict(reference, NEW)[1], atol=1e-12)


@pytest.mark.parametrize("name", ["binary", "jit", "nu_svc", "svr", "nu_svr", "one_class", "sparse"])
def test_libsvm_loads_kgpus_models(path, name):
    model, rows = zoo.load(zoo.HERE / "v1" / f"{name}.npz"), zoo.rows_for(name)
    kgpu.save_libsvm(model, path)
    reference = svmutil.svm_load_model(str(path))
    assert_close(model.predict(rows), assert_agree(model, reference, rows), atol=1e-6)
    assert reference.get_nr_sv() == len(model.compact().support)
    assert kgpu.load_libsvm(path).features == model.features


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_libsvm_loads_each_kernel(path, kernel):
    model = zoo.load(zoo.HERE / "v1" / "binary.npz")
    model = replace(model, expansion=replace(model.expansion, kernel=kernel))
    kgpu.save_libsvm(model, path)
    expected = np.asarray(kernel(NEW, model.support_vectors), float) @ model.dual_coef + model.intercept
    assert_close(predict(svmutil.svm_load_model(str(path)), NEW)[1][:, 0], expected, atol=1e-5)


def test_numbers_keep_every_digit(path):
    model = zoo.load(zoo.HERE / "v1" / "svr.npz")
    kgpu.save_libsvm(model, path)
    loaded = kgpu.load_libsvm(path)
    for name in ("support_vectors", "dual_coef", "intercept"):
        assert np.array_equal(getattr(loaded, name), getattr(model, name))
    assert loaded.kernel.gamma == model.kernel.gamma


def test_a_fitted_linear_model_far_from_the_origin_and_a_class_without_weight(path):
    model = kgpu.SVC(kgpu.Linear()).fit(X + 1000, LABELS.astype(float), sample_weight=LABELS != 0)
    kgpu.save_libsvm(model, path)
    reference = svmutil.svm_load_model(str(path))
    assert reference.get_labels() == [-2, 5, 9]
    kept = [1, 2, 5]
    assert_close(predict(reference, NEW + 1000)[1], model.pairwise_decisions(NEW + 1000)[:, kept], atol=1e-5)
    assert_close(kgpu.load_libsvm(path).coef, model.coef[kept], atol=1e-8)


@pytest.mark.parametrize("target", [LABELS, LABELS > 0, LABELS <= 0])
def test_probabilities(path, target):
    reference = train(path, "-b 1 -g 0.4", target)
    plain, model = kgpu.load_libsvm(path), kgpu.load_libsvm(path, probability=True)
    assert np.array_equal(plain.predict(NEW), assert_agree(plain, reference))
    expected = predict(reference, NEW, probability=True)[1]
    # LIBSVM couples pairs by an iteration that stops at 0.005 / classes.
    tolerance = 5e-3 if len(model.classes) > 2 else 1e-6
    assert_close(model.predict_proba(NEW), expected[:, np.argsort(reference.get_labels())], atol=tolerance)
    kgpu.save_libsvm(model, path)
    assert_close(predict(svmutil.svm_load_model(str(path)), NEW, probability=True)[1], expected, atol=1e-12)
    kgpu.save(model, path)
    zoo.assert_same(kgpu.load(path).slopes, model.slopes)


@pytest.mark.parametrize(("svm_type", "line"), [(2, "prob_density_marks"), (3, "probA")])
def test_other_probability_lines_are_passed_over(path, svm_type, line):
    reference = train(path, f"-s {svm_type} -b 1 -g 0.4", TARGET)
    assert line in path.read_text()
    assert_agree(kgpu.load_libsvm(path), reference)
    with pytest.raises(ValueError, match="probA and probB"):
        kgpu.load_libsvm(path, probability=True)


def test_a_class_of_weight_zero_is_named_as_a_cause(path):
    train(path, "-w5 0", LABELS)
    with pytest.raises(ValueError, match="class of weight 0"):
        kgpu.load_libsvm(path)


def test_tied_votes_go_to_the_first_class_in_the_file(path):
    reference, rows = train(path, "-t 0", LABELS), 2 * np.random.default_rng(0).normal(size=(3000, 3))
    model, expected = kgpu.load_libsvm(path), predict(reference, rows)[0]
    assert (model.classes[kgpu.SVCModel.decision_function(model, rows).argmax(axis=1)] != expected).sum() > 5
    assert np.array_equal(model.predict(rows), expected)
    assert np.array_equal(model.classes[model.decision_function(rows).argmax(axis=1)], expected)
    assert np.array_equal(jax.jit(lambda model, rows: model.predict(rows))(model, rows), expected)


@pytest.mark.parametrize("labels", ["1 2", "2 1", "1 2 3", "2 3 1", "3 2 1"])
def test_a_decision_of_zero_goes_to_the_later_class_in_the_file(path, labels):
    count = len(labels.split())
    header = f"nr_class {count}\ntotal_sv 0\nrho{' 0' * (2 * count - 3)}\nlabel {labels}\nnr_sv{' 0' * count}"
    path.write_text(f"svm_type c_svc\nkernel_type linear\n{header}\nSV\n")
    assert np.array_equal(
        kgpu.load_libsvm(path).predict(NEW), predict(svmutil.svm_load_model(str(path)), NEW)[0]
    )


@pytest.mark.parametrize("kernel", ["-t 0", "-t 2 -g 0.4"])
def test_features_that_no_support_vector_has(path, kernel):
    reference = train(path, f"-s 3 {kernel}", TARGET, csr_matrix(np.insert(X, [1, 3, 3], 0, axis=1)))
    model, rows = kgpu.load_libsvm(path), np.hstack([NEW, NEW[::-1] / 4])
    assert model.features == 4
    assert model.support_vectors.shape == (reference.get_nr_sv(), 4)
    for form in (rows, rows[:, :4], csr_array(rows), csr_matrix(rows[:, :2])):
        assert_agree(model, reference, form)
    with pytest.raises(ValueError, match=r"3 features .* at least 4"):
        model.predict(NEW)
    with pytest.raises(ValueError, match="NaN at row 0, column 5"):
        model.predict(rows + np.array([0, 0, 0, 0, 0, np.nan]))


def test_gradient_reaches_the_features_that_the_file_lacks(path):
    path.write_text(f"svm_type {zoo.LIBSVM_HEADERS['one_class']}\n")
    model, rows = kgpu.load_libsvm(path), np.array([[0.1, 0.2, 0.3, -0.2], [0.3, 0.4, 0, 0]])
    centre = np.array([[0.5, 0.5, 0, 0]])
    slopes = jax.grad(lambda rows: model.decision_function(rows).sum())(rows)
    assert_close(slopes, -4 * (rows - centre) * rbf(rows, centre, 2), atol=1e-6)


def test_huge_feature_numbers_cost_no_memory(path):
    random, width = np.random.default_rng(0), 2**31 - 1
    pool = np.append(np.sort(random.choice(width - 1, 4000, replace=False)), width - 1)
    index = np.sort([[*random.choice(4000, 39, replace=False), 4000] for _ in range(70)], axis=1)
    rows = csr_matrix(
        (random.normal(size=2800).round(3), pool[index].ravel(), np.arange(71) * 40), (70, width)
    )
    as_dicts = [dict(zip((row.indices + 1).tolist(), row.data.tolist(), strict=True)) for row in rows]
    reference = train(path, "-g 0.02", LABELS > 0, as_dicts[:60])
    tracemalloc.start()
    model = kgpu.load_libsvm(path)
    kgpu.save_libsvm(model, path)
    kgpu.save(kgpu.load_libsvm(path), path)
    model = kgpu.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e7
    assert model.support_vectors.shape == (reference.get_nr_sv(), width)
    expected = in_sorted_order(reference, predict(reference, rows[50:])[1])
    assert_close(model.pairwise_decisions(rows[50:]), expected, atol=1e-6)


def test_clusters_far_apart(path):
    rows = np.pad(X, ((0, 0), (0, 17)), constant_values=1) + 1e7 * (y % 2)[:, None]
    train(path, "-s 3 -g 0.4", TARGET, rows)
    assert_agree(kgpu.load_libsvm(path), svmutil.svm_load_model(str(path)), rows[:30] + 0.1)


def test_features_numbered_from_zero(path):
    path.write_text(TEXT)
    expected = kgpu.load_libsvm(path).support_vectors
    assert np.array_equal(kgpu.load_libsvm(path, zero_based=True).support_vectors[:, 1:], expected)
    path.write_text(TEXT.replace(" 1:", " 0:").replace(" 3:", " 2:"))
    assert np.array_equal(kgpu.load_libsvm(path).support_vectors, expected)
    with pytest.raises(ValueError, match="feature 0"):
        kgpu.load_libsvm(path, zero_based=False)


@pytest.mark.parametrize("has_zero", [True, False], ids=["found", "declared"])
def test_a_file_that_counts_from_zero_is_saved_so(path, has_zero):
    rows = [{at: value for at, value in enumerate(row) if at or has_zero} for row in X.tolist()]
    new = [dict(enumerate(row)) for row in NEW.tolist()]
    expected = svmutil.svm_predict([], new, train(path, "-s 3 -g 0.4", TARGET, rows), "-q")[0]
    kgpu.save(kgpu.load_libsvm(path, zero_based=None if has_zero else True), path)
    model = kgpu.load(path)
    kgpu.save_libsvm(model, path)
    assert_close(svmutil.svm_predict([], new, svmutil.svm_load_model(str(path)), "-q")[0], expected, 1e-12)
    assert_close(kgpu.load_libsvm(path).predict(NEW), expected, atol=1e-6)
    kgpu.save_libsvm(model, path, zero_based=False)
    assert_agree(model, svmutil.svm_load_model(str(path)))


def test_a_fitted_model_may_be_saved_to_count_from_zero(path):
    model = zoo.load(zoo.HERE / "v1" / "svr.npz")
    kgpu.save_libsvm(model, path, zero_based=True)
    new = [dict(enumerate(row)) for row in NEW.tolist()]
    found = svmutil.svm_predict([], new, svmutil.svm_load_model(str(path)), "-q")[0]
    assert_close(found, model.predict(NEW), atol=1e-6)


@pytest.mark.parametrize("ending", ["", " "])
@pytest.mark.parametrize("svm_type", [0, 4])
def test_a_file_without_its_final_newline(path, svm_type, ending):
    train(path, f"-s {svm_type} -g 0.4", LABELS)
    path.write_text(path.read_text().rstrip() + ending)
    assert_agree(kgpu.load_libsvm(path), svmutil.svm_load_model(str(path)))


@pytest.mark.parametrize("options", ["-t 0", "-s 1 -t 2 -g 0.4"])
def test_a_single_class(path, options):
    expected = predict(train(path, options, np.full(60, -7)), NEW)[0]
    text, model = path.read_text(), kgpu.load_libsvm(path)
    assert model.classes.tolist() == [-7]
    for rows in NEW, csr_array(NEW):
        assert np.array_equal(model.predict(rows), expected)
    assert np.array_equal(model.decision_function(NEW), np.ones((30, 1)))
    assert model.pairwise_decisions(NEW).shape == (30, 0)
    assert model.score(NEW, np.repeat([-7, 2], 15)) == 0.5
    assert np.array_equal(jax.jit(lambda model, rows: model.predict(rows))(model, NEW), expected)
    assert jax.jit(model.predict_index)(NEW[:2] * [[1], [np.nan]]).tolist() == [0, -1]
    kgpu.save(model, path)
    zoo.assert_same(kgpu.load(path), model)
    kgpu.save_libsvm(model, path)
    assert path.read_text().partition("nr_class")[2] == text.partition("nr_class")[2]
    assert np.array_equal(predict(svmutil.svm_load_model(str(path)), NEW)[0], expected)


def test_the_probability_of_a_single_class(path):
    train(path, "-b 1", np.full(60, 3))
    text = path.read_text()
    kgpu.save(kgpu.load_libsvm(path, probability=True), path)
    model = kgpu.load(path)
    assert np.array_equal(model.predict_proba(NEW), np.ones((30, 1)))
    assert (model.predict(NEW) == 3).all()
    kgpu.save_libsvm(model, path)
    assert path.read_text().partition("nr_class")[2] == text.partition("nr_class")[2]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        ("\n" + TEXT.replace(" ", " \t").replace("\n", " \t\n\n") + " ").encode(),
        TEXT.replace("label 7", "label +7").replace("0.25", "2.5E-1").encode(),
        TEXT.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + TEXT.rstrip().replace("\n", "\r\n").encode(),
        (TEXT + "\r\n\n").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "blanks", "numbers", "cr", "notepad", "blank lines at the end"],
)
def test_text_from_other_systems(path, data):
    path.write_bytes(data)
    zoo.assert_same(kgpu.load_libsvm(path), zoo.from_libsvm("svc"))


def with_kernel(kernel, model):
    return replace(model, expansion=replace(model.expansion, kernel=kernel))


def with_labels(labels, model):
    return replace(model, labels=replace(model.labels, values=labels, dtype=np.array(labels).dtype))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("ovr", None, '"ovr"'),
        ("ovo", None, "string label ''"),
        ("scaled", None, "ScaledModel"),
        ("precomputed", None, "Precomputed"),
        ("perceptron", None, "PerceptronModel"),
        ("gda", None, "GDAModel"),
        ("pca", None, "PCAModel"),
        ("ridge", None, "RidgeModel"),
        ("svr", functools.partial(with_kernel, kgpu.RBF(np.ones(3))), "per-feature gamma"),
        ("svr", functools.partial(with_kernel, kgpu.Laplacian(1.0)), "Laplacian"),
        ("svr", functools.partial(with_kernel, kgpu.Linear() + kgpu.Linear()), "Sum"),
        ("binary", functools.partial(with_labels, (0, 2**31)), "label 2147483648"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name(path, name, change, cause):
    model = zoo.load(zoo.HERE / "v1" / f"{name}.npz")
    path.write_text("old")
    with pytest.raises(ValueError, match=f"svm.model.*cannot hold.*{cause}"):
        kgpu.save_libsvm(change(model) if change else model, path)
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (TEXT, "", "empty"),
        (TEXT, TEXT.rstrip().rpartition("\n")[0], "truncated: total_sv is 3, but it has 2"),
        ("svm_type c_svc", "solver_type L2R_LR", "LIBLINEAR"),
        (TEXT, "+1 1:0.5 2:1\n", "not a LIBSVM model"),
        ("c_svc", "d_svc", "svm_type is 'd_svc'"),
        ("rbf", "precomputed", "kernel_type is 'precomputed'"),
        ("gamma 0.5\n", "", "no gamma"),
        ("gamma 0.5", "gamma -1", "gamma is negative"),
        ("gamma 0.5", "gamma 1_0", "not a number"),
        ("gamma 0.5", "gamma 0.5\ngamma 1", "a second 'gamma'"),
        ("gamma", "sigma", "unknown key 'sigma'"),
        ("nr_class 3", "nr_class 0", "nr_class is 0"),
        ("nr_class 3", "nr_class 1", "rho has 3 values"),
        ("nr_class 3", "nr_class 2000000000", "rho has 3 values"),
        ("total_sv 3", "total_sv 2000000000", "truncated"),
        ("total_sv 3", "total_sv 2", "has 3 support vectors"),
        ("rho 0.1", "rho nan", "NaN"),
        ("label 7", "label 3", "a class twice"),
        ("label 7", "label 7.5", "integers"),
        ("nr_sv 1 1 1", "nr_sv 2 2 -1", "nr_sv"),
        ("1 2 1:0.5", "1 1:0.5", "line 10"),
        ("3:0.25", "3:inf", "line 11 has NaN or infinity"),
        ("3:0.25", "-3:0.25", "line 11"),
        ("3:0.25", "2147483648:0.25", "32 bits"),
        ("1:1 3:1", "3:1 1:1", "must rise"),
    ],
)
def test_bad_files_are_refused_with_their_cause(path, old, new, cause):
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(ValueError, match=f"svm.model.*{cause}"):
        kgpu.load_libsvm(path)


def test_a_compressed_file_is_named(path):
    path.write_bytes(gzip.compress(TEXT.encode()))
    with pytest.raises(ValueError, match=r"svm\.model.*gzip"):
        kgpu.load_libsvm(path)


def test_every_truncation_that_loses_a_vector_is_refused(path):
    for length in range(TEXT.index("-2 -3") + len("-2 -3")):
        path.write_text(TEXT[:length])
        with pytest.raises(ValueError, match=r"svm\.model.*(truncated|damaged|not a LIBSVM model)"):
            kgpu.load_libsvm(path)


def test_rows_that_would_pad_without_bound_are_refused(path):
    long = " ".join(f"{index}:1" for index in range(1, 10_001))
    header = "svm_type one_class\nkernel_type linear\nnr_class 2\ntotal_sv 10001\nrho 0\nSV"
    path.write_text(f"{header}\n1 {long}\n" + "1\n" * 10_000)
    with pytest.raises(ValueError, match="too uneven"):
        kgpu.load_libsvm(path)


def test_random_damage_gives_a_sound_model_or_a_named_error(path):
    random, outcomes = np.random.default_rng(0), set()
    pieces = [b"", b" ", b"\n", b":", b"-", b"0", b"9", b"e308", b"999999999", b"nan", b"\0", b"\xff", b"SV"]
    for trial in range(900):
        data = f"svm_type {list(zoo.LIBSVM_HEADERS.values())[trial % 3]}\n".encode()
        for _ in range(random.integers(1, 3)):
            at = random.integers(len(data))
            data = data[:at] + pieces[random.integers(len(pieces))] + data[at + random.integers(3) :]
        path.write_bytes(data)
        try:
            model = kgpu.load_libsvm(path)
        except ValueError as error:
            assert str(error).startswith(f"cannot load '{path}'")
            outcomes.add("refused")
        else:
            assert len(model.dual_coef) == model.support_vectors.shape[0] == len(model.support)
            outcomes.add("loaded")
    assert outcomes == {"refused", "loaded"}


def test_a_loaded_model_gives_results_as_any_other_does(path):
    rows = np.random.default_rng(0).normal(size=(24, 3))
    kgpu.save_libsvm(kgpu.SVC().fit(rows + 1.7e9, np.arange(24) % 3), path)
    with pytest.raises(ValueError, match="rounded X to float32"):
        jax.jit(kgpu.load_libsvm(path).predict)(rows + 1.7e9)
    kgpu.save_libsvm(kgpu.SVC().fit(rows, np.arange(24) % 3), path)
    model = kgpu.load_libsvm(path)
    assert isinstance(model.decision_function(jax.numpy.asarray(rows)), jax.Array)
    assert model.decision_function(rows).dtype == np.float64
    assert (
        model.decision_function(rows[:0]).shape == model.decision_function(csr_array((0, 1))).shape == (0, 3)
    )
