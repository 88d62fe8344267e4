"""The low-rank factorization of a kernel matrix."""

import numpy as np
from numpy.testing import assert_allclose

from sklearn_perceptron_svm._kernels.low_rank import compute_low_rank_features
from sklearn_perceptron_svm._kernels.matrix import KernelMatrix
from sklearn_perceptron_svm._kernels.operators import PrecomputedKernel
from tests.helpers.qp import build_kernel_operator


def test_compute_low_rank_features_factors_only_low_rank_psd_kernels():
    rng = np.random.default_rng(0)
    rows = np.arange(400)

    def compute_factor(kernel_operator):
        return compute_low_rank_features(
            KernelMatrix(kernel_operator, rows, np.array([0, 400])), rng.normal(size=400), 1e-8, 100
        )

    kernel_operator, K = build_kernel_operator("rbf", rng.normal(size=(400, 1)))
    L = compute_factor(kernel_operator).to_array()
    assert L.shape[1] < 30
    assert_allclose(L @ L.T, K, rtol=0, atol=1e-10)
    assert compute_factor(build_kernel_operator("linear", rng.normal(size=(400, 7)))[0]).n_features == 7
    assert compute_factor(build_kernel_operator("rbf", rng.normal(size=(400, 10)))[0]) is None
    signs = np.triu(rng.choice([-1.0, 1.0], (400, 400)), 1)
    # This kernel is indefinite, and its Schur complement after one pivot has a zero diagonal.
    assert compute_factor(PrecomputedKernel(signs + signs.T + np.eye(400))) is None
    assert compute_factor(PrecomputedKernel(signs + signs.T)) is None
