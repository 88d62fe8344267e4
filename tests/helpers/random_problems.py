"""Seeded random SVM problems with ill-conditioned data, extreme weights and extreme parameters."""

import numpy as np
from sklearn.base import is_regressor

from sklearn_perceptron_svm import KernelNuSVC, KernelSVR
from tests.helpers.datasets import generate_blobs
from tests.helpers.svm_reference import SKLEARN_EQUIVALENTS


def draw_svc_problem(seed):
    """Return X, y, sample weights and `KernelSVC` parameters. X may have duplicates, offsets and sentinel values."""
    rng = np.random.default_rng(seed)

    def draw_boolean(probability=0.2):
        return rng.random() < probability

    n_samples = int(rng.choice([4, 10, 30, 80, 200, 450]))
    n_classes = int(rng.choice([2, 2, 3, 4]))
    X, y = generate_blobs(n_samples, n_classes, int(rng.choice([2, 3, 8, 40])), rng.choice([0.3, 2, 8]), seed)

    if draw_boolean():  # Discrete features
        X = X.round()
    if draw_boolean():  # Mostly zeros
        X *= rng.random(X.shape) < 0.1
    if draw_boolean():  # Duplicate rows
        X[: n_samples // 3] = X[rng.integers(n_samples, size=n_samples // 3)]
    if draw_boolean():  # A constant feature
        X[:, -1] = 3.0
    if draw_boolean(0.3):  # Unscaled features
        X *= 10.0 ** rng.uniform(-3, 4, size=X.shape[1] if draw_boolean(0.5) else 1)
    if draw_boolean():  # A large offset
        X += 10.0 ** rng.uniform(0, 7)
    if draw_boolean(0.1):  # Sentinel values
        X[rng.random(n_samples) < rng.choice([0.05, 0.6]), 0] = rng.choice([-999, 1e6, 1e9])

    weights = np.ones(n_samples)
    if draw_boolean(0.4):
        if draw_boolean(0.5):
            weights = rng.integers(4, size=n_samples).astype(float)
        else:
            weights = 10.0 ** rng.uniform(-4, 3, size=n_samples)
        weights[[np.argmax(y == 0), np.argmax(y == 1)]] += 1  # At least two classes have positive weight.

    kernel = str(rng.choice(["linear", "linear", "rbf", "rbf", "poly", "sigmoid", "laplacian", "cosine", "chi2"]))
    parameters = {
        "kernel": kernel,
        "C": np.inf if draw_boolean(0.08) else 10.0 ** rng.uniform(-6, 9 if draw_boolean() else 4),
        "gamma": "scale" if draw_boolean(0.5) else 10.0 ** rng.uniform(-6, 2),
        "degree": int(rng.integers(1, 5)),
        "coef0": float(rng.choice([0, 1, -1])),
        "class_weight": "balanced" if draw_boolean() else None,
        "tol": 1e-6 if draw_boolean(0.1) else 1e-3,
        "presolve": not draw_boolean(0.15),
    }
    return abs(X) if kernel == "chi2" else X, y, weights, parameters


def draw_svm_problem(seed):
    """Return a ν-SVC, SVR, ν-SVR or one-class SVM (by `seed` modulo 4), with X, y and weights for it."""
    X, y, weights, parameters = draw_svc_problem(seed)
    rng = np.random.default_rng([seed, 1])
    Estimator = list(SKLEARN_EQUIVALENTS)[seed % 4]

    nu = rng.choice([1, 0.5, rng.uniform(), rng.uniform(), 10 ** rng.uniform(-5, -1)])
    if Estimator is KernelNuSVC and not parameters["class_weight"]:
        # Scale nu into the range that is feasible for the most unbalanced pair of classes.
        class_totals = np.bincount(y, weights)
        min_total = class_totals[class_totals > 0].min()
        nu *= 2 * min_total / (min_total + class_totals.max())

    scale = 10 ** rng.uniform(-8, 8) if rng.random() < 0.3 else 1
    if is_regressor(Estimator()):
        noise = rng.standard_cauchy(len(y)) if rng.random() < 0.2 else rng.normal(size=len(y))
        y = scale * (y + rng.choice([0, 0.01, 1]) * noise + rng.choice([0, 0, 1e6]))

    C = parameters["C"] if parameters["C"] < np.inf or Estimator is KernelSVR else 1.0
    parameters |= {"nu": float(nu), "C": scale * C, "epsilon": scale * rng.choice([0, 0.01, 0.1, 1])}
    return Estimator(**{name: parameters[name] for name in parameters.keys() & Estimator().get_params()}), X, y, weights
