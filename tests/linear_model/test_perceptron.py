"""`Perceptron`, against hand calculations, a reference implementation and scikit-learn."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.datasets import load_digits, load_iris, make_classification
from sklearn.exceptions import NotFittedError

from sklearn_perceptron_svm import Perceptron
from sklearn_perceptron_svm._linear_model.perceptron.margin_bound import MarginBound

GATE_INPUTS = [[0, 0], [0, 1], [1, 0], [1, 1]]
AND = [0, 0, 0, 1]
XOR = [0, 1, 1, 0]


def generate_overlapping_classes(n_rows, seed=0):
    """Return two Gaussian classes whose Bayes accuracy is 0.841."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n_rows)
    X = rng.normal(size=(n_rows, 10))
    X[:, 0] += 2 * y
    return X, y


def generate_separable_classes(n_rows, n_features, margin, seed):
    X = np.random.default_rng(seed).uniform(size=(n_rows, n_features))
    scores = (X - 0.5) @ np.resize([1, 2], n_features)
    return X[abs(scores) > margin], scores[abs(scores) > margin] > 0


def fit_reference_perceptron(X, y, step_sizes, n_epochs, bias):
    """Run Rosenblatt's rule. Return the final and the averaged weights, each with the intercept last."""
    weights = np.zeros(X.shape[1] + 1)
    history = []
    for _ in range(n_epochs):
        for row, sign, step_size in zip(np.c_[X, np.full(len(X), bias)], 2 * y - 1, step_sizes, strict=True):
            if sign * (weights @ row) <= 0:
                weights = weights + step_size * sign * row
            history.append(weights)
    return weights, np.mean(history, axis=0)


def stack_weights(model):
    return np.c_[model.coef_, model.intercept_]


def test_one_epoch_matches_hand_calculation():
    # The first row scores 0 and gives (-1, -2 | -1). The second then scores -6, and adds (3, 1 | 1).
    model = Perceptron(shuffle=False, average=False, max_iter=1).fit([[1, 2], [3, 1]], [0, 1])
    assert_array_equal(stack_weights(model), [[2, -1, 0]])
    assert not model.converged_
    assert model.predict([[1, 2]]) == 1  # a score of exactly 0


def test_fit_converges_on_and_but_not_on_xor():
    model = Perceptron().fit(GATE_INPUTS, AND)
    assert model.converged_
    assert_array_equal(model.predict(GATE_INPUTS), AND)
    assert not Perceptron().fit(GATE_INPUTS, XOR).converged_


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 10**6), st.integers(1, 40), st.booleans(), st.sampled_from([np.array, sp.csr_array]))
def test_final_and_averaged_weights_match_reference(seed, n_features, fit_intercept, container):
    rng = np.random.default_rng(seed)
    X = rng.integers(-2, 3, size=(30, n_features)).astype(float)
    y = np.arange(30) % 2
    weight = rng.integers(1, 5, size=30)
    for average in (False, True):
        model = Perceptron(shuffle=False, average=average, max_iter=4, eta0=0.5, fit_intercept=fit_intercept)
        model.fit(container(X), y, sample_weight=weight)
        expected = fit_reference_perceptron(X, y, 0.5 * weight, model.n_iter_, fit_intercept)[average]
        assert_allclose(stack_weights(model)[0], expected, atol=1e-12)


@pytest.mark.parametrize("load", [load_iris, load_digits])
@pytest.mark.parametrize("n_epochs", [1, 2, 7, 60])
def test_fit_matches_sklearn_after_each_epoch(load, n_epochs):
    X, y = load(return_X_y=True)
    model = Perceptron(shuffle=False, average=False, max_iter=n_epochs, n_iter_no_change=None).fit(X, y)
    reference = linear_model.Perceptron(shuffle=False, max_iter=n_epochs, tol=None).fit(X, y)
    assert_allclose(stack_weights(model), stack_weights(reference), atol=1e-9)


@pytest.mark.parametrize("penalty", [None, "l2", "l1", "elasticnet"])
@pytest.mark.parametrize("alpha", [1e-4, 0.02, 3])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_penalized_weighted_fit_matches_sklearn_on_dense_and_sparse_input(penalty, alpha, n_classes):
    X, y = make_classification(150, 12, n_informative=6, n_classes=n_classes, class_sep=2, random_state=0)
    X[abs(X) < 1.5] = 0
    weight = np.random.default_rng(0).uniform(0.2, 3, 150)
    params = {"penalty": penalty, "alpha": alpha, "l1_ratio": 0.4, "eta0": 0.7, "shuffle": False, "max_iter": 9}
    params["class_weight"] = {0: 2, 1: 0.5} if n_classes == 2 else None
    expected = stack_weights(linear_model.Perceptron(tol=None, **params).fit(X, y, sample_weight=weight))
    for container in (np.array, sp.csr_array):
        actual = stack_weights(Perceptron(average=False, n_iter_no_change=None, **params).fit(container(X), y, weight))
        assert_allclose(actual, expected, atol=1e-9)
        assert_array_equal(actual[abs(expected) == 0], 0)


def test_class_weight_applies_to_every_output():
    X, y = load_iris(return_X_y=True)
    params = {"shuffle": False, "max_iter": 5}
    model = Perceptron(class_weight={0: 3, 1: 1, 2: 2}, average=False, **params).fit(X, y)
    reference = linear_model.Perceptron(tol=None, **params).fit(X, y, sample_weight=np.take([3, 1, 2], y))
    assert_allclose(stack_weights(model), stack_weights(reference))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(0, 10**6), st.sampled_from([1e-9, 1e-3, 0.05, 0.5, 5]), st.sampled_from([0, 0.3, 1]))
def test_penalized_average_is_mean_of_weights_after_each_sample(seed, alpha, l1_ratio):
    rng = np.random.default_rng(seed)
    X = sp.csr_array(rng.normal(size=(25, 8)) * (rng.random((25, 8)) < 0.3))
    y = np.arange(25) % 2
    params = {"penalty": "elasticnet", "alpha": alpha, "l1_ratio": l1_ratio, "shuffle": False}
    unaveraged = Perceptron(average=False, **params)
    history = [stack_weights(unaveraged.partial_fit(X[[row]], y[[row]], [0, 1])) for row in [*range(25)] * 2]
    averaged = Perceptron(average=True, max_iter=2, n_iter_no_change=None, **params).fit(X, y)
    assert_allclose(stack_weights(averaged), np.mean(history, axis=0), atol=1e-7)


def test_auto_average_keeps_final_weights_with_l1_penalty():
    X, y = generate_overlapping_classes(1000)
    X[:, 5:] *= 0.01
    model = Perceptron(penalty="l1", alpha=0.01).fit(X, y)
    assert_array_equal(model.coef_, Perceptron(penalty="l1", alpha=0.01, average=False).fit(X, y).coef_)
    assert model.coef_[0, 0] > 0
    assert not model.coef_[0, 5:].any()
    assert_array_equal(Perceptron(penalty="l2").fit(X, y).coef_, Perceptron(penalty="l2", average=True).fit(X, y).coef_)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_penalized_convergence_implies_final_weights_separate_classes(penalty):
    fits = [
        (Perceptron(penalty=penalty, alpha=0.001).fit(*data), data)
        for data in (generate_separable_classes(100, 2, 0.2, seed) for seed in range(30))
    ]
    scores = [model.score(*data) for model, data in fits if model.converged_]
    assert len(scores) > 5
    assert min(scores) == 1


def test_penalty_change_between_batches_applies_to_later_samples():
    model = Perceptron(average=False, fit_intercept=False).partial_fit(sp.csr_array([[8.0, 0]]), [1], [0, 1])
    other_column = sp.csr_array([[0, 1.0]] * 2), [1, 1]
    assert model.set_params(penalty="l2", alpha=0.5).partial_fit(*other_column).coef_[0, 0] == pytest.approx(2)
    assert model.set_params(penalty="l1", alpha=0.25).partial_fit(*other_column).coef_[0, 0] == pytest.approx(1.5)
    assert model.set_params(penalty=None).partial_fit(*other_column).coef_[0, 0] == pytest.approx(1.5)


def test_mistakes_are_counted_per_epoch_and_summed_over_outputs():
    assert_array_equal(Perceptron(shuffle=False).fit(GATE_INPUTS, AND).mistakes_, [2, 3, 3, 2, 2, 3, 2, 1, 0])
    X, y = load_iris(return_X_y=True)
    model = Perceptron(shuffle=False, max_iter=20)
    mistakes_by_output = [model.fit(X, y == label).mistakes_ for label in range(3)]
    assert_array_equal(
        model.fit(X, y).mistakes_,
        sum(np.pad(mistakes, (0, model.n_iter_ - len(mistakes))) for mistakes in mistakes_by_output),
    )


@pytest.mark.parametrize(
    ("n_rows", "n_features", "margin", "scale"), [(100, 2, 0.01, 1), (100, 2, 0.05, 0.1), (2000, 10, 0.02, 1)]
)
def test_fit_converges_on_narrow_margins(n_rows, n_features, margin, scale):
    for seed in range(20):
        X, y = generate_separable_classes(n_rows, n_features, margin, seed)
        model = Perceptron().fit(scale * X, y)
        assert model.converged_
        assert model.score(scale * X, y) == 1


def test_fit_stops_early_and_averages_on_overlapping_classes():
    X, y = generate_overlapping_classes(3000)
    model = Perceptron().fit(X, y)
    assert not model.converged_
    assert model.n_iter_ < 15
    assert model.score(*generate_overlapping_classes(5000, seed=1)) > 0.825
    assert_array_equal(model.coef_, Perceptron(average=True).fit(X, y).coef_)


def test_auto_average_is_chosen_per_output():
    X, y = load_iris(return_X_y=True)  # Only the first class is separable from the rest.
    auto, final, averaged = (stack_weights(Perceptron(average=average).fit(X, y)) for average in ("auto", False, True))
    assert_array_equal(auto, [final[0], *averaged[1:]])


def test_fit_depends_on_random_state_but_not_on_row_order_or_format():
    X, y = make_classification(5000, n_informative=6, n_classes=3, random_state=0)
    X = X.round(1)  # Scores that tie at 0 are then decided by rounding.
    expected = stack_weights(Perceptron().fit(X, y))
    assert_array_equal(stack_weights(Perceptron().fit(sp.csr_array(X[::-1]), y[::-1])), expected)
    assert not np.allclose(stack_weights(Perceptron(random_state=1).fit(X, y)), expected)


@pytest.mark.parametrize("factor", [2.0**-200, 2.0**200])
def test_scaling_sample_weight_scales_coefficients(factor):
    X, y = generate_overlapping_classes(300)
    weight = np.arange(300) % 7
    expected = stack_weights(Perceptron().fit(X, y, sample_weight=weight))
    assert_allclose(stack_weights(Perceptron().fit(X, y, sample_weight=factor * weight)), factor * expected)


def test_frequently_duplicated_row_does_not_dominate_fit():
    X, y = generate_overlapping_classes(3000)
    X[:1000] = 0
    y[:1000] = 0
    assert Perceptron().fit(X, y).score(*generate_overlapping_classes(5000, seed=1)) > 0.8


@pytest.mark.parametrize("penalty", [None, "elasticnet"])
@pytest.mark.parametrize("average", [False, True])
def test_partial_fit_batches_equal_one_fit(average, penalty):
    X, y = make_classification(200, n_informative=6, n_classes=3, random_state=0)
    params = {"shuffle": False, "average": average, "penalty": penalty, "alpha": 0.05}
    streamed = Perceptron(**params)
    for _ in range(3):
        for batch in np.array_split(np.arange(200), 70):
            streamed.partial_fit(X[batch], y[batch], classes=[2, 0, 1])
        streamed = pickle.loads(pickle.dumps(streamed))
    expected = stack_weights(Perceptron(max_iter=3, **params).fit(X, y))
    assert_allclose(stack_weights(streamed), expected)


def test_warm_start_resumes_from_weights_and_resets_average():
    X, y = generate_overlapping_classes(300)
    params = {"shuffle": False, "average": False}
    warm = Perceptron(max_iter=1, warm_start=True, **params).fit(X, y).fit(X, y)
    assert_array_equal(stack_weights(warm), stack_weights(Perceptron(max_iter=2, **params).fit(X, y)))
    assert Perceptron(warm_start=True).fit(X, 1 - y).fit(X, y).score(X, y) > 0.8


def test_warm_start_with_different_classes_equals_cold_start():
    X, y = load_iris(return_X_y=True)
    model = Perceptron(warm_start=True).fit(X[:100], y[:100]).fit(X, y)
    assert_array_equal(model.coef_, Perceptron().fit(X, y).coef_)


def test_partial_fit_reports_convergence_only_on_separable_data():
    model = Perceptron()
    for _ in range(50):
        model.partial_fit(GATE_INPUTS, AND, classes=[0, 1])
    assert model.converged_
    assert_array_equal(model.predict(GATE_INPUTS), AND)
    X, y = generate_overlapping_classes(1000)
    model = Perceptron().partial_fit(X, y, classes=[0, 1])
    assert not any(model.partial_fit(X[[row]], y[[row]]).converged_ for row in range(50))


def test_partial_fit_does_not_modify_earlier_coef():
    X, y = generate_overlapping_classes(100)
    model = Perceptron().partial_fit(X, y, classes=[0, 1])
    earlier_coef = model.coef_
    expected = model.coef_.copy()
    assert not np.allclose(model.partial_fit(X, y).coef_, expected)
    assert_array_equal(earlier_coef, expected)


def test_partial_fit_rejects_invalid_classes_and_balanced_weights():
    with pytest.raises(ValueError, match="classes must be passed"):
        Perceptron().partial_fit(GATE_INPUTS, AND)
    with pytest.raises(ValueError, match=r"not in classes.*\[1\]"):
        Perceptron().partial_fit(GATE_INPUTS, AND, classes=[0, 2])
    with pytest.raises(ValueError, match="not the same"):
        Perceptron().fit(GATE_INPUTS, AND).partial_fit(GATE_INPUTS, AND, classes=[0, 1, 2])
    with pytest.raises(ValueError, match="balanced"):
        Perceptron(class_weight="balanced").partial_fit(GATE_INPUTS, AND, classes=[0, 1])


def test_unfitted_model_has_no_coef():
    assert not hasattr(Perceptron(), "coef_")
    with pytest.raises(NotFittedError):
        Perceptron().predict(GATE_INPUTS)


@pytest.mark.parametrize("container", [np.array, sp.csr_array])
def test_fit_raises_on_overflow(container):
    X, y = generate_overlapping_classes(50)
    with pytest.raises(ValueError, match="overflow"):
        Perceptron().fit(container(1e200 * X), y)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("penalty", "L2"),
        ("alpha", -1),
        ("l1_ratio", 1.5),
        ("eta0", 0),
        ("eta0", np.inf),
        ("max_iter", 0),
        ("n_iter_no_change", 0),
        ("average", "yes"),
        ("shuffle", None),
        ("fit_intercept", "no"),
        ("random_state", -1),
        ("class_weight", "even"),
    ],
)
def test_fit_rejects_invalid_parameter(name, value):
    with pytest.raises(ValueError, match=name):
        Perceptron(**{name: value}).fit(GATE_INPUTS, AND)


def test_margin_bound_is_distance_to_convex_hull_of_mean_updates():
    weights = np.array([5.0, 5.0])
    bound = MarginBound(weights)
    weights += [6, 8]
    assert bound.tighten(2) == pytest.approx(5)
    weights += [3, -4]
    assert bound.tighten(1) == pytest.approx(3)
    weights += [70, 0]
    assert bound.tighten(10) == pytest.approx(3)
