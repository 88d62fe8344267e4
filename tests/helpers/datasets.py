"""Seeded generators of the data sets that several test modules use."""

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier


def generate_blobs(n_samples=60, n_classes=2, n_features=2, gap=2.0, seed=0):
    """Return X and y: Gaussian classes of unit variance, centered on a circle with adjacent centers `gap` apart."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(n_samples) % n_classes)
    X = rng.normal(size=(n_samples, n_features))
    centers = gap / (2 * np.sin(np.pi / n_classes)) * np.exp(2j * np.pi * y / n_classes)
    X[:, 0] += centers.real
    X[:, 1] += centers.imag
    return X, y


def generate_sine_data(Estimator, n_samples=80, n_features=3, n_classes=2, seed=0):
    """Return X around (1, 1, …) and a noisy smooth target, binned into equal classes if `Estimator` is a classifier."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_samples, n_features)) + 1
    target = np.sin(X[:, 0]) + X[:, 1] / 2 + 0.2 * rng.normal(size=n_samples)
    if is_classifier(Estimator()):
        ranks = target.argsort().argsort()
        return X, ranks * n_classes // n_samples
    return X, target


def generate_documents(n_rows, n_features, seed=0):
    """Return a sparse X with about 30 entries in each row, and linearly separable labels."""
    rng = np.random.default_rng(seed)
    documents = sp.random_array((n_rows, n_features), density=30 / n_features, rng=rng, format="csr")
    return documents, documents @ rng.normal(size=n_features) > 0


def generate_logistic_data(n_rows, n_features=5, n_classes=2, seed=0):
    """Return Gaussian X, and labels from a multinomial logistic model of its first three features."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    scores = X[:, :3] @ rng.normal(size=(min(n_features, 3), n_classes))
    y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    y[:n_classes] = np.arange(n_classes)
    return X, y
