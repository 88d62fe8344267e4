"""`KernelOneClassSVM`: its scores, and the training rows that it flags as outliers."""

import warnings
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import InferenceSession
from skl2onnx import to_onnx
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize, scale
from sklearn.svm import OneClassSVM

from sklearn_perceptron_svm import KernelOneClassSVM, to_sklearn
from sklearn_perceptron_svm._svm import one_class
from tests.helpers.assertions import assert_close_within_range
from tests.helpers.datasets import generate_sine_data

X_TEST = np.random.default_rng(9).normal(size=(100, 3)) + 1
WINE = scale(load_wine().data)
CANCER = scale(load_breast_cancer().data)
GAUSSIAN = np.random.default_rng(0).normal(size=(2500, 30))
DISCRETE = np.random.default_rng(0).integers(1, 5, size=(1000, 4)).astype(float)


parametrize_datasets = pytest.mark.parametrize(
    ("X", "nu", "gamma"),
    [(WINE, 0.05, "scale"), (CANCER, 0.02, "scale"), (DISCRETE, 0.05, "scale"), (GAUSSIAN, 0.03, 0.12)],
    ids=["wine", "cancer", "discrete", "over a thousand free multipliers"],
)


def insert_outliers(X, count):
    return np.vstack([10 * np.random.default_rng(1).normal(size=(count, X.shape[1])), X[count:]])


def test_one_class_scores_scale_with_gamma_when_kernel_is_nearly_constant():
    # As gamma tends to 0, the scores tend to gamma times a fixed quadratic function.
    X, _ = generate_sine_data(KernelOneClassSVM, 400)
    assert_close_within_range(
        *(KernelOneClassSVM(gamma=gamma).fit(X).decision_function(X_TEST) / gamma for gamma in (1e-9, 1e-6)), 1e-4
    )


@pytest.mark.parametrize("nu", [1e-8, 0.01, 0.1, 0.5])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", lambda A, B: rbf_kernel(A.astype("f"), B.astype("f"))])
def test_nu_bounds_outlier_fraction_for_any_batch_size(nu, kernel):
    X = np.random.default_rng(1).normal(size=(100, 10)) + 2
    model = KernelOneClassSVM(nu=nu, kernel=kernel).fit(X)
    for labels in model.predict(X), np.concatenate([model.predict(row[None]) for row in X]):
        assert np.mean(labels == -1) <= nu <= len(model.support_) / len(X)


def test_one_class_with_nu_of_one_is_parzen_window_with_editable_offset():
    X, _ = generate_sine_data(KernelOneClassSVM)
    model = KernelOneClassSVM(nu=1, gamma=0.5).fit(X)
    density = rbf_kernel(X_TEST, X, gamma=0.5).sum(axis=1)
    model.offset_ = np.median(density)
    assert_allclose(model.score_samples(X_TEST), density)
    assert_array_equal(model.predict(X_TEST), np.sign(density - np.median(density)))


@pytest.mark.parametrize("nu", [0.01, 0.5, 1])
def test_linear_one_class_warns_of_no_margin_on_centered_data(nu):
    X, _ = generate_sine_data(KernelOneClassSVM)
    with pytest.warns(UserWarning, match=f"nu={nu} leaves no margin"):
        model = KernelOneClassSVM(nu=nu, kernel="linear").fit(X - X.mean(axis=0))
    assert_array_equal([model.predict(X_TEST), model.decision_function(X_TEST)], [[1] * 100, [0] * 100])


@parametrize_datasets
def test_fit_predict_flags_inserted_outliers_and_scores_them_lowest(X, nu, gamma):
    count = int(0.8 * nu * len(X))
    X = insert_outliers(X, count)
    model = KernelOneClassSVM(nu=nu, gamma=gamma)
    labels = model.fit_predict(X)
    assert_array_equal(labels[:count], -1)
    assert np.mean(labels == -1) <= nu
    assert np.median(model.score_samples(X[:count])) < model.score_samples(X[count:]).min()


@parametrize_datasets
def test_fit_predict_flags_nearly_nu_of_clean_rows(X, nu, gamma):
    labels = KernelOneClassSVM(nu=nu, gamma=gamma).fit_predict(X)
    assert 0.85 * nu <= np.mean(labels == -1) <= nu


@parametrize_datasets
def test_predict_gives_same_labels_for_any_batch_size_and_in_onnx(X, nu, gamma):
    model = KernelOneClassSVM(nu=nu, gamma=gamma)
    expected = model.fit_predict(X)
    assert_array_equal([model.predict(X[[index]])[0] for index in model.support_], expected[model.support_])
    rows = X.astype(np.float32)
    session = InferenceSession(to_onnx(to_sklearn(model), rows[:1]).SerializeToString())
    assert_array_equal(session.run(None, {"X": rows})[0].ravel(), expected)


@pytest.mark.parametrize(("X", "nu", "gamma"), [(WINE, 0.05, "scale"), (CANCER, 0.1, 0.1), (WINE, 0.1, 1e-4)])
def test_decision_function_matches_sklearn(X, nu, gamma):
    expected = OneClassSVM(nu=nu, gamma=gamma, tol=1e-9).fit(X[::2]).decision_function(X)
    actual = KernelOneClassSVM(nu=nu, gamma=gamma).fit(X[::2]).decision_function(X)
    assert_allclose(actual, expected, rtol=0, atol=5e-4 * np.ptp(expected))


def test_certificate_refers_to_shifted_problem():
    K = rbf_kernel(WINE)
    with patch.object(one_class, "solve_dual", wraps=one_class.solve_dual) as solve:
        model = KernelOneClassSVM(nu=0.05, kernel="precomputed").fit(K)
    problems = solve.call_args.args[1]
    linear_term = problems.linear_term / problems.upper  # Rescaled as dual_coef_ is, to an upper bound of 1.
    beta = np.zeros(len(K))
    beta[model.support_] = model.dual_coef_[0]
    neg_gradient = linear_term - K @ beta
    violation = (neg_gradient[beta < 1].max() - neg_gradient[beta > 0].min()) / model.offset_[0]
    assert np.count_nonzero(linear_term) == int(0.05 * len(K))
    assert violation <= model.kkt_violation_[0] + 1e-14 < 1e-7
    assert_allclose(model.dual_objective_, linear_term @ beta - beta @ K @ beta / 2, rtol=1e-10)


def test_nu_bounds_outlier_weight():
    weights = np.random.default_rng(0).uniform(0.5, 2, len(CANCER))
    labels = KernelOneClassSVM(nu=0.03).fit_predict(insert_outliers(CANCER, 6), sample_weight=weights)
    assert_array_equal(labels[:6], -1)
    assert 0.025 <= np.average(labels == -1, weights=weights) <= 0.03


def test_frequent_isolated_row_is_inlier_and_masks_no_outlier():
    X = np.vstack([insert_outliers(WINE, 4), np.full((40, WINE.shape[1]), -99)])
    labels = KernelOneClassSVM(nu=0.03, gamma=0.08).fit_predict(X)
    assert_array_equal(labels[:4], -1)
    assert_array_equal(labels[-40:], 1)


def test_duplicates_in_precomputed_kernel_equal_sample_weight():
    counts = np.random.default_rng(0).integers(1, 4, len(WINE))
    X_repeated = WINE.repeat(counts, axis=0)
    expected = KernelOneClassSVM(nu=0.05, gamma=0.1).fit(WINE, sample_weight=counts).predict(X_repeated)
    actual = KernelOneClassSVM(nu=0.05, kernel="precomputed").fit_predict(rbf_kernel(X_repeated, gamma=0.1))
    assert -1 in expected
    assert_array_equal(actual, expected)


def test_linear_kernel_flags_rows_orthogonal_to_all_others():
    rng = np.random.default_rng(0)
    documents = sp.random_array((200, 400), density=0.05, rng=rng)
    X = normalize(sp.block_diag([sp.eye_array(3), documents], format="csr"))
    labels = KernelOneClassSVM(nu=0.2, kernel="linear").fit_predict(X)
    assert_array_equal(labels[:3], -1)
    assert 0.19 <= np.mean(labels == -1) <= 0.2


@pytest.mark.parametrize("X", [[[1, 2]] * 9, [[0, 0], [1, 1]], np.eye(6, 2) + 100 * np.arange(6)[:, None]])
def test_fit_warns_and_labels_tied_rows_as_inliers(X):
    with pytest.warns(UserWarning, match=r"tie.*nu=0\.5") as caught:
        model = KernelOneClassSVM(gamma=1).fit(X)
    assert caught[0].filename == __file__
    assert_array_equal(model.predict([*X, [7, 7]]), [1] * len(X) + [-1])


def test_nu_below_one_sample_flags_no_outlier_and_does_not_warn():
    with warnings.catch_warnings(action="error"):
        assert_array_equal(KernelOneClassSVM(nu=0.005).fit_predict(WINE), 1)


def test_nu_of_one_flags_every_row():
    assert_array_equal(KernelOneClassSVM(nu=1).fit_predict(WINE), -1)


@pytest.mark.parametrize("kernel", ["linear", "poly"])
def test_fit_detects_no_margin_without_calling_cvxopt(kernel):
    X = GAUSSIAN[:1500, :3]
    with patch("cvxopt.solvers.qp", side_effect=AssertionError), pytest.warns(UserWarning, match="no margin"):
        model = KernelOneClassSVM(nu=0.1, kernel=kernel).fit(X)
    assert_array_equal(model.decision_function(X), 0)
