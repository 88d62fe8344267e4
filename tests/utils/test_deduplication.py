"""The merging of duplicate training rows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from sklearn_perceptron_svm._utils.deduplication import deduplicate_rows, hash_rows


@given(st.integers(0, 10**6), st.integers(1, 300))
def test_deduplicate_rows_merges_equal_rows_and_ignores_input_order(seed, n_rows):
    rng = np.random.default_rng(seed)
    X = rng.integers(4, size=(n_rows, 3)).astype(float)
    labels, weights = rng.integers(3, size=(2, n_rows))
    distinct = deduplicate_rows(hash_rows(X), labels, weights)
    labeled_rows = np.c_[X, labels]
    assert_array_equal(distinct.group < 0, weights == 0)
    assert_array_equal(labeled_rows[distinct.rows[distinct.group[weights > 0]]], labeled_rows[weights > 0])
    assert len(distinct.rows) == len(np.unique(labeled_rows[weights > 0], axis=0))
    order = rng.permutation(n_rows)
    shuffled = deduplicate_rows(hash_rows(X[order]), labels[order], weights[order])
    assert_array_equal(labeled_rows[order][shuffled.rows], labeled_rows[distinct.rows])
