"""Solve several folds with one kernel for ascending values of C, each only until its test predictions are stable.

The decision values of a solution with a KKT violation of δ typically differ from the optimum's by less than δ, and
seldom by 10δ. A test sample's *decision margin* is the change in its decision values that could alter its predicted
class. If too many test samples of a fold have a decision margin below those errors, it is solved to a smaller δ.

Notation: β = y·α are the signed dual coefficients of a pair of classes, with y = +1 for its first class and −1 for its
second. K is the kernel matrix, b the intercept, Kβ + b the decision values, and y − Kβ the dual's negative gradient.

A solution's `beta` and `neg_gradient` have the layout of `SVC.dual_coef_`, with a column for each distinct row. Its
`certificate` has each pair's intercept and KKT violation. The *distinct rows* are the training rows after duplicates
are merged and rows of weight 0 are dropped. `data.merged.rows` has an input row for each of them, and
`data.merged.group` has each input row's index among them, or -1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._kernels.precomputed import take_rows
from .._numba.jit import jit
from .._svm.class_pairs import compute_class_scores, compute_pair_sums, get_pair_indices
from .._svm.dataset import Weighting
from .._svm.formulations import DualSolution
from .._svm.model import FittedModel
from .._svm.trainers import ClassifierTrainer, build_model
from .._svm.warm_start import compute_C_ratio
from .._utils.typing import Data, Floats, Ints
from .trainer import FoldTrainer

# The KKT violation to which every fold is solved first.
_INITIAL_TOL = 0.01
# The smallest violation that is tried. Below it round-off decides the predictions, and only an ordinary fit reproduces
# those of an ordinary fit.
_MIN_TOL = 1e-7
# A refinement solves to this fraction of the largest acceptable violation, since the decision margins will change.
_TOL_SAFETY_FACTOR = 0.7
# One refinement divides the tolerance by at most this factor.
_MAX_TOL_REDUCTION = 100

# The error of a decision value seldom exceeds this multiple of the violation.
_MAX_ERROR_FACTOR = 10
# The largest fraction of a fold's test weight whose decision margin may be below the violation.
_MAX_UNSTABLE_FRACTION = 0.004
# The largest variance of the mean accuracy over the folds, from samples whose decision margin is below
# _MAX_ERROR_FACTOR violations. Each may become right or wrong, so it contributes its squared fraction of the weight.
_MAX_ACCURACY_VARIANCE = 2e-5

# The largest violation if a scorer uses the decision values or probabilities, and not only the predicted labels.
_DECISION_VALUE_TOL = 1e-3
# To preserve their ranking, the violation is also limited to this fraction of the narrowest interval that contains
# one in _RANKING_WINDOW_DIVISOR of the distinct decision values.
_RANKING_TOL_FRACTION = 0.05
_RANKING_WINDOW_DIVISOR = 20

# The number of kernel values and decision values in one chunk of test samples.
_CHUNK_ENTRIES = 2**20

# A `decisions` array has shape (n_test_samples, 2), with these columns.
_PREDICTION = 0  # the index of the predicted class
_MARGIN = 1  # the decision margin


class Fold(NamedTuple):
    """One split of the cross-validation."""

    train: Ints  # sample indices
    test: Ints
    accuracy_weights: Floats | None  # the weights of the test samples if accuracy is the only metric, and else None
    n_folds: int  # in the whole cross-validation

    def mask_training_weights(self, sample_weight: Floats) -> Floats:
        """Return each sample's weight times its number of occurrences in `train`, which is 0 for the other samples."""
        return sample_weight * np.bincount(self.train, minlength=len(sample_weight))


@dataclass
class FoldSolution:
    """An approximate solution of one fold at one C, with its predictions for the fold's test samples."""

    trainer: ClassifierTrainer  # on all samples; those outside the fold's training set have an upper bound of 0
    fold: Fold
    weighting: Weighting  # the fold's class weights and upper bounds on α
    dual_solution: DualSolution  # Its arrays are overwritten when the path solves the next C.
    is_stored_matrix_accurate: bool  # whether the stored kernel matrix has enough precision for this β
    needs_decision_values: bool  # whether the decision values must be accurate, and not only the predicted classes
    are_decision_values_requested: bool = False  # whether a scorer has asked for them

    @cached_property
    def model(self) -> FittedModel:
        """The support vectors and coefficients, which can compute decision values."""
        trainer = self.trainer
        kernel_operator = trainer.solver.kernel_operator
        return build_model(trainer.data, trainer.kernel, kernel_operator, self.weighting, self.dual_solution)

    @cached_property
    def calibrated_model(self) -> FittedModel:
        """The model with the parameters of Platt scaling, which can also compute probabilities."""
        with np.errstate(all="ignore"):
            return self.trainer.build_fitted_state(self.weighting, self.dual_solution)[0]

    @cached_property
    def X_test(self) -> Data:
        """The fold's test samples, from the validated X."""
        return take_rows(self.trainer.data.X, self.fold.test)

    @property
    def predictions(self) -> Ints:
        """The index of the predicted class of each test sample."""
        return self._decisions[:, _PREDICTION].astype(np.intp)

    def compute_acceptable_violation(self) -> float:
        """Return the largest KKT violation at which the fold's test score is expected to match the optimum's."""
        margins = self._decisions[:, _MARGIN]
        if self.fold.accuracy_weights is not None:
            return _compute_accuracy_tol(margins, self.fold.accuracy_weights, self.fold.n_folds)

        # An arbitrary scorer may be sensitive to any single sample, so every prediction must be stable.
        prediction_tol = float(margins.min()) / _MAX_ERROR_FACTOR
        if self.needs_decision_values:
            return min(prediction_tol, self._compute_ranking_tol())
        return prediction_tol

    def _compute_ranking_tol(self) -> float:
        """Return the largest KKT violation for a scorer that sums or ranks decision values, as ROC AUC does.

        Decision values can cluster at any level: samples far from every support vector all have about the intercept.
        With two classes, the violation must be small relative to the width of the densest cluster.
        """
        if len(self.dual_solution.beta) > 1:  # β has n_classes − 1 rows.
            return _DECISION_VALUE_TOL

        signs = 2 * self.predictions - 1
        sorted_values = np.unique(signs * self._decisions[:, _MARGIN])
        window = max(3, len(sorted_values) // _RANKING_WINDOW_DIVISOR)
        if len(sorted_values) <= window:
            return _DECISION_VALUE_TOL
        min_window_width = (sorted_values[window:] - sorted_values[:-window]).min()
        return min(_DECISION_VALUE_TOL, _RANKING_TOL_FRACTION * min_window_width)

    @cached_property
    def _decisions(self) -> Floats:
        """The predicted class and the decision margin of each test sample, in shape (n_test_samples, 2)."""
        data = self.trainer.data
        weights = self.fold.accuracy_weights
        # Each test sample's index among the solver's deduplicated samples, or −1 if the solver does not have it.
        solver_indices = data.merged.group[self.fold.test]
        if weights is None or weights[solver_indices < 0].any():
            return self.model.compute_scores(self.X_test, self._compute_decisions)

        # The solver maintains the gradient of the test samples too, precisely enough for accuracy but not for ranking.
        # It gives the decision values of the pairs with a sample's true class, which suffice if that class wins all.
        decisions = np.empty((len(solver_indices), 2))
        _compute_decisions_from_gradient(
            self.dual_solution.neg_gradient,
            self.dual_solution.certificate.intercept,
            get_pair_indices(len(data.classes)),
            solver_indices,
            data.labels[self.fold.test],
            decisions,
        )
        undetermined = np.flatnonzero(~(decisions[:, _MARGIN] > 0))  # This includes NaN margins.
        if len(undetermined):
            decisions[undetermined] = self._compute_decisions_from_kernel(self.fold.test[undetermined])
        return decisions

    def _compute_decisions_from_kernel(self, sample_indices: Ints) -> Floats:
        """Return the `decisions` of these samples from all class pairs, using the stored kernel matrix if possible."""
        data = self.trainer.data
        solver = self.trainer.solver
        matrix = solver.matrix
        if matrix is None or not self.is_stored_matrix_accurate:
            return self.model.compute_scores(take_rows(data.X, sample_indices), self._compute_decisions)

        class_sizes = np.bincount(solver.labels, minlength=len(data.classes))
        beta = self.dual_solution.beta.astype(matrix.dtype)
        intercept = self.dual_solution.certificate.intercept
        sign = -1 if len(beta) == 1 else 1  # With two classes, a positive decision value means the second class.
        chunk_size = 1 + _CHUNK_ENTRIES // (len(matrix) + len(intercept))
        matrix_rows = data.merged.group[sample_indices]

        decisions = []
        for start in range(0, len(matrix_rows), chunk_size):
            kernel_rows = matrix[matrix_rows[start : start + chunk_size]]
            pair_scores = sign * (compute_pair_sums(beta, class_sizes, kernel_rows.T).T + intercept)
            decisions.append(self._compute_decisions(pair_scores))
        return np.concatenate(decisions)

    def _compute_decisions(self, pair_scores: Floats) -> Floats:
        """Convert decision values of shape (n_samples, n_pairs), with the signs of `SVC`, to a `decisions` array."""
        n_classes = len(self.trainer.data.classes)
        decisions = np.empty((len(pair_scores), 2))
        if n_classes == 2:
            decisions[:, _PREDICTION] = pair_scores[:, 0] >= 0
            decisions[:, _MARGIN] = abs(pair_scores[:, 0])
        else:
            class_scores = compute_class_scores(pair_scores, n_classes, self.trainer.estimator.break_ties)
            _compute_vote_decisions(np.ascontiguousarray(pair_scores), class_scores, decisions)
        return decisions


def _compute_accuracy_tol(margins: Floats, weights: Floats, n_folds: int) -> float:
    """Return the largest KKT violation at which a fold's weighted accuracy is stable.

    `margins` and `weights` are the decision margins and the weights of its test samples. The samples with the smallest
    margins may be unstable, up to `_MAX_UNSTABLE_FRACTION` under a typical error, and up to `_MAX_ACCURACY_VARIANCE`
    under the largest expected error. The margin of the first sample beyond each limit bounds that error.
    """
    if not weights.any():
        return np.inf

    order = margins.argsort()
    weight_fractions = weights[order] / weights.sum()
    sorted_margins = np.append(margins[order], np.inf)  # The last applies if all samples are within a limit.
    typical_error_index = weight_fractions.cumsum().searchsorted(_MAX_UNSTABLE_FRACTION)
    max_error_index = (weight_fractions * weight_fractions).cumsum().searchsorted(_MAX_ACCURACY_VARIANCE * n_folds)
    return float(min(sorted_margins[typical_error_index], sorted_margins[max_error_index] / _MAX_ERROR_FACTOR))


@jit
def _compute_decisions_from_gradient(
    neg_gradient: Floats, intercept: Floats, pair_indices: Ints, solver_indices: Ints, labels: Ints, decisions: Floats
) -> None:
    """Fill `decisions` from the class pairs that include each test sample's true class, which is in `labels`.

    `neg_gradient` has one row for each of the n_classes − 1 other classes, and a sample's column is in
    `solver_indices`. `pair_indices[row, label]` is the index of the corresponding pair in `intercept`.

    A sample's functional margin in a pair is y·(Kβ + b) = 1 + y·(b − neg_gradient). If the smallest is positive, the
    true class is predicted. If not, and there are more than two classes, the prediction is undetermined: the decision
    margin is then not positive, or NaN.
    """
    is_binary = len(neg_gradient) == 1
    for i in range(len(solver_indices)):
        label = labels[i]
        min_margin = np.inf
        for row in range(len(neg_gradient)):
            y = 1.0 if row >= label else -1.0  # The rows from `label` on are pairs in which it is the first class.
            margin = 1 + y * (intercept[pair_indices[row, label]] - neg_gradient[row, solver_indices[i]])
            if margin < min_margin or np.isnan(margin):
                min_margin = margin

        if is_binary and min_margin < 0:
            decisions[i, _PREDICTION] = 1 - label
            decisions[i, _MARGIN] = -min_margin
        else:
            decisions[i, _PREDICTION] = label
            decisions[i, _MARGIN] = min_margin


@jit
def _compute_vote_decisions(pair_scores: Floats, class_scores: Floats, decisions: Floats) -> None:
    """Fill `decisions` with the result of each sample's one-vs-one vote, and its decision margin.

    `pair_scores` has shape (n_samples, n_pairs), and is positive where a pair votes for its first class.
    `class_scores` has shape (n_samples, n_classes): vote counts, plus a term in (−⅓, ⅓) if ties are broken.

    The decision margin is the smallest absolute score of a pair whose reversal would take a vote from the predicted
    class, or would let another class tie with it. It is at most the difference by which a tie was broken.
    """
    n_classes = class_scores.shape[1]
    for i in range(len(pair_scores)):
        votes = class_scores[i]
        predicted = 0
        for label in range(n_classes):
            if votes[label] > votes[predicted]:
                predicted = label
        max_votes = round(votes[predicted])
        has_tie_break_term = votes[predicted] != max_votes
        # A class above this threshold has at least max_votes − 1 votes. None can tie with a class that wins every pair.
        runner_up_threshold = np.inf if max_votes == n_classes - 1 else max_votes - 1.5

        margin = np.inf
        pair = 0
        for first in range(n_classes):
            if first != predicted and round(votes[first]) == max_votes and has_tie_break_term:
                margin = min(margin, votes[predicted] - votes[first])
            for second in range(first + 1, n_classes):
                winner, loser = (first, second) if pair_scores[i, pair] > 0 else (second, first)
                if winner == predicted or (loser != predicted and votes[loser] > runner_up_threshold):
                    margin = min(margin, abs(pair_scores[i, pair]))
                pair += 1

        decisions[i, _PREDICTION] = predicted
        decisions[i, _MARGIN] = margin


class RegularizationPath:
    """Solves `folds` with the kernel of `trainer` for a sequence of C.

    Each call of `solve` is warm-started from the previous one, which works best if C is ascending.
    """

    def __init__(self, trainer: ClassifierTrainer, folds: Sequence[Fold]) -> None:
        self._trainer = trainer
        self._folds = folds
        self._training_weights = [fold.mask_training_weights(trainer.data.weights) for fold in folds]
        self._fold_trainer = FoldTrainer(trainer.solver, len(folds))
        self._needs_decision_values = True  # This is assumed until the scorers have run once.
        self._previous_C = np.nan
        self._previous_solutions: list[FoldSolution | None] = []

    def solve(self, C: float) -> list[FoldSolution | None]:
        """Return each fold's solution at `C`, which is valid until the next call.

        All folds are solved to `_INITIAL_TOL`, and those with unstable test predictions are refined to smaller
        tolerances. A fold gets None if the solver misses a tolerance, or if it is still unstable at `_MIN_TOL`.
        """
        data = self._trainer.data
        class_weight = self._trainer.estimator.class_weight
        weightings = [data.compute_weighting(C, class_weight, weights) for weights in self._training_weights]
        # `distinct_box` is the upper bound on α for each distinct row: C times its total weight in the fold.
        upper_bounds = np.array([weighting.distinct_box for weighting in weightings])
        C_ratio = compute_C_ratio(self._previous_C, C)
        self._previous_C = C

        scored_solutions = [solution for solution in self._previous_solutions if solution is not None]
        if scored_solutions:
            self._needs_decision_values = any(solution.are_decision_values_requested for solution in scored_solutions)
        solutions: list[FoldSolution | None] = [None] * len(self._folds)
        self._previous_solutions = solutions

        tol = _INITIAL_TOL
        pending_folds = list(range(len(self._folds)))
        while pending_folds:
            # Solve the pending folds from their previous solutions, which this overwrites.
            self._fold_trainer.fit(upper_bounds, np.array(pending_folds), C_ratio, tol)

            required_tols = {}  # by the index of each fold that must be refined
            for fold_index in pending_folds:
                solution = self._build_solution(fold_index, weightings[fold_index])
                violation = solution.dual_solution.certificate.violation.max()
                if not violation <= tol:  # This includes NaN.
                    continue
                acceptable_violation = solution.compute_acceptable_violation()
                if violation <= acceptable_violation:
                    solutions[fold_index] = solution
                elif tol > _MIN_TOL:
                    required_tols[fold_index] = acceptable_violation

            pending_folds = list(required_tols)
            C_ratio = 1.0  # The new C over the previous one: a refinement keeps C.
            tol = max(_TOL_SAFETY_FACTOR * min(required_tols.values(), default=0), tol / _MAX_TOL_REDUCTION, _MIN_TOL)
        return solutions

    def _build_solution(self, fold_index: int, weighting: Weighting) -> FoldSolution:
        """Wrap the fold trainer's current solution of one fold."""
        return FoldSolution(
            self._trainer,
            self._folds[fold_index],
            weighting,
            self._fold_trainer.get_solution(fold_index),
            self._fold_trainer.is_solved_from_stored_kernel(fold_index),
            self._needs_decision_values,
        )
