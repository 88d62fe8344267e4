"""`FoldTrainer`, the approximate solver of the folds, against independently computed KKT conditions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_perceptron_svm import KernelSVC
from sklearn_perceptron_svm._search.trainer import FoldTrainer
from sklearn_perceptron_svm._svm.class_pairs import list_class_pairs
from sklearn_perceptron_svm._svm.dataset import TrainingSet
from sklearn_perceptron_svm._svm.trainers import ClassifierTrainer, build_kernel
from sklearn_perceptron_svm._utils.progress import discard_progress
from tests.helpers.datasets import generate_blobs


@pytest.mark.parametrize(
    ("n_rows", "n_classes", "gamma", "max_C", "cache_size"),
    [
        (300, 2, 0.3, 1e2, 200),
        (300, 2, 1e-5, 1e6, 200),  # float32 is not accurate enough
        (400, 5, 0.3, 1e2, 200),
        (400, 8, 0.3, 1e2, 0.5),  # the cache holds one pair at a time
        (3000, 2, 100, 1e2, 200),  # more free multipliers than a working set holds
    ],
)
def test_fold_trainer_meets_tolerance_along_regularization_path(n_rows, n_classes, gamma, max_C, cache_size):
    X, y = generate_blobs(n_rows, n_classes=n_classes, n_features=4)
    model = KernelSVC(cache_size=cache_size)
    rng = np.random.default_rng(0)
    tol = 2e-3
    data = TrainingSet.validate(model, X, y, None)
    trainer = FoldTrainer(ClassifierTrainer(model, data, build_kernel(model, gamma), 0, discard_progress).solver, 3)
    K = rbf_kernel(X[data.merged.rows], gamma=gamma)
    labels = data.distinct_labels
    weights = rng.uniform(0.5, 2, size=(3, n_rows)) * (rng.random((3, n_rows)) < 0.8)
    for C in max_C * 10.0 ** np.arange(-4, 1):
        trainer.fit(C * weights, np.arange(3), 10.0, tol)
        for fold in range(3):
            binary_models = trainer.get_solution(fold)
            assert trainer.is_solved_from_stored_kernel(fold) or C > 1
            for pair, (i, j) in enumerate(zip(*list_class_pairs(n_classes), strict=True)):
                rows = np.flatnonzero((labels == i) | (labels == j))
                signs = np.where(labels[rows] == i, 1, -1)
                coef_rows = np.where(labels[rows] == i, j - 1, i)
                beta = binary_models.beta[coef_rows, rows]
                signed_bound = signs * C * weights[fold, rows]
                lower = np.minimum(signed_bound, 0)
                upper = np.maximum(signed_bound, 0)
                neg_gradient = signs - (K @ np.bincount(rows, beta, minlength=len(K)))[rows]
                assert np.all((lower <= beta) & (beta <= upper))
                assert abs(beta.sum()) < 1e-9 * abs(beta).sum()
                assert_allclose(binary_models.neg_gradient[coef_rows, rows], neg_gradient, atol=tol)
                g_max = neg_gradient[beta < upper].max()
                g_min = neg_gradient[beta > lower].min()
                assert g_max - 2 * tol < binary_models.certificate.intercept[pair] < g_min + 2 * tol
