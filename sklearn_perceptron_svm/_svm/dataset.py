"""Validation and deduplication of a kernel SVM's training data.

The input rows are those given to `fit`. The solver sees only the distinct rows: duplicates with the same label or
target are merged into one row with their total weight, and rows of weight 0 are dropped. A row's box is the upper bound
C·class weight·sample weight on the magnitude of its dual coefficient β.

`SUMMATION_RTOL` is the relative round-off of a float64 sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.validation import validate_data

from .._kernels.kernel import Kernel, KernelName, compute_scale_gamma
from .._kernels.operators import KernelOperator
from .._kernels.precomputed import (
    UserGram,
    build_callable_gram,
    build_gram_operator,
    count_rows,
    find_first_duplicates,
    validate_precomputed_gram,
)
from .._numba.jit import jit
from .._utils.deduplication import DistinctRows, Hashes, deduplicate_rows, hash_rows
from .._utils.memory import limit_cache_size
from .._utils.sparse_validation import validate_sparse
from .._utils.tolerances import SUMMATION_RTOL
from .._utils.typing import Data, Floats, Ints, Labels
from .._utils.validation import (
    ClassWeight,
    compute_class_weights,
    encode_labels,
    find_weighted_classes,
    validate_sample_weight,
    validate_training_data,
    validate_unlabelled_data,
)
from .formulations import require_separable


@dataclass(frozen=True)
class Weighting:
    """The weights and boxes of a training set, for one C and one vector of sample weights."""

    class_weights: Floats  # of shape (n_classes,)
    distinct_weights: Floats  # for each distinct row, the sum of the sample weights of its duplicates
    box: Floats  # for each input row
    distinct_box: Floats  # for each distinct row, the sum of the boxes of its duplicates


@dataclass(frozen=True)
class TrainingSet:
    """Validated training data. A regressor or a one-class SVM has the single class 0."""

    X: Data
    classes: Labels
    labels: Ints  # each input row's index in `classes`
    targets: Floats | None  # each input row's real target; None for a classifier
    weights: Floats  # each input row's sample weight
    # The distinct rows, sorted by class. `rows` has an input row for each of them, and `group` has each input row's
    # index among them, or -1 if its weight is 0.
    merged: DistinctRows
    hashes: Hashes  # of the distinct rows
    gram: UserGram | None  # the kernel matrix of the input rows, if the kernel is precomputed or a callable
    needs_all_rows: bool  # whether a callable kernel's value for two rows depends on the other rows in the call

    @classmethod
    def validate(
        cls,
        estimator: BaseEstimator,
        X: Data,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        check_class_totals: Callable[[Floats], None] | None = None,
    ) -> Self:
        """Validate the arguments of a classifier's `fit`, and return its training set.

        `check_class_totals` receives the total weight of each class, and can raise before any kernel is evaluated.
        """
        X, y = _validate_classification_data(estimator, X, y)
        classes, labels = encode_labels(np.asarray(y))
        weights = validate_sample_weight(sample_weight, len(labels))

        combined_weights = weights * compute_class_weights(estimator.class_weight, classes, labels, weights)[labels]
        find_weighted_classes(labels, combined_weights, len(classes))  # It raises if fewer than two have any weight.
        if check_class_totals is not None:
            check_class_totals(np.bincount(labels, combined_weights, len(classes)).astype(np.float64))
        return cls._build(estimator, X, classes, labels, targets=None, weights=weights)

    @classmethod
    def from_targets(cls, estimator: BaseEstimator, X: Data, targets: Floats, sample_weight: ArrayLike | None) -> Self:
        """Return the training set of a regressor or a one-class SVM. X and `targets` must already be validated."""
        labels = np.zeros(len(targets), dtype=np.intp)
        weights = validate_sample_weight(sample_weight, len(targets))
        return cls._build(estimator, X, labels[:1], labels, targets, weights)

    @classmethod
    def _build(
        cls, estimator: BaseEstimator, X: Data, classes: Labels, labels: Ints, targets: Floats | None, weights: Floats
    ) -> Self:
        """Prepare the Gram matrix of a precomputed or callable kernel, and find the distinct rows."""
        gram: UserGram | None = None
        needs_all_rows = False
        if callable(estimator.kernel):
            gram, needs_all_rows = build_callable_gram(estimator.kernel, X, limit_cache_size(estimator.cache_size))
        elif estimator.kernel == "precomputed":
            gram = validate_precomputed_gram(X)

        # Only feature vectors are merged, so the rows of a Gram matrix get unique hashes.
        hashes = hash_rows(X) if gram is None else np.arange(len(labels), dtype=np.uint64) << np.uint64(32)
        # A row's key is its hash plus this one. Without the factor, swapping the values of the target and of a feature
        # could give the same key.
        target_keys = labels if targets is None else 3 * hash_rows(targets[:, None])
        merged = _sort_by_class(deduplicate_rows(hashes, target_keys, weights), labels, len(classes))
        return cls(X, classes, labels, targets, weights, merged, hashes[merged.rows], gram, needs_all_rows)

    @property
    def distinct_labels(self) -> Ints:
        """The class index of each distinct row, in ascending order."""
        return self.labels[self.merged.rows]

    def compute_point_ids(self) -> Ints:
        """Return an integer for each distinct row, which is the same for equal features, whatever their labels.

        The rows of a Gram matrix are not merged. If that matrix is stored, its duplicates get the same integer too.
        """
        if isinstance(self.gram, np.ndarray):
            return find_first_duplicates(self.gram, self.merged.rows)
        return np.unique(self.hashes, return_inverse=True)[1]

    def build_operator(self, kernel: Kernel) -> tuple[KernelOperator, Ints]:
        """Return a kernel operator, and the index of each distinct row in it."""
        if self.gram is not None:
            return build_gram_operator(self.gram), self.merged.rows
        distinct_vectors = kernel.to_hybrid_matrix(self.X[self.merged.rows])
        return kernel.build_operator(distinct_vectors), np.arange(len(self.merged.rows))

    @np.errstate(all="ignore")
    def resolve_gamma(self, gamma: float | str, kernel: KernelName) -> float:
        """Return the parameter `gamma` as a number. "scale" and "auto" are NaN for a precomputed or callable kernel."""
        if not isinstance(gamma, str):
            return float(gamma)
        if callable(kernel) or kernel == "precomputed":
            return np.nan
        return compute_scale_gamma(self.X, self.weights) if gamma == "scale" else 1 / self.X.shape[1]

    def compute_weighting(self, C: float, class_weight: ClassWeight, weights: Floats) -> Weighting:
        """Return the boxes for the sample `weights` of the input rows, which in a fold differ from `self.weights`.

        Raise NotSeparableError if C is infinite and equal rows have different labels.
        """
        class_weights = compute_class_weights(class_weight, self.classes, self.labels, weights)
        combined_weights = class_weights[self.labels] * weights
        # The mask avoids ∞·0.
        box = np.multiply(C, combined_weights, out=np.zeros(len(combined_weights)), where=combined_weights > 0)
        distinct_box = self.merged.sum_weights(box)

        if np.isinf(C) and len(self.classes) > 1:  # The solver would detect this too, but slowly.
            hashes = self.hashes[distinct_box > 0]
            has_conflicting_labels = len(np.unique(hashes)) < len(hashes)
            require_separable(has_conflicting_labels)
        return Weighting(class_weights, self.merged.sum_weights(weights), box, distinct_box)

    def expand_to_input_rows(self, beta: Floats, weighting: Weighting, box_factors: Floats) -> tuple[Ints, Floats]:
        """Return the indices of the support vectors among the input rows, grouped by class, and their coefficients.

        `beta` has the layout of `dual_coef_`, with a column for each distinct row. `box_factors`, of shape
        (len(beta), n_classes), multiplies the boxes. A coefficient is divided among its duplicates by filling their
        boxes one after another, which keeps the number of support vectors small.
        """
        is_nonzero = np.logical_or.reduce(beta != 0)
        rows = (is_nonzero[self.merged.group] & (weighting.box > 0)).nonzero()[0]
        rows = rows[self.labels[rows].argsort(kind="stable")]
        distinct_indices = self.merged.group[rows]
        coefficients = beta.take(distinct_indices, axis=1)

        has_duplicates = (weighting.distinct_box[distinct_indices] > weighting.box[rows]).any()
        if has_duplicates or np.isinf(weighting.box).any():  # That comparison cannot see duplicates of infinite boxes.
            distinct_factors = box_factors.take(self.distinct_labels, axis=1)
            box = weighting.box[rows] * distinct_factors.take(distinct_indices, axis=1)
            distinct_box = weighting.distinct_box * distinct_factors
            _divide_among_duplicates(coefficients, abs(beta), distinct_indices, box, distinct_box)

        is_support = coefficients.any(axis=0)
        return rows[is_support], coefficients.compress(is_support, axis=1)


def _sort_by_class(distinct: DistinctRows, labels: Ints, class_count: int) -> DistinctRows:
    """Return the distinct rows, stably sorted by the `labels` of the input rows."""
    # NumPy uses a radix sort for small integer types.
    order = labels[distinct.rows].astype(np.min_scalar_type(class_count)).argsort(kind="stable")
    new_indices = np.full(len(order) + 1, -1)  # The extra entry maps the index -1 to itself.
    new_indices[order] = np.arange(len(order))
    return DistinctRows(distinct.rows[order], new_indices[distinct.group])


@jit
def _divide_among_duplicates(
    coefficients: Floats, remaining: Floats, distinct_indices: Ints, box: Floats, distinct_box: Floats
) -> None:
    """Replace each entry of `coefficients`, which is its distinct row's whole β, with its input row's part of that.

    Column j of `coefficients` and `box` is for an input row. Column distinct_indices[j] of `remaining` and
    `distinct_box` is for its distinct row. `remaining` starts as |β|, and is consumed.
    """
    for k in range(len(coefficients)):
        for j in range(len(distinct_indices)):
            distinct = distinct_indices[j]
            total = coefficients[k, j]
            is_bounded = abs(total) >= distinct_box[k, distinct]
            magnitude = box[k, j] if is_bounded else min(remaining[k, distinct], box[k, j])

            remaining[k, distinct] -= magnitude
            if remaining[k, distinct] <= SUMMATION_RTOL * abs(total):  # Round-off must not create a support vector.
                remaining[k, distinct] = 0.0

            if total > 0:
                coefficients[k, j] = magnitude
            elif total < 0:
                coefficients[k, j] = -magnitude
            else:
                coefficients[k, j] = 0.0


def validate_training_rows(estimator: BaseEstimator, X: Data) -> Data:
    """Validate the X of `fit`, and record its feature count and names on `estimator`.

    For a callable kernel, X can be any nonempty collection except a malformed sparse matrix, and is not converted.
    """
    if not callable(estimator.kernel):
        return validate_unlabelled_data(estimator, X, is_gram=estimator.kernel == "precomputed")

    X = validate_sparse(X)
    for name in ("n_features_in_", "feature_names_in_"):
        vars(estimator).pop(name, None)
    if not count_rows(X):
        raise ValueError("Found 0 samples, while a minimum of 1 is required.")
    has_columns = len(getattr(X, "shape", ())) == 2
    return validate_data(estimator, X, skip_check_array=True) if has_columns else X


def validate_regression_data(estimator: BaseEstimator, X: Data, y: ArrayLike) -> tuple[Data, Floats]:
    """Validate the X and y of a regressor's `fit`, and return them with y as a float64 vector."""
    is_numeric_vector = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuf"
    if not is_numeric_vector:
        y = validate_data(estimator, y=y)
    X = validate_training_rows(estimator, X)
    targets = np.ascontiguousarray(y, dtype=np.float64)

    # scikit-learn's checks are slow, so they run only to raise their standard errors.
    if count_rows(X) != len(targets) or not np.isfinite(targets).all():
        check_consistent_length(X, targets)
        check_array(targets, ensure_2d=False, input_name="y")
    return X, targets


def _validate_classification_data(estimator: BaseEstimator, X: Data, y: ArrayLike) -> tuple[Data, Labels]:
    """Validate the X and y of a classifier's `fit`, and return them."""
    if not callable(estimator.kernel):
        return validate_training_data(estimator, X, y, is_gram=estimator.kernel == "precomputed")
    labels = validate_data(estimator, y=y)
    check_consistent_length(X, labels)
    return validate_training_rows(estimator, X), labels
