"""Callable and precomputed kernels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel
from sklearn.svm import SVC

from sklearn_perceptron_svm import KernelOneClassSVM, KernelSVC, KernelSVCCV, KernelSVR, compare_with_svc
from sklearn_perceptron_svm.theory import capacity
from tests.helpers.datasets import generate_blobs
from tests.helpers.memory import measure_peak_megabytes

X, Y = generate_blobs(300, n_classes=3)
K = rbf_kernel(X, gamma=0.3)
ROW_INDICES = np.arange(300)[:, None]
parametrize_cache_sizes = pytest.mark.parametrize("cache_size", [200, 0.1], ids=["precompute", "blockwise"])


# Each container encodes the row index, and the function beside it decodes that index.
CONTAINERS = {
    "integers": (2**60 + ROW_INDICES, lambda A: A[:, 0] - 2**60),
    "booleans": (np.eye(300, dtype=bool), lambda A: A.argmax(axis=1)),
    "complex": (1j * ROW_INDICES, lambda A: A[:, 0].imag),
    "NaN": (np.c_[ROW_INDICES, np.full(300, np.nan)].astype(np.float32), lambda A: A[:, 0]),
    "images": (ROW_INDICES[:, None] * np.ones((2, 2), dtype=np.uint16), lambda A: A[:, 1, 1]),
    "frame": (pd.DataFrame({"n": range(300), "word": "a"}, index=range(900, 600, -1)), lambda A: A["n"]),
    "series": (pd.Series(map(str, range(300)), index=range(900, 600, -1)), lambda A: A.astype(int)),
    "csr": (sp.csr_matrix(ROW_INDICES), lambda A: A.toarray()[:, 0]),
    "coo": (sp.coo_array(ROW_INDICES), lambda A: A.toarray()[:, 0]),
    "strings": (np.arange(300).astype(str), lambda A: A),
    "ragged lists": ([[0] * n for n in range(300)], lambda A: list(map(len, A))),
    "tuple of dicts": (tuple({"n": n} for n in range(300)), lambda A: [row["n"] for row in A]),
}


def compute_rbf_kernel(A, B):
    return rbf_kernel(A, B, gamma=0.3)


def make_lookup_kernel(gram):
    """Return a kernel callable that reads `gram` at the row indices in its arguments."""
    return lambda A, B: gram[np.ix_(A[:, 0], B[:, 0])]


def compute_variance_scaled_kernel(A, B):
    return rbf_kernel(A, B, gamma=1 / B.var())


def compute_narrow_variance_scaled_kernel(A, B):
    return rbf_kernel(A, B, gamma=300 / B.var())


def compute_range_scaled_kernel(A, B):
    return 1 - (abs(A[:, None] - B) / np.ptp(np.r_[A, B], axis=0)).mean(axis=2)


def compute_neighbor_scaled_kernel(A, B):
    return rbf_kernel(A, B, gamma=1 / np.sort(euclidean_distances(B))[:, 20].mean())


@pytest.mark.parametrize(
    ("kernel", "cache_size"), [("precomputed", 200), (compute_rbf_kernel, 200), (compute_rbf_kernel, 0.1)]
)
def test_user_kernel_matches_builtin_kernel(kernel, cache_size):
    weights = np.arange(300) % 3
    data = K if kernel == "precomputed" else X
    expected = KernelSVC(gamma=0.3, probability=True).fit(X, Y, weights)
    model = KernelSVC(kernel=kernel, cache_size=cache_size, probability=True).fit(data, Y, weights)
    assert_array_equal(model.support_, expected.support_)
    assert weights[model.support_].all()
    assert_allclose(model.decision_function(data[:40]), expected.decision_function(X[:40]), atol=1e-6)
    assert_allclose(model.predict_proba(data), expected.predict_proba(X), atol=0.15)  # The folds differ.
    assert_allclose(model.margin_, expected.margin_, rtol=1e-6)


@parametrize_cache_sizes
@pytest.mark.parametrize(("rows", "decode"), CONTAINERS.values(), ids=CONTAINERS)
def test_callable_receives_input_container_type(rows, decode, cache_size):
    seen_types = set()

    def compute_kernel(A, B):
        seen_types.update((type(argument), getattr(argument, "dtype", None)) for argument in (A, B))
        return K[np.ix_(np.asarray(decode(A)).astype(int), np.asarray(decode(B)).astype(int))]

    scores = KernelSVC(kernel=compute_kernel, cache_size=cache_size).fit(rows, Y).decision_function(rows)
    assert_allclose(scores, KernelSVC(gamma=0.3).fit(X, Y).decision_function(X), atol=1e-6)
    assert seen_types == {(type(rows), getattr(rows, "dtype", None))}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_callable_receives_all_rows_once_then_only_support_vectors(dtype):
    rows = X.astype(dtype)
    calls = []
    model = KernelSVC(kernel=lambda A, B: calls.append((A, B)) or compute_rbf_kernel(A, B), probability=True).fit(
        rows, Y
    )
    model.predict(rows[:7])
    gram_call, probe_call, predict_call = calls
    assert gram_call[0] is gram_call[1] is rows
    assert len(probe_call[0]) * len(probe_call[1]) < 30
    assert (len(predict_call[0]), len(predict_call[1])) == (7, len(model.support_))


@pytest.mark.parametrize(
    "kernel",
    [
        compute_variance_scaled_kernel,
        compute_narrow_variance_scaled_kernel,
        compute_range_scaled_kernel,
        compute_neighbor_scaled_kernel,
    ],
)
def test_data_dependent_callable_receives_all_training_rows(kernel):
    rows = X.copy()
    queries = 2 * generate_blobs(50, seed=1)[0]
    expected = SVC(kernel=kernel, tol=1e-9).fit(X, Y).decision_function(queries)
    model = KernelSVC(kernel=kernel).fit(rows, Y)
    rows[:] = 0
    assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(queries), expected, atol=1e-4)
    with pytest.raises(ValueError, match="cache_size"):
        KernelSVC(kernel=kernel, cache_size=0.1).fit(X, Y)


@pytest.mark.parametrize("noise", [1e-7, 0.03])
@pytest.mark.parametrize("cache_size", [None, 200])
def test_asymmetric_noise_is_averaged_without_modifying_input(noise, cache_size):
    noisy = K + noise * np.random.default_rng(0).normal(size=K.shape)
    noisy.flags.writeable = False
    expected = KernelSVC(kernel="precomputed").fit((noisy + noisy.T) / 2, Y)
    if cache_size:
        model = KernelSVC(kernel=make_lookup_kernel(noisy), cache_size=cache_size).fit(ROW_INDICES, Y)
    else:
        model = KernelSVC(kernel="precomputed").fit(noisy, Y)
    assert_allclose(model.dual_coef_, expected.dual_coef_, atol=1e-9)


def test_blockwise_callable_is_symmetrized():
    skew = np.triu(0.02 * np.random.default_rng(0).normal(size=K.shape))
    model = KernelSVC(kernel=make_lookup_kernel(K + skew - skew.T), cache_size=0.1).fit(ROW_INDICES, Y)
    assert_allclose(model.dual_objective_, KernelSVC(gamma=0.3).fit(X, Y).dual_objective_, rtol=1e-9)


@parametrize_cache_sizes
@pytest.mark.parametrize("gram", [np.tril(K), K[::-1], 1e3 + K[::-1], K * np.linspace(0, 9, 300) ** 2])
def test_fit_rejects_strongly_asymmetric_kernel(gram, cache_size):
    with pytest.raises(ValueError, match="symmetric"):
        KernelSVC(kernel="precomputed").fit(gram, Y)
    with pytest.raises(ValueError, match="symmetric"):
        KernelSVC(kernel=make_lookup_kernel(gram), cache_size=cache_size).fit(ROW_INDICES, Y)


def test_symmetric_precomputed_matrix_is_not_copied():
    rows, y = generate_blobs(2500, gap=5)
    matrix = rbf_kernel(rows)
    model = KernelSVC(kernel="precomputed")
    model.fit(matrix, y)  # Exclude compilation from the peak.
    assert measure_peak_megabytes(lambda: model.fit(matrix, y)) < matrix.nbytes / 2**20 / 4


@parametrize_cache_sizes
def test_search_capacity_and_comparison_accept_callable(cache_size):
    parameters = {"kernel": make_lookup_kernel(K), "cache_size": cache_size}
    y = Y > 0
    search = KernelSVCCV(Cs=[0.01, 1], cv=2, n_jobs=2, **parameters).fit(ROW_INDICES, y)
    expected = KernelSVCCV(Cs=[0.01, 1], gammas=[0.3], cv=2).fit(X, y)
    assert_allclose(search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
    assert_allclose(capacity(search, ROW_INDICES), capacity(expected, X), rtol=1e-6)
    result = compare_with_svc(KernelSVC(**parameters), ROW_INDICES, y, cv=2)
    assert result.ours.dual_objective == pytest.approx(result.svc.dual_objective, rel=1e-5)


@pytest.mark.parametrize("Estimator", [KernelSVC, KernelSVR, KernelOneClassSVM, KernelSVCCV])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity")])
@pytest.mark.parametrize("index", [(0, 0), (7, 299), ([7, 299], [299, 7])])
def test_fit_rejects_non_finite_precomputed_matrix(Estimator, value, message, index):
    matrix = K.copy()
    matrix[index] = value
    with pytest.raises(ValueError, match=message):
        Estimator(kernel="precomputed").fit(matrix, Y)
