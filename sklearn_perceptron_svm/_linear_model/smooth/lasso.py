"""The lasso subproblem of a proximal Newton step, and its solver for an explicitly formed Hessian.

Let w be the current coefficients in the working set, and g and H the gradient and the Hessian of the smooth part of the
objective. The subproblem for the new coefficients z is

    min  gᵀ(z − w) + ½·(z − w)ᵀH(z − w) + l1·‖z‖₁

The unpenalised intercepts are eliminated by a Schur complement: each change of a coefficient implies the optimal change
of the intercepts. That is equivalent to centering the features, but keeps sparse ones sparse.

Sweeps of coordinate descent identify the zero coefficients. They converge slowly on correlated features, so they
alternate with acceleration steps on the non-zero coefficients.

A variable is one coefficient in the working set. A sample's curvature is sample_weight·p·(1 − p), where p is its
predicted probability for the variable's output.

An *output* is one linear score: there is one for two classes, and otherwise one per class. A `ParameterIndices` lists
variables by their `inputs` (feature indices, with n_features for the intercept) and `outputs`. An `Iterate` holds
`parameters`, of shape (n_features + 1, n_outputs) with the intercepts in the last row, and the objective's `value`
there. Its `gradient` excludes the L1 term.

`TINY` is 1e-300, which keeps divisors and coefficients non-zero.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg.lapack import dpotrf

from ..._numba.jit import jit, jit_inline
from ..._utils.parallel import raise_if_cancelled
from ..._utils.tolerances import TINY
from ..._utils.typing import Floats
from .gram import ParameterIndices, compute_gram_matrix
from .hessian import compute_curvatures, raise_if_overflowed
from .objective import Iterate, Objective, Penalty

# The maximum number of matrix entries that one compiled call reads, since Ctrl-C cannot interrupt it.
_MAX_ENTRIES_PER_CALL = 10**9
# This fraction of the diagonal is added to H, which is singular for collinear features.
_DIAGONAL_JITTER = 1e-12
# Damping limits the change in a typical sample's score that one coordinate step causes to this.
_MAX_SCORE_CHANGE = 1.5


class LassoSubproblem(ABC):
    """The state of the subproblem at `iterate`. Subclasses supply the products with H.

    Parameters
    ----------
    objective : Objective
    iterate : Iterate
    variables : ParameterIndices
        The working set, without the intercepts.
    loss_diagonal : ndarray of shape (n_variables,)
        The diagonal of the loss's Hessian, before the intercepts are eliminated.
    coupling : ndarray of shape (n_variables, n_outputs)
        The block of the loss's Hessian between the variables and the intercepts.
    """

    def __init__(
        self,
        objective: Objective,
        iterate: Iterate,
        variables: ParameterIndices,
        loss_diagonal: Floats,
        coupling: Floats,
    ) -> None:
        raise_if_overflowed(loss_diagonal)
        self.penalty = objective.penalty
        self.parameters = iterate.parameters
        self.variables = variables
        self.initial_coef = iterate.parameters[variables]  # w
        self.coef = self.initial_coef.copy()  # z

        # The optimal step of the intercepts is base_intercept_step − (z − w) @ feature_means. For a single output,
        # `feature_means` are the curvature-weighted means of the features.
        inverse_intercept_hessian = _invert_intercept_hessian(objective, iterate.probabilities)
        self.feature_means = coupling @ inverse_intercept_hessian
        self.base_intercept_step = -inverse_intercept_hessian @ iterate.gradient[-1]

        # The gradient g and the diagonal of H, with the intercepts eliminated.
        self.initial_gradient = iterate.gradient[variables] + coupling @ self.base_intercept_step
        jitter = _DIAGONAL_JITTER * loss_diagonal + TINY
        centered_diagonal = loss_diagonal - np.einsum("ij,ij->i", self.feature_means, coupling)
        self.unpenalized_diagonal = np.maximum(centered_diagonal, 0) + jitter
        self.diagonal = self.unpenalized_diagonal + self.penalty.l2
        self.ridge = jitter + self.penalty.l2  # the part of `diagonal` that does not come from the loss

    def add_damping(self, abs_moments: Floats) -> None:
        """Increase the diagonal of H until no coordinate step changes a typical score by over `_MAX_SCORE_CHANGE`.

        `abs_moments` is Σ curvature·|x| over the samples, for each variable's feature x.

        Confidently classified samples have almost no curvature, so the step for a rare feature can be far too long,
        and the line search would then shorten the steps of all features. The damping vanishes near the optimum.
        """
        l1 = self.penalty.l1
        violations = np.abs(self.initial_gradient + l1 * np.sign(self.initial_coef))
        violations[self.initial_coef == 0] -= l1
        # Σ curvature·x² / Σ curvature·|x| is a typical |x|. An undamped coordinate step is violation / diagonal.
        typical_magnitudes = self.unpenalized_diagonal / (abs_moments + TINY)
        damping = np.maximum(violations * typical_magnitudes / _MAX_SCORE_CHANGE - self.diagonal, 0)
        self.ridge = self.ridge + damping
        self.diagonal = self.diagonal + damping

    @abstractmethod
    def run_sweep(self) -> None:
        """Minimise over each variable in turn, updating `coef`."""

    @abstractmethod
    def run_acceleration_step(self) -> int:
        """Update the non-zero entries of `coef` jointly, if that lowers the objective. Return the cost in sweeps."""

    def compute_step(self) -> Floats:
        """Return the step from the iterate to the current solution, of shape (n_features + 1, n_outputs)."""
        coef_changes = self.coef - self.initial_coef
        step = np.zeros(self.parameters.shape)
        step[self.variables] = coef_changes
        step[-1] = self.base_intercept_step - coef_changes @ self.feature_means

        n_outputs = step.shape[1]
        if n_outputs > 1:
            # The softmax is invariant to shifting a feature's coefficients equally, so minimise the penalty over that.
            features = np.unique(self.variables.inputs)
            new_coef = self.parameters[features] + step[features]
            new_coef = new_coef - _compute_optimal_shifts(new_coef, self.penalty)[:, None]
            step[features] = new_coef - self.parameters[features]
        return step


def _compute_optimal_shifts(coef: Floats, penalty: Penalty) -> Floats:
    """Return the scalar c that minimises the penalty of `row - c`, for each row of `coef` (n_features, n_outputs)."""
    sorted_coef = np.sort(coef, axis=1)
    n_outputs = coef.shape[1]

    if not penalty.l2:
        # Any median minimises the L1 norm. Choose the one with more ties, which leaves more zeros.
        lower_median = sorted_coef[:, (n_outputs - 1) // 2]
        upper_median = sorted_coef[:, n_outputs // 2]
        n_lower_ties = (lower_median == sorted_coef.T).sum(axis=0)
        n_upper_ties = (upper_median == sorted_coef.T).sum(axis=0)
        return np.where(n_upper_ties > n_lower_ties, upper_median, lower_median)

    # The penalty is convex and piecewise quadratic in c. Piece k ends at sorted_coef[:, k], and the last is unbounded.
    # The minimiser is the largest of the parabolas' vertices, after each is clipped to the upper end of its piece.
    vertex_offsets = np.linspace(1, -1, n_outputs + 1) * (penalty.l1 / penalty.l2)
    vertices = sorted_coef.mean(axis=1, keepdims=True) + vertex_offsets
    return np.maximum(np.minimum(vertices[:, :-1], sorted_coef).max(axis=1), vertices[:, -1])


def _invert_intercept_hessian(objective: Objective, probabilities: Floats) -> Floats:
    """Return the pseudo-inverse of the intercepts' block of the Hessian, or zeros if they are not fitted."""
    n_outputs = objective.n_outputs
    if not objective.fit_intercept:
        return np.zeros((n_outputs, n_outputs))
    if n_outputs == 1:
        return 1 / compute_curvatures(objective, probabilities).sum(axis=1, keepdims=True)

    # Entry (a, b) of the softmax's block is −Σ sample_weight·p[a]·p[b], and each row sums to zero.
    cross_products = (probabilities * objective.sample_weight) @ probabilities.T
    np.fill_diagonal(cross_products, 0)
    hessian = np.diag(cross_products.sum(axis=1) * (1 + _DIAGONAL_JITTER)) - cross_products

    # It is singular along the all-ones vector. Add a rank-one term to invert it, then project that vector out.
    rank_one_term = np.outer(hessian.diagonal(), hessian.diagonal()) / hessian.trace()
    centering = np.eye(n_outputs) - 1 / n_outputs
    return centering @ np.linalg.inv(hessian + rank_one_term) @ centering


@jit_inline
def minimize_coordinate(coef: float, gradient: float, curvature: float, l1: float) -> float:
    """Return the z that minimises gradient·(z − coef) + ½·curvature·(z − coef)² + l1·|z|, by soft thresholding."""
    neg_gradient_at_zero = coef * curvature - gradient
    if abs(neg_gradient_at_zero) > l1:
        return coef - (gradient + math.copysign(l1, neg_gradient_at_zero)) / curvature
    return 0.0


class ExplicitLasso(LassoSubproblem):
    """The subproblem with H as a dense matrix.

    Its acceleration step is an active-set Newton method, which is exact however the features are scaled or correlated.
    """

    def __init__(self, objective: Objective, iterate: Iterate, variables: ParameterIndices) -> None:
        n_variables = len(variables.inputs)
        loss_hessian = _compute_loss_hessian(objective, iterate.probabilities, variables)
        coupling = loss_hessian[:n_variables, n_variables:]
        super().__init__(objective, iterate, variables, loss_hessian.diagonal()[:n_variables], coupling)

        # The coupling to a variable's intercept is Σ curvature·x. For X ≥ 0 that is the moment that damping needs.
        if objective.fit_intercept and objective.is_nonnegative:
            self.add_damping(coupling[np.arange(n_variables), variables.outputs])

        self.hessian = loss_hessian[:n_variables, :n_variables] - self.feature_means @ coupling.T
        np.fill_diagonal(self.hessian, self.diagonal)
        self.gradient = self.initial_gradient.copy()  # g + H(z − w), kept up to date with `coef`

    def run_sweep(self) -> None:
        _run_explicit_sweep(self.hessian, self.penalty.l1, self.coef, self.gradient)

    def run_acceleration_step(self) -> int:
        """Minimise over the non-zero coefficients without changing their signs, unless their Hessian is singular."""
        support = np.flatnonzero(self.coef)
        hessian_rows = self.hessian[support]
        lower_factor, info = dpotrf(hessian_rows[:, support], lower=True)
        if info != 0:
            return 0

        upper_factor = np.ascontiguousarray(lower_factor.T)
        coef = self.coef[support]
        gradient = self.gradient[support] + self.penalty.l1 * np.sign(coef)  # With fixed signs, the L1 term is linear.
        steps_per_call = 1 + _MAX_ENTRIES_PER_CALL // len(support) ** 2
        # Run to completion: otherwise the next sweep would restore the coefficients that were set to zero.
        while not _run_active_set_steps(upper_factor, coef, gradient, steps_per_call):
            raise_if_cancelled()

        self.gradient += (coef - self.coef[support]) @ hessian_rows
        self.coef[support] = coef
        return 0


def _compute_loss_hessian(objective: Objective, probabilities: Floats, variables: ParameterIndices) -> Floats:
    """Return the Hessian of the loss in `variables` followed by the n_outputs intercepts.

    With x the inputs of a sample and p its probabilities, the block of output a is Σ curvature·xxᵀ, and the block
    between outputs a and b is −Σ sample_weight·p[a]·p[b]·xxᵀ.
    """
    n_inputs, n_outputs = objective.parameter_shape
    inputs = np.append(variables.inputs, [n_inputs - 1] * n_outputs)
    outputs = np.append(variables.outputs, range(n_outputs))
    all_variables = ParameterIndices(inputs, outputs)
    all_samples = np.arange(objective.n_samples)
    # `compute_gram_matrix` returns AᵀA, where A[i, variable] is the variable's input in sample i, times the last
    # argument's entry for its output and that sample.
    root_curvatures = np.sqrt(compute_curvatures(objective, probabilities))
    if n_outputs == 1:
        return compute_gram_matrix(objective, all_variables, all_samples, root_curvatures)

    # Compute every block by the formula for two different outputs, then overwrite the diagonal blocks.
    scales = probabilities * np.sqrt(objective.sample_weight)
    hessian = -compute_gram_matrix(objective, all_variables, all_samples, scales)
    for output in range(n_outputs):
        block_indices = np.flatnonzero(outputs == output)
        block_variables = ParameterIndices(inputs[block_indices], np.zeros_like(block_indices))
        block = compute_gram_matrix(objective, block_variables, all_samples, root_curvatures[output, None])
        hessian[np.ix_(block_indices, block_indices)] = block
    return hessian


@jit
def _run_explicit_sweep(hessian: Floats, l1: float, coef: Floats, gradient: Floats) -> None:
    """Minimise over each coordinate in turn, updating `coef` and the `gradient` of the quadratic part in place."""
    for i in range(len(coef)):
        new_coef = minimize_coordinate(coef[i], gradient[i], hessian[i, i], l1)
        change = new_coef - coef[i]
        coef[i] = new_coef
        if change:
            for j in range(len(coef)):
                gradient[j] += change * hessian[i, j]


@jit
def _run_active_set_steps(factor: Floats, coef: Floats, gradient: Floats, max_steps: int) -> bool:
    """Minimise a quadratic over the non-zero entries of `coef`, without changing their signs.

    Each step follows the Newton direction until a coefficient reaches zero, and then fixes that one at zero. The
    Hessian is UᵀU for the upper triangular `factor` U. All three arrays are updated in place, so that another call can
    resume. Return True once a full Newton step is taken, and False if `max_steps` were not enough.
    """
    n_variables = len(coef)
    direction = np.empty(n_variables)
    for _ in range(max_steps):
        _solve_newton_system(factor, coef, gradient, direction)

        # The ratio test: find the first coefficient that would reach zero.
        step_size = 1.0
        blocking_index = -1
        for i in range(n_variables - 1, -1, -1):
            if coef[i] and (coef[i] + step_size * direction[i]) * coef[i] <= 0:
                step_size = -coef[i] / direction[i]
                blocking_index = i

        for i in range(n_variables):
            new_coef = coef[i] + step_size * direction[i]
            # A zero marks a variable as removed from the factor, so a tie with the blocking one must stay non-zero.
            coef[i] = new_coef if new_coef else TINY * coef[i]
            gradient[i] *= 1 - step_size
        if blocking_index < 0:
            return True

        coef[blocking_index] = 0
        _remove_from_factor(factor, coef, blocking_index)
    return False


@jit_inline
def _solve_newton_system(factor: Floats, coef: Floats, gradient: Floats, direction: Floats) -> None:
    """Solve UᵀU·direction = −gradient for the upper triangular `factor` U, on the variables with non-zero `coef`.

    The other entries of `direction` are set to 0.
    """
    n_variables = len(coef)
    for i in range(n_variables):
        direction[i] = -gradient[i]

    # Forward substitution with Uᵀ.
    for i in range(n_variables):
        direction[i] = direction[i] / factor[i, i] if coef[i] else 0.0
        solved_entry = direction[i]
        factor_row = factor[i, i + 1 :]
        later_entries = direction[i + 1 :]
        for j in range(len(factor_row)):
            later_entries[j] -= solved_entry * factor_row[j]

    # Back substitution with U.
    for i in range(n_variables - 1, -1, -1):
        if coef[i]:
            dot_product = 0.0
            factor_row = factor[i, i + 1 :]
            later_entries = direction[i + 1 :]
            for j in range(len(factor_row)):
                dot_product += factor_row[j] * later_entries[j]
            direction[i] = (direction[i] - dot_product) / factor[i, i]


@jit_inline
def _remove_from_factor(factor: Floats, coef: Floats, removed_index: int) -> None:
    """Update the upper triangular Cholesky `factor` in place for the removal of one variable.

    Givens rotations eliminate that variable's row against each later row whose `coef` is not zero.
    """
    for i in range(removed_index + 1, len(coef)):
        if coef[i]:
            row = factor[i, i:]
            removed_row = factor[removed_index, i:]
            radius = math.sqrt(row[0] ** 2 + removed_row[0] ** 2)
            cosine = row[0] / radius
            sine = removed_row[0] / radius
            for j in range(len(row)):
                row[j], removed_row[j] = (
                    cosine * row[j] + sine * removed_row[j],
                    cosine * removed_row[j] - sine * row[j],
                )
