"""A presolve for the linear kernel with many features: dual coordinate descent (Hsieh et al., 2008).

It minimises ½‖Xᵀβ‖² − pᵀβ subject to lower ≤ β ≤ upper and one or two equality constraints, each of which fixes the
sum of its variables. It maintains the weight vector w = Xᵀβ, so a step on one variable costs as much as the stored
entries of one row of X.

A step on one variable cannot preserve a sum, so the equality constraints are enforced by an augmented Lagrangian, whose
Lagrange multipliers are the intercepts b. Inside this module, `neg_gradient` holds p − Xw − b, with b subtracted.

A large-scale column x of X would make every step very short, so its equation w = xᵀβ is relaxed in the same way: an
epoch uses the column multiplied by a small factor s, and is followed by the update w ← w + s²(xᵀβ − w).

The large-scale columns are a limited number of dense columns whose largest entry exceeds 100 times the typical
magnitude in the smallest column.
"""

from typing import NamedTuple

import numpy as np

from ..._kernels.features import Features
from ..._kernels.hybrid_matrix import sample_rows
from ..._numba.jit import jit, jit_subroutine
from ..._utils.parallel import raise_if_cancelled
from ..._utils.shuffling import PREFETCH_DISTANCE, shuffle_in_place
from ..._utils.sparse_rows import SparseRows, add_row, dot_row, prefetch_row
from ..._utils.tolerances import SUMMATION_RTOL, TINY, ZERO_RTOL
from ..._utils.typing import Floats, Ints
from ..interior_point.crossover import restore_sum
from ..state import Batch, DualVariables
from ..tolerances import INNER_TOL_FACTOR

# The limit on the epochs for one problem.
_MAX_EPOCHS = 200
# The penalty parameter of the augmented Lagrangian, as a fraction of the median squared norm of a row.
_PENALTY_FACTOR = 0.02
# An epoch revisits the variables whose recent violation exceeds this fraction of the KKT violation.
_REVISIT_FRACTION = 0.03
# The KKT violation after an epoch is estimated as that of its first sweep divided by this.
_VIOLATION_REDUCTION_PER_EPOCH = 4
# The update of a large-scale column's weight is accelerated while its drift changes by less than this fraction.
_MIN_DRIFT_CHANGE = 0.1


class _DualDescentState(NamedTuple):
    """The data and the mutable state of coordinate descent on one problem."""

    rows: Ints  # (n_variables,): the row of X of each variable
    linear_term: Floats  # (n_variables,): p
    squared_norms: Floats  # of every row of X
    penalty: float  # the penalty parameter of the augmented Lagrangian
    order: Ints  # the indices of the variables with lower < upper, permuted in place
    recent_violations: Floats  # (n_variables,): the largest |p − Xw − b| at which each has moved, halved at each visit
    weights: Floats  # (n_features,): w
    intercepts: Floats  # (2,): b for each constraint, including the penalty term
    sum_residuals: Floats  # (2,): each constraint's Σβ minus its required value


class LargeScaleColumns:
    """The relaxed equations w = xᵀβ of the large-scale dense columns x of one problem's features.

    Each such column is multiplied by a factor s ≤ 1, so that together they contribute no more to the norm of a row than
    the other columns do on average. The solver's weight for the scaled column is then w / s.

    Attributes
    ----------
    columns : ndarray of shape (n_columns,)
        The indices of the large-scale columns.
    values : ndarray of shape (n_rows, n_columns)
        Their unscaled values.
    scales : ndarray of shape (n_columns,)
        The factor s of each.
    scaled_matrix : HybridMatrix
        All the features, with these columns scaled.
    """

    def __init__(self, features: Features) -> None:
        self.columns = features.large_scale_columns
        self.values = features.points.dense[:, self.columns]
        n_columns = len(self.columns)

        other_squared_norms = features.scale_columns(self.columns, factors=0).points.squared_norms
        self._max_scaled_value = np.sqrt(other_squared_norms.mean() / max(n_columns, 1))
        self.scales = np.minimum(self._max_scaled_value / (abs(self.values).max(axis=0) + TINY), 1)
        self.scaled_matrix = features.scale_columns(self.columns, self.scales).points

        self._previous_drift = np.zeros(n_columns)
        self._step_sizes = np.ones(n_columns)

    def update_weights(self, beta: Floats, weights: Floats) -> float:
        """Move these columns' entries of `weights` towards w = xᵀβ, in place.

        Return a bound on the change in any row's score Xw from an update of step size 1.
        """
        drift = self.scales * (beta @ self.values - self.scales * weights[self.columns])  # s(xᵀβ − w)

        # A drift that the last update hardly changed means that the weight is far from its optimum.
        is_stagnant = abs(drift - self._previous_drift) < _MIN_DRIFT_CHANGE * abs(drift)
        self._step_sizes = np.where(is_stagnant, 2 * self._step_sizes, 1)
        self._previous_drift = drift

        weights[self.columns] += self._step_sizes * drift
        return float(self._max_scaled_value * abs(drift).sum())

    def restore_feasibility(self, variables: DualVariables, weights: Floats, sum_residuals: Floats) -> bool:
        """Try to satisfy w = xᵀβ and the equality constraints by a minimum-norm change to the free variables.

        `sum_residuals` holds each constraint's Σβ minus its required value. Return whether the change satisfies the
        equations within the bounds. Only then is it applied to `variables.beta`.
        """
        lower, upper, beta, _, _, constraint_index = variables
        distance_to_bound = np.minimum(upper - beta, beta - lower).clip(max=abs(beta).max())
        unscaled_weights = self.scales * weights[self.columns]

        # The equations are `step @ coefficients = rhs`: two for the sums, and one for each large-scale column.
        coefficients = np.c_[~constraint_index, constraint_index, self.values]
        rhs = np.r_[-sum_residuals, unscaled_weights - beta @ self.values]

        # Minimise ‖step / distance_to_bound‖, with each equation normalised. One with no free variable becomes 0 = 0.
        equation_norms = np.sqrt(distance_to_bound**2 @ coefficients**2)
        equation_norms[equation_norms == 0] = np.inf
        normalized_matrix = distance_to_bound * (coefficients / equation_norms).T
        step = distance_to_bound * np.linalg.lstsq(normalized_matrix, rhs / equation_norms)[0]

        # An equation may be off by its round-off, and one for a column also by a weight that is negligible beside ‖w‖.
        tolerances = SUMMATION_RTOL * abs(beta) @ abs(coefficients)
        tolerances[2:] += abs(unscaled_weights).clip(max=ZERO_RTOL * np.linalg.norm(weights))
        is_within_bounds = (abs(step) <= distance_to_bound).all()
        is_feasible = bool(is_within_bounds and (abs(step @ coefficients - rhs) <= tolerances).all())
        if is_feasible:
            beta += step
        return is_feasible


def run_coordinate_descent(
    batch: Batch, problem: int, large_columns: LargeScaleColumns | None = None
) -> tuple[Floats, bool]:
    """Run dual coordinate descent on one problem, until its estimated KKT violation is within its `presolve_tol`.

    The problem's β is updated in place, and satisfies the constraints on return. Its `neg_gradient` is overwritten, and
    the caller must recompute it.

    Parameters
    ----------
    batch : Batch
        Problems of a linear kernel.
    problem : int
        The index of the problem in the batch.
    large_columns : LargeScaleColumns, optional
        The columns to relax, built from the rows of this problem alone.

    Returns
    -------
    weights : ndarray of shape (n_features,)
        The weight vector w.
    has_converged : bool
        Whether the tolerance was reached within `_MAX_EPOCHS` epochs.
    """
    features = batch.matrix.kernel_operator.features
    assert features
    problem_slice = slice(*batch.offsets[problem : problem + 2])
    variables = DualVariables._make([array[problem_slice] for array in batch.variables])
    rows = batch.problems.rows[problem_slice]
    state = batch.states[problem]
    scale = batch.problems.scale

    initial_beta = variables.beta.copy()
    weights = features.take(rows).rmatvec(initial_beta) if initial_beta.any() else np.zeros(features.n_features)
    X = features.points
    if large_columns:
        X = large_columns.scaled_matrix
        rows = np.arange(len(rows))
        weights[large_columns.columns] = 0

    squared_norms = X.squared_norms[rows]
    descent = _DualDescentState(
        rows=rows,
        linear_term=batch.problems.linear_term[problem_slice],
        squared_norms=X.squared_norms,
        # The fallbacks keep the penalty positive if most or all of the rows are 0.
        penalty=_PENALTY_FACTOR * float(np.median(sample_rows(squared_norms)) or squared_norms.mean() or 1),
        order=(variables.lower < variables.upper).nonzero()[0],
        recent_violations=np.zeros(len(rows)),
        weights=weights,
        intercepts=np.zeros(2),
        sum_residuals=np.zeros(2),
    )

    has_converged = False
    for epoch in range(_MAX_EPOCHS):
        raise_if_cancelled()
        violation = _run_epoch(X.dense, X.sparse, variables, descent, epoch) / _VIOLATION_REDUCTION_PER_EPOCH
        _update_intercepts(variables, descent, violation)
        score_drift = large_columns.update_weights(variables.beta, weights) if large_columns else 0.0

        # The violation, the update of the intercepts and that of the relaxed weights must all be within the tolerance.
        max_error = max(violation, descent.penalty * abs(descent.sum_residuals).max(), score_drift)
        # `presolve_tol` is relative to `violation_scale`, which `scale` defines as a constant or as the margin ρ, a
        # combination of the intercepts. `min_violation_scale` keeps ρ above its round-off.
        signed_scale = scale[0] + scale[1] * descent.intercepts[0] + scale[2] * descent.intercepts[1]
        violation_scale = max(abs(signed_scale), state["min_violation_scale"])
        # `INNER_TOL_FACTOR` is below 1, which leaves an allowance for the error in the estimated violation.
        has_converged = max_error <= INNER_TOL_FACTOR * state["presolve_tol"] * violation_scale
        if has_converged and large_columns:
            has_converged = large_columns.restore_feasibility(variables, weights, descent.sum_residuals)
        if has_converged:
            break

    # The augmented Lagrangian satisfies the sums only approximately. `recent_violations` serves as workspace.
    _restore_sums(variables._replace(beta=initial_beta), descent.recent_violations, variables.beta)
    if large_columns:
        weights[large_columns.columns] *= large_columns.scales
    return weights, has_converged


def _update_intercepts(variables: DualVariables, descent: _DualDescentState, violation: float) -> None:
    """Apply the multiplier update of the augmented Lagrangian, b += penalty·(residual of the sum), in place.

    If that update exceeds the KKT `violation`, the variables that could correct the sum may all be at their bounds. The
    intercept is then first shifted far enough to release them, which would otherwise take many epochs.
    """
    intercepts = descent.intercepts
    updates = descent.penalty * descent.sum_residuals
    for constraint in (abs(updates) > violation).nonzero()[0].tolist():
        intercepts[constraint] += _find_intercept_shift(variables, constraint, descent.sum_residuals[constraint])
    intercepts += updates


def _find_intercept_shift(variables: DualVariables, constraint: int, sum_residual: float) -> float:
    """Return the smallest shift of a constraint's intercept at which enough variables can move to correct its sum.

    A positive `sum_residual` needs variables to decrease, which each does once the shift exceeds its p − Xw − b. A
    negative one is symmetric. The result is 0 if all the variables together cannot correct the sum.
    """
    lower, upper, beta, neg_gradient, _, constraint_index = variables
    sign = np.sign(sum_residual)
    distance_to_bound = beta - lower if sum_residual > 0 else upper - beta
    can_move = (constraint_index == constraint) & (distance_to_bound > 0)

    breakpoints = sign * neg_gradient[can_move]
    order = breakpoints.argsort()
    is_sufficient = distance_to_bound[can_move][order].cumsum() >= abs(sum_residual) * (1 - ZERO_RTOL)
    if not is_sufficient.any():
        return 0.0
    return float(sign * max(breakpoints[order[is_sufficient.argmax()]], 0))


@jit
def _run_epoch(
    dense: Floats, sparse: SparseRows | None, variables: DualVariables, descent: _DualDescentState, epoch: int
) -> float:
    """Sweep all the variables, and then spend about as many steps again on those with the largest violations.

    Nearly duplicate rows need hundreds of steps, where a typical row needs ten. `dense` and `sparse` are the columns of
    X, and `epoch` seeds the random order. Return the KKT violation that the first sweep observed.
    """
    order = descent.order
    recent_violations = descent.recent_violations
    n_active = len(order)
    remaining_steps = 2 * len(order)
    first_violation = np.nan
    while n_active > 0 and remaining_steps > 0:
        seed = np.uint64(epoch * 2 * len(order) + remaining_steps)
        shuffle_in_place(order[:n_active], seed)
        violation = _run_sweep(dense, sparse, variables, descent, order[:n_active])
        if np.isnan(first_violation):
            first_violation = violation
        remaining_steps -= n_active

        # Move the variables to revisit to the front of `order`.
        n_swept = n_active
        n_active = 0
        for i in range(n_swept):
            if recent_violations[order[i]] > _REVISIT_FRACTION * first_violation:
                order[i], order[n_active] = order[n_active], order[i]
                n_active += 1
    return first_violation


@jit_subroutine
def _run_sweep(
    dense: Floats, sparse: SparseRows | None, variables: DualVariables, descent: _DualDescentState, indices: Ints
) -> float:
    """Minimise the augmented Lagrangian exactly over each of the variables at `indices`, in turn.

    Return the KKT violation observed: the range of p − Xw − b over the variables that moved, extended to include 0.
    """
    lower, upper, beta, neg_gradient, _, constraint_index = variables
    rows, linear_term, squared_norms, penalty, _, recent_violations, weights, intercepts, sum_residuals = descent
    g_max = 0.0
    g_min = 0.0
    for position in range(len(indices)):
        if position + PREFETCH_DISTANCE < len(indices):
            prefetch_row(dense, sparse, rows[indices[position + PREFETCH_DISTANCE]])
        # An unsigned index removes numba's check for negative indices.
        k = np.uint64(indices[position])
        constraint = np.uint64(constraint_index[k])

        g = linear_term[k] - dot_row(dense, sparse, rows[k], weights) - intercepts[constraint]
        neg_gradient[k] = g
        new_beta = min(max(beta[k] + g / (squared_norms[rows[k]] + penalty), lower[k]), upper[k])
        recent_violations[k] /= 2

        if new_beta != beta[k]:
            add_row(dense, sparse, rows[k], new_beta - beta[k], weights)
            intercepts[constraint] += penalty * (new_beta - beta[k])
            sum_residuals[constraint] += new_beta - beta[k]
            beta[k] = new_beta

            recent_violations[k] = max(recent_violations[k], abs(g))
            g_max = max(g_max, g)
            g_min = min(g_min, g)
    return g_max - g_min


@jit
def _restore_sums(initial: DualVariables, workspace: Floats, beta: Floats) -> None:
    """Adjust `beta` in place, so that each constraint has the same sum as in `initial.beta`.

    The free variables change first, and then those whose bound has the smallest Lagrange multiplier, |p − Xw − b|.
    These multipliers overwrite `initial.neg_gradient`. `workspace` has the shape of `beta`.
    """
    bound_duals = initial.neg_gradient
    for k in range(len(beta)):
        bound_duals[k] = abs(bound_duals[k])
    for constraint in range(2):
        # 0 and len(beta) are the start and the stop of the variables to adjust.
        restore_sum(initial, 0, len(beta), constraint, bound_duals, workspace, beta)
