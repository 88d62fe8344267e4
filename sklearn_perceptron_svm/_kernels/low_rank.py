"""A low-rank factor K ≈ LLᵀ of a kernel matrix, by pivoted Cholesky factorisation (Fine and Scheinberg, 2001).

`ROUNDOFF_ULPS` is the assumed round-off of a computed value, in ulps. `TINY` is a positive constant near the underflow
threshold, which prevents division by 0.
"""

import math

import numpy as np
from scipy.linalg.lapack import dpstrf

from .._utils.parallel import raise_if_cancelled
from .._utils.tolerances import ROUNDOFF_BOUND_FACTOR, ROUNDOFF_ULPS, TINY
from .._utils.typing import Floats
from .features import Features
from .kernel import Kernel
from .matrix import KernelMatrix, select_evenly_spaced

# The highest rank of L to request. The sample whose rank is tested first has at most as many rows.
MAX_FACTOR_RANK = 400
# The factorisation is attempted only if the sample's rank is below this fraction of its size.
_MAX_SAMPLE_RANK_FRACTION = 0.8


def compute_low_rank_features(matrix: KernelMatrix, weights: Floats, tol: float, max_rank: int) -> Features | None:
    """Find L, of shape (n_variables, rank), such that LLᵀ @ weights is within about `tol` of K @ weights.

    `matrix` is the K of a single problem, and `weights` has shape (n_variables,). Return L as the features of a linear
    kernel, or None if no such factor with rank ≤ `max_rank` was found.
    """
    # A smaller pivot is either too small to affect the product, or indistinguishable from round-off.
    # The round-off in K[i, j] is about machine epsilon times √(error_scale[i]·error_scale[j]).
    entry_roundoff = ROUNDOFF_ULPS * math.ulp(1) * float(matrix.kernel_operator.error_scale[matrix.rows].max())
    # `ROUNDOFF_BOUND_FACTOR` is the ratio of the largest error in an entry of the product to the typical one.
    pivot_tol = max(tol / (ROUNDOFF_BOUND_FACTOR * float(np.linalg.norm(weights)) + TINY), entry_roundoff)
    if not _is_sample_rank_deficient(matrix, pivot_tol):
        return None

    L = _factorize_with_pivoting(matrix, pivot_tol, max_rank)
    if L is None or L.shape[1] == 0:
        return None

    # A small diagonal of K − LLᵀ bounds its other entries only if K is positive semidefinite, so test the product.
    product_error = abs(matrix.matvec(weights, np.float64) - L @ (weights @ L)).max()
    if not product_error <= ROUNDOFF_BOUND_FACTOR * tol:
        return None
    return Features(Kernel("linear", gamma=1, degree=1, coef0=0).to_hybrid_matrix(L))


def _is_sample_rank_deficient(matrix: KernelMatrix, pivot_tol: float) -> bool:
    """Whether evenly spaced rows have a submatrix of low rank. This rejects most matrices at about 1% of the cost."""
    sample = matrix.select_submatrix(select_evenly_spaced(len(matrix), MAX_FACTOR_RANK))
    values = sample.compute_blocks(np.float64).reshape(len(sample), -1)
    _, _, rank, _ = dpstrf(values.T, tol=pivot_tol, overwrite_a=True)  # The transpose is in Fortran order.
    return bool(rank < _MAX_SAMPLE_RANK_FRACTION * len(sample))


def _factorize_with_pivoting(matrix: KernelMatrix, pivot_tol: float, max_rank: int) -> Floats | None:
    """Return L such that no diagonal entry of K − LLᵀ exceeds `pivot_tol`, or None if its rank would exceed `max_rank`.

    Each step pivots on the largest diagonal entry of K − LLᵀ, and computes only that column of K.
    """
    columns = np.empty((max_rank, len(matrix)))  # Lᵀ
    residual_diagonal = matrix.kernel_operator.diagonal[matrix.rows]
    rank = 0
    pivot = residual_diagonal.argmax()
    while residual_diagonal[pivot] > pivot_tol:
        raise_if_cancelled()
        if rank == max_rank:
            return None
        unit_vector = np.zeros(len(matrix))
        unit_vector[pivot] = 1
        residual_column = matrix.matvec(unit_vector, np.float64) - columns[:rank, pivot] @ columns[:rank]
        columns[rank] = residual_column / np.sqrt(residual_diagonal[pivot])
        residual_diagonal = residual_diagonal - columns[rank] ** 2
        rank += 1
        pivot = residual_diagonal.argmax()
    return columns[:rank].T
