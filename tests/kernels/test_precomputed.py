"""The validation of a user's Gram matrix."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_perceptron_svm._kernels.precomputed import symmetrize_gram


@given(seed=st.integers(0, 2**32), n_samples=st.sampled_from([3, 50, 700]))
@settings(max_examples=20)
def test_symmetrize_gram_detects_one_asymmetric_entry(seed, n_samples):
    rng = np.random.default_rng(seed)
    K = rbf_kernel(rng.normal(size=(n_samples, 4)))
    assert symmetrize_gram(K) is K

    i, j = rng.choice(n_samples, 2, replace=False)
    K[i, j] += 1e-10
    assert_allclose(symmetrize_gram(K), (K + K.T) / 2, rtol=0, atol=1e-15)
