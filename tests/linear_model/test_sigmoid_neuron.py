"""`SigmoidNeuron` with an L2 penalty or none, against closed forms and `LogisticRegression`."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.special import expit, log_softmax, logit
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from sklearn_perceptron_svm import SigmoidNeuron
from tests.helpers.datasets import generate_logistic_data

parametrize_containers = pytest.mark.parametrize("container", [np.array, sp.csr_array])


def compute_objective(model, X, y, weight=1.0):
    """Return the L2-penalized log loss at C = 1, the default of both estimators."""
    scores = X @ model.coef_.T + model.intercept_
    scores = np.c_[np.zeros(len(y)), scores] if scores.shape[1] == 1 else scores
    return (model.coef_**2).sum() / 2 - np.sum(weight * log_softmax(scores, axis=1)[np.arange(len(y)), y])


def fit_reference(X, y, weight=None, solver="newton-cholesky", **params):
    """Return scikit-learn's `LogisticRegression`, fitted to a tight tolerance."""
    return LogisticRegression(solver=solver, tol=1e-10, max_iter=1000, **params).fit(X, y, weight)


@pytest.mark.parametrize("C", [0.01, 1, 1e6])
def test_fit_matches_closed_form_on_two_points(C):
    # By symmetry b = 0, and the derivative of ½w² + 2C·log(1 + exp(−w)) vanishes where w = 2C·σ(−w).
    model = SigmoidNeuron(C=C).fit([[-1], [1]], [0, 1])
    assert model.coef_[0, 0] == pytest.approx(brentq(lambda w: w - 2 * C * expit(-w), 0, 50), rel=1e-5)
    assert model.intercept_[0] == pytest.approx(0, abs=1e-9)


def test_unpenalized_probabilities_equal_class_frequencies():
    model = SigmoidNeuron(C=np.inf).fit([[0], [0], [1], [1]], [0, 1, 0, 1], sample_weight=[3, 1, 1, 4])
    assert_allclose(model.decision_function([[0], [1]]), logit([1 / 4, 4 / 5]), atol=1e-7)


@parametrize_containers
@pytest.mark.parametrize("load", [load_breast_cancer, load_iris, load_wine, load_digits])
def test_fit_reaches_optimum_on_unscaled_datasets(load, container):
    X, y = load(return_X_y=True)
    assert compute_objective(SigmoidNeuron().fit(container(X), y), X, y) < (1 + 1e-6) * compute_objective(
        fit_reference(X, y), X, y
    )


@pytest.mark.parametrize(("n_rows", "n_features", "n_classes"), [(50_000, 30, 2), (8000, 20, 6), (300, 900, 5)])
def test_fit_reaches_optimum_with_approximate_hessian(n_rows, n_features, n_classes):
    X, y = generate_logistic_data(n_rows, n_features, n_classes)
    min_objective = compute_objective(fit_reference(X, y, solver="newton-cg"), X, y)
    assert compute_objective(SigmoidNeuron().fit(X, y), X, y) == pytest.approx(min_objective, rel=1e-6)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_fit_reaches_optimum_on_wide_sparse_data_with_timestamp(n_classes):
    rng = np.random.default_rng(0)
    X = sp.random_array((1000, 20_000), density=2e-3, format="csr", rng=rng)
    y = np.arange(1000) % n_classes
    min_objective = compute_objective(fit_reference(X, y, solver="newton-cg"), X, y)
    assert compute_objective(SigmoidNeuron().fit(X, y), X, y) == pytest.approx(min_objective, rel=1e-6)
    # At either scale the penalty on this feature is negligible. The reference converges only at the smaller.
    column = (y + rng.normal(size=1000))[:, None]
    X_timestamp, X_moderate = (sp.hstack([X, extra], format="csr") for extra in (1.7e9 + 1e6 * column, 1e3 * column))
    min_objective = compute_objective(fit_reference(X_moderate, y, solver="newton-cg"), X_moderate, y)
    assert compute_objective(SigmoidNeuron().fit(X_timestamp, y), X_timestamp, y) == pytest.approx(
        min_objective, rel=1e-6
    )


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(2, 4), st.integers(-3, 2), st.booleans())
def test_fit_reaches_optimum_for_any_weights_and_C(seed, n_features, n_classes, log_C, fit_intercept):
    X, y = generate_logistic_data(40, n_features, n_classes, seed)
    weight = np.random.default_rng(seed).exponential(size=40)
    C = 10.0**log_C
    model = SigmoidNeuron(C=C, fit_intercept=fit_intercept).fit(X, y, sample_weight=weight)
    min_objective = compute_objective(
        fit_reference(X, y, C * weight, "newton-cg", fit_intercept=fit_intercept), X, y, C * weight
    )
    assert compute_objective(model, X, y, C * weight) == pytest.approx(min_objective, rel=1e-6)


@parametrize_containers
@pytest.mark.parametrize("n_classes", [2, 3])
def test_fit_is_invariant_to_feature_offset(container, n_classes):
    X, y = generate_logistic_data(200, n_classes=n_classes)
    X_shifted = X + np.array([1.7e9, 0, -1e7, 0, 300])
    expected = SigmoidNeuron().fit(X, y).predict_proba(X)
    assert_allclose(SigmoidNeuron().fit(container(X_shifted), y).predict_proba(X_shifted), expected, atol=1e-5)


@pytest.mark.parametrize("sentinel", [1e9, 3e38])
@pytest.mark.parametrize(("n_rows", "n_features"), [(200, 5), (8000, 10), (300, 150)])
def test_correctly_classified_sentinel_row_does_not_change_optimum(sentinel, n_rows, n_features):
    X, y = generate_logistic_data(n_rows, n_features)
    reference = fit_reference(X, y)
    row = np.zeros(n_features)
    row[0] = np.sign(reference.coef_[0, 0]) * sentinel
    model = SigmoidNeuron().fit(np.vstack([X, row]), np.r_[y, 1])
    assert compute_objective(model, X, y) == pytest.approx(compute_objective(reference, X, y), rel=1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_sentinel_in_several_features_acts_as_one_indicator(n_classes):
    X, y = generate_logistic_data(300, n_classes=n_classes)
    X_extreme = X.copy()
    X_moderate = X.copy()
    X_extreme[:60, :3] = -1e9
    X_moderate[:60, :3] = -1e5
    expected = SigmoidNeuron().fit(X_moderate, y).predict_proba(X_moderate)
    assert_allclose(SigmoidNeuron().fit(X_extreme, y).predict_proba(X_extreme), expected, atol=1e-3)


@pytest.mark.parametrize("factor", [1e-150, 1e150])
def test_scaling_sample_weight_equals_scaling_C(factor):
    X, y = generate_logistic_data(100)
    model = SigmoidNeuron(C=1 / factor).fit(X, y, sample_weight=np.full(100, factor))
    assert_allclose(model.coef_, SigmoidNeuron().fit(X, y).coef_)


def test_zero_weight_class_equals_removed_class():
    X, y = load_iris(return_X_y=True)
    probabilities = SigmoidNeuron().fit(X, y, sample_weight=y != 1).predict_proba(X)
    assert_allclose(probabilities[:, [0, 2]], SigmoidNeuron().fit(X[y != 1], y[y != 1]).predict_proba(X))
    assert not probabilities[:, 1].any()


def test_unpenalized_fit_accepts_collinear_features():
    X, y = generate_logistic_data(200, n_classes=3)
    redundant = np.c_[X, X[:, 0], np.ones(200), np.zeros(200)]
    expected = SigmoidNeuron(C=np.inf).fit(X, y).predict_proba(X)
    assert_allclose(SigmoidNeuron(C=np.inf).fit(redundant, y).predict_proba(redundant), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("X", "y"),
    [([[-2], [-1], [1], [2]], [0, 0, 1, 1]), ([[0], [0], [1]], [0, 1, 1]), load_iris(return_X_y=True)],
    ids=["complete", "quasi-complete", "one class of three"],
)
def test_unpenalized_fit_warns_on_separable_classes(X, y):
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = SigmoidNeuron(C=np.inf).fit(X, y)
    assert model.predict(X)[-1] == y[-1]


@pytest.mark.parametrize("separation", ["none", "one feature", "two features", "except conflicting duplicates"])
def test_separation_is_detected_without_forming_hessian(separation):
    rng = np.random.default_rng(0)
    X = sp.random_array((40_000, 4100), density=5e-3, format="csr", rng=rng, data_sampler=rng.standard_normal)
    y = X @ rng.normal(size=4100) + rng.logistic(size=40_000) > 0
    indicator = (y & (np.arange(40_000) < 200))[:, None] * 1.0
    noise = rng.normal(size=(40_000, 1))
    model = SigmoidNeuron(C=np.inf, max_iter=200)
    if separation == "none":
        assert model.fit(X, y).score(X, y) > 0.85
        return
    if separation == "except conflicting duplicates":
        X = sp.csr_array(np.tile(rng.normal(size=(100, 4100)), (2, 1))[:110])
        y = np.r_[y[:100], ~y[:10]]
    else:
        X = sp.hstack([X, indicator if separation == "one feature" else np.c_[noise, noise + indicator]], format="csr")
    with pytest.warns(ConvergenceWarning, match="separable"):
        assert model.fit(X, y).score(X, y) > 0.85


def test_fit_reaches_optimum_when_initial_subsample_is_unrepresentative():
    X, y = generate_logistic_data(60_000, 20)
    y[::13] = X[::13, 5] > 0  # These rows are the subsample of the initial fit.
    assert compute_objective(SigmoidNeuron().fit(X, y), X, y) == pytest.approx(
        compute_objective(fit_reference(X, y), X, y), rel=1e-6
    )


def test_fit_warns_at_max_iter():
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        assert SigmoidNeuron(max_iter=2).fit(*load_breast_cancer(return_X_y=True)).n_iter_ == 2


def test_training_raises_on_overflow():
    X, y = generate_logistic_data(50)
    with pytest.raises(ValueError, match="overflow"):
        SigmoidNeuron().fit(1e200 * X, y)
    with pytest.raises(ValueError, match="overflow"):
        SigmoidNeuron().partial_fit(1e200 * X, y, classes=[0, 1])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_warm_start_needs_fewer_iterations_and_matches_cold_start(n_classes):
    X, y = generate_logistic_data(200, n_classes=n_classes)
    warm = SigmoidNeuron(warm_start=True).fit(X, y)
    cold = SigmoidNeuron(C=1.2).fit(X, y)
    assert warm.set_params(C=1.2).fit(X, y).n_iter_ < cold.n_iter_
    assert_allclose(warm.coef_, cold.coef_, atol=1e-4)
    for X_other in (-1e6 * X, X[:, :2]):
        assert_allclose(
            warm.fit(X_other, y).predict_proba(X_other), cold.fit(X_other, y).predict_proba(X_other), atol=1e-4
        )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_probabilities_match_softmax_of_extreme_scores(n_classes):
    X, y = generate_logistic_data(100, n_classes=n_classes)
    model = SigmoidNeuron().fit(X, y)
    X_extreme = np.r_[X, 1e4 * X]
    scores = model.decision_function(X_extreme)
    expected = log_softmax(np.c_[np.zeros(200), scores] if n_classes == 2 else scores, axis=1)
    assert_allclose(model.predict_log_proba(X_extreme), expected, atol=1e-12)
    assert_allclose(model.predict_proba(X_extreme), np.exp(expected), atol=1e-12)
    assert_array_equal(model.predict(X_extreme), expected.argmax(axis=1))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_partial_fit_approaches_optimum_on_dense_and_sparse_input(n_classes):
    X, y = generate_logistic_data(5000, n_classes=n_classes)
    X[abs(X) < 0.5] = 0
    dense = SigmoidNeuron()
    sparse = SigmoidNeuron()
    for batch in np.array_split(np.arange(5000), 50):
        dense.partial_fit(X[batch], y[batch], classes=range(n_classes))
        sparse.partial_fit(sp.csr_array(X[batch]), y[batch], classes=range(n_classes))
    assert compute_objective(dense, X, y) < 1.02 * compute_objective(fit_reference(X, y), X, y)
    assert_allclose(sparse.coef_, dense.coef_)


def test_partial_fit_stays_near_fitted_optimum_and_respects_C():
    X, y = make_classification(3000, random_state=0)
    X = scale(X)
    model = SigmoidNeuron().fit(X, y)
    min_objective = compute_objective(model, X, y)
    assert min_objective < compute_objective(model.partial_fit(X[:20], y[:20]), X, y) < 1.02 * min_objective
    weak, strong = (SigmoidNeuron(C=C).partial_fit(X, y, classes=[0, 1]).coef_ for C in (1, 1e-4))
    assert np.linalg.norm(strong) < np.linalg.norm(weak) / 4


@pytest.mark.parametrize(
    ("name", "value"),
    [("C", 0), ("C", np.nan), ("tol", -1), ("max_iter", 1.5), ("eta0", 0), ("warm_start", None)],
)
def test_fit_rejects_invalid_parameter(name, value):
    with pytest.raises(ValueError, match=name):
        SigmoidNeuron(**{name: value}).fit([[0], [1]], [0, 1])
