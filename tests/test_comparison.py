"""`compare_with_svc`, which cross-validates an SVM and its scikit-learn equivalent."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.base import is_outlier_detector
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler

from sklearn_perceptron_svm import (
    KernelNuSVC,
    KernelNuSVR,
    KernelOneClassSVM,
    KernelSVC,
    KernelSVR,
    Perceptron,
    compare_with_svc,
)
from tests.helpers.datasets import generate_blobs, generate_sine_data
from tests.helpers.svm_reference import SKLEARN_EQUIVALENTS

X, Y = generate_blobs(150, n_classes=4, gap=1.5)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (KernelSVC(C=3, class_weight="balanced", decision_function_shape="ovo"), X),
        (KernelSVC(kernel="linear", break_ties=False), X.tolist()),
        (KernelSVC(kernel="laplacian"), X),
        (KernelSVC(kernel="chi2"), X + 9),
        (KernelSVC(kernel="precomputed"), rbf_kernel(X)),
        (make_pipeline(MaxAbsScaler(), "passthrough", KernelSVC(kernel="poly", coef0=1)), sp.coo_array(X)),
    ],
)
def test_compare_with_svc_matches_cross_validate(model, rows):
    result = compare_with_svc(model, rows, Y, cv=3)
    cv_results = cross_validate(model, rows, Y, cv=3, return_estimator=True)
    fitted = [estimator[-1] if hasattr(estimator, "steps") else estimator for estimator in cv_results["estimator"]]
    assert result.ours.accuracy == pytest.approx(cv_results["test_score"].mean())
    assert result.ours.n_support == pytest.approx(np.mean([len(svc.support_) for svc in fitted]))
    assert result.ours.dual_objective == pytest.approx(np.mean([svc.dual_objective_.sum() for svc in fitted]))
    assert result.ours.dual_objective * (1 - 1e-4) < result.svc.dual_objective <= result.ours.dual_objective
    assert result.agreement > 0.99
    assert f"{result.svc.accuracy:.4f}" in str(result)


def test_compare_with_svc_rejects_non_svm_estimator():
    with pytest.raises(TypeError, match="KernelSVC"):
        compare_with_svc(Perceptron(), X, Y)


@pytest.mark.parametrize(
    ("model", "metric"),
    [
        (KernelNuSVC(nu=0.4, class_weight={0: 2, 1: 1, 2: 1}), "accuracy"),
        (KernelSVR(kernel="laplacian"), "R²"),
        (KernelNuSVR(), "R²"),
        (KernelOneClassSVM(nu=0.2), "inliers"),
    ],
)
def test_compare_with_svc_uses_sklearn_equivalent_of_each_svm(model, metric):
    X, y = generate_sine_data(type(model), 150, n_classes=3)
    y = None if is_outlier_detector(model) else y
    train = np.arange(100)
    test = np.arange(100, 150)
    pipeline = make_pipeline(MinMaxScaler(), model)
    result = compare_with_svc(pipeline, X, y, cv=[(train, test)])
    assert repr(result).split()[:2] == [type(model).__name__, SKLEARN_EQUIVALENTS[type(model)].__name__]
    assert metric in repr(result)
    assert result.agreement == 1
    pipeline.fit(X[train], None if y is None else y[train])
    score = np.mean(pipeline.predict(X[test]) > 0) if y is None else pipeline.score(X[test], y[test])
    assert_allclose(result.ours.accuracy, score)
    assert_allclose(result.ours.dual_objective, model.dual_objective_.sum(), rtol=1e-4 if y is None else 1e-7)
    assert_allclose(result.svc.dual_objective, result.ours.dual_objective, rtol=1e-3)
