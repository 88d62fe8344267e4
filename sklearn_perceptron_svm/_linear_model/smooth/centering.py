"""Center the features whose values are far from zero relative to their range, such as timestamps.

Sums over such a feature lose most of their significant digits to its offset. A model with an unpenalised intercept is
invariant to that offset, so it can be subtracted before the fit.
"""

import numpy as np
import scipy.sparse as sp

from ..._utils.typing import Floats, Matrix

# The offsets are estimated from about this many evenly spaced rows of X.
_SUBSAMPLE_SIZE = 32
# A feature is centered if the magnitude of its median exceeds this multiple of its interquartile range.
_MIN_OFFSET_TO_IQR_RATIO = 100


def center_features(X: Matrix) -> tuple[Matrix, Floats]:
    """Return `X - offsets` and `offsets`, of shape (n_features,). X is copied only if some offset is not 0."""
    n_samples, n_features = X.shape
    stride = max(1, n_samples // _SUBSAMPLE_SIZE)

    if isinstance(X, np.ndarray):
        offsets = _estimate_offsets(X[::stride])
        if offsets.any():
            X = X - offsets
        return X, offsets

    # Centering makes a sparse column dense, so only the columns that are at least half non-zero are candidates.
    subsample = X[::stride]
    dense_features = np.flatnonzero(2 * np.bincount(subsample.indices) >= subsample.shape[0])
    offsets = np.zeros(n_features)
    if len(dense_features):
        offsets[dense_features] = _estimate_offsets(subsample[:, dense_features].toarray())
    if offsets.any():
        X = X - sp.csr_array(np.ones((n_samples, 1))) @ sp.csr_array(offsets[None])
    return X, offsets


def _estimate_offsets(subsample: Floats) -> Floats:
    """Return each column's median where it is large relative to the interquartile range, and 0 elsewhere.

    The quartiles are those of the column's distinct values, so a frequent sentinel (such as 1e9 for "missing") counts
    only once.
    """
    sorted_values = np.sort(subsample, axis=0)
    # The rank of each entry among the distinct values of its column, from 0.
    ranks = np.zeros(subsample.shape, dtype=np.intp)
    np.cumsum(sorted_values[1:] != sorted_values[:-1], axis=0, out=ranks[1:])

    max_ranks = ranks[-1]
    quartile_ranks = np.array([max_ranks // 4, max_ranks // 2, max_ranks - max_ranks // 4])
    quartile_rows = (ranks >= quartile_ranks[:, None]).argmax(axis=1)
    lower_quartile, median, upper_quartile = sorted_values[quartile_rows, np.arange(subsample.shape[1])]

    has_large_offset = np.abs(median) / _MIN_OFFSET_TO_IQR_RATIO > upper_quartile - lower_quartile
    return np.where(has_large_offset, median, 0)
