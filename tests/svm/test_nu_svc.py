"""`KernelNuSVC`: its relation to `KernelSVC`, the feasible range of `nu`, and narrow margins."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss

from sklearn_perceptron_svm import KernelNuSVC, KernelSVC, theory
from tests.helpers.assertions import assert_close_within_range
from tests.helpers.datasets import generate_blobs, generate_sine_data
from tests.helpers.svm_reference import compute_scores

X_TEST = np.random.default_rng(9).normal(size=(100, 3)) + 1
WEIGHTS = np.random.default_rng(2).uniform(0.3, 3, 80)


def test_nu_svc_equals_svc_with_C_at_largest_multiplier():
    X, y = generate_blobs()
    model = KernelNuSVC().fit(X, y)
    reference = KernelSVC(C=abs(model.dual_coef_).max()).fit(X, y)
    assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-6)
    assert_allclose(theory.capacity(model, X), theory.capacity(reference, X), rtol=1e-6)
    assert np.mean(theory.slacks(model, X, y) > 1e-6) <= 0.5 <= len(model.support_) / len(y)


def test_nu_svc_rejects_infeasible_nu_before_kernel_call_and_reports_limit():
    X, y = generate_blobs(90, n_classes=3, gap=4)
    # Among the classes of positive weight, the most unbalanced pair allows nu up to 2/3.
    weights = np.array([0, 1, 2])[y]
    infeasible = KernelNuSVC(nu=0.67, kernel=lambda A, B: pytest.fail("The kernel was called before nu was validated."))
    with pytest.raises(ValueError, match=r"infeasible.* at most 0\.6666;"):
        infeasible.fit(X, y, weights)
    for model in KernelNuSVC(nu=0.6666), KernelNuSVC(nu=2 / 3), KernelNuSVC(nu=1, class_weight="balanced"):
        assert model.fit(X, y, weights).score(X, y, weights) > 0.9


def test_nu_svc_multiplies_class_weight_and_sample_weight():
    X, y = generate_sine_data(KernelNuSVC)
    expected = KernelNuSVC(nu=0.3, gamma=1).fit(X, y, WEIGHTS * (1 + 2 * y))
    model = KernelNuSVC(nu=0.3, gamma=1, class_weight={1: 3}).fit(X, y, WEIGHTS)
    assert_close_within_range(compute_scores(model, X_TEST), compute_scores(expected, X_TEST), 1e-6)


def test_nu_svc_with_tiny_nu_equals_hard_margin_svc():
    X, y = generate_blobs(gap=1)
    expected = KernelSVC(C=np.inf, gamma=3).fit(X, y).decision_function(X)
    assert_close_within_range(KernelNuSVC(nu=1e-9, gamma=3).fit(X, y).decision_function(X), expected, 1e-6)


@pytest.mark.parametrize("kernel", ["linear", "poly"])
def test_nu_svc_finds_narrow_margin_on_unscaled_features(kernel):
    X, y = load_breast_cancer(return_X_y=True)
    model = KernelNuSVC(nu=0.05, kernel=kernel, degree=1).fit(X, y)
    assert np.mean(theory.slacks(model, X, y) > 1e-3) <= 0.05 <= len(model.support_) / len(y)


def test_linear_nu_svc_finds_margin_with_large_scale_feature():
    X, y = generate_blobs(200, n_features=3)
    larger, large = (KernelNuSVC(kernel="linear").fit(X * [1, 1, scale], y) for scale in (1e9, 1e3))
    assert_close_within_range(larger.decision_function(X * [1, 1, 1e9]), large.decision_function(X * [1, 1, 1e3]), 1e-4)


@pytest.mark.parametrize("nu", [0.2, 0.499])
def test_nu_svc_calibrates_probabilities_when_nu_is_infeasible_in_a_fold(nu):
    X, y = generate_blobs(2400, gap=2)
    indices = np.r_[np.flatnonzero(y == 0), np.flatnonzero(y == 1)[:400]][np.random.default_rng(0).permutation(1600)]
    X = X[indices]
    y = y[indices]
    train = np.r_[np.flatnonzero(y == 0)[:150], np.flatnonzero(y == 1)[:50]]
    model = KernelNuSVC(nu=nu, gamma=0.5 if nu > 0.3 else 5, probability=True, random_state=0).fit(X[train], y[train])
    assert log_loss(y, model.predict_proba(X)) < (0.4 if nu > 0.3 else log_loss(y, np.full(len(y), 0.25)))
    uncalibrated = clone(model).set_params(probability=False).fit(X[train], y[train])
    assert_allclose(compute_scores(model, X), compute_scores(uncalibrated, X))
