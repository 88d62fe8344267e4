"""`KernelSVC` on ill-conditioned, degenerate or very large inputs: an exact result or a specific error."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, make_moons
from sklearn.exceptions import ConvergenceWarning

from sklearn_perceptron_svm import KernelSVC
from tests.helpers.datasets import generate_blobs
from tests.helpers.svm_reference import compute_kernel_matrix, compute_svc_violations


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "laplacian"])
def test_fit_is_invariant_to_feature_offset(kernel, container):
    X, y = generate_blobs(100, n_classes=3)
    model = KernelSVC(kernel=kernel, gamma=0.4)
    X_shifted = container(X + np.array([1e8, -3e6]))
    expected = clone(model).fit(X, y).decision_function(X)
    assert_allclose(model.fit(X_shifted, y).decision_function(X_shifted), expected, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_hard_margin_scales_with_features(scale):
    X, y = generate_blobs(gap=9)
    unscaled, scaled = (KernelSVC(kernel="linear", C=np.inf).fit(rows, y) for rows in (X, X * scale))
    assert_array_equal(scaled.support_, unscaled.support_)
    assert_allclose(scaled.margin_, unscaled.margin_ * scale, rtol=1e-7)
    assert ((2 * y - 1) * unscaled.decision_function(X)).min() == pytest.approx(1)


@pytest.mark.parametrize("C", [1, 1e4])
@pytest.mark.parametrize("extra_feature", ["zeros", "timestamp", "sentinel"])
def test_linear_fit_closes_duality_gap_on_unscaled_features(C, extra_feature):
    X, y = load_breast_cancer(return_X_y=True)
    noise = np.random.default_rng(0).normal(size=len(y))
    X = np.c_[
        X,
        {"zeros": 0 * noise, "timestamp": 1.7e9 + 1e7 * noise, "sentinel": np.where(noise > 1, 1e9, y)}[extra_feature],
    ]
    model = KernelSVC(kernel="linear", C=C).fit(X, y)
    hinge = np.maximum(0, 1 - (2 * y - 1) * model.decision_function(X)).sum()
    assert (model.coef_**2).sum() / 2 + C * hinge == pytest.approx(model.dual_objective_[0], rel=1e-5)
    assert compute_svc_violations(model, X, y) < 1e-6


@pytest.mark.parametrize("timestamp_std", [1e3, 1e8])
@pytest.mark.parametrize("container", [sp.csr_array, sp.csr_array.toarray])
def test_linear_fit_is_exact_on_sparse_data_with_timestamp(timestamp_std, container):
    rng = np.random.default_rng(0)
    documents = sp.random_array((600, 3000), density=0.01, rng=rng)
    X = container(sp.hstack([documents, 1.7e9 + timestamp_std * rng.normal(size=(600, 1))], format="csr"))
    y = documents @ rng.normal(size=3000) > 0
    model = KernelSVC(kernel="linear").fit(X, y)
    hinge = np.maximum(0, 1 - (2 * y - 1) * model.decision_function(X)).sum()
    assert (model.coef_**2).sum() / 2 + hinge == pytest.approx(model.dual_objective_[0], rel=1e-6)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("fraction", [0.05, 0.7])
@pytest.mark.parametrize("sentinel", [1e9, -1e30])
def test_rbf_fit_is_exact_with_sentinel_values(sentinel, fraction, container):
    rng = np.random.default_rng(0)
    X, y = generate_blobs(100, n_features=3)
    X = np.c_[X, rng.normal(size=(100, 40)) * (rng.random((100, 40)) < 0.03)]
    X[rng.random(100) < fraction, 2] = X[:3, -1] = sentinel
    model = KernelSVC(gamma=0.5).fit(container(X), y)
    assert compute_svc_violations(model, X, y) < 1e-6
    expected = compute_kernel_matrix(model, X, X[model.support_]) @ model.dual_coef_[0] + model.intercept_
    assert_allclose(model.decision_function(container(X)), expected.astype(float), atol=1e-9)


@pytest.mark.parametrize("C", [2.0**-5, 2.0**5, 2.0**15])
@pytest.mark.parametrize("gamma", [2.0**-15, 2.0**-5, 2.0**3])
def test_fit_is_exact_at_extreme_C_and_gamma(C, gamma):
    X, y = make_moons(1500, noise=0.3, random_state=0)
    assert compute_svc_violations(KernelSVC(C=C, gamma=gamma).fit(X, y), X, y) < 1e-6


def test_large_C_keeps_duality_gap_small():
    X, y = generate_blobs(2000, n_features=30)
    model = KernelSVC(C=2.0**15).fit(X, y)
    hinge = np.maximum(0, 1 - (2 * y - 1) * model.decision_function(X)).sum()
    assert 2 / model.margin_**2 + model.C * hinge == pytest.approx(model.dual_objective_, rel=1e-4)


def test_tiny_C_puts_every_multiplier_at_upper_bound():
    assert_allclose(abs(KernelSVC(C=1e-12).fit(*generate_blobs()).dual_coef_), np.full((1, 60), 1e-12))


def test_merged_multiplier_is_assigned_to_duplicates_in_order():
    model = KernelSVC(kernel="linear", C=0.2).fit([[-1]] * 5 + [[1]] * 5, [0] * 5 + [1] * 5)
    assert_array_equal(model.support_, [0, 1, 2, 5, 6, 7])
    assert_allclose(model.dual_coef_, [[-0.2, -0.2, -0.1, 0.2, 0.2, 0.1]])


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid", "cosine"])
@pytest.mark.parametrize("value", [0, 0.1])
def test_identical_rows_predict_majority_class(kernel, value):
    X = np.full((7, 3), value)
    y = np.array([0, 0, 1, 1, 1, 1, 2])
    model = KernelSVC(kernel=kernel).fit(X, y)
    assert_array_equal(model.predict(X), 1)
    assert compute_svc_violations(model, X, y).max() < 1e-6


@pytest.mark.parametrize("presolve", [True, False])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
def test_hard_margin_rejects_overlapping_classes(kernel, presolve):
    X, y = generate_blobs(600, gap=1)
    with pytest.raises(ValueError, match="not separable"):
        KernelSVC(kernel=kernel, C=np.inf, presolve=presolve).fit(X, y)


@pytest.mark.parametrize("shape", [(60, 2, 2, 9), (20_000, 2, 6, 2)])
def test_hard_margin_rejects_duplicates_with_different_labels(shape):
    X, y = generate_blobs(*shape)
    with pytest.raises(ValueError, match="not separable"):
        KernelSVC(C=np.inf).fit(np.r_[X, X[:1]], np.r_[y, 1 - y[0]])


@pytest.mark.parametrize("presolve", [True, False])
def test_indefinite_kernel_reaches_kkt_point_with_nan_margin(presolve):
    X, y = generate_blobs(200, gap=3)
    model = KernelSVC(kernel="sigmoid", gamma=1, coef0=-1, presolve=presolve).fit(X, y)
    assert compute_svc_violations(model, X, y) < 1e-6
    K = np.tanh(X @ X.T - 1)
    precomputed = KernelSVC(kernel="precomputed", presolve=presolve).fit(K, y)
    assert compute_svc_violations(precomputed, K, y) < 1e-6
    assert np.isnan([model.margin_, precomputed.margin_]).all()


def test_fit_warns_when_float64_precision_is_insufficient():
    X, y = generate_blobs(40)
    with pytest.warns(ConvergenceWarning, match="scale the features"):
        model = KernelSVC(kernel="poly", degree=6, gamma=100).fit(X + 50, y)
    assert np.isfinite(model.decision_function(X + 50)).all()


def test_predict_raises_on_overflow():
    with pytest.raises(ValueError, match="overflow"):
        KernelSVC(kernel="poly").fit(*generate_blobs()).predict([[1e200, 1]])


def test_margin_is_nan_for_pair_with_zero_weight_class():
    X, y = generate_blobs(n_classes=3)
    assert_array_equal(np.isnan(KernelSVC().fit(X, y, y > 0).margin_), [True, True, False])


def test_fit_without_presolve_raises_when_memory_is_insufficient():
    with pytest.raises(ValueError, match=r"GB.*Use presolve=True"):
        KernelSVC(presolve=False).fit(*generate_blobs(1_000_000))


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ((20_000, 2, 5), {}),
        ((6000, 2, 100), {"cache_size": 30}),
        ((20_000, 2, 5), {"kernel": "linear", "presolve": False}),
    ],
)
def test_fit_and_predict_use_far_less_memory_than_kernel_matrix(shape, parameters):
    X, y = generate_blobs(*shape, gap=4)
    model = KernelSVC(**parameters)
    model.fit(X[:3000], y[:3000])  # Exclude compilation from the peak.
    tracemalloc.start()
    model.fit(X, y).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
