"""`KernelMatrix` against scikit-learn's kernels, at sizes on both sides of every SIMD width and tile size."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from sklearn.metrics.pairwise import pairwise_kernels

from sklearn_perceptron_svm._kernels import column_cache
from sklearn_perceptron_svm._kernels.kernel import Kernel
from sklearn_perceptron_svm._kernels.lazy_rows import fetch_row_start, reset_row_buffer
from sklearn_perceptron_svm._kernels.matrix import KernelMatrix
from sklearn_perceptron_svm._kernels.operators import CallableKernel
from sklearn_perceptron_svm._kernels.stored_blocks import StoredBlocks

SIZES = st.sampled_from([1, 2, 4, 5, 6, 7, 9, 16, 31, 33, 47, 49, 64, 65, 130, 449, 900])
TOLERANCE = {np.float32: 3e-6, np.float64: 1e-13}


class CountingKernel(CallableKernel):
    """An operator for the matrix K that counts the entries that are requested from it."""

    def __init__(self, K):
        self.block_sizes = []  # Appending is atomic, so any thread may do it.

        def compute_block(rows, columns):
            self.block_sizes.append(len(rows) * len(columns))
            return K[np.ix_(rows, columns)]

        super().__init__(compute_block, K.diagonal())

    def reset_count(self):
        self.block_sizes.clear()

    @property
    def n_computed_entries(self):
        return sum(self.block_sizes)


def extract_blocks(K, rows, offsets):
    """Return the square block of K for each problem, whose rows are rows[offsets[k]:offsets[k + 1]]."""
    return [K[np.ix_(rows[start:stop], rows[start:stop])] for start, stop in pairwise(offsets)]


def flatten_blocks(blocks):
    return np.concatenate([block.ravel() for block in blocks])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("operator_kind", ["dense", "sparse", "precomputed", "callable"])
@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    kernel_name=st.sampled_from(["rbf", "poly", "sigmoid"]),
    sizes=st.lists(SIZES, min_size=1, max_size=2),
    n_nonzero_weights=SIZES,
    n_features=st.sampled_from([1, 30, 33, 70]),
)
def test_blocks_products_and_lazy_rows_match_sklearn(
    dtype, operator_kind, seed, kernel_name, sizes, n_nonzero_weights, n_features
):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, n_features))
    if operator_kind == "sparse":
        X = sp.hstack([X, sp.random_array((300, 200), density=0.03, rng=rng)], format="csr")
    kernel = Kernel(kernel_name, gamma=0.5 / (n_features + 3), degree=3, coef0=0.5)
    K = pairwise_kernels(X, metric=kernel_name, filter_params=True, gamma=kernel.gamma, degree=3, coef0=0.5)
    operator = kernel.build_operator(kernel.to_hybrid_matrix(X))
    if operator_kind == "precomputed":
        operator = operator.precompute(np.float64)
    elif operator_kind == "callable":
        operator = CountingKernel(K)

    # The rows come in long consecutive runs, and repeat if there are more than 300.
    rows = (rng.integers(300) + rng.choice([1, 7], sum(sizes), p=[0.97, 0.03]).cumsum()) % 300
    offsets = np.cumsum([0, *sizes])
    matrix = KernelMatrix(operator, rows, offsets)
    expected_blocks = extract_blocks(K, rows, offsets)
    tolerance = TOLERANCE[dtype] * abs(K).max()
    assert_allclose(matrix.compute_blocks(dtype), flatten_blocks(expected_blocks), rtol=0, atol=tolerance)

    weights = rng.normal(size=len(rows)) * (rng.permutation(len(rows)) < n_nonzero_weights)
    expected_product = block_diag(*expected_blocks) @ weights
    # For a single problem, `StoredBlocks` may store any fraction of the triangle.
    max_bytes = rng.uniform(0, 5 * len(rows) ** 2) if len(sizes) == 1 else np.inf
    for product in matrix.matvec(weights, dtype), StoredBlocks(matrix, dtype, max_bytes).matvec(weights):
        assert_allclose(product, expected_product, rtol=0, atol=tolerance * abs(weights).sum())

    lazy_rows = matrix.to_lazy_rows(dtype)
    for block_start, block in zip(offsets[:-1], expected_blocks, strict=True):
        reset_row_buffer(lazy_rows)
        # All rows are fetched before any is compared, since a fetch must not overwrite an earlier row.
        row_indices = rng.integers(len(block), size=9)
        row_starts = [fetch_row_start(lazy_rows, block_start, len(block), i) for i in row_indices]
        for i, start in zip(row_indices, row_starts, strict=True):
            assert_allclose(lazy_rows.values[start : start + len(block)], block[i], rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", TOLERANCE)
@settings(max_examples=30)
@given(seed=st.integers(0, 2**32), sizes=st.lists(SIZES, min_size=1, max_size=3), cached_fraction=st.floats(0, 1.5))
@example(seed=2, sizes=[1, 1, 1], cached_fraction=1.0)  # The first problem has no cached column.
def test_submatrix_computes_only_uncached_entries(dtype, seed, sizes, cached_fraction):
    rng = np.random.default_rng(seed)
    K = pairwise_kernels(rng.normal(size=(300, 5)), metric="rbf")
    operator = CountingKernel(K)
    rows = rng.integers(300, size=sum(sizes))
    offsets = np.cumsum([0, *sizes])
    matrix = KernelMatrix(operator, rows, offsets).with_cache(np.float32, 4 * cached_fraction * np.dot(sizes, sizes))
    weights = rng.integers(2, size=len(rows)).astype(float)
    matrix.matvec(weights, np.float32)  # This caches the columns with nonzero weights, as far as they fit.

    indices = matrix.sort_cached_first(np.flatnonzero(rng.random(len(rows)) < 0.7))
    submatrix = matrix.select_submatrix(indices)
    submatrix_offsets = indices.searchsorted(offsets)
    expected_blocks = extract_blocks(K, rows[indices], submatrix_offsets)
    uses_full_cache = dtype is np.float32 and cached_fraction >= 1
    is_uncached = weights[indices] == 0
    n_uncached_entries = sum(is_uncached[start:stop].sum() ** 2 for start, stop in pairwise(submatrix_offsets))

    operator.reset_count()
    assert_allclose(submatrix.compute_blocks(dtype), flatten_blocks(expected_blocks), rtol=0, atol=TOLERANCE[dtype])
    if uses_full_cache:
        assert operator.n_computed_entries == n_uncached_entries

    if len(indices):
        operator.reset_count()
        vector = rng.normal(size=len(indices))
        max_bytes = rng.choice([np.inf, 2 * len(indices) ** 2]) if len(sizes) == 1 else np.inf
        stored_blocks = StoredBlocks(submatrix, dtype, max_bytes)
        if uses_full_cache:
            assert operator.n_computed_entries <= n_uncached_entries
        expected_product = block_diag(*expected_blocks) @ vector
        tolerance = TOLERANCE[dtype] * abs(vector).sum()
        assert_allclose(stored_blocks.matvec(vector), expected_product, rtol=0, atol=tolerance)


@pytest.mark.parametrize("sizes", [[120], [50, 1, 70]])
@pytest.mark.parametrize("cached_fraction", [0.4, np.inf])
def test_cache_with_several_segments_returns_correct_values(sizes, cached_fraction, monkeypatch):
    monkeypatch.setattr(column_cache, "_MIN_SEGMENT_BYTES", 2000)
    rng = np.random.default_rng(0)
    K = pairwise_kernels(rng.normal(size=(sum(sizes), 5)), metric="rbf")
    rows = np.arange(len(K))
    offsets = np.cumsum([0, *sizes])
    max_bytes = cached_fraction * 8 * np.dot(sizes, sizes)
    matrix = KernelMatrix(CountingKernel(K), rows, offsets).with_cache(np.float64, max_bytes)
    expected_matrix = block_diag(*extract_blocks(K, rows, offsets))

    for _ in range(8):
        weights = rng.normal(size=len(K)) * (rng.random(len(K)) < 0.2)
        assert_allclose(matrix.matvec(weights, np.float64), expected_matrix @ weights, atol=1e-12)

        indices = matrix.sort_cached_first(rows)
        submatrix = matrix.select_submatrix(indices)
        expected_blocks = extract_blocks(K, indices, offsets)
        assert_allclose(submatrix.compute_blocks(np.float64), flatten_blocks(expected_blocks))
        product = StoredBlocks(submatrix, np.float64, np.inf).matvec(weights)
        assert_allclose(product, block_diag(*expected_blocks) @ weights, atol=1e-12)

    segments = matrix._cache.segments
    assert len(segments) > 2
    assert sum(segment.nbytes for segment in segments) <= max_bytes


def test_cache_does_not_allocate_max_bytes_in_advance():
    n_samples = 20_000
    operator = CallableKernel(lambda rows, columns: np.ones((len(rows), len(columns))), np.ones(n_samples))
    matrix = KernelMatrix(operator, np.arange(n_samples), np.array([0, n_samples]))
    weights = np.zeros(n_samples)
    weights[:10] = 1
    matrix.with_cache(np.float32, 1e6).matvec(weights, np.float32)  # Compile before measuring.

    tracemalloc.start()
    product = matrix.with_cache(np.float32, 1e12).matvec(weights, np.float32)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert_allclose(product, 10)
    matrix_bytes = 4 * n_samples**2
    assert peak_bytes < matrix_bytes / 4
