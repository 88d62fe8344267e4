"""The certificate and the warnings of the SVMs on seeded random, ill-conditioned problems."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import is_outlier_detector, is_regressor
from sklearn.exceptions import ConvergenceWarning

from sklearn_perceptron_svm import KernelSVC
from tests.helpers.random_problems import draw_svc_problem, draw_svm_problem
from tests.helpers.svm_reference import compute_scores, compute_svc_violations, compute_svm_violation


@pytest.mark.parametrize("seed", range(200))
def test_reported_kkt_violation_bounds_true_violation(seed):
    model, X, y, weights = draw_svm_problem(seed)
    error_message = ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model.fit(X, y, weights)
        except ValueError as error:
            error_message = str(error)
    if error_message:
        assert "C=inf has no solution" in error_message
        return
    assert sum(warning.category is ConvergenceWarning for warning in caught) == model.fit_status_
    assert np.isfinite(compute_scores(model, X)).all()
    if is_outlier_detector(model):
        assert weights @ (model.predict(X) < 0) <= model.nu * weights.sum() * (1 + 1e-9)
    if len(model.support_) or is_regressor(model):
        has_fallback = any("capped C" in str(warning.message) for warning in caught)
        assert compute_svm_violation(model, X, y, weights, has_fallback) <= 2.5 * model.kkt_violation_.max() + 2e-7
    else:
        assert "leaves no margin" in str(caught[0].message)


@given(st.integers(0, 2**32))
def test_svc_meets_tol_or_warns(seed):
    X, y, weights, parameters = draw_svc_problem(seed)
    model = KernelSVC(**parameters)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        try:
            model.fit(X, y, weights)
        except ValueError as error:
            if np.inf == model.C and "not separable" in str(error):
                return
            raise
    assert bool(caught) == (model.kkt_violation_.max() > model.tol)
    assert compute_svc_violations(model, X, y, weights).max() <= model.tol or caught
