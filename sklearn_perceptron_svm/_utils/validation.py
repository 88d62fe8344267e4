"""Validation of X, y and the weights.

The solvers take X as a C-ordered float64 array or a canonical CSR array. scikit-learn's validation takes longer than a
small fit, so input that is evidently valid takes a fast path. All other input goes to scikit-learn, for its errors.
"""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from .parameters import check_parameter
from .sparse_validation import validate_sparse
from .typing import Data, Floats, Ints, Labels, Matrix

type ClassWeight = dict[Any, float] | str | None

_CHECK_ARRAY_OPTIONS: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64, "order": "C"}
_MAX_DOT_LENGTH = 4096  # BLAS may start threads for a longer dot product.


def validate_training_data(
    estimator: BaseEstimator, X: Data, y: ArrayLike, reset: bool = True, is_gram: bool = False
) -> tuple[Matrix, Labels]:
    """Validate the arguments of `fit`. The results may share the caller's memory: never write to them.

    With `reset`, the estimator's `n_features_in_` is set, and otherwise X is checked against it. With `is_gram`, X may
    contain NaN or infinity: the later symmetry check reads the whole matrix anyway, and rejects them.
    """
    X = validate_sparse(X)
    rows = _convert_if_evidently_valid(estimator, X, reset, is_gram)
    if rows is not None and _are_evidently_labels(y) and np.shape(y) == rows.shape[:1]:
        if reset:
            estimator.n_features_in_ = rows.shape[1]
        return to_canonical_format(rows), np.asarray(y)
    rows, labels = validate_data(estimator, X, y, reset=reset, **_CHECK_ARRAY_OPTIONS)
    return to_canonical_format(rows), labels


def validate_unlabelled_data(estimator: BaseEstimator, X: Data, is_gram: bool) -> Matrix:
    """Like `validate_training_data`, for X alone."""
    X = validate_sparse(X)
    rows = _convert_if_evidently_valid(estimator, X, reset=True, is_gram=is_gram)
    if rows is None:
        return to_canonical_format(validate_data(estimator, X, **_CHECK_ARRAY_OPTIONS))
    estimator.n_features_in_ = rows.shape[1]
    return to_canonical_format(rows)


def validate_prediction_data(estimator: BaseEstimator, X: Data) -> Matrix:
    """Validate X against a fitted estimator, and return it in canonical format."""
    return to_canonical_format(validate_prediction_data_as_stored(estimator, X))


def validate_prediction_data_as_stored(estimator: BaseEstimator, X: Data) -> Matrix:
    """Like `validate_prediction_data`, for matrix products: sparse entries may stay unsorted or duplicated."""
    X = validate_sparse(X)
    rows = _convert_if_evidently_valid(estimator, X, reset=False)
    if rows is not None:
        return rows
    rows = validate_data(estimator, X, reset=False, **_CHECK_ARRAY_OPTIONS)
    # scikit-learn compares the width that X declares, which its conversion to an array need not have.
    feature_count = getattr(estimator, "n_features_in_", rows.shape[1])
    if rows.shape[1] != feature_count:
        raise ValueError(f"X converts to an array of shape {rows.shape}, but n_features_in_ is {feature_count}.")
    return rows


def _convert_if_evidently_valid(estimator: BaseEstimator, X: Data, reset: bool, is_gram: bool = False) -> Matrix | None:
    """Return X as float64 if it is a finite, non-empty array or CSR matrix of the right width, and otherwise None."""
    if type(X) not in (np.ndarray, sp.csr_array, sp.csr_matrix) or hasattr(estimator, "feature_names_in_"):
        return None
    shape = X.shape
    if len(shape) != 2 or 0 in shape or X.dtype.kind not in "biuf":
        return None
    if not reset and shape[1] != getattr(estimator, "n_features_in_", None):
        return None
    if isinstance(X, np.ndarray):
        X = np.ascontiguousarray(X, dtype=np.float64)
        values = X.ravel()
    else:
        if X.data.dtype != np.float64:
            X = X.astype(np.float64)
        values = X.data
    return X if is_gram or _has_finite_sum(values) else None


def _has_finite_sum(values: Floats) -> bool:
    """True proves that all values are finite. False may also mean that a sum of them, or of squares, overflows."""
    if len(values) <= _MAX_DOT_LENGTH:
        return math.isfinite(np.vdot(values, values))  # It has a fraction of einsum's overhead.
    return math.isfinite(np.einsum("i->", values))  # einsum is NumPy's fastest sum.


def _are_evidently_labels(y: ArrayLike) -> bool:
    """Whether y is an array of booleans, integers, strings, or floats that are small integers."""
    if type(y) is not np.ndarray:
        return False
    if y.dtype.kind == "f":
        return bool(np.all((np.abs(y) < 2**15) & (y == np.rint(y))))
    return y.dtype.kind in "biuU"


def to_canonical_format(X: Data) -> Matrix:
    """Return sparse rows of valid structure as CSR with sorted, distinct columns and no stored zeros."""
    if isinstance(X, np.ndarray):
        return X
    X = sp.csr_array(X)  # The new object has no cached `has_canonical_format`, which an edit may have made stale.
    if not (X.has_canonical_format and X.data.all()):
        X = X.copy()
        X.sum_duplicates()
        X.eliminate_zeros()
    return X


def encode_labels(y: Labels) -> tuple[Labels, Ints]:
    """Return the sorted classes, and each row's index among them."""
    are_labels = _are_evidently_labels(y)
    if not are_labels:
        check_classification_targets(y)
    classes, labels = _index_labels(y)
    if are_labels and 2 * len(classes) > len(y):  # scikit-learn warns that this may be a regression target.
        check_classification_targets(y)
    if len(classes) < 2:
        raise ValueError(f"Training needs at least two classes, but y has one class: {classes.tolist()}.")
    return classes, labels


def _index_labels(y: Labels) -> tuple[Labels, Ints]:
    """Return the result of `np.unique(y, return_inverse=True)`.

    Integer-valued labels in a narrow range go through a lookup table, which is several times faster than sorting.
    """
    if y.dtype.kind in "biuf" and y.size:
        min_label = int(y.min())
        max_label = int(y.max())
        if max_label - min_label < len(y) and max(-min_label, max_label) < 2**31:
            table_indices = y.astype(np.intp) - min_label
            is_used = np.zeros(max_label - min_label + 1, dtype=bool)
            is_used[table_indices] = True
            classes = (is_used.nonzero()[0] + min_label).astype(y.dtype)
            return classes, (is_used.cumsum() - 1).take(table_indices)
    classes = np.unique(y)
    return classes, np.searchsorted(classes, y)


def validate_sample_weight(sample_weight: ArrayLike | None, n_rows: int, may_all_be_zero: bool = False) -> Floats:
    """Return one finite, non-negative weight per row. One must be positive, unless `may_all_be_zero`."""
    if sample_weight is None:
        return np.ones(n_rows)
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, order="C", input_name="sample_weight")
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {n_rows} rows.")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative; got {weights.min()}.")
    if not (may_all_be_zero or weights.any()):
        raise ValueError(f"sample_weight must contain at least one positive value; all {n_rows} are zero.")
    return weights


def compute_class_weights(class_weight: ClassWeight, classes: Labels, labels: Ints, weights: Floats) -> Floats:
    """Return one factor per class. "balanced" gives each class the same total of `weights`, or 0 if it has none."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, dict):
        factors = compute_class_weight(class_weight, classes=classes, y=classes)
        check_parameter(
            np.all((factors >= 0) & (factors < np.inf)),
            "class_weight",
            class_weight,
            "finite and not negative",
        )
        return factors
    is_balanced = isinstance(class_weight, str) and class_weight == "balanced"
    check_parameter(is_balanced, "class_weight", class_weight, "None, 'balanced' or a dict")
    totals = np.bincount(labels, weights, len(classes))
    mean_total = totals.sum() / np.count_nonzero(totals)
    return np.divide(mean_total, totals, out=np.zeros(len(classes)), where=totals > 0)


def find_weighted_classes(labels: Ints, weights: Floats, n_classes: int) -> Ints:
    """Return the indices of the classes with positive total weight. Raise ValueError if there are fewer than two."""
    present = np.flatnonzero(np.bincount(labels, weights, n_classes))
    if len(present) < 2:
        raise ValueError(
            "Training needs at least two classes, but sample_weight and class_weight are zero "
            f"for all {'but one class' if len(present) else 'classes'}."
        )
    return present
