"""`KernelSVC` against hand calculations, the dense reference dual, and scikit-learn's `SVC`."""

import pickle
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from sklearn_perceptron_svm import KernelNuSVC, KernelSVC, KernelSVCCV
from sklearn_perceptron_svm._kernels.operators import KernelOperator
from tests.helpers.datasets import generate_blobs
from tests.helpers.svm_reference import compute_kernel_matrix, compute_svc_violations, solve_svc_dual

MERCER_KERNELS = ["linear", "poly", "rbf", "laplacian", "cosine", "chi2"]


def generate_sparse_data(n_samples, n_sparse_features, density, seed=0):
    """Return a CSR matrix with two dense columns after its sparse ones, and noisy linear labels."""
    rng = np.random.default_rng(seed)
    X = sp.random_array((n_samples, n_sparse_features), density=density, rng=rng, format="csr")
    X = sp.hstack([X, rng.random((n_samples, 2))], format="csr")
    return X, X @ rng.normal(size=n_sparse_features + 2) + 0.3 * rng.normal(size=n_samples) > 0


@pytest.mark.parametrize("presolve", [True, False])
def test_fit_matches_closed_form_on_two_points(presolve):
    model = KernelSVC(kernel="linear", C=10, presolve=presolve).fit([[1, 1], [3, 3]], ["a", "b"])
    assert_allclose(model.dual_coef_, [[-0.25, 0.25]])
    assert_allclose(model.coef_, [[0.5, 0.5]])
    assert_allclose([model.intercept_, model.dual_objective_, model.margin_], [[-2], [0.25], [8**0.5]])


def test_intercept_is_midpoint_without_free_multipliers():
    # Both α are C, so w = 0.4, and any b from −1.4 to −0.2 is optimal.
    model = KernelSVC(kernel="linear", C=0.2).fit([[1], [3]], [0, 1])
    assert_allclose(model.dual_coef_, [[-0.2, 0.2]])
    assert_allclose(model.intercept_, [-0.8])


def test_predict_maps_zero_score_to_second_class():
    model = KernelSVC(kernel="linear", C=0.25).fit([[-1], [1]], [0, 1])
    assert model.decision_function([[0]]) == 0
    assert model.predict([[0]]) == 1


@pytest.mark.parametrize("presolve", [True, False])
@pytest.mark.parametrize("kernel", MERCER_KERNELS)
def test_fit_matches_reference_dual(kernel, presolve):
    X, y = generate_blobs(120, n_features=4)
    X = X + 5
    weights = np.linspace(0.2, 3, len(y))
    model = KernelSVC(kernel=kernel, C=2, degree=2, coef0=1, presolve=presolve).fit(X, y, weights)
    K = compute_kernel_matrix(model, X, X).astype(float)
    signs = 2 * y - 1
    alpha, intercept, objective = solve_svc_dual(K, signs, 2 * weights)
    assert_allclose(model.decision_function(X), K @ (alpha * signs) + intercept, atol=1e-5)
    assert_allclose(model.dual_objective_, objective, rtol=1e-9)
    assert_allclose(model.margin_, 2 / np.sqrt((alpha * signs) @ K @ (alpha * signs)), rtol=1e-5)
    assert model.relative_gap_ < 1e-7


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
def test_attributes_have_layout_and_signs_of_svc(kernel, n_classes):
    X, y = generate_blobs(200, n_classes, n_features=5)
    parameters = {"kernel": kernel, "decision_function_shape": "ovo", "class_weight": "balanced"}
    model = KernelSVC(**parameters).fit(X, y)
    svc = SVC(tol=1e-9, **parameters).fit(X, y)
    for name in ("support_", "n_support_", "support_vectors_", "shape_fit_", "fit_status_", "class_weight_"):
        assert_array_equal(getattr(model, name), getattr(svc, name))
    for name in ("dual_coef_", "intercept_", "coef_") if kernel == "linear" else ("dual_coef_", "intercept_"):
        assert_allclose(getattr(model, name), getattr(svc, name), atol=1e-3)
    for shape in ("ovo", "ovr"):
        scores = [
            estimator.set_params(decision_function_shape=shape).decision_function(X) for estimator in (model, svc)
        ]
        assert_allclose(*scores, atol=1e-4)
    assert hasattr(model, "coef_") == (kernel == "linear")


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid"])
@pytest.mark.parametrize("C", [0.01, 1, 1000])
def test_fit_is_exact_on_small_standardized_problems(kernel, C):
    X, y = load_breast_cancer(return_X_y=True)
    model = KernelSVC(kernel=kernel, C=C).fit(scale(X), y)
    assert compute_svc_violations(model, scale(X), y) < 1e-6
    assert model.kkt_violation_ < 1e-6


def test_predict_breaks_ties_by_margin_or_like_svc():
    X, y = generate_blobs(120, n_classes=5, gap=0.6)
    queries = np.random.default_rng(1).normal(size=(3000, 2))
    model = KernelSVC(break_ties=True).fit(X, y)
    by_margins = model.predict(queries)
    assert_array_equal(by_margins, model.decision_function(queries).argmax(axis=1))
    assert_array_equal(model.set_params(decision_function_shape="ovo").predict(queries), by_margins)
    by_votes = KernelSVC().fit(X, y).predict(queries)
    assert_array_equal(by_votes, SVC(tol=1e-9).fit(X, y).predict(queries))
    assert (by_votes != by_margins).any()


def test_parameters_and_defaults_match_svc():
    svc_parameters = SVC().get_params()
    assert not hasattr(KernelSVC(**svc_parameters).fit(*generate_blobs()), "predict_proba")
    assert not hasattr(
        KernelSVCCV(probability=svc_parameters["probability"], Cs=1, gammas=1).fit(*generate_blobs()), "predict_proba"
    )
    assert (svc_parameters | {"probability": False}).items() <= KernelSVC().get_params().items()
    assert not KernelSVCCV().break_ties


@pytest.mark.parametrize("kernel", [*MERCER_KERNELS, "sigmoid"])
def test_sparse_scores_match_definition_on_columns_unseen_in_training(kernel):
    X, y = generate_sparse_data(150, 400, 0.01)
    model = KernelSVC(kernel=kernel, gamma=0.3, coef0=0.5).fit(X[:100], y[:100])
    expected = compute_kernel_matrix(model, X, model.support_vectors_) @ model.dual_coef_[0] + model.intercept_
    assert_allclose(model.decision_function(X), expected.astype(float), atol=1e-10)
    assert_allclose(model.decision_function(X.toarray()), expected.astype(float), atol=1e-10)
    assert compute_svc_violations(model, X[:100], y[:100]) < 1e-6


def test_coef_is_computed_lazily_for_wide_sparse_multiclass_data():
    X = generate_sparse_data(120, 200_000, 2e-5)[0]
    y = np.arange(120) % 5
    model, svc = (Estimator(kernel="linear", tol=1e-9, decision_function_shape="ovo") for Estimator in (KernelSVC, SVC))
    X.indices = X.indices.astype(np.int32)
    X.indptr = X.indptr.astype(np.int32)
    assert_allclose(model.fit(X, y).coef_, svc.fit(X, y).coef_.toarray(), atol=1e-5)
    assert_allclose(model.decision_function(X), X @ model.coef_.T + model.intercept_, atol=1e-12)
    assert len(pickle.dumps(model)) < 100_000


def test_standardized_indicators_give_same_scores_dense_and_sparse():
    X, y = generate_sparse_data(200, 60, 0.04)
    X = scale(X.toarray() > 0.3)
    model = KernelSVC().fit(X, y)
    assert compute_svc_violations(model, X, y) < 1e-6
    assert_allclose(model.decision_function(sp.csr_array(X)), SVC(tol=1e-9).fit(X, y).decision_function(X), atol=1e-5)


@pytest.mark.parametrize("Estimator", [KernelSVC, KernelNuSVC])
def test_per_pair_kernel_storage_gives_same_model(Estimator):
    X, y = generate_blobs(1800, 6, 1200)
    weights = np.arange(1800) % 50 / 25
    expected = Estimator().fit(X, y, weights)
    with (
        threadpool_limits(1),
        patch.object(
            KernelOperator, "precompute_submatrix", autospec=True, side_effect=KernelOperator.precompute_submatrix
        ) as store_block,
    ):
        model = Estimator(cache_size=5).fit(X, y, weights)
    assert store_block.call_count == 15
    assert_allclose(model.dual_objective_, expected.dual_objective_, rtol=1e-9)
    assert_allclose(model.decision_function(X[:200]), expected.decision_function(X[:200]), atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "X", "message"),
    [
        (lambda A, B: np.ones(3), np.eye(2), "shape"),
        (lambda A, B: np.full((len(A), len(B)), np.nan), np.eye(2), "NaN"),
        ("precomputed", np.ones((2, 3)), "square"),
        ("precomputed", [[1, 0.5], [0, 1]], "symmetric"),
        ("chi2", [[1], [-1]], "Negative"),
        ("poly", [[1e60], [1]], "overflow"),
    ],
)
def test_fit_rejects_invalid_kernel(kernel, X, message):
    with pytest.raises(ValueError, match=message):
        KernelSVC(kernel=kernel, gamma=1).fit(X, [0, 1])


@pytest.mark.parametrize(
    "parameters",
    [
        *({"C": value} for value in (0, -1, np.nan, "1")),
        *({"gamma": value} for value in (-1, np.inf, "big", None)),
        *({"max_iter": value} for value in (0, -2, 1.5)),
        {"kernel": "gauss"},
        {"degree": -1},
        {"coef0": np.nan},
        {"tol": 0},
        {"cache_size": 0},
        {"class_weight": "equal"},
        {"class_weight": {0: -1, 1: 1}},
        {"decision_function_shape": None},
        {"presolve": "yes"},
        {"probability": "yes"},
        {"random_state": "seed"},
    ],
    ids=str,
)
def test_fit_rejects_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        KernelSVC(**parameters).fit(*generate_blobs())


def test_convergence_warning_reports_violation_and_remedy():
    X, y = generate_blobs(300)
    with pytest.warns(ConvergenceWarning, match=r"violation is \d.*Raise max_iter"):
        assert KernelSVC(tol=1e-14, max_iter=1).fit(X, y).fit_status_ == 1
    with pytest.warns(ConvergenceWarning, match="float64.*raise tol"):
        KernelSVC(tol=1e-18).fit(X, y)
