"""Inconsistent fitted attributes of a linear model raise ValueError before compiled code reads them."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone

from sklearn_perceptron_svm import Perceptron, SigmoidNeuron, to_sklearn
from tests.helpers.attribute_edits import make_assignment, make_sparse_corruption
from tests.helpers.datasets import generate_blobs

X, Y = generate_blobs(45, n_classes=3, n_features=4)
parametrize_linear_estimators = pytest.mark.parametrize("estimator", [Perceptron(), SigmoidNeuron()], ids=repr)


LINEAR_EDITS = {
    "more classes": (make_assignment("classes_", np.arange(3000)), 4, "classes_"),
    "fewer classes": (make_assignment("classes_", np.arange(2)), 4, "classes_"),
    "one class": (make_assignment("classes_", np.arange(1)), 4, "classes_"),
    "2-D classes": (make_assignment("classes_", np.eye(3)), 4, "classes_"),
    "more features": (make_assignment("n_features_in_", 8), 8, "8 features"),
    "fewer features": (make_assignment("n_features_in_", 2), 2, "2 features"),
    "narrow coef": (make_assignment("coef_", np.ones((3, 2))), 4, "coef_"),
    "coef index": (make_sparse_corruption("coef_"), 4, "coef_"),
    "coef indptr": (make_sparse_corruption("coef_", "indptr"), 4, "coef_"),
    "long intercept": (make_assignment("intercept_", np.ones(4)), 4, "intercept_"),
}


@pytest.fixture(params=["fit", "partial_fit"])
def linear_model(request, estimator):
    if request.param == "fit":
        return clone(estimator).fit(X, Y)
    return clone(estimator).partial_fit(X, Y, classes=[0, 1, 2])


@parametrize_linear_estimators
@pytest.mark.parametrize(("edit", "feature_count", "message"), LINEAR_EDITS.values(), ids=LINEAR_EDITS)
def test_inconsistent_attribute_raises_error_with_its_name(linear_model, edit, feature_count, message):
    edit(linear_model)
    rows = sp.csr_array(np.c_[X, X][:, :feature_count])
    with pytest.raises(ValueError, match=message):
        linear_model.predict(rows)
    with pytest.raises(ValueError, match=message):
        linear_model.partial_fit(rows, 0 * Y)


@parametrize_linear_estimators
def test_warm_start_and_conversions_reject_malformed_sparse_coef(linear_model):
    make_sparse_corruption("coef_")(linear_model)
    linear_model.set_params(warm_start=True)
    for call in linear_model.sparsify, linear_model.densify, lambda: linear_model.fit(X, Y):
        with pytest.raises(ValueError, match="coef_ is a malformed"):
            call()
    with pytest.raises(ValueError, match="coef_ is a malformed"):
        to_sklearn(linear_model)
