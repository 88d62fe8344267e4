"""Validation of the arguments of `fit` and `partial_fit`, and the dataset that the linear solvers take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._utils.typing import Data, Floats, Ints, Labels, Matrix
from .._utils.validation import (
    compute_class_weights,
    encode_labels,
    find_weighted_classes,
    validate_sample_weight,
    validate_training_data,
)


class LinearDataset(NamedTuple):
    """Validated training samples, with encoded labels and weights."""

    X: Matrix  # (n_samples, n_features)
    classes: Labels  # (n_classes,)
    labels: Ints  # (n_samples,): each sample's index in `classes`
    sample_weights: Floats  # (n_samples,): from `sample_weight`
    class_weights: Floats  # (n_classes,): from `class_weight`
    weights: Floats  # (n_samples,): each sample's weight times the weight of its class

    @property
    def n_outputs(self) -> int:
        return count_outputs(self.classes)

    def find_present_classes(self) -> Ints:
        """Return the indices of the classes that have a sample of positive weight, in ascending order."""
        if self.weights.all():
            return np.arange(len(self.classes))
        return find_weighted_classes(self.labels, self.weights, len(self.classes))


def count_outputs(classes: Labels) -> int:
    """Return the number of rows of `coef_`: 1 for a binary problem, and otherwise one per class."""
    return 1 if len(classes) == 2 else len(classes)


def validate_classes(classes: ArrayLike) -> Labels:
    """Return `classes_`, which a user may have assigned, as an array."""
    array = np.asarray(classes)
    if array.ndim != 1 or len(array) < 2:
        raise ValueError(f"classes_ must be a one-dimensional array of at least two labels; got shape {array.shape}.")
    return array


def validate_fit_dataset(estimator: Any, X: Data, y: ArrayLike, sample_weight: ArrayLike | None) -> LinearDataset:
    """Validate the arguments of `fit`, and set the estimator's `n_features_in_` and `feature_names_in_`."""
    X, targets = validate_training_data(estimator, X, y)
    classes, labels = encode_labels(targets)
    sample_weights = validate_sample_weight(sample_weight, len(targets))
    return _build_dataset(estimator, X, classes, labels, sample_weights)


def validate_partial_fit_dataset(
    estimator: Any, X: Data, y: ArrayLike, classes: ArrayLike | None, sample_weight: ArrayLike | None
) -> LinearDataset:
    """Validate the arguments of `partial_fit`. The first call fixes the classes and the features for later ones."""
    if isinstance(estimator.class_weight, str) and estimator.class_weight == "balanced":
        raise ValueError(
            "class_weight='balanced' needs all the labels, and partial_fit sees one batch. "
            "Pass a dict, for example from sklearn.utils.compute_class_weight."
        )

    is_first_call = not hasattr(estimator, "classes_")
    if is_first_call:
        if classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        # Each label is repeated, since labels that are all distinct would be taken for a regression target.
        model_classes, _ = encode_labels(np.asarray(classes).repeat(2))
    else:
        model_classes = validate_classes(estimator.classes_)

    class_order = model_classes.argsort()  # A user may have assigned `classes_` in any order.
    if classes is not None and not (
        np.array_equal(classes, model_classes) or np.array_equal(np.unique(classes), model_classes[class_order])
    ):
        raise ValueError(f"classes={classes!r} is not the same as classes_={model_classes!r} from the earlier calls.")

    should_reset_features = is_first_call or not hasattr(estimator, "n_features_in_")
    X, targets = validate_training_data(estimator, X, y, reset=should_reset_features)
    labels = _encode_known_labels(targets, model_classes, class_order)
    sample_weights = validate_sample_weight(sample_weight, len(labels), may_all_be_zero=not is_first_call)
    return _build_dataset(estimator, X, model_classes, labels, sample_weights)


def _encode_known_labels(targets: Labels, classes: Labels, class_order: Ints) -> Ints:
    """Return the index of each target in `classes`, given `class_order = classes.argsort()`."""
    labels = class_order.take(classes.searchsorted(targets, sorter=class_order), mode="clip")
    is_unknown = classes.take(labels) != targets
    if is_unknown.any():
        raise ValueError(f"y has labels that are not in classes={classes!r}: {np.unique(targets[is_unknown])}.")
    return labels


def _build_dataset(estimator: Any, X: Matrix, classes: Labels, labels: Ints, sample_weights: Floats) -> LinearDataset:
    """Combine validated arguments with the estimator's `class_weight`."""
    class_weights = compute_class_weights(estimator.class_weight, classes, labels, sample_weights)
    weights = sample_weights
    if estimator.class_weight is not None:
        weights = sample_weights * class_weights.take(labels)
    return LinearDataset(X, classes, labels, sample_weights, class_weights, weights)
