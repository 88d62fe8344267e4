"""The cross-validation scores of `KernelSVCCV`, against `GridSearchCV(KernelSVC())`."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, ShuffleSplit
from sklearn.preprocessing import scale

from sklearn_perceptron_svm import KernelSVC, KernelSVCCV
from sklearn_perceptron_svm._search.regularization_path import _compute_vote_decisions
from sklearn_perceptron_svm._svm.class_pairs import compute_class_scores
from tests.helpers.datasets import generate_blobs
from tests.helpers.search import assert_same_results, create_searches

X, Y = generate_blobs(150, n_classes=3, n_features=4)
WEIGHTS = np.random.default_rng(0).lognormal(size=150)


def compute_median_heuristic_kernel(A, B):
    distances = euclidean_distances(A, B, squared=True)
    return np.exp(-distances / np.median(distances))


@pytest.mark.parametrize(
    ("data", "svc_parameters", "search_parameters", "fit_parameters"),
    [
        ((X, Y), {}, {}, {}),
        ((X, Y), {}, {"n_jobs": 2, "cv": 12}, {}),
        ((X, Y > 0), {}, {"scoring": "roc_auc"}, {}),
        ((X, Y), {"class_weight": "balanced"}, {}, {"sample_weight": np.arange(150) % 4}),
        ((X, Y), {}, {"scoring": "f1_macro"}, {"sample_weight": 1 + np.arange(150) % 4}),
        ((X, Y), {}, {"cv": GroupKFold(3)}, {"groups": np.arange(150) % 7}),
        ((X.round(), Y.astype(str)), {}, {"cv": ShuffleSplit(3, train_size=0.5, random_state=0)}, {}),
        ((X, Y), {}, {"cv": [(np.arange(200) % 90, np.arange(90, 150))]}, {}),
        ((sp.csr_array(X * (X > 0.5)), Y), {"kernel": "laplacian"}, {}, {}),
        (generate_blobs(150, n_features=300), {}, {"scoring": "roc_auc"}, {}),
        ((X, Y), {"kernel": "poly", "coef0": 1}, {}, {}),
        ((X, Y), {"kernel": "linear"}, {"n_jobs": 2}, {}),
        ((rbf_kernel(X), Y), {"kernel": "precomputed"}, {}, {}),
        (generate_blobs(300, n_classes=6), {"cache_size": 0.3}, {}, {}),  # The cache holds one pair's block, but not K.
        ((X, Y), {"presolve": False}, {}, {}),
        ((X * [1, 1e5, 1, 1], Y), {"kernel": "linear"}, {}, {}),
        ((X, Y), {"class_weight": {0: 0, 1: 1, 2: 3}}, {}, {}),
        ((X[Y.argsort()], np.sort(Y)), {}, {"cv": KFold(3)}, {}),  # Each fold lacks a class.
        ((X, Y), {"kernel": "sigmoid"}, {}, {"sample_weight": WEIGHTS}),
        ((X, Y), {"kernel": "poly", "coef0": -1}, {}, {}),
        ((np.tanh(X @ X.T / 3), Y), {"kernel": "precomputed"}, {"scoring": "f1_macro"}, {}),
        ((X, Y), {"kernel": compute_median_heuristic_kernel}, {}, {}),
        (generate_blobs(150, n_classes=6, gap=0.5), {"break_ties": True}, {"scoring": "balanced_accuracy"}, {}),
        ((X, Y), {}, {"gammas": ["scale", 0.3, "auto"], "cv": KFold(3)}, {"sample_weight": WEIGHTS}),
        ((sp.csr_array(X * np.arange(150)[:, None]), Y), {}, {"gammas": ["scale"], "n_jobs": 2}, {}),
        ((X, Y), {}, {"scoring": ["accuracy", "f1_macro"], "refit": "f1_macro"}, {"sample_weight": WEIGHTS}),
        ((X, Y), {}, {"scoring": lambda model, X, y: {"a": model.score(X, y), "b": -model.C}, "refit": "b"}, {}),
        ((X, Y), {}, {"refit": lambda results: results["mean_test_score"].argmin()}, {}),
        ((X, Y), {"probability": True, "random_state": 0}, {"scoring": "neg_log_loss"}, {}),
    ],
)
def test_cv_results_match_grid_search(data, svc_parameters, search_parameters, fit_parameters):
    search, grid_search = (
        estimator.fit(*data, **fit_parameters)
        for estimator in create_searches(model=svc_parameters, **search_parameters)
    )
    assert_same_results(search, grid_search, atol=2e-3 if search.probability else 1e-12)
    assert (search.best_index_, search.best_params_) == (grid_search.best_index_, grid_search.best_params_)
    assert_allclose(search.decision_function(data[0]), grid_search.decision_function(data[0]), atol=1e-9)


@pytest.mark.parametrize("scoring", [None, "roc_auc", "f1"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("cache_size", [200, 0.3])
def test_cv_results_match_grid_search_at_extreme_C_and_gamma(scoring, class_weight, cache_size):
    """At a small C or a large gamma, the held-out scores differ by far less than the margin."""
    rows, y = load_breast_cancer(return_X_y=True)
    searches = create_searches([1e-5, 1e-2, 10, 1e4], [1e-5, 0.03, 3], {"class_weight": class_weight}, scoring=scoring)
    searches[0].set_params(cache_size=cache_size)
    assert_same_results(*(estimator.fit(scale(rows[:400]), y[:400]) for estimator in searches), atol=0.004)


@pytest.mark.parametrize("cache_size", [200, 1])
@pytest.mark.parametrize(("n_classes", "weights"), [(2, [0.7]), (4, [0.1, 0.2, 0.3])])
def test_cv_results_match_grid_search_when_all_multipliers_are_bounded(n_classes, weights, cache_size):
    rows, y = make_classification(700, 8, n_informative=3, n_classes=n_classes, weights=weights, random_state=0)
    search, grid_search = create_searches([1e-5, 3e-5, 2e-4, 1e-3], [0.1, 1], {"class_weight": "balanced"}, cv=4)
    for C in search.Cs:  # No multiplier is free, so the intercept lies midway between about −1 and 1.
        assert abs(KernelSVC(C=C, class_weight="balanced").fit(rows, y, np.resize(WEIGHTS, 700)).intercept_).max() < 0.3
    assert_same_results(search.set_params(cache_size=cache_size).fit(rows, y), grid_search.fit(rows, y), atol=0.004)


def test_ranking_scorer_matches_grid_search_when_scores_cluster_at_intercept():
    rows, y = generate_blobs(400, n_features=3, gap=2)
    searches = create_searches([1, 100], [30, 100], scoring="average_precision")
    assert_same_results(*(estimator.fit(rows, y) for estimator in searches), atol=0.002)


@pytest.mark.parametrize("break_ties", [False, True])
def test_perturbation_within_decision_margin_keeps_predicted_class(break_ties):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(2000, 10))
    predictions = np.empty((2000, 2))  # For each row, its class and its decision margin.
    _compute_vote_decisions(scores, compute_class_scores(scores, 5, break_ties), predictions)
    assert_array_equal(predictions[:, 0], compute_class_scores(scores, 5, break_ties).argmax(axis=1))

    def compute_changed_fraction(factor):
        perturbed = scores + factor * predictions[:, 1:] * rng.choice([-1, 1], size=scores.shape)
        return np.mean(compute_class_scores(perturbed, 5, break_ties).argmax(axis=1) != predictions[:, 0])

    assert compute_changed_fraction(0.99) < 0.02  # A change needs several pairs to flip at once.
    assert compute_changed_fraction(3) > 0.2


@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
def test_zero_weight_test_fold_is_excluded_from_mean(scoring):
    is_kept = np.arange(40) % 8 > 0
    search = KernelSVCCV(Cs=[1, 10], gammas=[0.1], cv=LeaveOneOut(), scoring=scoring)
    expected = search.fit(X[:40][is_kept], Y[:40][is_kept]).cv_results_
    actual = search.fit(X[:40], Y[:40], sample_weight=is_kept).cv_results_
    for name in ("mean_test_score", "std_test_score"):
        assert_allclose(actual[name], expected[name])
    assert np.isnan(actual["split8_test_score"]).all()
