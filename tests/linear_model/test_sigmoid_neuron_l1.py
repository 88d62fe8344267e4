"""`SigmoidNeuron` with an L1 or elastic-net penalty, against its optimality conditions."""

from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectFromModel

from sklearn_perceptron_svm import SigmoidNeuron
from sklearn_perceptron_svm._linear_model.smooth import lasso, proximal_newton
from sklearn_perceptron_svm._linear_model.smooth.duality_gap import compute_dual_objective
from sklearn_perceptron_svm._linear_model.smooth.gram import ParameterIndices, compute_gram_matrix
from sklearn_perceptron_svm._linear_model.smooth.objective import Objective, Penalty
from tests.helpers.datasets import generate_logistic_data


def compute_class_logits(X, coef, intercept):
    scores = X @ coef.T + intercept
    return np.c_[np.zeros(X.shape[0]), scores] if len(coef) == 1 else scores


def compute_loss_and_gradients(X, y, weight, coef, intercept):
    scores = compute_class_logits(X, coef, intercept)
    rows = np.arange(len(y))
    errors = softmax(scores, axis=1)
    errors[rows, y] -= 1
    errors = (errors.T * weight)[-len(coef) :]
    return -np.sum(weight * log_softmax(scores, axis=1)[rows, y]), errors @ X, errors.sum(axis=1)


def compute_objective(model, X, y, weight=1.0):
    penalty = model.l1_ratio * abs(model.coef_).sum() + (1 - model.l1_ratio) * (model.coef_**2).sum() / 2
    return penalty + compute_loss_and_gradients(X, y, model.C * weight, model.coef_, model.intercept_)[0]


def compute_min_objective(model, X, y, weight):
    """Return the minimum from SciPy's L-BFGS-B, with each weight written as a difference of non-negative variables."""
    shape = model.coef_.shape
    size = model.coef_.size
    ratio = model.l1_ratio

    def compute_value_and_gradient(variables):
        coef = (variables[:size] - variables[size : 2 * size]).reshape(shape)
        loss, gradient, intercept_gradient = compute_loss_and_gradients(
            X, y, model.C * weight, coef, variables[2 * size :]
        )
        gradient = (gradient + (1 - ratio) * coef).ravel()
        value = loss + ratio * variables[: 2 * size].sum() + (1 - ratio) * (coef**2).sum() / 2
        return value, np.r_[ratio + gradient, ratio - gradient, intercept_gradient * model.fit_intercept]

    bounds = [(0, None)] * 2 * size + [(None, None)] * shape[0]
    options = {"ftol": 1e-15, "gtol": 1e-10}
    return minimize(compute_value_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options).fun


def assert_optimal(model, X, y, atol=1e-3):
    _, gradient, intercept_gradient = compute_loss_and_gradients(X, y, model.C, model.coef_, model.intercept_)
    gradient += (1 - model.l1_ratio) * model.coef_
    is_zero = model.coef_ == 0
    assert 0 < is_zero.mean() < 1
    assert abs(gradient[is_zero]).max() <= model.l1_ratio + atol
    assert_allclose(gradient[~is_zero], -model.l1_ratio * np.sign(model.coef_[~is_zero]), atol=atol)
    assert_allclose(intercept_gradient, 0, atol=atol)


@pytest.fixture(params=[0, np.inf], ids=["explicit Hessian", "implicit Hessian"])
def _select_lasso_solver(request):
    """Select each lasso solver in turn, by overriding the estimated cost of forming the Hessian."""
    with patch.object(proximal_newton.ProximalNewtonDirections, "_estimate_hessian_cost", lambda *_: request.param):
        yield


@pytest.mark.parametrize("C", [0.5, 1, 3, 1e6])
def test_l1_fit_matches_closed_form_on_two_points(C):
    # By symmetry b = 0, and the derivative of w + 2C·log(1 + exp(−w)) vanishes where exp(w) = 2C − 1, if w > 0 there.
    coef = SigmoidNeuron(C=C, l1_ratio=1).fit([[-1], [1]], [0, 1]).coef_[0, 0]
    assert coef == (pytest.approx(np.log(2 * C - 1), rel=1e-5) if C > 1 else 0)


@given(st.integers(0, 10**6), st.integers(2, 4), st.integers(-2, 2), st.sampled_from([0.1, 1]), st.booleans())
def test_l1_fit_reaches_optimum_for_any_weights_and_C(seed, n_classes, log_C, l1_ratio, fit_intercept):
    X, y = generate_logistic_data(30, 1 + seed % 9, n_classes, seed)
    weight = np.random.default_rng(seed).exponential(size=30)
    model = SigmoidNeuron(C=10.0**log_C, l1_ratio=l1_ratio, fit_intercept=fit_intercept).fit(X, y, weight)
    assert compute_objective(model, X, y, weight) <= (1 + 1e-6) * compute_min_objective(model, X, y, weight)


@pytest.mark.usefixtures("_select_lasso_solver")
@pytest.mark.parametrize("container", [np.array, sp.csr_array])
@pytest.mark.parametrize("l1_ratio", [0.5, 1])
@pytest.mark.parametrize(("n_rows", "n_features", "n_classes"), [(2000, 30, 2), (100, 600, 2), (300, 80, 4)])
def test_l1_fit_satisfies_subgradient_conditions_with_exact_zeros(n_rows, n_features, n_classes, l1_ratio, container):
    X, y = generate_logistic_data(n_rows, n_features, n_classes)
    X = np.maximum(X, 0)
    assert_optimal(SigmoidNeuron(C=0.5, l1_ratio=l1_ratio).fit(container(X), y), X, y)


@pytest.mark.parametrize("density", [0.05, 0.5, None])
@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize("selection", [slice(None), [-1, 7, 0, 3, 19], [2, 4]])
def test_gram_matrix_matches_dense_product(density, n_outputs, selection):
    rng = np.random.default_rng(0)
    X = sp.random_array((300, 20), density=density or 1, format="csr", rng=rng)
    problem = Objective(X if density else X.toarray(), np.arange(300) % 2, np.ones(300), 2, Penalty(1, 0), True)
    variables = ParameterIndices(*np.array(ParameterIndices.from_shape(21, n_outputs))[:, selection])
    rows = np.arange(0, 300, 2)
    scales = rng.random((n_outputs, 150))
    columns = np.c_[X.toarray(), np.ones(300)][rows][:, variables.inputs] * scales[variables.outputs].T
    assert_allclose(compute_gram_matrix(problem, variables, rows, scales), columns.T @ columns, atol=1e-12)


@pytest.mark.parametrize("load", [load_breast_cancer, load_iris, load_wine, load_digits])
@pytest.mark.parametrize("C", [1, 100])
def test_l1_fit_reaches_optimum_on_unscaled_datasets(load, C):
    X, y = load(return_X_y=True)
    assert_optimal(SigmoidNeuron(C=C, l1_ratio=1, tol=1e-8).fit(X, y), X, y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_l1_fit_is_invariant_to_feature_offset_and_timestamp(n_classes):
    X, y = generate_logistic_data(200, n_classes=n_classes)
    X_moderate = X * [1e4, 1, 1, 1, 1]
    X_timestamp = X * [1e7, 1, 1, 1, 1] + [1.7e9, 0, -1e6, 0, 30]
    expected = SigmoidNeuron(l1_ratio=1).fit(X_moderate, y).predict_proba(X_moderate)
    assert_allclose(SigmoidNeuron(l1_ratio=1).fit(X_timestamp, y).predict_proba(X_timestamp), expected, atol=1e-4)


def test_l1_fit_stops_early_and_warns_when_roundoff_dominates():
    X, y = load_iris(return_X_y=True)
    X[::7, :3] = 1e9
    with pytest.warns(ConvergenceWarning, match="Rounding"):
        assert SigmoidNeuron(l1_ratio=1).fit(X, y == 1).n_iter_ < 300


@pytest.mark.parametrize(("scale", "shift"), [(1e3, 0), (1, 1e4)])
@pytest.mark.parametrize("n_classes", [2, 3, 4])
def test_l1_fit_needs_few_iterations_on_ill_conditioned_data(n_classes, scale, shift):
    X, y = generate_logistic_data(500, 12, n_classes)
    model = SigmoidNeuron(C=100, l1_ratio=1, fit_intercept=False, max_iter=20).fit(scale * X + shift, y)
    assert np.count_nonzero(model.coef_) <= 12 * (n_classes - 1)


@pytest.mark.parametrize("container", [np.array, sp.csr_array])
def test_l1_fit_needs_few_iterations_with_rare_features(container):
    rng = np.random.default_rng(1)
    X = 1.0 * (rng.random((4000, 60)) < np.geomspace(0.3, 0.002, 60))
    y = X @ (rng.normal(size=60) * np.geomspace(2, 12, 60)) + rng.logistic(size=4000) > 9
    assert SigmoidNeuron(l1_ratio=1).fit(container(X), y).n_iter_ <= 10


@pytest.mark.usefixtures("_select_lasso_solver")
@pytest.mark.parametrize("l1_ratio", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_elastic_net_reaches_optimum_when_loss_curvature_vanishes(n_classes, l1_ratio):
    rng = np.random.default_rng(0)
    X = (rng.random((60, 150)) < 0.6 / np.arange(1, 151)) * np.ceil(rng.lognormal(size=(60, 150)))
    y = np.arange(60) % n_classes
    weight = rng.lognormal(0, 1.5, 60)
    model = SigmoidNeuron(C=1000, l1_ratio=l1_ratio).fit(sp.csr_array(X), y, weight)
    assert compute_objective(model, X, y, weight) <= (1 + 1e-6) * compute_min_objective(model, X, y, weight)
    assert model.n_iter_ <= 60


def test_lasso_result_does_not_depend_on_cancellation_check_interval():
    X, y = generate_logistic_data(40, 150, 2)
    with patch.object(proximal_newton.ProximalNewtonDirections, "_estimate_hessian_cost", lambda *_: 0):
        reference = SigmoidNeuron(C=1000, l1_ratio=1).fit(X, y)
        with patch.object(lasso, "_MAX_ENTRIES_PER_CALL", 0):
            assert_array_equal(SigmoidNeuron(C=1000, l1_ratio=1).fit(X, y).coef_, reference.coef_)


@given(st.integers(0, 10**6), st.integers(2, 4), st.sampled_from([0.5, 1]), st.integers(-6, 1))
def test_dual_value_is_lower_bound_and_tight_at_optimum(seed, n_classes, l1_ratio, log_distance):
    X, y = generate_logistic_data(40, 4, n_classes, seed)
    model = SigmoidNeuron(l1_ratio=l1_ratio, tol=1e-10).fit(X + 3, y)
    problem = Objective(X + 3, y, np.ones(40), n_classes, Penalty(l1_ratio, 1 - l1_ratio), fit_intercept=True)
    optimum = np.c_[model.coef_, model.intercept_].T.copy()
    perturbed = optimum + 10.0**log_distance * np.random.default_rng(seed).normal(size=optimum.shape)
    min_objective = compute_objective(model, X + 3, y)
    assert compute_dual_objective(problem, problem.evaluate(perturbed)) <= min_objective * (1 + 1e-12)
    assert compute_dual_objective(problem, problem.evaluate(optimum)) == pytest.approx(min_objective, rel=1e-7)


@pytest.mark.parametrize("tol", [1e-1, 1e-3])
def test_larger_tol_needs_fewer_iterations_and_bounds_suboptimality(tol):
    X, y = generate_logistic_data(100, 600)
    approximate, exact = (SigmoidNeuron(C=10, l1_ratio=1, tol=fit_tol).fit(X, y) for fit_tol in (tol, 1e-10))
    assert approximate.n_iter_ < exact.n_iter_
    assert compute_objective(approximate, X, y) <= (1 + tol) * compute_objective(exact, X, y)
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        approximate.set_params(max_iter=2).fit(X, y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_warm_started_path_needs_fewer_iterations_and_has_same_support(n_classes):
    X, y = generate_logistic_data(200, 40, n_classes)
    warm = SigmoidNeuron(l1_ratio=1, warm_start=True)
    n_iter_saved = 0
    for C in np.geomspace(0.005, 2, 20):
        cold = SigmoidNeuron(C=C, l1_ratio=1).fit(X, y)
        n_iter_saved += cold.n_iter_ - warm.set_params(C=C).fit(X, y).n_iter_
        assert_array_equal(warm.coef_ == 0, cold.coef_ == 0)
        assert_allclose(warm.coef_, cold.coef_, atol=1e-4)
    assert n_iter_saved > 10


def test_select_from_model_keeps_nonzero_coefficients():
    X, y = generate_logistic_data(300, 30)
    selector = SelectFromModel(SigmoidNeuron(l1_ratio=1)).fit(X, y)
    assert_array_equal(selector.get_support(), selector.estimator_.coef_[0] != 0)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_loss_curve_decreases_to_objective_over_total_weight(l1_ratio):
    X, y = generate_logistic_data(200, n_classes=3)
    model = SigmoidNeuron(C=3, l1_ratio=l1_ratio).fit(X, y, np.full(200, 5))
    assert len(model.loss_curve_) == model.n_iter_ > 2
    assert np.diff(model.loss_curve_).max() < 1e-12
    assert model.loss_curve_[-1] == pytest.approx(compute_objective(model, X, y, 5) / (3 * 5 * 200))
    assert SigmoidNeuron().partial_fit(X[:1], y[:1], [0, 1, 2]).loss_curve_ == pytest.approx([np.log(3)])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_l1_partial_fit_approaches_optimum_on_dense_and_sparse_input(n_classes):
    X, y = generate_logistic_data(5000, 40, n_classes)
    X[abs(X) < 0.5] = 0
    dense, sparse, reference = (SigmoidNeuron(C=0.01, l1_ratio=1) for _ in range(3))
    for batch in np.array_split(np.arange(5000), 50):
        dense.partial_fit(X[batch], y[batch], classes=range(n_classes))
        sparse.partial_fit(sp.csr_array(X[batch]), y[batch], classes=range(n_classes))
    assert compute_objective(dense, X, y) < 1.05 * compute_objective(reference.fit(X, y), X, y)
    assert np.mean(dense.coef_[:, 3:] == 0) > 0.95
    assert_allclose(sparse.coef_, dense.coef_)
