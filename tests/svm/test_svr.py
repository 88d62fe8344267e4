"""`KernelSVR` and `KernelNuSVR`."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import DataConversionWarning

from sklearn_perceptron_svm import KernelNuSVR, KernelSVR
from tests.helpers.assertions import assert_close_within_range
from tests.helpers.datasets import generate_sine_data

parametrize_regressors = pytest.mark.parametrize("Estimator", [KernelSVR, KernelNuSVR])
X_TEST = np.random.default_rng(9).normal(size=(100, 3)) + 1


@parametrize_regressors
@pytest.mark.parametrize(("scale", "offset"), [(1e-100, 0), (1e-6, 0), (1e7, 0), (1e100, 0), (1, 1e9)])
def test_svr_is_equivariant_to_scale_and_offset_of_target(Estimator, scale, offset):
    X, y = generate_sine_data(Estimator)
    model = Estimator(C=scale, **{"epsilon": 0.1 * scale} if Estimator is KernelSVR else {}).fit(X, scale * y + offset)
    assert_close_within_range((model.predict(X_TEST) - offset) / scale, Estimator().fit(X, y).predict(X_TEST), 1e-6)


@parametrize_regressors
def test_svr_is_insensitive_to_size_of_outlying_target(Estimator):
    X, y = generate_sine_data(Estimator, 400)
    actual, expected = (Estimator().fit(X, np.r_[outlier, y[1:]]).predict(X_TEST) for outlier in (1e9, 10))
    assert_close_within_range(actual, expected, 1e-5)


@pytest.mark.parametrize("nu", [0.1, 0.5, 1])
@pytest.mark.parametrize(("C", "gamma"), [(1, 0.3), (1e9, 3)])
def test_nu_svr_equals_svr_at_fitted_epsilon(nu, C, gamma):
    X, y = generate_sine_data(KernelNuSVR)
    model = KernelNuSVR(nu=nu, C=C, gamma=gamma).fit(X, y)
    reference = KernelSVR(epsilon=model.epsilon_, C=C, gamma=gamma).fit(X, y)
    assert_close_within_range(model.predict(X_TEST), reference.predict(X_TEST), 1e-6)
    assert np.mean(abs(model.predict(X) - y) > model.epsilon_ + 1e-6) <= nu <= len(model.support_) / len(y)
    assert (model.epsilon_ == 0) == (nu == 1 or C > 1)
    assert model.kkt_violation_ < 1e-6


@pytest.mark.parametrize("kernel", ["linear", "poly"])
@pytest.mark.parametrize("seed", range(3))
def test_nu_svr_satisfies_equality_constraint_when_epsilon_is_zero(kernel, seed):
    rng = np.random.default_rng(seed)  # The upper bound C·weight is about 1e17 times the multipliers.
    X = 1e3 * rng.normal(size=(6, 40))
    y = 1e-5 * rng.normal(size=6)
    weights = rng.uniform(1, 30, 6)
    model = KernelNuSVR(C=1e3, kernel=kernel, gamma=1, degree=1).fit(X, y, weights)
    assert_close_within_range(model.predict(X), y, 1e-6)
    assert abs(model.dual_coef_.sum()) < 1e-9 * abs(model.dual_coef_).sum()


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("model", "y"), [(KernelSVR(epsilon=5), [2, 3, 12]), (KernelSVR(epsilon=0), [7] * 3), (KernelNuSVR(), [7] * 3)]
)
def test_svr_has_no_support_vectors_when_targets_are_within_epsilon(model, y, container):
    model = clone(model).set_params(kernel="linear").fit(container(X_TEST[:3]), y)
    assert_array_equal(model.predict(container(X_TEST)), 7)
    assert (model.dual_coef_.shape, model.n_support_.tolist(), model.coef_.tolist()) == ((1, 0), [0], [[0, 0, 0]])


def test_svr_with_infinite_C_fits_within_epsilon_or_raises():
    X, y = generate_sine_data(KernelSVR)
    model = KernelSVR(C=np.inf, gamma=2).fit(X, y)
    assert_allclose(abs(model.predict(X) - y).max(), 0.1)
    assert model.relative_gap_ < 1e-5
    with pytest.raises(ValueError, match="C=inf has no solution"):
        KernelSVR(C=np.inf, kernel="linear").fit(X, y)


def test_svr_does_not_merge_duplicate_rows_with_different_targets():
    model = KernelSVR(epsilon=0, C=100).fit([[0]] * 3 + [[5]] * 3 + [[1], [2]], [1, 2, 9, 4, 4, 0, 2, 1])
    assert_allclose(model.predict([[0], [5]]), [2, 4], atol=1e-6)
    assert len(model.support_) >= 6


@parametrize_regressors
def test_svr_accepts_target_formats_and_rejects_invalid_targets(Estimator):
    X, y = generate_sine_data(Estimator)
    y = (40 * abs(y)).round()
    expected = Estimator().fit(X, y).predict(X_TEST)
    for converted in y.tolist(), y.astype(np.uint8), y.astype(object), y.repeat(2)[::2]:
        assert_array_equal(Estimator().fit(X, converted).predict(X_TEST), expected)
    with pytest.warns(DataConversionWarning):
        assert_array_equal(Estimator().fit(X, y[:, None]).predict(X_TEST), expected)
    for invalid, message in (np.c_[y, y], "1d array"), (y[1:], "inconsistent"), (y * np.nan, "y contains NaN"):
        with pytest.raises(ValueError, match=message):
            Estimator().fit(X, invalid)
