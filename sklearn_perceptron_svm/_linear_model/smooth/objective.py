"""The objective of penalised logistic regression, with its gradient:

    l1·‖w‖₁ + l2·½‖w‖² + Σᵢ sample_weight[i]·cross_entropy(sample i)

An output is one linear score w·x + b. A binary problem has one output and uses the sigmoid. A multiclass problem has
one output per class and uses the softmax. The intercepts b are not penalised.

Parameters and gradients have shape (n_features + 1, n_outputs), with the intercepts in the last row. Scores and
probabilities have shape (n_outputs, n_samples), so that inner loops run over contiguous samples.

With several outputs, `probabilities[k, i]` is the predicted probability of class k for sample i. With one output, the
single row holds the probability of each sample's *incorrect* class, which keeps its digits when it is near 0.

`get_column_index(indices, start, entry)` is the column of an entry in the row that begins at `start`.
"""

import math
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..._numba.jit import jit
from ..._utils.parallel import map_in_parallel
from ..._utils.tolerances import TINY
from ..._utils.typing import Floats, Ints, Matrix
from ..rows import FlatRows, add_row_term, flatten_rows, get_column_index
from .losses import compute_sigmoid_loss, compute_softmax_loss

# Costs are in units of the time to process one entry of a dense X.
# The cost of one stored entry of a sparse X.
_SPARSE_ENTRY_COST = 4
# The cost of turning one score into a probability and a loss.
_SCORE_COST = 10
# The target cost of a block of samples, which is one task for the thread pool.
_BLOCK_COST = 1_000_000
# An evaluation that costs more than this is split into at least two blocks.
_MIN_PARALLEL_COST = 350_000
# Each block returns a whole gradient. To amortise that, it must cost at least this much per parameter.
_MIN_BLOCK_COST_PER_PARAMETER = 16
# The minimum number of samples in a block.
_MIN_BLOCK_SIZE = 64


class Penalty(NamedTuple):
    """The coefficients of the penalty l1·‖w‖₁ + l2·½‖w‖²."""

    l1: float
    l2: float

    def compute_l1_change(self, parameters: Floats, step: Floats) -> float:
        """Return the change in the L1 term from `parameters` to `parameters + step`, without the intercepts."""
        if not self.l1:
            return 0.0
        coef = parameters[:-1]
        return self.l1 * float(np.sum(np.abs(coef + step[:-1]) - np.abs(coef)))


class Iterate(NamedTuple):
    """A parameter array, with the objective evaluated there."""

    parameters: Floats
    value: float
    gradient: Floats  # of the smooth part of the objective: everything but the L1 term
    probabilities: Floats  # multiclass: of each class; binary: of each sample's incorrect class


class Objective:
    """The objective on one training set.

    Parameters
    ----------
    X : ndarray or CSR array of shape (n_samples, n_features)
    labels : ndarray of shape (n_samples,)
        Class indices in range(n_classes). Every class occurs.
    sample_weight : ndarray of shape (n_samples,)
        Positive weights.
    n_classes : int
    penalty : Penalty
    fit_intercept : bool
        If False, the gradient of the intercepts is reported as 0, so they stay at 0.

    Attributes
    ----------
    X_rows : the arrays (data, indices, indptr) of X for compiled loops; indices is None if X is dense
    n_inputs : n_features + 1, which counts the constant input of the intercept
    evaluation_cost : the estimated cost of `evaluate`, in units of the time to process one entry of a dense X
    """

    def __init__(
        self, X: Matrix, labels: Ints, sample_weight: Floats, n_classes: int, penalty: Penalty, fit_intercept: bool
    ) -> None:
        self.X = X
        self.X_rows = flatten_rows(X)
        self.labels = labels
        self.sample_weight = sample_weight
        self.penalty = penalty
        self.fit_intercept = fit_intercept

        self.n_samples = len(labels)
        self.n_classes = n_classes
        self.n_inputs = X.shape[1] + 1
        self.n_outputs = 1 if n_classes == 2 else n_classes
        self.parameter_shape = (self.n_inputs, self.n_outputs)
        self.n_parameters = math.prod(self.parameter_shape)

        self.evaluation_cost = self._estimate_evaluation_cost()
        self._blocks = self._partition_samples()

    def evaluate(self, parameters: Floats) -> Iterate:
        """Compute the value, the gradient and the probabilities at `parameters`, one block of samples per task."""
        probabilities = np.empty((self.n_outputs, self.n_samples))
        evaluate_block = self._evaluate_sigmoid_block if self.n_outputs == 1 else self._evaluate_softmax_block
        block_results = map_in_parallel(lambda block: evaluate_block(block, parameters, probabilities), self._blocks)

        value, gradient = block_results[0]
        for block_loss, block_gradient in block_results[1:]:
            value += block_loss
            gradient += block_gradient

        value += _add_penalty(parameters[:-1].ravel(), self.penalty.l1, self.penalty.l2, gradient.ravel())
        if not self.fit_intercept:
            gradient[-1] = 0
        return Iterate(parameters, value, gradient, probabilities)

    def compute_null_parameters(self) -> Floats:
        """Return the parameters of the null model: zero coefficients, and intercepts that predict the class priors."""
        parameters = np.zeros(self.parameter_shape)
        if not self.fit_intercept:
            return parameters

        log_class_totals = np.log(np.bincount(self.labels, self.sample_weight))
        if self.n_outputs == 1:
            parameters[-1] = log_class_totals[1] - log_class_totals[0]
        else:
            parameters[-1] = log_class_totals - log_class_totals.mean()
        return parameters

    def compute_null_value(self) -> float:
        """Return the objective at `compute_null_parameters()`, without reading X."""
        class_totals = np.bincount(self.labels, self.sample_weight)
        if self.fit_intercept:
            inverse_probabilities = class_totals.sum() / class_totals
        else:
            inverse_probabilities = np.full(len(class_totals), len(class_totals))
        return float(class_totals @ np.log(inverse_probabilities))

    def subsample(self, stride: int) -> Objective:
        """Return an estimate of this objective from every `stride`-th sample, with `stride` times its weight."""
        X = self.X[::stride].copy()
        labels = self.labels[::stride].copy()
        sample_weight = stride * self.sample_weight[::stride]
        return Objective(X, labels, sample_weight, self.n_classes, self.penalty, self.fit_intercept)

    def compute_feature_moments(self, weights: Floats) -> Floats:
        """Return Σᵢ weights[i]·X[i, j] and Σᵢ weights[i]·X[i, j]², in an array of shape (2, n_features)."""

        def compute_block_moments(block: slice) -> Floats:
            moments = np.zeros((2, self.X.shape[1]))
            _add_feature_moments(self._get_block_rows(block), weights[block], moments[0], moments[1])
            return moments

        block_moments = map_in_parallel(compute_block_moments, self._blocks)
        return sum(block_moments[1:], start=block_moments[0])

    @cached_property
    def is_nonnegative(self) -> bool:
        """Whether X has no negative entry. Testing the first 100 entries usually spares a signed X the full scan."""
        data, _, _ = self.X_rows
        return bool(data[:100].min(initial=0) >= 0 and data.min(initial=0) >= 0)

    @cached_property
    def feature_mean_squares(self) -> Floats:
        """The weighted mean of x² for each feature."""
        return self.compute_feature_moments(self.sample_weight)[1] / self.sample_weight.sum()

    @cached_property
    def leverage_scores(self) -> Floats:
        """Each sample's approximate leverage xᵀD⁻¹x, with D the diagonal of XᵀWX + l2·I and W the sample weights.

        It is large for an outlier, and for a sample with a rare feature.
        """
        total_weight = self.sample_weight.sum()
        # `TINY` is 1e-300, which prevents division by 0.
        inverse_diagonal = 1 / (total_weight * self.feature_mean_squares + self.penalty.l2 + TINY)
        leverage_scores = np.full(self.n_samples, 1 / total_weight)  # the term of the intercept

        def add_block_scores(block: slice) -> None:
            _add_weighted_squared_norms(self._get_block_rows(block), inverse_diagonal, leverage_scores[block])

        map_in_parallel(add_block_scores, self._blocks)
        return leverage_scores

    def _estimate_evaluation_cost(self) -> float:
        entry_cost = 1 if isinstance(self.X, np.ndarray) else _SPARSE_ENTRY_COST
        # The outputs share one pass over X, so each one after the first adds only a quarter of the cost.
        product_cost = self.X.size * (self.n_outputs + 3) / 4 * entry_cost
        return product_cost + _SCORE_COST * self.n_samples * self.n_outputs

    def _partition_samples(self) -> list[slice]:
        """Split the samples into contiguous blocks of equal size: either one block or an even number.

        Each block is one task for the thread pool, and an even number divides equally between two threads. The number
        depends only on the data, so the round-off in the sums does not depend on the thread count.
        """
        target_count = self.evaluation_cost / _BLOCK_COST
        if self.evaluation_cost > _MIN_PARALLEL_COST:
            target_count = max(target_count, 2)
        max_count = min(
            self.evaluation_cost / (_MIN_BLOCK_COST_PER_PARAMETER * self.n_parameters),
            self.n_samples / _MIN_BLOCK_SIZE,
        )
        n_blocks = max(2 * round(min(target_count, max_count) / 2), 1)

        offsets = np.linspace(0, self.n_samples, n_blocks + 1, dtype=int)
        return [slice(start, stop) for start, stop in pairwise(offsets.tolist())]

    def _get_block_rows(self, block: slice) -> FlatRows:
        """Return a view of `X_rows` that holds only the samples in `block`."""
        data, indices, indptr = self.X_rows
        return FlatRows(data, indices, indptr[block.start : block.stop + 1])

    @cached_property
    def _block_matrices(self) -> dict[int, Matrix]:
        """`X[block]` by `block.start`. It is cached because slicing a sparse matrix copies it."""
        if len(self._blocks) == 1:
            return {0: self.X}
        return {block.start: self.X[block] for block in self._blocks}

    def _evaluate_sigmoid_block(self, block: slice, parameters: Floats, probabilities: Floats) -> tuple[float, Floats]:
        """Return the binary loss of the samples in `block` and its gradient, and fill `probabilities[:, block]`."""
        gradient = np.zeros(self.parameter_shape)
        # This overwrites `probabilities[0, block]`, and adds the loss's gradient to `gradient`.
        loss = compute_sigmoid_loss(
            self._get_block_rows(block),
            self.labels[block],
            self.sample_weight[block],
            parameters.ravel(),
            probabilities[0, block],
            gradient.ravel(),
        )
        return loss, gradient

    @np.errstate(all="ignore")  # The line search rejects a step that overflows.
    def _evaluate_softmax_block(self, block: slice, parameters: Floats, probabilities: Floats) -> tuple[float, Floats]:
        """Return the softmax loss of the samples in `block` and its gradient, and fill `probabilities[:, block]`."""
        X = self._block_matrices[block.start]
        gradient = np.zeros(self.parameter_shape)
        scores = np.ascontiguousarray(parameters[:-1].T @ X.T)
        # This overwrites `probabilities[:, block]`, and adds the intercepts' gradient to `gradient[-1]`.
        loss = compute_softmax_loss(
            scores,
            parameters[-1],
            self.labels[block],
            self.sample_weight[block],
            probabilities,
            block.start,
            gradient[-1],
        )
        score_gradient = scores  # `compute_softmax_loss` has overwritten the scores with ∂loss/∂score.
        gradient[:-1] = (score_gradient @ X).T
        return loss, gradient


@jit
def _add_penalty(coef: Floats, l1: float, l2: float, gradient: Floats) -> float:
    """Add the gradient of the L2 term to `gradient`, and return the value of the whole penalty."""
    penalty = 0.0
    for i in range(len(coef)):
        gradient[i] += l2 * coef[i]
        penalty += (l1 + l2 / 2 * abs(coef[i])) * abs(coef[i])
    return penalty


@jit
def _add_feature_moments(X_rows: FlatRows, weights: Floats, sums: Floats, squared_sums: Floats) -> None:
    """Add Σᵢ weights[i]·X[i, j] to `sums[j]` and Σᵢ weights[i]·X[i, j]² to `squared_sums[j]`."""
    data, indices, indptr = X_rows
    for sample in range(len(weights)):
        start = indptr[sample]
        weight = weights[sample]
        for entry in range(start, indptr[sample + 1]):
            feature = get_column_index(indices, start, entry)
            value = data[entry]
            sums[feature] += weight * value
            squared_sums[feature] += weight * value * value


@jit
def _add_weighted_squared_norms(X_rows: FlatRows, feature_weights: Floats, squared_norms: Floats) -> None:
    """Add Σⱼ feature_weights[j]·X[i, j]² to `squared_norms[i]`."""
    data, indices, indptr = X_rows
    for sample in range(len(squared_norms)):
        total = 0.0
        for entry in range(indptr[sample], indptr[sample + 1]):
            feature = get_column_index(indices, indptr[sample], entry)
            # This is total + term. `indices` is None for a dense X, whose sum alone is allowed to vectorise: that of a
            # sparse row would need slow gather instructions.
            total = add_row_term(indices, total, feature_weights[feature] * data[entry] ** 2)
        squared_norms[sample] += total
