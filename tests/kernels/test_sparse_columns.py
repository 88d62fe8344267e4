"""The selection of columns from a CSR matrix."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from sklearn_perceptron_svm._utils.sparse import compact_columns, densify_columns, find_used_columns


@pytest.mark.parametrize("n_features", [30, 3000])
def test_column_selection_matches_scipy(n_features):
    X = sp.random_array((20, n_features), density=5 / n_features, rng=0, format="csr")
    columns = find_used_columns(X)[::2]
    assert_allclose(find_used_columns(X), np.flatnonzero(X.sum(axis=0)))
    assert_allclose(densify_columns(X, columns), X.toarray()[:, columns])
    assert_allclose(compact_columns(X, columns).sum(axis=1), X.sum(axis=1))
