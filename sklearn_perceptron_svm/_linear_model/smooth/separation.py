"""Detect complete or quasi-complete separation, under which unpenalised logistic regression has no minimum.

The classes are separated if some direction in parameter space increases a sample's true-class score against another
class, and decreases no sample's (Albert and Anderson). The coefficients then diverge along that direction. Only a
linear programme can always find it, so this module tests for the usual symptoms during a fit.

An iteration is flat if its predicted relative decrease of the objective is at most `tol`. The probabilities of an
iterate are those of each class, or for a binary problem those of each sample's incorrect class.

An iterate's `value` is the objective. `has_exact_hessian` says that the iteration used the full Hessian of all samples,
as Newton's method does.
"""

import math
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from .objective import Iterate, Objective

# If a minimum exists, Newton's method reaches it in two or three flat iterations. More than this many suggest none.
_SUSPECT_FLAT_ITERATIONS = 10
# More flat Newton iterations than this are taken as separation. Fewer can be due to an extreme outlier in X.
_MAX_FLAT_ITERATIONS = 40
# The recent decrease of the objective is measured over this many iterations.
_WINDOW_SIZE = 10
# Divergence needs a log-probability that has fallen by this much, which divides the probability by 20,
_MIN_LOG_DECREASE = 3.0
# while none has risen by more than this fraction of that amount.
_MAX_INCREASE_FRACTION = 0.02
# Every sample is classified correctly, with a margin, if its true class has a probability above 0.6.
_MIN_TRUE_PROBABILITY = 0.6
_MAX_ERROR_PROBABILITY = 0.4


class SeparationDetector:
    """Monitors the iterates of one unpenalised fit."""

    def __init__(self, objective: Objective, tol: float) -> None:
        self.objective = objective
        self.tol = tol
        self.objective_values: list[float] = []
        self.plateau_start: Iterate | None = None  # the iterate against which divergence is measured

    def detect_separation(self, iterate: Iterate, n_flat_iterations: int, has_exact_hessian: bool) -> bool:
        """Record an iteration, and return whether there is no minimum and little to gain from further iterations.

        `n_flat_iterations` counts the consecutive flat iterations up to and including this one.
        """
        self.objective_values.append(iterate.value)
        if self._are_all_samples_correct(iterate):
            return True
        if has_exact_hessian and n_flat_iterations > _MAX_FLAT_ITERATIONS:
            return True

        is_flat = n_flat_iterations > 0
        recent_decrease = math.inf
        if len(self.objective_values) > _WINDOW_SIZE:
            recent_decrease = self.objective_values[-1 - _WINDOW_SIZE] - iterate.value

        is_slow = is_flat or recent_decrease <= math.sqrt(self.tol) * self.objective_values[0]
        if is_slow and self._has_separating_feature:
            return True

        # With an inexact Hessian, flat iterations prove nothing, so examine the probabilities on the plateau.
        is_on_plateau = is_flat or recent_decrease <= _WINDOW_SIZE * self.tol * iterate.value
        if has_exact_hessian or not is_on_plateau:
            self.plateau_start = None
            return False
        return self._detect_divergence(iterate)

    def is_stopped_by_roundoff(self, n_flat_iterations: int, has_exact_hessian: bool) -> bool:
        """Return whether a fit that makes no more progress was still diverging, and only round-off stopped it."""
        return has_exact_hessian and n_flat_iterations > _SUSPECT_FLAT_ITERATIONS

    def _detect_divergence(self, iterate: Iterate) -> bool:
        """Return whether some probability has fallen sharply since `plateau_start`, while none has risen.

        Probabilities below `tol` may rise. After each sharp fall, `plateau_start` advances to `iterate`.
        """
        if self.plateau_start is None:
            self.plateau_start = iterate
        log_decreases = np.log(self.plateau_start.probabilities / iterate.probabilities)
        if log_decreases.max() < _MIN_LOG_DECREASE:
            return False

        self.plateau_start = iterate
        max_log_increase = -log_decreases.min(where=iterate.probabilities > self.tol, initial=0)
        return bool(max_log_increase < _MAX_INCREASE_FRACTION * _MIN_LOG_DECREASE)

    def _are_all_samples_correct(self, iterate: Iterate) -> bool:
        """Return whether `iterate` classifies every sample correctly, which proves complete separation."""
        if self.objective.n_outputs == 1:
            return bool(iterate.probabilities.max() < _MAX_ERROR_PROBABILITY)
        true_probabilities = iterate.probabilities[self.objective.labels, np.arange(self.objective.n_samples)]
        return bool(true_probabilities.min() > _MIN_TRUE_PROBABILITY)

    @cached_property
    def _has_separating_feature(self) -> bool:
        """Whether a non-zero feature is ≥ 0 in one class and ≤ 0 in all others, or the reverse.

        That class's coefficient for it then diverges. An example is a word that never occurs in some class.
        """
        X = self.objective.X
        n_samples = self.objective.n_samples
        class_indicator = sp.csr_array((np.ones(n_samples), (self.objective.labels, np.arange(n_samples))))
        # Sample counts of shape (n_classes, n_features).
        n_positive = sp.csr_array(class_indicator @ (X > 0)).toarray()
        n_negative = sp.csr_array(class_indicator @ (X < 0)).toarray()

        # The samples whose loss grows if the class's coefficient decreases, and if it increases.
        n_opposing_decrease = n_positive + n_negative.sum(axis=0) - n_negative
        n_opposing_increase = n_negative + n_positive.sum(axis=0) - n_positive
        is_unopposed = np.minimum(n_opposing_decrease, n_opposing_increase) == 0
        is_nonzero_feature = (n_positive + n_negative).any(axis=0)
        return bool((is_unopposed & is_nonzero_feature).any())
