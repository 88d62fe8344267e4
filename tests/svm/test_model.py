"""`FittedModel`, which computes the scores of a fitted SVM."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_perceptron_svm import KernelSVC
from sklearn_perceptron_svm._kernels.kernel import Kernel
from sklearn_perceptron_svm._svm.classifier import BaseKernelSVC
from sklearn_perceptron_svm._svm.linear_weights import LinearWeights
from sklearn_perceptron_svm._svm.model import FittedModel
from tests.helpers.datasets import generate_blobs
from tests.helpers.memory import measure_peak_megabytes
from tests.helpers.paths import PACKAGE_DIRECTORY
from tests.helpers.svm_reference import compute_pair_scores

X, Y = generate_blobs(90, n_classes=3, n_features=3)


@pytest.mark.parametrize("shift", [0, 1e6])
def test_multiclass_linear_model_is_exact_without_stored_weights(shift):
    rows = np.random.default_rng(0).normal(size=(120, 1400))
    y = np.arange(120) % 40
    reference, model = (KernelSVC(kernel="linear", decision_function_shape="ovo") for _ in range(2))
    pickled = pickle.dumps(model.fit(rows + shift, y))
    assert len(pickled) < 1.2 * rows.nbytes
    scores = pickle.loads(pickled).decision_function(rows + shift)
    assert_allclose(scores, compute_pair_scores(reference.fit(rows, y), rows), atol=1e-5)
    assert_allclose(model.coef_, reference.coef_, atol=1e-7)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("n_classes", "n_features", "density"), [(3, 50, 0.5), (20, 9000, 0.001), (20, 9000, 0.2)])
def test_fitted_model_uses_given_primal_weights_for_their_pairs(n_classes, n_features, density, container):
    rng = np.random.default_rng(0)
    support = sp.random_array((2 * n_classes, n_features), density=density, rng=rng).toarray()
    queries = support[:5] + (rng.random((5, n_features)) < 0.1)
    counts = np.full(n_classes, 2)
    beta = rng.normal(size=(n_classes - 1, 2 * n_classes))
    intercept = np.zeros(n_classes * (n_classes - 1) // 2)
    arrays = np.arange(2 * n_classes), container(support), counts, beta, intercept
    expected = FittedModel(Kernel("poly", 1, 1, 0), *arrays).compute_scores(queries)
    primal_weights = LinearWeights(np.array([1]), np.array([3, 40]), np.array([[2.0, -1.0]]))
    expected[:, 1] = 2 * queries[:, 3] - queries[:, 40]
    model = FittedModel(Kernel("linear", 1, 1, 0), *arrays, weights=primal_weights)
    assert_allclose(model.compute_scores(container(queries)), expected, atol=1e-9)
    assert_allclose(queries @ model.compute_coef().T, expected, atol=1e-9)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_fitted_model_accepts_single_group_of_support_vectors(kernel):
    beta = np.linspace(0, 1, 90)[None]
    model = FittedModel(Kernel(kernel, 0.5, 1, 0), np.arange(90), X + 3, np.array([90]), beta, np.array([-2.0]))
    K = X @ (X + 3).T if kernel == "linear" else rbf_kernel(X, X + 3, gamma=0.5)
    assert_allclose(model.compute_scores(X), K @ beta.T - 2)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "precomputed"])
def test_predict_does_not_densify_all_sparse_queries_at_once(kernel):
    rows, y = generate_blobs(1000, n_features=1000) if kernel == "precomputed" else generate_blobs(50, n_features=1000)
    model = KernelSVC(kernel=kernel).fit(rbf_kernel(rows) if kernel == "precomputed" else rows, y)
    queries = sp.random_array((30_000, 1000), density=0.001, rng=0, format="csr")
    assert_allclose(model.decision_function(queries)[-5:], model.decision_function(queries[-5:].toarray()))
    assert measure_peak_megabytes(lambda: model.predict(queries)) < 120  # As a dense array, `queries` needs 230 MiB.


def test_prediction_modules_do_not_import_solver():
    script = """
import importlib, sys, types
package = sys.modules["sklearn_perceptron_svm"] = types.ModuleType("sklearn_perceptron_svm")
package.__path__ = [sys.argv[1]]
importlib.import_module(sys.argv[2])
assert not [name for name in sys.modules if "cvxopt" in name or "svm._qp" in name]
"""
    subprocess.run([sys.executable, "-c", script, PACKAGE_DIRECTORY, BaseKernelSVC.__module__], check=True)
