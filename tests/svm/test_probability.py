"""`predict_proba` of `KernelSVC`: Platt scaling and pairwise coupling."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks.probabilities import CASES, HEADER, compute_table_rows
from sklearn_perceptron_svm import KernelSVC
from sklearn_perceptron_svm._svm.pairwise_coupling import couple_pairwise_probabilities
from sklearn_perceptron_svm._svm.platt_scaling import fit_sigmoid
from tests.helpers.datasets import generate_blobs
from tests.helpers.memory import measure_peak_megabytes


def test_pairwise_coupling_recovers_probabilities_from_their_log_odds():
    probabilities = np.random.default_rng(0).dirichlet([3] * 5, size=20)
    logits = np.column_stack([np.log(probabilities[:, i] / probabilities[:, j]) for i, j in combinations(range(5), 2)])
    assert_allclose(np.exp(couple_pairwise_probabilities(logits, np.ones(5, dtype=bool))), probabilities)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_log_loss_is_near_bayes_optimal(n_classes, kernel):
    X, y = generate_blobs(6000, n_classes)
    centers = np.array([X[y == label].mean(axis=0) for label in range(n_classes)])
    densities = np.exp(-((X[:, None] - centers) ** 2).sum(axis=2) / 2)
    model = KernelSVC(kernel=kernel, gamma=0.05, probability=True, random_state=0).fit(X[:1000], y[:1000])
    probabilities = model.predict_proba(X)
    assert log_loss(y, probabilities) < 1.05 * log_loss(y, densities / densities.sum(axis=1, keepdims=True))
    assert_allclose(np.log(probabilities), model.predict_log_proba(X))


def test_overfitted_model_is_not_overconfident():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 10))
    y = rng.integers(2, size=300)
    model = KernelSVC(C=100, gamma=0.3, probability=True, random_state=0).fit(X, y)
    assert model.score(X, y) == 1
    assert model.predict_proba(X).max() < 0.75


def test_sigmoid_parameters_follow_svc_sign_convention():
    X, y = generate_blobs(600)
    is_kept = (y == 0) | (np.arange(600) < 100)
    X = X[is_kept]
    y = y[is_kept]
    model = KernelSVC(probability=True, class_weight="balanced", random_state=0).fit(X, y)
    expected = 1 / (1 + np.exp(-model.probA_ * model.decision_function(X) + model.probB_))
    assert_allclose(model.predict_proba(X)[:, 0], expected)
    assert model.probA_ < 0
    assert model.probB_ < -1  # The class weights shift the boundary, and probB_ compensates for the shift.


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_fit_sigmoid_minimizes_weighted_log_loss(scale):
    rng = np.random.default_rng(0)
    scores = rng.normal(3, 1, size=200)
    weights = rng.uniform(size=200)
    targets = np.where(rng.random(200) < expit(2 * scores - 7), 0.99, 0.02)

    def compute_loss(sigmoid):
        logits = sigmoid[0] * scores + sigmoid[1]
        return weights @ (np.logaddexp(0, logits) - targets * logits)

    a, b = fit_sigmoid(scale * scores, targets, weights, weights)
    assert_allclose([a * scale, b], minimize(compute_loss, [0, 0]).x, rtol=1e-5)
    # Scores that are anticorrelated with the targets give the constant base rate.
    a, b = fit_sigmoid(-scale * scores, targets, weights, weights)
    assert a > 0
    assert_allclose(expit(b - a * scale * scores), np.average(targets, weights=weights), atol=1e-3)


def test_log_loss_is_competitive_with_svc():
    small_cases = [case for case in CASES if case.n_train <= 1000 and "clouds" not in case.name]
    *rows, mean, worst = compute_table_rows(small_cases)
    assert {len(row) for row in rows} == {len(HEADER)}
    assert float(worst[-1]) <= 1.05, rows
    assert float(mean[-1]) <= 0.9


@pytest.mark.parametrize("parameters", [{"C": 0.1}, {"class_weight": {0: 9, 1: 1, 2: 1, 3: 1}}, {"kernel": "linear"}])
def test_probability_option_does_not_change_scores_or_labels(parameters):
    X, y = generate_blobs(600, n_classes=4, gap=1)
    reference, model = (
        KernelSVC(probability=probability, **parameters).fit(X[:30], y[:30]) for probability in (False, True)
    )
    assert_array_equal(model.predict(X), reference.predict(X))
    assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-9)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "precomputed", lambda A, B: rbf_kernel(A, B, gamma=2)])
@pytest.mark.parametrize("decimals", [0, 9])
def test_sample_weight_equals_repeated_samples_for_probabilities(kernel, decimals):
    X, y = generate_blobs(n_classes=3)
    X = X.round(decimals)
    rows = np.arange(60).repeat(np.arange(60) % 7)
    model = KernelSVC(kernel=kernel, gamma=2, probability=True, random_state=0)
    X_repeated = X[rows]
    queries = X
    if kernel == "precomputed":
        queries = rbf_kernel(X, X_repeated)
        X_repeated = rbf_kernel(X_repeated)
        X = rbf_kernel(X)
    expected = model.fit(X_repeated, y[rows]).predict_proba(queries)
    # Duplicates are merged only for built-in kernels. Otherwise the fits agree to the tolerance of the folds.
    tolerance = 1e-6 if kernel in ("rbf", "linear") else 5e-3
    assert_allclose(model.fit(X, y, np.arange(60) % 7).predict_proba(X), expected, atol=tolerance)


def test_large_weights_and_soft_labels_do_not_leak_across_folds():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 10))
    y = rng.integers(2, size=300)
    model = KernelSVC(C=100, gamma=0.3, probability=True, random_state=0)
    assert model.fit(X, y, np.full(300, 50)).predict_proba(X).max() < 0.75
    assert model.fit(np.r_[X, X], np.r_[y, 1 - y], np.repeat([0.9, 0.1], 300)).predict_proba(X).max() < 0.75


def test_sample_weight_shifts_probabilities():
    X, y = generate_blobs(1000, gap=1)
    model = KernelSVC(kernel="linear", probability=True, random_state=0).fit(X, y, np.where(y, 1, 4))
    assert model.predict_proba([[0, 0]])[0, 0] == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("frequencies", [[0.1, 0.3, 0.7, 0.9], [0, 1, 1, 0]])
def test_probabilities_match_category_frequencies(frequencies):
    categories = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    category_indices = np.arange(400) // 100
    y = np.arange(400) % 100 < 100 * np.array(frequencies)[category_indices]
    model = KernelSVC(probability=True, random_state=0).fit(categories[category_indices], y)
    assert_allclose(model.predict_proba(categories)[:, 1], frequencies, atol=0.11 if frequencies[0] else 0.01)


def test_probability_memory_does_not_scale_with_pairs_times_rows():
    X, y = generate_blobs(900, n_classes=45, gap=4)
    model = KernelSVC(probability=True, random_state=0, cache_size=1)
    model.fit(X[:200], y[:200] % 3).predict_proba(X[:9])  # Exclude compilation from the peak.
    assert measure_peak_megabytes(lambda: model.fit(X, y)) < 60
    # All pair scores need 140 MiB.
    assert measure_peak_megabytes(lambda: model.predict_proba(X.repeat(20, axis=0))) < 120


@pytest.mark.parametrize("y", [[0, 1], [0, 1, 2], [0, 0, 0, 0, 1], [0, 0, 0, 1, 1, 2]])
def test_probability_accepts_class_with_one_sample(y):
    X = 3 * np.eye(3)[y] + 0.01 * np.arange(len(y))[:, None]
    model = KernelSVC(C=10, probability=True, random_state=0).fit(X, y)
    assert_allclose(model.predict_proba(X).sum(axis=1), 1)
    assert_array_equal(model.predict(X), y)


def test_zero_weight_class_has_zero_probability():
    X, y = generate_blobs(120, n_classes=4, gap=9)
    probabilities = KernelSVC(probability=True).fit(X, y, y != 1).predict_proba(X)
    assert_array_equal(probabilities[:, 1], 0)
    assert_array_equal(probabilities.argmax(axis=1)[y != 1], y[y != 1])


def test_random_state_changes_only_calibration():
    X, y = generate_blobs(100)
    first, repeated, other = (KernelSVC(probability=True, random_state=seed).fit(X, y) for seed in (0, 0, 1))
    assert first.probA_ == repeated.probA_ != other.probA_
    assert_array_equal(first.dual_coef_, other.dual_coef_)


def test_predict_proba_requires_probability_at_fit_time():
    model = KernelSVC().fit(*generate_blobs())
    assert not hasattr(model, "predict_proba")
    with pytest.raises(NotFittedError, match="probability=False"):
        model.set_params(probability=True).predict_proba([[0, 0]])
