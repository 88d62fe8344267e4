"""The weight vectors w = Σᵢ βᵢxᵢ of a linear kernel, one for each pair of classes.

The xᵢ are the support vectors. Their dual coefficients `beta` have the layout of `dual_coef_`, whose columns are
grouped by class, with `class_sizes` in each group.

`ZERO_RTOL` is the fraction of its scale below which a quantity counts as 0.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.hybrid_matrix import estimate_column_medians
from .._utils.sparse import compact_columns, count_entries, densify_columns, find_used_columns
from .._utils.tolerances import ZERO_RTOL
from .._utils.typing import Floats, Ints, Mask, Matrix
from .class_pairs import compute_pair_sums


class LinearWeights(NamedTuple):
    """The weight vectors of a subset of the pairs, stored for a subset of the columns and zero in all others."""

    pairs: Ints  # in ascending order
    columns: Ints  # in ascending order
    values: Floats  # of shape (len(pairs), len(columns)); products with sparse rows are faster in Fortran order

    def multiply_rows(self, X: Matrix) -> Floats:
        """Return x·w for each row x of X and each of `pairs`, of shape (n_samples, len(pairs))."""
        if len(self.columns) >= X.shape[1]:
            return X @ self.values.T
        if isinstance(X, np.ndarray):
            return X.take(self.columns, axis=1) @ self.values.T
        return compact_columns(X, self.columns)[:, :-1] @ self.values.T  # The last column collects the unlisted ones.

    def expand_columns(self, n_features: int) -> LinearWeights:
        """Return the same weight vectors, with all `n_features` columns stored."""
        if len(self.columns) == n_features:
            return self
        values = np.zeros((len(self.pairs), n_features), order="F")
        values[:, self.columns] = self.values
        return LinearWeights(self.pairs, np.arange(n_features), values)


def has_zero_sum(beta: Floats, class_sizes: Ints) -> Mask:
    """For each pair, whether Σβ = 0 up to round-off. If so, translating the support vectors does not change w."""
    ones = np.ones((beta.shape[1], 1))
    sums = compute_pair_sums(beta, class_sizes, ones)[:, 0]
    absolute_sums = compute_pair_sums(abs(beta), class_sizes, ones)[:, 0]
    return abs(sums) <= ZERO_RTOL * absolute_sums


def compute_linear_weights(
    beta: Floats, class_sizes: Ints, support_vectors: Matrix, known_weights: LinearWeights | None
) -> LinearWeights:
    """Return the weight vectors of all pairs: `known_weights` for the pairs that it covers, and Σβx for the others."""
    columns = find_used_columns(support_vectors)
    if isinstance(support_vectors, np.ndarray):
        values = _compute_centered_sums(beta, class_sizes, support_vectors)
    else:
        if known_weights is not None:
            columns = np.union1d(columns, known_weights.columns)
        compacted = compact_columns(support_vectors, columns)  # It has one extra column, for the unlisted ones.
        values = np.asfortranarray(compute_pair_sums(beta, class_sizes, compacted)[:, :-1])

        # Only a column that is more than half nonzero can have a nonzero median, and so need centering.
        dense_columns = (count_entries(compacted) > compacted.shape[0] / 2).nonzero()[0]
        if len(dense_columns):
            dense_values = densify_columns(compacted, dense_columns)
            values[:, dense_columns] = _compute_centered_sums(beta, class_sizes, dense_values)

    if known_weights is not None:
        values[known_weights.pairs] = 0
        values[np.ix_(known_weights.pairs, columns.searchsorted(known_weights.columns))] = known_weights.values
    return LinearWeights(np.arange(len(values)), columns, values)


def _compute_centered_sums(beta: Floats, class_sizes: Ints, vectors: Floats) -> Floats:
    """Return Σβx for each pair, computed as Σβ(x − median) where Σβ = 0.

    The two are equal in exact arithmetic. Without centering, a large median would multiply the round-off in Σβ.
    """
    if not len(vectors):
        return compute_pair_sums(beta, class_sizes, vectors)

    centered_sums = compute_pair_sums(beta, class_sizes, vectors - estimate_column_medians(vectors))
    can_center = has_zero_sum(beta, class_sizes)
    if can_center.all():
        return centered_sums
    return np.where(can_center[:, None], centered_sums, compute_pair_sums(beta, class_sizes, vectors))
