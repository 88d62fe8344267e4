"""Numerical tests of Mercer's condition: that a kernel matrix K is positive semidefinite."""

import numpy as np

from .._utils.tolerances import TINY
from .._utils.typing import Floats, Ints
from .matrix import compute_submatrix, select_evenly_spaced
from .operators import KernelOperator

# The largest number of rows on which a kernel operator is tested.
_SAMPLE_SIZE = 128
# A negative eigenvalue is attributed to round-off below this fraction of the largest entry's magnitude.
_EIGENVALUE_RTOL = 1e-5


def is_positive_semidefinite(matrix: Floats, tolerance: float) -> bool:
    """Whether no eigenvalue of a symmetric matrix is below −tolerance: the shifted matrix has a Cholesky factor."""
    try:
        # `TINY` is 1e-300, so a zero matrix passes with `tolerance` 0.
        np.linalg.cholesky(matrix + (tolerance + TINY) * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return False
    return True


def is_conditionally_positive(kernel_operator: KernelOperator, rows: Ints) -> bool:
    """Whether βᵀKβ ≥ 0 for all vectors β with Σβ = 0, which makes an SVM's dual convex.

    That is equivalent to K being positive semidefinite after double centring. Only a sample of `rows` is tested.
    """
    sample = select_evenly_spaced(len(rows), _SAMPLE_SIZE)
    K = compute_submatrix(kernel_operator, rows[sample])

    column_means = K.mean(axis=0)
    centred = K - column_means - column_means[:, None] + column_means.mean()
    return is_positive_semidefinite(centred, _EIGENVALUE_RTOL * float(abs(K).max()))
