"""The L-BFGS approximation of the inverse Hessian."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_perceptron_svm._linear_model.smooth.lbfgs import LBFGSHistory
from sklearn_perceptron_svm._linear_model.smooth.objective import Iterate


@pytest.mark.parametrize("n_steps", [1, 3, 9])
def test_two_loop_recursion_matches_dense_bfgs_update(n_steps):
    rng = np.random.default_rng(0)
    history = LBFGSHistory(3, 6)
    scales = np.arange(1.0, 7.0)
    hessian = np.cov(rng.normal(size=(6, 20)))
    path = rng.normal(size=(n_steps + 1, 6))
    points = [Iterate(x.reshape(3, 2), 0.0, (hessian @ x).reshape(3, 2), None) for x in path]
    for previous, point in pairwise(points):
        history.add(previous, point)
        history.add(previous, point._replace(gradient=previous.gradient))  # A pair with zero curvature is skipped.
    steps = np.diff(path, axis=0)[-3:]
    gradient_changes = steps @ hessian
    inverse = np.diag(scales) * (steps[-1] @ gradient_changes[-1]) / (scales @ gradient_changes[-1] ** 2)
    for step, gradient_change in zip(steps, gradient_changes, strict=True):
        projection = np.eye(6) - np.outer(step, gradient_change) / (step @ gradient_change)
        inverse = projection @ inverse @ projection.T + np.outer(step, step) / (step @ gradient_change)
    direction = history.compute_direction(lambda gradient: gradient * scales.reshape(3, 2), points[-1].gradient)
    assert_allclose(direction.ravel(), -inverse @ points[-1].gradient.ravel())
