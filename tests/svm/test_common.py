"""Behavior that the ν-classifier, both regressors and the one-class SVM share."""

import inspect
import pickle
from unittest.mock import patch

import cvxopt.solvers
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier, is_outlier_detector
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_perceptron_svm import KernelNuSVC, KernelNuSVR, KernelOneClassSVM, KernelSVR
from sklearn_perceptron_svm._qp.presolve import shrinking
from tests.helpers.assertions import assert_close_within_range
from tests.helpers.datasets import generate_sine_data
from tests.helpers.svm_reference import SKLEARN_EQUIVALENTS, compute_scores, compute_svm_violation, solve_reference_dual

parametrize_svms = pytest.mark.parametrize("Estimator", SKLEARN_EQUIVALENTS)
X_TEST = np.random.default_rng(9).normal(size=(100, 3)) + 1
WEIGHTS = np.random.default_rng(2).uniform(0.3, 3, 80)


@parametrize_svms
def test_parameters_match_sklearn_equivalent(Estimator):
    def get_defaults(cls):
        return {name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()}

    expected = get_defaults(SKLEARN_EQUIVALENTS[Estimator]) | {"presolve": True, "warm_start": False}
    if Estimator is KernelNuSVC:
        expected["probability"] = False
    assert get_defaults(Estimator) == expected


@parametrize_svms
@pytest.mark.parametrize("presolve", [True, False])
@pytest.mark.parametrize("weights", [np.ones(80), WEIGHTS])
def test_fit_matches_reference_dual(Estimator, presolve, weights):
    X, y = generate_sine_data(Estimator)
    with patch.object(cvxopt.solvers, "qp", wraps=cvxopt.solvers.qp) as qp:
        model = Estimator(gamma=0.5, presolve=presolve).fit(X, y, weights)
    assert qp.called
    expected, objective = solve_reference_dual(model, rbf_kernel(X, gamma=0.5), y, weights)
    is_shifted = is_outlier_detector(model)  # A second solve lowers the scores of the outliers.
    assert_close_within_range(compute_scores(model, X), expected, 1e-4 if is_shifted else 1e-5)
    assert_allclose(model.dual_objective_, [objective], rtol=1e-4 if is_shifted else 1e-8)
    assert model.kkt_violation_ < 1e-6
    assert model.relative_gap_ < 1e-5


@parametrize_svms
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
def test_attributes_match_sklearn_equivalent(Estimator, kernel):
    data = (*generate_sine_data(Estimator, n_classes=4), WEIGHTS)
    parameters = {"kernel": kernel, "gamma": 0.3, "coef0": 1}
    if Estimator is KernelNuSVC:
        parameters |= {"nu": 0.7, "decision_function_shape": "ovo"}
    model = Estimator(**parameters).fit(*data)
    reference = SKLEARN_EQUIVALENTS[Estimator](tol=1e-9, **parameters).fit(*data)
    for name in "support_", "support_vectors_", "n_support_", "dual_coef_", "intercept_", "coef_", "offset_":
        assert hasattr(model, name) == hasattr(reference, name)
        assert_allclose(getattr(model, name, 0), getattr(reference, name, 0), atol=5e-3, rtol=1e-3, strict=True)
    assert type(model.n_iter_) is type(reference.n_iter_)
    assert hasattr(model, "probA_") == is_classifier(model)
    assert_close_within_range(compute_scores(model, X_TEST), compute_scores(reference, X_TEST), 1e-4)


@parametrize_svms
@pytest.mark.parametrize(("n_features", "cache_size"), [(4, 200), (150, 200), (150, 1)])
def test_fit_satisfies_kkt_conditions_on_larger_problems(Estimator, n_features, cache_size):
    X, y = generate_sine_data(Estimator, 700, n_features)
    model = Estimator(cache_size=cache_size).fit(X, y)
    assert compute_svm_violation(model, X, y, np.ones(len(y))) < 1e-6


@pytest.mark.parametrize("Estimator", [KernelNuSVC, KernelNuSVR, KernelOneClassSVM])
@pytest.mark.parametrize("large_weight", [1, 1e4])
def test_subsampled_start_is_feasible_when_it_omits_heavily_weighted_rows(Estimator, large_weight):
    X, y = generate_sine_data(Estimator, 2500)
    weights = np.where(np.arange(2500) < 9, large_weight, 1.0)
    assert compute_svm_violation(Estimator(nu=0.3).fit(X, y, weights), X, y, weights) < 1e-6


@parametrize_svms
def test_sample_weight_equals_repeated_samples(Estimator):
    X, y = generate_sine_data(Estimator, n_classes=3)
    counts = np.random.default_rng(0).integers(4, size=len(y))
    repeated_data = X.repeat(counts, axis=0), y.repeat(counts)
    repeated = Estimator().fit(*repeated_data)
    weighted = Estimator().fit(X, y, counts)
    assert_close_within_range(compute_scores(weighted, X_TEST), compute_scores(repeated, X_TEST), 1e-6)
    assert compute_svm_violation(repeated, *repeated_data, np.ones(counts.sum())) < 1e-6


@parametrize_svms
def test_sparse_precomputed_and_callable_kernels_match_builtin_kernel(Estimator):
    X, y = generate_sine_data(Estimator)
    weights = WEIGHTS * (np.arange(80) >= 10)
    reference = Estimator(gamma="auto").fit(X, y, weights)

    def compute_hex_kernel(A, B):
        return rbf_kernel(*([np.frombuffer(bytes.fromhex(row)) for row in rows] for rows in (A, B)))

    def encode_rows(rows):
        return [row.tobytes().hex() for row in rows]

    for model, X_train, X_test in [
        (Estimator(gamma="auto"), sp.csc_matrix(X), sp.csr_array(X_TEST)),
        (Estimator(kernel="precomputed"), rbf_kernel(X), rbf_kernel(X_TEST, X)),
        (Estimator(kernel=rbf_kernel, cache_size=0.01), X, X_TEST),
        (Estimator(kernel=compute_hex_kernel), encode_rows(X), encode_rows(X_TEST)),
    ]:
        model.fit(X_train, y, weights)
        assert_close_within_range(compute_scores(model, X_test), compute_scores(reference, X_TEST), 1e-6)
        assert_array_equal(model.support_, reference.support_)


@parametrize_svms
def test_warm_start_skips_smo_and_matches_cold_start(Estimator):
    X, y = generate_sine_data(Estimator, 400, n_classes=3)
    warm = Estimator(warm_start=True).fit(X, y)
    with patch.object(shrinking, "run_smo", wraps=shrinking.run_smo) as smo:
        warm.fit(X, y)
        assert not smo.called
        clone(warm).fit(X, y)
        assert smo.called

    changes = [{"nu": 0.7}, {"nu": 0.3}, {"C": 20}, {"epsilon": 0}, {"C": 0.1}, {"gamma": 1}, {"kernel": "laplacian"}]
    applicable_changes = [change for change in changes if change.keys() <= warm.get_params().keys()]
    for step, change in enumerate(applicable_changes):
        # Each step drops nine more rows, and alternates between equal and unequal weights.
        weights = np.resize(WEIGHTS, 400) if step % 2 else np.ones(400)
        data = X[9 * step :], y[9 * step :], weights[9 * step :]
        warm = pickle.loads(pickle.dumps(warm)).set_params(**change).fit(*data)
        assert_close_within_range(compute_scores(warm, X_TEST), compute_scores(clone(warm).fit(*data), X_TEST), 1e-5)


@parametrize_svms
def test_edited_attributes_define_model_and_survive_failed_fit(Estimator):
    X, y = generate_sine_data(Estimator)
    model = Estimator().fit(X, y)
    expected = 2 * compute_scores(model, X_TEST) - model.intercept_
    model.dual_coef_ *= 2
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(X[:, :2], y, -WEIGHTS)
    pickled = pickle.dumps(model)
    assert b"sklearn_perceptron_svm._" not in pickled
    for estimator in model, pickle.loads(pickled):
        assert_close_within_range(compute_scores(estimator, X_TEST), expected, 1e-12)


@parametrize_svms
def test_fit_shows_progress_and_warns_at_caller_when_tol_is_missed(Estimator, capsys):
    with pytest.warns(ConvergenceWarning, match="above tol") as caught:
        model = Estimator(tol=1e-18, verbose=True).fit(*generate_sine_data(Estimator))
    assert (caught[0].filename, model.fit_status_) == (__file__, 1)
    assert Estimator.__name__ in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "name"),
    [(Estimator(nu=nu), "nu") for Estimator in (KernelNuSVC, KernelNuSVR, KernelOneClassSVM) for nu in (0, 1.1, "half")]
    + [(KernelSVR(epsilon=-1), "epsilon"), (KernelSVR(C=0), "C"), (KernelNuSVR(C=np.inf), "C")],
)
def test_fit_rejects_invalid_parameter(model, name):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        model.fit([[0], [1]], [0, 1])


@pytest.mark.parametrize("Estimator", [KernelNuSVC, KernelOneClassSVM])
@pytest.mark.parametrize("scale", [1e-30, 1e-5, 1e20])
def test_predictions_are_invariant_to_scale_of_weights_and_kernel(Estimator, scale):
    X, y = generate_sine_data(Estimator)
    expected = Estimator(nu=0.3, gamma="auto").fit(X, y).predict(X_TEST)
    assert_array_equal(Estimator(nu=0.3, gamma="auto").fit(X, y, scale).predict(X_TEST), expected)
    scaled = Estimator(nu=0.3, kernel="precomputed").fit(scale * rbf_kernel(X), y)
    assert_array_equal(scaled.predict(scale * rbf_kernel(X_TEST, X)), expected)
