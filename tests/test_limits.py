"""Work that cannot fit is refused, and work that goes on and on stays bounded."""

import gc

import jax
import numpy as np
import pytest
from scipy.sparse import coo_array

import kgpu
from kgpu.core import compile as compiling


def test_exact_gda_on_many_rows_is_refused():
    with pytest.raises(ValueError, match=r"GDA on 2,000,000 rows needs about [\d,.]+ GB.*pass basis="):
        kgpu.GDA().fit(np.arange(2e6)[:, None], np.arange(2_000_000) % 2)


def test_a_sparse_matrix_with_one_full_row_is_refused():
    size = 10**6
    X = coo_array((np.ones(size), (np.full(size, 7), np.arange(size))), (size, size))
    with pytest.raises(ValueError, match=r"row 7 has 1,000,000 entries, so X needs about [\d,]+ GB"):
        kgpu.SVC().fit(X, np.arange(size) % 2)


def test_programs_for_assorted_sizes_are_let_go(monkeypatch):
    monkeypatch.setattr(compiling, "MOST_PROGRAMS", 3)
    double = compiling.program()(lambda vector: 2 * vector)
    client = jax.devices()[0].client
    before = {id(each) for each in client.live_executables()}
    for size in [*range(1, 21), 20]:
        assert np.asarray(double(np.ones(size, np.float32))).sum() == 2 * size
    gc.collect()
    assert len({id(each) for each in client.live_executables()} - before) <= 4
