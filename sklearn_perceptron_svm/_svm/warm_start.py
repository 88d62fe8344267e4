"""Warm starts: mapping a fitted model's dual coefficients β to a new training set, and making them feasible.

The *distinct rows* are the training rows after duplicates are merged and rows of weight 0 are dropped.
`data.merged.rows` has an input row for each of them, and `data.merged.group` has each input row's index among them, or
-1. `data.hashes` has the hash of each distinct row's features.

`EQUALITY_RTOL` is the relative tolerance within which two sums count as equal. `SUMMATION_RTOL` is the relative round-
off of a float64 sum. `get_index_range(offsets, k)` is the range from offsets[k] to offsets[k + 1].
"""

import numpy as np

from .._numba.jit import get_index_range, jit
from .._utils.deduplication import hash_rows
from .._utils.tolerances import EQUALITY_RTOL, SUMMATION_RTOL
from .._utils.typing import Floats, Ints, Labels
from .dataset import TrainingSet
from .model import FittedModel


def compute_C_ratio(old_C: float, new_C: float) -> float:
    """Return new_C/old_C, the factor by which a warm start scales β, or 1 if either is not finite."""
    return new_C / old_C if np.isfinite([old_C, new_C]).all() else 1.0


def map_classifier_coefficients(model: FittedModel, old_classes: Labels, data: TrainingSet) -> Floats:
    """Return a classifier's β for the distinct rows of `data`, of shape (n_classes − 1, n_distinct_rows).

    `old_classes` are the classes of `model`. A coefficient is dropped if its support vector, or either class of its
    pair, is not in `data`. In the result, the first class of each pair has positive coefficients.
    """
    # Class indices in `data`, or -1 for a class that it lacks.
    label_by_class = {name: label for label, name in enumerate(data.classes.tolist())}
    old_to_new_label = np.array([label_by_class.get(name, -1) for name in np.asarray(old_classes).tolist()])
    old_labels = np.arange(len(old_to_new_label)).repeat(model.n_support)
    labels = old_to_new_label[old_labels]
    sample_indices = _match_support_vectors(model, labels, data)

    # In the column of a sample of class c, row k of `dual_coef_` is for class k if k < c, and otherwise class k + 1.
    old_coef_rows = np.arange(len(old_to_new_label) - 1)[:, None]
    other_labels = old_to_new_label[np.where(old_coef_rows < old_labels, old_coef_rows, old_coef_rows + 1)]
    coef_rows = np.where(other_labels > labels, other_labels - 1, other_labels)
    coef_columns = np.broadcast_to(sample_indices, coef_rows.shape)
    coefficients = np.sign(other_labels - labels) * abs(model.dual_coef)

    is_kept = (sample_indices >= 0) & (other_labels >= 0)
    beta = np.zeros((len(data.classes) - 1, len(data.merged.rows)))
    np.add.at(beta, (coef_rows[is_kept], coef_columns[is_kept]), coefficients[is_kept])
    return beta


def map_single_model_coefficients(model: FittedModel, data: TrainingSet) -> Floats:
    """Return the β of a regressor or a one-class SVM for the distinct rows of `data`, of shape (n_distinct_rows,)."""
    labels = np.zeros(model.dual_coef.shape[1], dtype=int)
    sample_indices = _match_support_vectors(model, labels, data)
    is_matched = sample_indices >= 0
    beta = np.zeros(len(data.merged.rows))
    np.add.at(beta, sample_indices[is_matched], model.dual_coef[0, is_matched])
    return beta


def _match_support_vectors(model: FittedModel, labels: Ints, data: TrainingSet) -> Ints:
    """Return for each support vector the index of the distinct row of `data` with its key and its label, or -1.

    The key is the hash of the features or, for a precomputed or callable kernel, the index among the training rows.
    A wrong match only costs time, since the solver converges from any feasible start.
    """
    old_keys: Ints
    new_keys: Ints
    if model.kernel.takes_vectors:
        old_keys = hash_rows(model.support_vectors)
        new_keys = data.hashes
    else:
        old_keys = model.support
        new_keys = data.merged.rows
    new_labels = data.distinct_labels

    # Try each support vector's old training index first, which tells apart equal rows with different targets.
    if len(model.support) == len(labels):
        matches = data.merged.group.take(model.support, mode="clip")
    else:  # The user has removed support vectors without updating `support_`.
        matches = np.full_like(labels, -1)

    unmatched = np.flatnonzero((matches < 0) | (new_keys[matches] != old_keys) | (new_labels[matches] != labels))
    if len(unmatched):
        new_entries = zip(new_keys.tolist(), new_labels.tolist(), strict=True)
        index_by_entry = {entry: index for index, entry in enumerate(new_entries)}
        old_entries = zip(old_keys[unmatched].tolist(), labels[unmatched].tolist(), strict=True)
        matches[unmatched] = [index_by_entry.get(entry, -1) for entry in old_entries]
    return matches


@jit
def project_warm_start(
    offsets: Ints,
    linear_term: Floats,
    lower: Floats,
    upper: Floats,
    C_ratios: Floats,
    beta: Floats,
    neg_gradient: Floats,
    out: Floats,
) -> None:
    """Scale an earlier solution to a new C, and write a feasible point near it to `out` (DeCoste and Wagstaff, 2000).

    Problem p has the variables from offsets[p] to offsets[p + 1] of all other arrays. A feasible point has Σβ = 0 and
    lower ≤ β ≤ upper, where one of each variable's bounds is 0. `C_ratios` is the new C divided by the old one, and is
    read at each problem's first variable. `beta` and `neg_gradient` = linear_term − Kβ are updated in place for the
    scaling, but not for the projection.
    """
    for problem in range(len(offsets) - 1):
        # Scaling β with C keeps the bounded multipliers on their bounds. If there are none, a larger C has the same
        # optimum, so β is not scaled up.
        factor = C_ratios[offsets[problem]]
        has_bounded = False
        for k in get_index_range(offsets, problem):
            has_bounded |= beta[k] != 0 and abs(factor * beta[k]) >= (upper[k] - lower[k]) * (1 - SUMMATION_RTOL)
        factor = factor if has_bounded or factor < 1 else 1.0

        # Scale, and clip to the box. A multiplier within round-off of its bound is set to it, or it would be free.
        beta_sum = 0.0
        for k in get_index_range(offsets, problem):
            scaled_beta = factor * beta[k]
            scaled_neg_gradient = linear_term[k] - factor * (linear_term[k] - neg_gradient[k])
            beta[k] = scaled_beta
            neg_gradient[k] = scaled_neg_gradient
            is_bounded = abs(beta[k]) >= (upper[k] - lower[k]) * (1 - SUMMATION_RTOL)
            out[k] = upper[k] + lower[k] if is_bounded else beta[k]
            beta_sum += out[k]

        # Restore Σβ = 0 by zeroing multipliers of the sign of the sum, one by one, so the others stay on their bounds.
        for k in get_index_range(offsets, problem):
            if out[k] * beta_sum > 0 and abs(beta_sum) > EQUALITY_RTOL * abs(out[k]):
                decrement = out[k] if abs(out[k]) < abs(beta_sum) * (1 + EQUALITY_RTOL) else beta_sum
                out[k] -= decrement
                beta_sum -= decrement
