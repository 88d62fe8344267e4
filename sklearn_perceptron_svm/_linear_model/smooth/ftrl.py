"""Online logistic regression for `partial_fit`, by McMahan's FTRL-Proximal.

Each sample makes one stochastic gradient step on l1·‖w‖₁ + l2·½‖w‖² + Σ sample_weight·cross-entropy. The learning rates
are AdaGrad's, proportional to eta0 / √Σ gradient² for each feature, so a rare feature keeps a large rate. They are
divided by the root mean square norm of the samples, so that the same eta0 suits data of any overall scale.

The penalty counts once against all samples seen, as in `fit`, so a sample changes only the coefficients of its non-zero
features. A coefficient stays at zero until its accumulated gradient exceeds l1 in magnitude.

The state of the features is an array of shape (2·n_outputs + 1, n_features + 1), with the intercept as the last column:

    rows [0, n_outputs)              the coefficients of each output
    rows [n_outputs, 2·n_outputs)    their subgradients of the L1 term, in [−l1, l1]
    the last row                     AdaGrad's accumulator: Σ gradient² over all outputs and samples

A sample's error is the gradient of its weighted loss in its scores, sample_weight·(probabilities − one-hot label). The
intercept's input is 1, so its accumulator is the sum of the squared errors.

An *output* is one linear score: there is one for two classes, and otherwise one per class.

`get_column_index(indices, start, entry)` is the column of an entry in the row that begins at `start`.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._numba.jit import jit, jit_inline
from ..._utils.shuffling import draw_permutation
from ..._utils.typing import Floats, Ints
from ..dataset import LinearDataset
from ..rows import OVERFLOW_MESSAGE, FlatRows, compute_row_score, flatten_rows, get_column_index, reorder_short_rows
from .objective import Penalty

# A factor on every learning rate, which makes eta0=1 a good default for standardised features and for text.
_BASE_LEARNING_RATE = 2.0
# Coefficients that the user assigned are treated as if they had been learned from this many misclassified samples.
_PSEUDO_ERRORS_FOR_ASSIGNED_COEF = 100


class StreamStatistics(NamedTuple):
    """Totals over the samples seen. Pickles store them as a plain tuple, so the order of the fields is fixed."""

    # Σ error². Before the first batch it is an estimate for the initial coefficients, which reduces the first steps.
    squared_error_sum: float = 0.0
    n_samples_seen: int = 0
    squared_norm_sum: float = 0.0  # Σ ‖x‖², including the intercept's input
    initial_accumulator: float = 0.0  # added to every feature's accumulator
    n_pseudo_errors: int = 1  # fictitious samples with maximal error, which bound the first steps

    def reset(self, parameters: Floats) -> StreamStatistics:
        """Return the statistics for a new feature state that starts from `parameters`.

        Only `squared_error_sum` carries over. Non-zero parameters without one were assigned by the user, and get
        pseudo-errors so that the first few samples do not overwrite them.
        """
        if parameters.any() and not self.squared_error_sum:
            return StreamStatistics(n_pseudo_errors=_PSEUDO_ERRORS_FOR_ASSIGNED_COEF)
        return StreamStatistics(self.squared_error_sum)


class _UpdateRule(NamedTuple):
    """A feature's learning rate is 1 / (inverse_rate·√(initial_accumulator + accumulator) + l2)."""

    intercept_input: float  # 1, or 0 to leave the intercepts unchanged
    inverse_rate: float
    initial_accumulator: float
    l1: float
    l2: float


def run_ftrl_epoch(
    feature_state: Floats,
    statistics: StreamStatistics,
    batch: LinearDataset,
    eta0: float,
    penalty: Penalty,
    fit_intercept: bool,
) -> tuple[StreamStatistics, float]:
    """Make one step for each sample of `batch`, in a shuffled order, and update `feature_state` in place.

    `feature_state` has shape (2·n_outputs + 1, batch.X.shape[1] + 1), in the layout that the module describes. Return
    the new statistics and the weighted mean cross-entropy, each sample's measured just before its step. Raise
    ValueError on overflow.
    """
    X = batch.X
    labels = batch.labels
    sample_weight = batch.weights  # including the class weights
    if not sample_weight.all():
        weighted_samples = np.flatnonzero(sample_weight)
        X = X[weighted_samples]
        labels = labels[weighted_samples]
        sample_weight = sample_weight[weighted_samples]

    # Shuffle, or a batch that is sorted by class would bias the model towards its last class.
    permutation = draw_permutation(len(labels), statistics.n_samples_seen)
    # Random access to short rows is bound by memory latency, so those are copied into the shuffled order.
    X_rows, row_order = reorder_short_rows(flatten_rows(X), permutation)

    data, _, _ = X_rows
    n_samples_seen = statistics.n_samples_seen + len(labels)
    squared_norm_sum = statistics.squared_norm_sum + float(np.einsum("i,i->", data, data)) + len(labels)

    initial_accumulator = statistics.initial_accumulator
    if statistics.n_samples_seen == 0:
        # Start the intercept's accumulator from the errors before this stream. Those errors times the mean ‖x‖² are
        # the squared gradients of all inputs together, which are divided equally among the inputs in use.
        prior_error = statistics.squared_error_sum + statistics.n_pseudo_errors * sample_weight.mean() ** 2
        feature_state[-1, -1] = prior_error
        n_used_inputs = np.count_nonzero(abs(X).sum(axis=0)) + 1
        initial_accumulator = float(prior_error) * squared_norm_sum / n_samples_seen / n_used_inputs

    inverse_rate = math.sqrt(squared_norm_sum / n_samples_seen) / _BASE_LEARNING_RATE / eta0
    rule = _UpdateRule(float(fit_intercept), inverse_rate, initial_accumulator, penalty.l1, penalty.l2)
    workspace = (np.empty(len(batch.classes)), np.empty((2, X.shape[1])))
    loss = _run_ftrl_steps(
        X_rows, row_order, labels[permutation], sample_weight[permutation], rule, feature_state, workspace
    )
    if not math.isfinite(squared_norm_sum + loss + feature_state[-1].sum()):
        raise ValueError(OVERFLOW_MESSAGE)

    squared_error_sum = float(feature_state[-1, -1])
    statistics = StreamStatistics(squared_error_sum, n_samples_seen, squared_norm_sum, initial_accumulator)
    return statistics, loss / float(sample_weight.sum())


@jit
def _run_ftrl_steps(
    X_rows: FlatRows,
    row_order: Ints,
    labels: Ints,
    sample_weight: Floats,
    rule: _UpdateRule,
    feature_state: Floats,
    workspace: tuple[Floats, Floats],
) -> float:
    """Make one step for each sample, in place on `feature_state`, and return the sum of the weighted losses.

    Step i uses row `row_order[i]` of X, with `labels[i]` and `sample_weight[i]`. `X_rows` is the CSR arrays of X, with
    `indices=None` if it is dense. `workspace` is two arrays, of shapes (n_classes,) and (2, n_features).
    """
    data, indices, indptr = X_rows
    class_values, rate_workspace = workspace  # `class_values` holds a sample's scores, and then its errors.
    n_outputs = len(feature_state) // 2
    loss = 0.0
    # The class of output 0. In a binary problem it is class 1, and class 0 has the constant score 0.
    first_class = len(class_values) - n_outputs
    accumulators = feature_state[-1]
    inverse_rates = rate_workspace[0]
    rates = rate_workspace[1]

    for i in range(len(row_order)):
        start = indptr[row_order[i]]
        stop = indptr[row_order[i] + 1]

        # Compute the sample's loss and errors.
        class_values[0] = 0.0
        for output in range(n_outputs):
            class_values[first_class + output] = compute_row_score(data, indices, start, stop, feature_state[output])[0]
        loss += sample_weight[i] * _convert_scores_to_errors(class_values, labels[i], sample_weight[i])
        squared_error = 0.0
        for output in range(n_outputs):
            squared_error += class_values[first_class + output] ** 2

        # Update the accumulators and the learning rates of the sample's features.
        for entry in range(start, stop):
            feature = get_column_index(indices, start, entry)
            accumulators[feature] += squared_error * data[entry] ** 2
            inverse_rate = rule.inverse_rate * math.sqrt(rule.initial_accumulator + accumulators[feature]) + rule.l2
            rate = 1 / inverse_rate
            inverse_rates[entry - start] = inverse_rate
            rates[entry - start] = rate
        accumulators[-1] += squared_error

        # Update each output's coefficients, and then its intercept.
        for output in range(n_outputs):
            error = class_values[first_class + output]
            coef = feature_state[output]
            subgradients = feature_state[n_outputs + output]
            for entry in range(start, stop):
                feature = get_column_index(indices, start, entry)
                value = coef[feature]
                gradient = error * data[entry]
                if rule.l1:
                    # Soft-threshold FTRL's linear term: the part within [−l1, l1] is the new subgradient, and the
                    # excess times the rate is the new coefficient.
                    old_subgradient = math.copysign(rule.l1, value) if value else subgradients[feature]
                    linear_term = value * inverse_rates[entry - start] + old_subgradient - gradient
                    subgradients[feature] = min(max(linear_term, -rule.l1), rule.l1)
                    value += (old_subgradient - subgradients[feature] - gradient) * rates[entry - start]
                    # A zero entry of a dense X must not zero its coefficient, as a sparse X would not store it.
                    coef[feature] = value if abs(linear_term) > rule.l1 or not data[entry] else 0.0
                else:
                    coef[feature] = value - gradient * rates[entry - start]
            coef[-1] -= rule.intercept_input * error / (rule.inverse_rate * math.sqrt(accumulators[-1]))
    return loss


@jit_inline
def _convert_scores_to_errors(scores: Floats, label: int, weight: float) -> float:
    """Overwrite one sample's class `scores` with weight·(softmax − one-hot label), and return its unweighted loss."""
    max_score = scores[0]
    true_score = scores[label]
    for score in scores:
        max_score = max(max_score, score)

    normalizer = 0.0
    for class_index in range(len(scores)):
        scores[class_index] = math.exp(scores[class_index] - max_score)
        normalizer += scores[class_index]

    for class_index in range(len(scores)):
        target = 1.0 if class_index == label else 0.0
        scores[class_index] = weight * (scores[class_index] / normalizer - target)
    return math.log(normalizer) + (max_score - true_score)
