"""The state of an SVM: its public attributes define it, and a failed fit leaves it unchanged."""

import copy
import pickle
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_perceptron_svm import KernelSVC, KernelSVCCV
from tests.helpers.datasets import generate_blobs
from tests.helpers.svm_reference import compute_pair_scores

X, Y = generate_blobs(90, n_classes=3, n_features=3)


def drop_first_support_vector(model):
    model.support_vectors_ = model.support_vectors_[1:]
    model.dual_coef_ = model.dual_coef_[:, 1:]
    model.n_support_[0] -= 1


def get_stored_values(vectors):
    return vectors.data if sp.issparse(vectors) else vectors


EDITS = {
    "prune": drop_first_support_vector,
    "assign vectors": lambda model: setattr(model, "support_vectors_", (model.support_vectors_ * 2).astype("f4")),
    "edit vectors": lambda model: get_stored_values(model.support_vectors_).put(0, 7.0),
    "assign multipliers": lambda model: setattr(model, "dual_coef_", (model.dual_coef_ / 2).tolist()),
    "edit multipliers": lambda model: model.dual_coef_.put(0, 5.0),
    "assign intercept": lambda model: setattr(model, "intercept_", model.intercept_ + 1),
    "edit intercept": lambda model: model.intercept_.put(0, 3.0),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("y", [Y, Y > 0], ids=["three classes", "two classes"])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_edited_attributes_define_model(kernel, y, container, edit):
    model = KernelSVC(kernel=kernel, decision_function_shape="ovo").fit(container(X), y)
    before = model.decision_function(X)
    edit(model)
    reloaded = pickle.loads(pickle.dumps(model))
    scores = model.decision_function(X)
    assert abs(scores - before).max() > 1e-3
    assert_allclose(scores, compute_pair_scores(model, X), atol=1e-9)
    assert_array_equal(reloaded.decision_function(X), scores)
    if kernel == "linear":
        assert_allclose((X @ model.coef_.T + model.intercept_).squeeze(), scores, atol=1e-9)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_edit_through_earlier_view_changes_model(kernel):
    model = KernelSVC(kernel=kernel).fit(X, Y > 0)
    shallow_copy = copy.copy(model)
    column = model.support_vectors_[:, 0]
    before = model.decision_function(X)
    for _ in range(2):
        column *= 2
        assert_allclose(model.decision_function(X), compute_pair_scores(model, X), atol=1e-9)
    assert_allclose(shallow_copy.decision_function(X), before, atol=1e-12)


def test_reassigning_equal_attributes_keeps_primal_weights():
    rows = np.c_[X, 1.7e9 + 1e7 * np.random.default_rng(1).normal(size=90)]
    model = KernelSVC(kernel="linear").fit(rows, Y > 0)
    before = model.decision_function(rows)
    model.dual_coef_ = model.dual_coef_.copy()
    model.support_vectors_ = model.support_vectors_.copy()
    model.intercept_ += 1
    assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(rows), before + 1, atol=1e-9)


@pytest.mark.parametrize(
    ("kernel", "name", "change"),
    [
        ("rbf", "support_vectors_", lambda old: old[1:]),
        ("rbf", "support_vectors_", lambda old: old[:, 1:]),
        ("rbf", "support_vectors_", lambda old: old * np.nan),
        ("linear", "dual_coef_", lambda old: old[:, 1:]),
        ("rbf", "dual_coef_", lambda old: old[1:]),
        ("rbf", "n_support_", lambda old: old + 1),
        ("rbf", "intercept_", lambda old: old[1:]),
        ("precomputed", "support_", lambda old: old + 90),
    ],
)
def test_predict_rejects_mutually_inconsistent_attributes(kernel, name, change):
    rows = rbf_kernel(X) if kernel == "precomputed" else X
    model = KernelSVC(kernel=kernel, warm_start=True).fit(rows, Y)
    expected = model.predict(rows)
    setattr(model, name, change(getattr(model, name)))
    with pytest.raises(ValueError, match=name):
        model.predict(rows)
    assert_array_equal(model.set_params(warm_start=False).fit(rows, Y).predict(rows), expected)


def test_coef_is_read_only():
    model = KernelSVC(kernel="linear").fit(X, Y)
    with pytest.raises(AttributeError):
        model.coef_ = 0
    with pytest.raises(ValueError, match="read-only"):
        model.coef_[0] = 0


@pytest.mark.parametrize("model", [KernelSVC(), KernelSVCCV(Cs=2, gammas=1)], ids=["fit", "search"])
@pytest.mark.parametrize("warm_start", [False, True])
def test_failed_or_interrupted_fit_leaves_state_unchanged(model, warm_start):
    model = copy.deepcopy(model).set_params(warm_start=warm_start)
    with pytest.raises(ValueError, match="one class"):
        model.fit(X, 0 * Y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    assert not hasattr(model, "n_features_in_")

    before = pickle.dumps(model.fit(X, Y))
    with pytest.raises(ValueError, match="one class"):
        model.fit(X[:, :1], 0 * Y)
    with patch("cvxopt.solvers.qp", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model.fit(X[:, :2], Y > 0)
    assert pickle.dumps(model) == before
