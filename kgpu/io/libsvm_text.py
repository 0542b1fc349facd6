"""LIBSVM's model file: its contents in LIBSVM's own terms, and their text."""

import codecs
import io
import math
import re
import reprlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kgpu.io.rows import csr

CLASSIFIERS = ("c_svc", "nu_svc")
SVM_TYPES = (*CLASSIFIERS, "one_class", "epsilon_svr", "nu_svr")
KERNEL_PARAMETERS = {
    "linear": (),
    "polynomial": ("degree", "gamma", "coef0"),
    "rbf": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
}
# Labels, counts and feature numbers are C ints.
INT_RANGE = range(-(2**31), 2**31)

_KEYS = (
    *("svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv", "rho", "label", "nr_sv"),
    *("probA", "probB", "prob_density_marks"),
)
_ENTRIES = re.compile(r"(?:\d{1,10}:[^\s:]++\s*+)*+")
# How much is looked at to tell a file of another kind.
_GLANCE = 1024
_OTHER_KINDS = {
    b"PK": "for kgpu's own files, use load",
    b"solver_type": "this is LIBLINEAR's format",
    b"\x1f\x8b": "it is compressed with gzip, so unpack it first",
}


class Contents(NamedTuple):
    """The function of classes i < j, in the order of `labels`, is positive for i. It is the sum over their
    vectors of a coefficient times the kernel, less rho. A vector of class i has that coefficient in column
    j - 1, and one of class j in column i.
    """

    svm_type: str
    kernel_type: str
    parameters: dict[str, Any]
    vectors: Any  # a CSR matrix, whose columns are numbered as in the file
    coef: np.ndarray
    rho: np.ndarray
    first_feature: int  # the number of column 0 of X: 1, or 0
    labels: np.ndarray | None = None
    classes: np.ndarray | None = None  # each vector's place in `labels`
    sigmoids: tuple[np.ndarray, np.ndarray] | None = None  # i beats j with chance 1 / (1 + exp(A f + B))


def write(file: BinaryIO, contents: Contents) -> None:
    """Every number is written with the digits that bring it back exactly."""
    labels, classes, vectors = contents.labels, contents.classes, contents.vectors
    header = {
        "svm_type": contents.svm_type,
        "kernel_type": contents.kernel_type,
        **contents.parameters,
        "nr_class": contents.coef.shape[1] + 1,
        "total_sv": len(contents.coef),
        "rho": contents.rho,
    }
    order = np.arange(len(contents.coef))
    if labels is not None and classes is not None:
        header |= {"label": labels} | dict(zip(("probA", "probB"), contents.sigmoids or (), strict=False))
        header["nr_sv"], order = np.bincount(classes, minlength=len(labels)), np.argsort(classes, stable=True)
    for key, values in header.items():
        file.write(f"{' '.join(map(str, [key, *np.atleast_1d(values).tolist()]))}\n".encode())
    file.write(b"SV\n")
    for row in order:
        span = slice(*vectors.indptr[row : row + 2])
        entries = dict(zip(vectors.indices[span].tolist(), vectors.data[span].tolist(), strict=True))
        if row == order[0] and vectors.shape[1] > contents.first_feature:
            # Zeros at the ends let the file tell how many features there are, and where they count from.
            entries.setdefault(vectors.shape[1] - 1, 0.0)
            entries = entries if contents.first_feature else {0: 0.0} | entries
        words = [*contents.coef[row].tolist(), *(f"{index}:{value}" for index, value in entries.items())]
        file.write(f"{' '.join(map(str, words))} \n".encode())


def read(file: io.BufferedReader) -> Contents:
    """Nothing is allocated on the strength of a count in the header."""
    lines = _lines(file)
    header = _Header(lines)
    svm_type = header.choice("svm_type", SVM_TYPES)
    kernel_type = header.choice("kernel_type", tuple(KERNEL_PARAMETERS))
    parameters = {
        key: header.count(key) if key == "degree" else header.floats(key, 1)[0]
        for key in KERNEL_PARAMETERS[kernel_type]
    }
    if parameters.get("gamma", 0) < 0:
        raise ValueError(f"gamma is negative: {parameters['gamma']}")
    count, total, is_classifier = header.count("nr_class"), header.count("total_sv"), svm_type in CLASSIFIERS
    if count < 1 or (count != 2 and not is_classifier):
        wanted = "at least 1" if is_classifier else "2"
        raise ValueError(f"nr_class is {count}, but must be {wanted} for {svm_type}")
    rho = header.floats("rho", math.comb(count, 2), finite=False)
    if not np.isfinite(rho).all():
        raise ValueError(
            "rho has NaN or infinity: it is damaged, or LIBSVM's fit overflowed or had a class of weight 0"
        )
    vectors, coef = _read_vectors(lines, total, count - 1)
    contents = Contents(svm_type, kernel_type, parameters, vectors, coef, rho, int(vectors.indices.all()))
    if not is_classifier:
        return contents
    labels, sizes = header.integers("label", count), header.integers("nr_sv", count)
    if len(np.unique(labels)) < count:
        raise ValueError("it is damaged: label has a class twice")
    if sizes.min() < 0 or sizes.sum() != total:
        raise ValueError(f"it is damaged: the counts in nr_sv do not add up to total_sv ({total})")
    sigmoids = None
    if "probA" in header.words and "probB" in header.words:
        sigmoids = (
            header.floats("probA", len(rho), finite=False),
            header.floats("probB", len(rho), finite=False),
        )
    return contents._replace(labels=labels, classes=np.repeat(np.arange(count), sizes), sigmoids=sigmoids)


def _lines(file: io.BufferedReader) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    start = file.peek(_GLANCE)[:_GLANCE]
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    if not start.decode(encoding, "replace").lstrip().startswith(_KEYS):
        hint = next((f"; {hint}" for magic, hint in _OTHER_KINDS.items() if start.startswith(magic)), "")
        cause = "it does not begin with a header such as 'svm_type c_svc'" if start else "it is empty"
        raise ValueError(f"it is not a LIBSVM model: {cause}{hint}")
    with io.TextIOWrapper(file, encoding, "replace") as text:
        yield from ((number, line) for number, line in enumerate(text, 1) if line.strip())


def _numbers(place: str, words: list[str], finite: bool = True) -> np.ndarray:
    try:
        if "_" in (text := "".join(words)) or not text.isascii():  # Python reads these, and C does not.
            raise ValueError
        numbers = np.array(list(map(float, words)))
    except ValueError:
        raise ValueError(f"it is damaged: {place} has text that is not a number") from None
    if finite and not np.isfinite(numbers).all():
        raise ValueError(f"it is damaged: {place} has NaN or infinity")
    return numbers


class _Header:
    """The lines up to "SV"."""

    def __init__(self, lines: Iterator[tuple[int, str]]) -> None:
        self.words: dict[str, list[str]] = {}
        for number, line in lines:
            key, *words = line.split()
            if key == "SV":
                return
            if key not in _KEYS or key in self.words:
                fault = "a second" if key in self.words else "the unknown key"
                raise ValueError(f"it is damaged: line {number} has {fault} {reprlib.repr(key)}")
            self.words[key] = words
        raise ValueError("it is truncated: the header does not end with 'SV'")

    def _take(self, key: str, count: int) -> list[str]:
        if key not in self.words:
            raise ValueError(f"it is damaged: the header has no {key}")
        if len(words := self.words[key]) != count:
            raise ValueError(f"it is damaged: {key} has {len(words)} values, but needs {count}")
        return words

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        if (word := self._take(key, 1)[0]) not in choices:
            raise ValueError(f"{key} is {reprlib.repr(word)}, but must be one of {', '.join(choices)}")
        return word

    def floats(self, key: str, count: int, finite: bool = True) -> np.ndarray:
        return _numbers(key, self._take(key, count), finite)

    def integers(self, key: str, count: int) -> np.ndarray:
        numbers = self.floats(key, count)
        if not all(number.is_integer() and int(number) in INT_RANGE for number in numbers.tolist()):
            raise ValueError(f"it is damaged: {key} must hold 32-bit integers")
        return numbers.astype(np.int64)

    def count(self, key: str) -> int:
        if (number := int(self.integers(key, 1)[0])) < 0:
            raise ValueError(f"it is damaged: {key} is negative")
        return number


def _read_vectors(lines: Iterator[tuple[int, str]], total: int, columns: int) -> tuple[Any, np.ndarray]:
    coef, entries = [], [np.zeros((0, 2))]
    for number, line in lines:
        words, place = line.split(None, columns), f"line {number}"
        rest = words.pop() if len(words) > columns else ""
        if len(words) < columns or not _ENTRIES.fullmatch(rest):
            raise ValueError(
                f"it is damaged: {place} must have {columns} coefficients, then index:value pairs"
            )
        numbers = _numbers(place, words + rest.replace(":", " ").split())
        pairs = numbers[columns:].reshape(-1, 2)
        if len(pairs) and ((np.diff(pairs[:, 0]) <= 0).any() or int(pairs[-1, 0]) not in INT_RANGE):
            raise ValueError(f"it is damaged: the indices on {place} must rise, and fit 32 bits")
        coef.append(numbers[:columns])
        entries.append(pairs)
    if len(coef) != total:
        fault = "truncated" if len(coef) < total else "damaged"
        raise ValueError(f"it is {fault}: total_sv is {total}, but it has {len(coef)} support vectors")
    indices, values = np.concatenate(entries).T
    starts, width = np.cumsum([len(pairs) for pairs in entries]), int(indices.max(initial=0)) + 1
    return csr(values.copy(), indices.astype(np.int64), starts, width), np.reshape(coef, (total, columns))
