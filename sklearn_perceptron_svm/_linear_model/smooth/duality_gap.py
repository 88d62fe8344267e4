"""The duality gap of penalised logistic regression, which bounds how far an iterate is from the minimum.

The primal objective is l1·‖w‖₁ + l2·½‖w‖² + Σ sample_weight·cross-entropy. The dual variables are a probability
vector q for each sample x. Let y be the sample's one-hot label, and G = Σ sample_weight·(q − y)·xᵀ. An unpenalised
intercept imposes the constraint Σ sample_weight·(q − y) = 0. For any feasible q, the dual objective

    Σ sample_weight·entropy(q) − Σ max(|G| − l1, 0)² / (2·l2)

is a lower bound on the primal objective. If l2 = 0, the second term becomes the constraint |G| ≤ l1. At the optimum,
the model's predicted probabilities attain the bound.

Here q is stored as `error_probabilities`, of shape (n_outputs, n_samples): the probabilities of the incorrect classes.
A multiclass problem has 0 for the true class, and a binary problem has a single row.

An *output* is one linear score: there is one for two classes, and otherwise one per class. An iterate's `value` is the
primal objective, and its `gradient` excludes the L1 term. Its `probabilities` are those of every class, or for two
classes those of each sample's incorrect class.
"""

import numpy as np

from ..._utils.tolerances import TINY
from ..._utils.typing import Floats
from .objective import Iterate, Objective

# Singular values below this fraction of the largest count as 0 when solving the intercepts' constraint.
_RCOND = 1e-13
# The upper bound on a sample's total error probability, which keeps log(1 − total) finite.
_MAX_ERROR_PROBABILITY = 1 - 1e-16


def is_gap_within_tol(objective: Objective, iterate: Iterate, tol: float) -> bool:
    """Return whether the duality gap at `iterate`, relative to the objective, is within `tol`."""
    l1, l2 = objective.penalty
    if not l1:  # The gap is then ‖gradient‖² / (2·l2).
        return bool(np.vdot(iterate.gradient, iterate.gradient) < 2 * l2 * tol * iterate.value)
    return iterate.value <= (1 + tol) * compute_dual_objective(objective, iterate)


def compute_dual_objective(objective: Objective, iterate: Iterate) -> float:
    """Return a lower bound on the minimum of an objective with l1 > 0.

    The dual variables are the probabilities of `iterate`, with those of the incorrect classes scaled down until the
    constraints hold.
    """
    l1, l2 = objective.penalty
    labels = objective.labels
    sample_weight = objective.sample_weight
    true_class_entries = (labels, np.arange(len(labels)))

    error_probabilities = iterate.probabilities.copy()
    if objective.n_outputs > 1:
        error_probabilities[true_class_entries] = 0
    if objective.fit_intercept:
        class_factors = _compute_class_factors(objective, error_probabilities * sample_weight)
        error_probabilities *= class_factors.take(labels)

    residuals = error_probabilities * sample_weight  # becomes sample_weight·(q − y)
    if objective.n_outputs > 1:
        residuals[true_class_entries] = -residuals.sum(axis=0)
    else:
        residuals *= 1 - 2 * labels
    abs_gradient = np.abs(residuals @ objective.X)  # |G|

    # Scaling all error probabilities scales G. With |G| ≤ l1, only the entropy term remains.
    feasible_scale = l1 / max(abs_gradient.max(), l1)
    dual_objective = sample_weight @ _compute_entropy(error_probabilities * feasible_scale)
    if l2:  # The unscaled probabilities are feasible too, and may give a better bound.
        penalty_conjugate = np.sum(np.maximum(abs_gradient - l1, 0) ** 2) / (2 * l2)
        dual_objective = max(dual_objective, sample_weight @ _compute_entropy(error_probabilities) - penalty_conjugate)
    return float(dual_objective)


def _compute_class_factors(objective: Objective, weighted_errors: Floats) -> Floats:
    """Return a factor in [0, 1] for the error probabilities of each class's samples, to make Σ sample_weight·(q − y) 0.

    That holds when the probability mass that each class's samples assign to other classes equals the mass that the
    other samples assign to it. `weighted_errors` is sample_weight·error_probabilities.
    """
    # confusion[k, c] is the mass that the samples of class c assign to class k; if binary, to the other class.
    confusion = np.array([np.bincount(objective.labels, output_errors) for output_errors in weighted_errors])
    if objective.n_outputs == 1:
        return confusion.min() / confusion[0]

    # Find the factors nearest to 1, in the least-squares sense, for which net_inflow @ factors = 0.
    net_inflow = confusion - np.diag(confusion.sum(axis=0))
    correction = np.linalg.lstsq(net_inflow, net_inflow.sum(axis=1), rcond=_RCOND)[0]
    factors = (1 - correction).clip(0)
    return factors / factors.max()


def _compute_entropy(error_probabilities: Floats) -> Floats:
    """Return the entropy of each sample's distribution, in which the true class has the remaining probability."""
    total_error = np.minimum(error_probabilities.sum(axis=0), _MAX_ERROR_PROBABILITY)
    true_class_term = (total_error - 1) * np.log1p(-total_error)
    # `TINY` is 1e-300, which prevents log(0).
    return true_class_term - np.einsum("ki,ki->i", error_probabilities, np.log(error_probabilities + TINY))
