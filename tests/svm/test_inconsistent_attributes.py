"""Inconsistent fitted attributes of an SVM raise ValueError before compiled code reads them."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from sklearn_perceptron_svm import KernelOneClassSVM, KernelSVC, KernelSVR, to_sklearn
from tests.helpers.attribute_edits import make_assignment, make_sparse_corruption
from tests.helpers.datasets import generate_blobs

X, Y = generate_blobs(45, n_classes=3, n_features=4)
SPARSE_X = sp.csr_array(X)
GRAM = X @ X.T


SVM_CALLS = {
    "decision_function": lambda model, rows: model.decision_function(rows),
    "predict": lambda model, rows: model.predict(rows),
    "pickle": lambda model, rows: pickle.dumps(model),
    "to_sklearn": lambda model, rows: to_sklearn(model),
    "warm start": lambda model, rows: model.set_params(warm_start=True).fit(rows, Y),
}


def compute_linear_kernel(A, B):
    return A @ B.T


SVM_EDITS = {
    "more classes": ("rbf", make_assignment("classes_", np.arange(3000)), "classes_"),
    "fewer classes": ("rbf", make_assignment("classes_", np.arange(2)), "classes_"),
    "2-D classes": ("rbf", make_assignment("classes_", np.eye(3)), "classes_"),
    "no classes": ("rbf", lambda model: delattr(model, "classes_"), "classes_"),
    "more features": ("rbf", make_assignment("n_features_in_", 5), "n_features_in_"),
    "no feature count": ("linear", lambda model: delattr(model, "n_features_in_"), "n_features_in_"),
    "fewer kernel columns": ("precomputed", make_assignment("n_features_in_", 2), "n_features_in_"),
    "fewer training rows": ("precomputed", make_assignment("shape_fit_", (2, 2)), "shape_fit_"),
    "empty shape": ("precomputed", make_assignment("shape_fit_", ()), "shape_fit_"),
    "vector index": ("rbf", make_sparse_corruption("support_vectors_"), "support_vectors_"),
    "vector indptr": ("linear", make_sparse_corruption("support_vectors_", "indptr"), "support_vectors_"),
    "vector index for a callable": (
        compute_linear_kernel,
        make_sparse_corruption("support_vectors_"),
        "support_vectors_",
    ),
    "3-D vectors": ("rbf", make_assignment("support_vectors_", np.ones((9, 4, 2))), "support_vectors_"),
    "multiplier index": ("rbf", make_sparse_corruption("dual_coef_"), "dual_coef_"),
}


@pytest.mark.parametrize("call", SVM_CALLS.values(), ids=SVM_CALLS)
@pytest.mark.parametrize(("kernel", "edit", "name"), SVM_EDITS.values(), ids=SVM_EDITS)
def test_inconsistent_attribute_raises_error_with_its_name(kernel, edit, name, call):
    rows = GRAM if kernel == "precomputed" else SPARSE_X
    model = KernelSVC(kernel=kernel).fit(rows, Y)
    expected = model.predict(rows)
    edit(model)
    for _ in range(2):  # The second call must validate again, since the first validation failed.
        with pytest.raises(ValueError, match=name):
            call(model, rows)
    assert_array_equal(model.set_params(warm_start=False).fit(rows, Y).predict(rows), expected)


@pytest.mark.parametrize("estimator", [KernelSVR(), KernelOneClassSVM()], ids=repr)
def test_predict_rejects_edited_n_features_in(estimator):
    model = clone(estimator).fit(SPARSE_X, Y)
    model.n_features_in_ = 8
    with pytest.raises(ValueError, match="n_features_in_"):
        model.predict(sp.hstack([SPARSE_X, SPARSE_X]))


def test_predict_rejects_input_with_wrong_declared_shape():
    class MislabeledArray:
        shape = X.shape

        def __array__(self, dtype=None, copy=None):
            return np.c_[X, X]

    with pytest.raises(ValueError, match="features"):
        KernelSVC().fit(SPARSE_X, Y).predict(MislabeledArray())


@pytest.mark.parametrize("name", ["support_", "n_support_"])
def test_to_sklearn_rejects_inconsistent_support_attributes(name):
    model = KernelSVC().fit(SPARSE_X, Y > 0)
    setattr(model, name, np.array([10**6, 10**6]))
    with pytest.raises(ValueError, match=name):
        to_sklearn(model)


def test_warm_start_accepts_different_feature_count():
    model = KernelSVC(warm_start=True).fit(X, Y).fit(X[:, :2], Y)
    assert_allclose(model.decision_function(X[:, :2]), KernelSVC().fit(X[:, :2], Y).decision_function(X[:, :2]))


def test_classes_can_be_assigned_as_list():
    model = KernelSVC(warm_start=True).fit(X, Y)
    names = np.array(["a", "b", "c"])
    expected = names[model.predict(X)]
    model.classes_ = names.tolist()
    assert_array_equal(model.predict(X), expected)
    assert_array_equal(model.fit(X, names[Y]).predict(X), expected)


@pytest.mark.parametrize("container", [np.array, sp.csr_array])
def test_editing_replaced_support_vectors_does_not_change_model(container):
    expected = KernelSVC().fit(container(X), Y).decision_function(X)
    model = KernelSVC().fit(container(X), Y)
    replaced = model.support_vectors_
    model.support_vectors_ = replaced.copy()
    replaced *= 2
    assert_allclose(model.decision_function(X), expected)
