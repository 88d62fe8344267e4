"""`KernelSVC(warm_start=True)` after a change of the parameters or the data."""

from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_digits

from sklearn_perceptron_svm import KernelSVC
from sklearn_perceptron_svm._qp.presolve import shrinking
from tests.helpers.datasets import generate_blobs


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize(
    ("parameters", "change"),
    [
        ({"C": 30}, lambda X, y: (X, y)),
        ({"C": 0.02}, lambda X, y: (X, y)),
        ({"gamma": 2}, lambda X, y: (X, y)),
        ({"kernel": "poly"}, lambda X, y: (X, y)),
        ({}, lambda X, y: (X, y, np.arange(len(y)) % 3)),
        ({}, lambda X, y: (X[:40:-1], y[:40:-1])),
        ({}, lambda X, y: (X[y > 0], y[y > 0])),
        ({}, lambda X, y: (X, np.where(X[:, 0] > 2, -1, y))),
        ({}, lambda X, y: (X[:, :2], y.astype(str))),
    ],
)
def test_warm_start_matches_cold_start(kernel, parameters, change):
    X, y = generate_blobs(200, n_classes=3, n_features=3)
    warm = KernelSVC(kernel=kernel, warm_start=True).fit(X, y).set_params(**parameters)
    data = change(X, y)
    cold = clone(warm).fit(*data)
    assert_allclose(warm.fit(*data).dual_objective_, cold.dual_objective_, rtol=1e-9)
    assert_allclose(warm.decision_function(data[0]), cold.decision_function(data[0]), atol=1e-5)


@pytest.mark.parametrize(("presolve", "scale_factor"), [(False, 1), (True, 1e7)])
def test_warm_start_in_feature_space_matches_cold_start(presolve, scale_factor):
    X, y = generate_blobs(400, n_features=3)
    X[:, 2] *= scale_factor
    warm = KernelSVC(kernel="linear", presolve=presolve, warm_start=True).fit(X, y).set_params(C=0.01)
    assert_allclose(warm.fit(X, y).coef_, clone(warm).fit(X, y).coef_, rtol=1e-6)


def test_warm_start_on_same_problem_skips_smo():
    X, y = load_digits(return_X_y=True)
    model = KernelSVC(warm_start=True).fit(X[:600], y[:600])
    with patch.object(shrinking, "run_smo", wraps=shrinking.run_smo) as smo:
        model.fit(X[599::-1], y[599::-1])
    assert not smo.called
