"""The fallback of `KernelNuSVC` to a C-SVC when `nu` leaves no usable margin."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import NuSVC

from sklearn_perceptron_svm import KernelNuSVC, KernelSVC, to_sklearn
from tests.helpers.datasets import generate_blobs


def generate_noisy_classes(row_count, feature_count, seed=0):
    """Return two Gaussian classes whose Bayes accuracy is 0.69."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=row_count)
    X = rng.normal(size=(row_count, feature_count))
    X[:, 0] += y - 0.5
    return X, y


def generate_checkerboard(row_count, side):
    X = np.random.default_rng(0).uniform(0, side, (row_count, 2))
    return X, X.astype(int).sum(axis=1) % 2


def generate_half_spaces(row_count, feature_count):
    X = np.random.default_rng(0).normal(size=(row_count, feature_count))
    return X, (X.sum(axis=1) > 0).astype(int)


def fit_with_fallback(model, *data):
    """Fit the model, and return the message of its only warning."""
    with pytest.warns(UserWarning, match="no margin that is usable") as caught:
        model.fit(*data)
    assert [warning.filename for warning in caught] == [__file__]
    return str(caught[0].message)


@pytest.mark.parametrize(("kernel", "feature_count"), [("rbf", 1), ("rbf", 3), ("linear", 10), ("poly", 3)])
def test_fallback_equals_svc_and_warning_reports_its_nu(kernel, feature_count):
    X, y = generate_noisy_classes(1000, feature_count)
    X_test, y_test = generate_noisy_classes(4000, feature_count, seed=1)
    model = KernelNuSVC(kernel=kernel)
    message = fit_with_fallback(model, X, y)

    C = abs(model.dual_coef_).max()
    expected = KernelSVC(C=C, kernel=kernel).fit(X, y)
    assert_allclose(model.decision_function(X_test), expected.decision_function(X_test), atol=1e-4)
    assert_allclose(model.dual_objective_, expected.dual_objective_, rtol=1e-7)
    reported_nu = float(re.search(r"has nu=(0\.\d+)", message)[1])
    assert reported_nu == pytest.approx(abs(model.dual_coef_).sum() / C / len(y), abs=1e-3)
    assert model.score(X_test, y_test) > max(0.62, NuSVC(kernel=kernel).fit(X, y).score(X_test, y_test))
    assert_array_equal(to_sklearn(model).predict(X_test), model.predict(X_test))


@pytest.mark.parametrize("scale", [1e-6, 1e3])
def test_fallback_is_invariant_to_scale_of_kernel_and_weights(scale):
    X, y = generate_noisy_classes(400, 1)
    K = rbf_kernel(X)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    scores = []
    for kernel_scale, weight_scale in (1, 1), (scale, 1), (1, scale):
        model = KernelNuSVC(nu=0.2, kernel="precomputed")
        fit_with_fallback(model, kernel_scale * K, y, weight_scale * weights)
        scores.append(model.decision_function(kernel_scale * K))
    assert_allclose(scores[1:], [scores[0]] * 2, atol=1e-4)


def test_fallback_applies_only_to_pair_without_margin():
    X, y = generate_blobs(450, n_classes=3, gap=0.3)
    X[y == 2] += 9
    model = KernelNuSVC(nu=0.2, kernel="linear", decision_function_shape="ovo")
    assert "for 1 of the 3 pairs" in fit_with_fallback(model, X, y)
    assert (model.margin_ > 0).all()
    for pair, excluded_class in (1, 1), (2, 0):
        is_kept = y != excluded_class
        expected = KernelNuSVC(nu=0.2, kernel="linear").fit(X[is_kept], y[is_kept]).decision_function(X)
        assert_allclose(model.decision_function(X)[:, pair], -expected, atol=1e-5)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_fallback_supports_probabilities_and_warm_start(kernel):
    X, y = generate_noisy_classes(500, 2)
    X_test, y_test = generate_noisy_classes(2000, 2, seed=1)
    model = KernelNuSVC(nu=0.1, kernel=kernel, probability=True, random_state=0, warm_start=True)
    fit_with_fallback(model, X, y)
    probabilities = model.predict_proba(X_test)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert log_loss(y_test, probabilities) < 0.65
    expected = model.decision_function(X_test)
    fit_with_fallback(model, X, y)
    assert_allclose(model.decision_function(X_test), expected, atol=1e-4)


def test_fallback_predicts_class_frequencies_for_identical_rows():
    X = np.ones((40, 2))
    y = np.arange(40) < 30
    model = KernelNuSVC(nu=0.2, probability=True, random_state=0)
    fit_with_fallback(model, X, y)
    assert_allclose(model.predict_proba(X[:1]), [[0.25, 0.75]], atol=0.03)


def test_fallback_is_not_used_when_libsvm_finds_margin():
    X, y = generate_noisy_classes(1000, 5)
    expected = NuSVC(nu=0.45, tol=1e-6).fit(X, y)
    assert abs(expected.dual_coef_).max() > 100  # beyond the fallback's cap
    assert_allclose(KernelNuSVC(nu=0.45).fit(X, y).decision_function(X), expected.decision_function(X), atol=0.01)


@pytest.mark.parametrize(
    ("X", "y", "kernel"),
    [
        (*generate_half_spaces(2000, 3), "rbf"),
        (*generate_half_spaces(2000, 10), "linear"),
        (*generate_checkerboard(1000, 5), "rbf"),
        (*(array[59:] for array in load_wine(return_X_y=True)), "rbf"),
    ],
    ids=["narrow margin", "narrow linear margin", "intricate boundary", "unscaled"],
)
def test_fallback_is_not_used_for_tiny_nu_on_separable_classes(X, y, kernel):
    model = KernelNuSVC(nu=1e-4, kernel=kernel).fit(X, y)
    margins = np.where(y == y.max(), 1, -1) * model.decision_function(X)
    assert margins.min() == pytest.approx(1, abs=1e-3)
