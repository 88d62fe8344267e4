"""Platt scaling: for each pair of classes, a sigmoid that maps its cross-validated scores to probabilities.

The samples are a training set's distinct rows, sorted by class. Scores have the layout of `dual_coef_`,
(n_classes − 1, n_samples): pair (i, j), with i < j, stores its scores of class i's samples in row j − 1, and of class
j's in row i. A positive score favors class i.

A point is a feature vector, which several samples can share. A sample weight of k means k duplicates, so the weights do
not show whether a point was only upweighted, or is recurring: likely to appear again in new data, as with categorical
features. Cross-validation must treat the two differently, and `find_duplicates` tells them apart by the features.

`EQUALITY_RTOL` is the relative tolerance within which two sums count as equal.
"""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from .._numba.jit import jit
from .._utils.tolerances import EQUALITY_RTOL
from .._utils.typing import Floats, Ints, Mask, Matrix
from .class_pairs import get_pair_indices, list_class_pairs
from .dataset import TrainingSet

# Takes a mask of held-out samples, of shape (n_folds, n_samples), and the KKT violation to accept. For each fold, it
# trains without those samples and yields the scores of all samples. A pair that lacks a class in a fold scores NaN.
type FoldScorer = Callable[[Mask, float], Iterable[Floats]]

_FOLD_COUNT = 5
# A fold's KKT tolerance, as a fraction of half the distance between the mean scores of two classes.
_FOLD_TOL_FRACTION = 0.02
# That half-distance is clipped to this range.
_HALF_DISTANCE_RANGE = (1e-5, 1)

# A point counts as duplicated if its total weight exceeds this: 1, with a tolerance for round-off.
_MAX_SINGLE_WEIGHT = 1 + 1e-6
# Data with more features than this is not tested for covering a grid, which would need too many samples.
_MAX_GRID_FEATURES = 64

# The lower bound on a sigmoid's slope, for standardized scores. Scores that are no better than chance then give
# probabilities near the base rate, but in the same order.
_MIN_SLOPE = 1e-3
# The critical value of the score test: the 95% quantile of χ² with two degrees of freedom.
_SCORE_TEST_THRESHOLD = 6.0
# Newton's method stops after this many evaluations of the loss, or at a step of at most this L1 norm.
_MAX_NEWTON_EVALUATIONS = 200
_NEWTON_STEP_TOL = 1e-8
# Keeps the determinant of the Hessian positive. It is relative to the square of the bias's curvature.
_DETERMINANT_REGULARIZATION = 1e-12


class DuplicateInfo(NamedTuple):
    """The duplicates among the samples. Each array has the shape (n_samples,)."""

    point_ids: Ints  # the same for samples with equal features, whatever their labels
    # The total weight of the samples with one point and one label, at the first of them; 0 at the others. Several such
    # samples exist only for a Gram matrix, whose rows are not merged beforehand.
    weights: Floats
    is_recurring: Mask  # whether new data is expected to contain the sample's point


def find_duplicates(data: TrainingSet, weights: Floats) -> DuplicateInfo:
    """Find the duplicates among the distinct rows of `data`, whose sample `weights` are 0 where they are excluded.

    A duplicated point is recurring if it has several labels, or if the points cover a grid. Several labels with a total
    weight of at most 1 are one sample with a soft label, and not duplicates.
    """
    point_ids = data.compute_point_ids()
    keys = point_ids * len(data.classes) + data.distinct_labels
    _, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    merged_weights = np.bincount(first_indices[key_indices], weights, len(keys)).astype(np.float64)

    # These two have an entry for each point.
    label_counts = np.bincount(point_ids, merged_weights > 0)
    is_duplicated = np.bincount(point_ids, merged_weights) > _MAX_SINGLE_WEIGHT

    is_grid = False
    # `gram` is None unless the kernel is precomputed or a callable. `merged.rows` has each sample's row of X.
    if data.gram is None and is_duplicated.any():
        point_count = int(np.count_nonzero(label_counts))
        is_grid = _is_grid(data.X, data.merged.rows[merged_weights > 0], point_count)
    is_recurring = is_duplicated & ((label_counts > 1) | is_grid)
    return DuplicateInfo(point_ids, merged_weights, is_recurring[point_ids])


def _is_grid(X: Matrix, rows: Ints, point_count: int) -> bool:
    """Whether the `point_count` points in X[rows] cover at least half of all combinations of their features' values."""
    if X.shape[1] > _MAX_GRID_FEATURES:
        return False
    points = X[rows] if isinstance(X, np.ndarray) else X[rows].toarray()
    value_counts = 1 + np.count_nonzero(np.diff(np.sort(points, axis=0), axis=0), axis=0)
    # A single continuous feature would trivially cover all its values.
    has_several_dimensions = 2 * value_counts.max() <= point_count
    return bool(has_several_dimensions and value_counts.prod(dtype=float) <= 2 * point_count)


def fit_pair_sigmoids(
    training_scores: Floats,
    score_folds: FoldScorer,
    labels: Ints,
    duplicates: DuplicateInfo,
    random_state: np.random.RandomState,
) -> tuple[Floats, Floats]:
    """Return A < 0 and B, each of shape (n_pairs,), in P(first class) = 1/(1 + exp(A·score + B)).

    `training_scores` are those of the fit on all samples, and `labels` holds each sample's class index. Only sample
    weights are used: class weights are meant to move the decision boundary, and must not bias the probabilities.
    """
    class_count = len(training_scores) + 1
    class_offsets = labels.searchsorted(np.arange(class_count + 1))
    point_ids, weights, is_recurring = duplicates
    has_weight = weights > 0

    # A recurring point is never held out, since the model will also have been trained on it when it appears again.
    folds = _assign_folds(point_ids, labels, has_weight & ~is_recurring, random_state)
    is_held_out = folds == np.arange(_FOLD_COUNT)[:, None]
    scores = _compute_held_out_scores(training_scores, score_folds, is_held_out, labels, weights, class_offsets)

    # Platt's label smoothing, 1/(n + 2), limits the confidence of a separable pair. Here n counts a recurring sample by
    # its weight, and any other once. The smoothing is divided among the other classes, since coupling sums it again.
    sample_counts = np.bincount(labels, np.where(is_recurring, weights, has_weight), class_count)
    smoothing = 1 / ((sample_counts + 2) * (np.count_nonzero(sample_counts) - 1))

    uniform_weights = _average_nonrecurring_weights(duplicates)
    class_samples = [start + np.flatnonzero(has_weight[start:stop]) for start, stop in pairwise(class_offsets)]
    first_labels, second_labels = list_class_pairs(class_count)
    slopes, biases = np.zeros((2, len(first_labels)))
    for pair, (first, second) in enumerate(zip(first_labels.tolist(), second_labels.tolist(), strict=True)):
        # A pair that lacks a class keeps A = B = 0.
        if sample_counts[first] and sample_counts[second]:
            indices = np.concatenate([class_samples[first], class_samples[second]])
            is_first = labels[indices] == first
            pair_scores = scores[np.where(is_first, second - 1, first), indices]
            targets = np.where(is_first, 1 - smoothing[first], smoothing[second])
            slopes[pair], biases[pair] = fit_sigmoid(pair_scores, targets, weights[indices], uniform_weights[indices])
    return -slopes, -biases


def _average_nonrecurring_weights(duplicates: DuplicateInfo) -> Floats:
    """Return the sample weights, with those of the samples that are not recurring replaced by their mean."""
    _, weights, is_recurring = duplicates
    nonrecurring_weights = weights[(weights > 0) & ~is_recurring]
    if len(nonrecurring_weights) and nonrecurring_weights.min() < nonrecurring_weights.max():
        return np.where(is_recurring, weights, nonrecurring_weights.mean())
    return weights


def _assign_folds(point_ids: Ints, labels: Ints, can_hold_out: Mask, random_state: np.random.RandomState) -> Ints:
    """Return each sample's fold, or -1 if it is never held out.

    The points are shuffled within each class and assigned round-robin, so the folds are stratified. All samples of one
    point get the same fold, since a duplicate in the training set would leak the held-out label.
    """
    candidates = np.flatnonzero(can_hold_out)
    _, first_occurrences = np.unique(point_ids[candidates], return_index=True)
    representatives = np.sort(candidates[first_occurrences])
    order = np.lexsort((random_state.permutation(len(representatives)), labels[representatives]))

    fold_by_point = np.full(len(point_ids), -1)
    fold_by_point[point_ids[representatives[order]]] = np.arange(len(representatives)) % _FOLD_COUNT
    return fold_by_point[point_ids]


def _compute_held_out_scores(
    training_scores: Floats,
    score_folds: FoldScorer,
    is_held_out: Mask,
    labels: Ints,
    weights: Floats,
    class_offsets: Ints,
) -> Floats:
    """Return a copy of `training_scores` in which each held-out sample has the scores of its fold's model."""
    # The folds start from the fit on all samples. A small C or gamma makes the scores far smaller than the margin, and
    # with a fixed tolerance the folds would then stop at once, and repeat the training scores.
    first_means, second_means = _compute_class_means(training_scores, weights, class_offsets)
    half_distance = np.nanmin(abs(first_means - second_means)) / 2
    tol = _FOLD_TOL_FRACTION * float(np.clip(half_distance, *_HALF_DISTANCE_RANGE))

    scores = training_scores.copy()
    pair_indices = get_pair_indices(len(training_scores) + 1)
    for is_test, fold_scores in zip(is_held_out, score_folds(is_held_out, tol), strict=True):
        # Holding out a few samples can change the intercept abruptly. So the fold's scores are shifted until, over its
        # training samples, the midpoint of the two classes' mean scores equals that of `training_scores`.
        fold_weights = np.where(is_test, 0, weights)
        first_shifts, second_shifts = _compute_class_means(training_scores - fold_scores, fold_weights, class_offsets)
        shifts = (first_shifts + second_shifts) / 2
        test_scores = fold_scores[:, is_test] + shifts[pair_indices[:, labels[is_test]]]

        # A fold that holds out a class's only sample has no model for its pairs, so the training scores remain.
        scores[:, is_test] = np.where(np.isnan(test_scores), training_scores[:, is_test], test_scores)
    return scores


def _compute_class_means(scores: Floats, weights: Floats, class_offsets: Ints) -> tuple[Floats, Floats]:
    """Return each pair's weighted mean score over its first class, and over its second; NaN for a class of weight 0."""
    class_count = len(class_offsets) - 1
    nonempty_classes = np.flatnonzero(np.diff(class_offsets))
    class_starts = class_offsets[nonempty_classes]
    weighted_sums = np.add.reduceat(np.where(weights > 0, scores * weights, 0), class_starts, axis=1)
    means = np.full((len(scores), class_count), np.nan)
    means[:, nonempty_classes] = weighted_sums / np.add.reduceat(weights, class_starts)

    first, second = list_class_pairs(class_count)
    return means[second - 1, first], means[first, second]


def fit_sigmoid(scores: Floats, targets: Floats, weights: Floats, uniform_weights: Floats) -> tuple[float, float]:
    """Return the slope > 0 and the bias of the sigmoid σ(slope·score + bias) that predicts the probabilities `targets`.

    All arrays have the shape (n_samples,). `uniform_weights` has the same sum as `weights`, but varies less. A few
    large weights would give the fit a high variance. So it uses `uniform_weights`, unless a score test shows that
    `weights` have a significantly different optimum. It then moves towards `weights`, further for a larger statistic.
    """
    slope, bias = _minimize_cross_entropy(scores, targets, uniform_weights)
    if (weights == uniform_weights).all():
        return slope, bias

    # Each sample's term in the change of the loss's gradient between the two weightings, of shape (2, n_samples).
    logits = slope * scores + bias
    weighted_errors = (weights - uniform_weights) / uniform_weights.sum() * (expit(logits) - targets)
    gradient_terms = weighted_errors * [logits, np.ones(len(scores))]
    gradient = gradient_terms.sum(axis=1)
    statistic = gradient @ np.linalg.pinv(gradient_terms @ gradient_terms.T, hermitian=True) @ gradient
    if not statistic > _SCORE_TEST_THRESHOLD:
        return slope, bias

    shrinkage = (_SCORE_TEST_THRESHOLD / statistic) ** 2
    return _minimize_cross_entropy(scores, targets, weights + shrinkage * (uniform_weights - weights))


@jit
def _minimize_cross_entropy(scores: Floats, targets: Floats, weights: Floats) -> tuple[float, float]:
    """Return the slope > 0 and the bias that minimize Σ weight·cross-entropy(target, σ(slope·score + bias)).

    This is Newton's method on standardized scores, with a step that is halved until the loss does not increase.
    """
    total_weight = 0.0
    mean = 0.0
    base_rate = 0.0
    variance = 0.0
    for i in range(len(scores)):
        total_weight += weights[i]
    for i in range(len(scores)):
        mean += weights[i] / total_weight * scores[i]
        base_rate += weights[i] / total_weight * targets[i]
    for i in range(len(scores)):
        variance += weights[i] / total_weight * (scores[i] - mean) ** 2
    # A small C gives small scores, so they are scaled to unit variance, unless they differ only by round-off.
    scale = math.sqrt(variance) if variance > (EQUALITY_RTOL * mean) ** 2 else 1.0

    slope = _MIN_SLOPE
    bias = math.log(base_rate / (1 - base_rate))
    slope_step = 0.0
    bias_step = 0.0
    best_loss = math.inf
    for _ in range(_MAX_NEWTON_EVALUATIONS):
        # Evaluate the loss, its gradient and its 2 × 2 Hessian at the end of the step.
        loss = 0.0
        slope_gradient = 0.0
        bias_gradient = 0.0
        slope_hessian = 0.0
        mixed_hessian = 0.0
        bias_hessian = 0.0
        for i in range(len(scores)):
            score = (scores[i] - mean) / scale
            weight = weights[i] / total_weight
            logit = (slope + slope_step) * score + bias + bias_step
            exp_term = math.exp(-abs(logit))  # at most 1, so nothing overflows
            loss += weight * (max(logit, 0.0) - targets[i] * logit + math.log1p(exp_term))
            error = weight * ((1.0 if logit > 0 else exp_term) / (1 + exp_term) - targets[i])  # σ(logit) − target
            curvature = weight * exp_term / (1 + exp_term) ** 2
            slope_gradient += error * score
            bias_gradient += error
            slope_hessian += curvature * score * score
            mixed_hessian += curvature * score
            bias_hessian += curvature

        if loss <= best_loss * (1 + EQUALITY_RTOL):
            slope += slope_step
            bias += bias_step
            best_loss = loss

            # The slope's step follows from Cramer's rule and its lower bound. The bias's step is optimal given that.
            numerator = mixed_hessian * bias_gradient - bias_hessian * slope_gradient
            determinant = slope_hessian * bias_hessian - mixed_hessian * mixed_hessian
            determinant += _DETERMINANT_REGULARIZATION * bias_hessian * bias_hessian
            slope_step = max(numerator / determinant, _MIN_SLOPE - slope)
            bias_step = -(bias_gradient + mixed_hessian * slope_step) / bias_hessian
        else:
            slope_step /= 2
            bias_step /= 2
        if not abs(slope_step) + abs(bias_step) > _NEWTON_STEP_TOL:
            break
    return slope / scale, bias - slope * mean / scale
