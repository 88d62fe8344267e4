"""A semismooth Newton method for the primal of one proximal-point step on the dual of a linear SVM.

The step minimises ½‖Xᵀβ‖² − pᵀβ + ‖β − β₀‖²/2σ subject to lower ≤ β ≤ upper and one or two equality constraints, each
of which fixes the sum of its variables. β₀ is the previous iterate and σ the step size. The primal is a convex,
piecewise quadratic function of the intercepts b, one for each constraint, and the weight vector w:

    β(b, w)  = clip(β₀ + σ(p − Xw − b), lower, upper)
    gradient = (required sums − Σβ, w − Xᵀβ)
    Hessian  = diag(0, I) + σZᵀZ

Z has a row for each free variable, one with lower < β < upper: two indicators of its constraint, followed by its row of
X. The method ends at the exact minimum once a step stays within one quadratic piece, and is insensitive to the scales
of X's columns. The compiled functions receive X as its `dense` and its `sparse` columns.

It uses two fields of a problem's state record: `l1_norm` is ‖β‖₁, and `violation_scale` is the typical size of a score
Xw + b, to which the tolerances are relative.
"""

from typing import NamedTuple

import numpy as np

from ..._kernels.hybrid_matrix import HybridMatrix
from ..._numba.blas import NO_TRANSPOSE, UPPER, call_fortran
from ..._numba.jit import get_index_range, jit, jit_inline, jit_subroutine
from ..._utils.cost_model import MAX_TASK_COST, MULTIPLY_ADD_COST
from ..._utils.parallel import raise_if_cancelled
from ..._utils.sparse_rows import SparseRows, add_row, dot_row
from ..._utils.tolerances import SUMMATION_RTOL, ZERO_RTOL
from ..._utils.typing import Floats, Ints, Mask
from ..state import JITTERS, States

# A vector (b, w) always begins with this many intercepts, even if the problem has only one equality constraint.
N_INTERCEPTS = 2
# The number of rows of Z in one BLAS update of ZᵀZ.
_PANEL_HEIGHT = 128
# The method has converged if a full step would change no score Xw + b by more than this fraction of `violation_scale`.
_SCORE_CHANGE_RTOL = 1e-10
# The limit on the trial step lengths in one line search.
_MAX_LINE_SEARCH_TRIALS = 60
# A line search stops once the directional derivative has fallen to this fraction of its initial magnitude.
_LINE_SEARCH_RTOL = 0.01


class ProximalPrimal(NamedTuple):
    """The primal iterates and the parameters of the current proximal step, with one row or entry for each problem."""

    coefficients: Floats  # (n_problems, 2 + n_features): the intercepts b, and then w
    dual_sums: Floats  # (n_problems, 2 + n_features): each constraint's Σβ minus its required value, and then Xᵀβ
    sigma: Floats  # σ
    tolerance: Floats  # The method stops once a Newton step changes no score Xw + b by more than this.
    is_exact: Mask  # whether the method ended at the exact minimum


class NearMarginVariables(NamedTuple):
    """The dual variables that take part in a proximal step. The others stay at their bounds."""

    offsets: Ints  # (n_problems + 1,): problem k has the entries `offsets[k]:offsets[k + 1]` of the other arrays
    rows: Ints  # the row of X of each variable
    lower: Floats
    upper: Floats
    constraint_index: Mask  # the equality constraint, 0 or 1, that each variable belongs to
    beta: Floats
    unclipped_beta: Floats  # β₀ + σ(p − Xw − b)


class _SemismoothWorkspace(NamedTuple):
    """The arrays that the compiled functions reuse. n_coefficients is 2 + n_features."""

    grams: Floats  # (n_problems, n_coefficients, n_coefficients): the lower triangle of each Gram matrix ZᵀZ
    is_in_gram: Mask  # (n_variables,): whether each variable's row is currently included in its Gram matrix
    changed_indices: Ints  # (n_variables,): the variables whose rows are about to be added or subtracted
    panel: Floats  # (_PANEL_HEIGHT, 2 + n_dense_columns): rows of Z without the sparse columns
    cholesky_factor: Floats  # (n_coefficients, n_coefficients): of the Hessian
    lapack_info: Ints  # (1,): LAPACK's status code
    direction: Floats  # (n_coefficients,): the Newton direction in (b, w)
    score_changes: Floats  # (n_variables,): the change in each score Xw + b for a step of length 1 along `direction`


def minimize_primal(
    X: HybridMatrix,
    variables: NearMarginVariables,
    primal: ProximalPrimal,
    states: States,
    is_running: Mask,
    max_steps: int,
) -> int:
    """Take Newton steps until each running problem is at its exact minimum or within its tolerance.

    Parameters
    ----------
    X : HybridMatrix of shape (n_rows, n_features)
        The features.
    variables : NearMarginVariables
        `beta` and `unclipped_beta` are updated in place.
    primal : ProximalPrimal
        `coefficients`, `dual_sums` and `is_exact` are updated in place.
    states : ndarray of shape (n_problems,)
        The problems' state records. `l1_norm` is raised to the largest ‖β‖₁ that occurs.
    is_running : bool ndarray of shape (n_problems,)
        The problems to solve. Each entry is cleared when its problem stops.
    max_steps : int
        The limit on the Newton steps, at least 1.

    Returns
    -------
    int
        The number of Newton steps taken. The problems take them together.
    """
    n_problems, n_coefficients = primal.coefficients.shape
    n_variables = len(variables.rows)
    panel_width = N_INTERCEPTS + X.dense.shape[1]
    workspace = _SemismoothWorkspace(
        grams=np.zeros((n_problems, n_coefficients, n_coefficients)),
        is_in_gram=np.zeros(n_variables, dtype=bool),
        # An unsigned index, here and below, removes numba's check for negative indices.
        changed_indices=np.empty(n_variables, dtype=np.uint64),
        panel=np.empty((_PANEL_HEIGHT, panel_width)),
        cholesky_factor=np.empty((n_coefficients, n_coefficients)),
        lapack_info=np.zeros(1, dtype=np.int64),
        direction=np.empty(n_coefficients),
        score_changes=np.zeros(n_variables),
    )

    # Compiled code cannot be interrupted, so the Gram matrices are updated in calls of limited duration.
    # `MAX_TASK_COST` is that duration, and a row costs panel_width² multiply-adds.
    max_rows_per_call = int(MAX_TASK_COST / MULTIPLY_ADD_COST) // panel_width**2
    for step in range(max_steps):
        while _update_grams(X.dense, X.sparse, variables, workspace, is_running, max_rows_per_call):
            raise_if_cancelled()

        is_first_step = step == 0
        if _take_newton_step(X.dense, X.sparse, variables, workspace, primal, states, is_running, is_first_step) == 0:
            break
        raise_if_cancelled()
    return step + 1


@jit
def _update_grams(
    dense: Floats,
    sparse: SparseRows | None,
    variables: NearMarginVariables,
    workspace: _SemismoothWorkspace,
    is_running: Mask,
    max_rows: int,
) -> bool:
    """Update each running problem's ZᵀZ: add the rows that have become free, and subtract those that no longer are.

    Return True if it stopped early, after more than `max_rows` rows, and must be called again.
    """
    is_in_gram = workspace.is_in_gram
    changed_indices = workspace.changed_indices
    panel = workspace.panel
    width = panel.shape[1]
    n_coefficients = workspace.grams.shape[1]
    remaining_rows = max_rows
    for problem in range(len(is_running)):
        if not is_running[problem]:
            continue
        gram = workspace.grams[problem]
        _reset_gram_if_stale(variables, problem, is_in_gram, gram)

        for is_entering in (True, False):
            sign = 1.0 if is_entering else -1.0

            # Branch-free compaction: every index is written, and is kept only if the counter advances.
            n_changed = 0
            for k in get_index_range(variables.offsets, problem):
                changed_indices[n_changed] = k
                n_changed += (is_in_gram[k] != is_entering) & (_is_free(variables, k) == is_entering)

            for panel_start in range(0, n_changed, _PANEL_HEIGHT):
                height = min(n_changed - panel_start, _PANEL_HEIGHT)
                for i in range(height):
                    index = changed_indices[panel_start + i]
                    is_in_gram[index] = is_entering
                    _add_row_to_gram(dense, sparse, variables, index, sign, panel[i], gram)

                # gram += sign·panelᵀpanel. BLAS is column-major, so its upper triangle is the lower one here.
                call_fortran(
                    "syrk", (UPPER, NO_TRANSPOSE, width, height, sign, panel, width, 1.0, gram, n_coefficients)
                )
                remaining_rows -= height
                if remaining_rows < 0:
                    return True
    return False


@jit_subroutine
def _reset_gram_if_stale(variables: NearMarginVariables, problem: int, is_in_gram: Mask, gram: Floats) -> None:
    """Empty a problem's Gram matrix if more than half of its rows are no longer free.

    Adding the remaining rows again is then cheaper than subtracting the others, and discards their round-off.
    """
    n_included = 0
    n_leaving = 0
    for k in get_index_range(variables.offsets, problem):  # branch-free, so that the loop vectorises
        n_included += is_in_gram[k]
        n_leaving += is_in_gram[k] & (not _is_free(variables, k))

    if 2 * n_leaving > n_included:
        for k in get_index_range(variables.offsets, problem):
            is_in_gram[k] = False
        for i in range(len(gram)):
            for j in range(i + 1):
                gram[i, j] = 0


@jit_inline
def _is_free(variables: NearMarginVariables, k: int) -> bool:
    """Return whether variable `k` lies strictly between its bounds."""
    return (variables.lower[k] < variables.unclipped_beta[k]) & (variables.unclipped_beta[k] < variables.upper[k])


@jit_inline
def _add_row_to_gram(
    dense: Floats,
    sparse: SparseRows | None,
    variables: NearMarginVariables,
    k: int,
    sign: float,
    panel_row: Floats,
    gram: Floats,
) -> None:
    """Begin the update gram += sign·zzᵀ, where z is the row of Z for variable `k`.

    The products that involve a sparse entry of z are added here. The constraint indicators and the dense entries are
    copied to `panel_row`, and the caller adds their products through BLAS.
    """
    row = variables.rows[k]
    constraint_index = variables.constraint_index[k]
    panel_row[0] = not constraint_index
    panel_row[1] = constraint_index
    for j in range(dense.shape[1]):
        panel_row[N_INTERCEPTS + j] = dense[np.uint64(row), j]

    if sparse is not None:
        for entry in get_index_range(sparse.indptr, row):
            gram_row = gram[len(panel_row) + sparse.indices[entry]]
            value = sign * sparse.values[entry]
            gram_row[np.int64(constraint_index)] += value
            add_row(dense, sparse, row, value, gram_row[N_INTERCEPTS:])


@jit
def _take_newton_step(
    dense: Floats,
    sparse: SparseRows | None,
    variables: NearMarginVariables,
    workspace: _SemismoothWorkspace,
    primal: ProximalPrimal,
    states: States,
    is_running: Mask,
    is_first_step: bool,
) -> int:
    """Take one Newton step, with a line search, in each running problem. Return how many need another step."""
    direction = workspace.direction
    score_changes = workspace.score_changes
    n_running = 0
    for problem in range(len(is_running)):
        if not is_running[problem]:
            continue
        state = states[problem]
        sigma = primal.sigma[problem]
        coefficients = primal.coefficients[problem]
        dual_sums = primal.dual_sums[problem]

        if is_first_step:
            # β is still β₀. A `dual_step` of 0.0 sets it to β(b, w).
            _update_dual_variables(dense, sparse, variables, problem, 0.0, score_changes, dual_sums)
        if not _find_direction(workspace, workspace.grams[problem], sigma, coefficients, dual_sums):
            is_running[problem] = False
            # No jitter made the Hessian positive definite, so there is no direction to follow.
            primal.is_exact[problem] = False
            continue

        # Compute the derivative along the direction, the curvature of ½‖w‖² along it, and the changes in the scores.
        first_intercept_change = direction[0]
        second_intercept_change = direction[1]
        weight_change = direction[N_INTERCEPTS:]
        derivative = -first_intercept_change * dual_sums[0] - second_intercept_change * dual_sums[1]
        weight_curvature = 0.0
        max_score_change = 0.0
        for j in range(N_INTERCEPTS, len(coefficients)):
            derivative += direction[j] * (coefficients[j] - dual_sums[j])
            weight_curvature += direction[j] ** 2
        for k in get_index_range(variables.offsets, problem):
            score_changes[k] = dot_row(dense, sparse, variables.rows[k], weight_change) + (
                second_intercept_change if variables.constraint_index[k] else first_intercept_change
            )
            max_score_change = max(max_score_change, abs(score_changes[k]))

        # Take the step. The round-off in the sums is proportional to the largest ‖β‖₁ so far.
        step_length = _search_step_length(variables, problem, sigma, score_changes, derivative, weight_curvature)
        state.l1_norm = max(
            state.l1_norm,
            _update_dual_variables(dense, sparse, variables, problem, step_length * sigma, score_changes, dual_sums),
        )
        for j in range(len(coefficients)):
            coefficients[j] += step_length * direction[j]

        # A step length of exactly 1 means that the step reached the minimum of its quadratic piece.
        # `SUMMATION_RTOL` is the relative round-off allowed in a sum.
        is_feasible = abs(dual_sums[0]) + abs(dual_sums[1]) <= SUMMATION_RTOL * state.l1_norm
        is_exact = is_feasible and (step_length == 1 or max_score_change <= _SCORE_CHANGE_RTOL * state.violation_scale)
        primal.is_exact[problem] = is_exact
        is_running[problem] = not is_exact and max_score_change * max(step_length, 1.0) > primal.tolerance[problem]
        if is_running[problem]:
            n_running += 1
    return n_running


@jit_subroutine
def _find_direction(
    workspace: _SemismoothWorkspace, gram: Floats, sigma: float, coefficients: Floats, dual_sums: Floats
) -> bool:
    """Solve Hessian·direction = −gradient for one problem, into `workspace.direction`. Return whether it succeeded.

    The Hessian's diagonal is increased by a growing relative jitter until its Cholesky factorisation succeeds.
    """
    size = len(coefficients)
    factor = workspace.cholesky_factor
    direction = workspace.direction
    for jitter in JITTERS:
        # Write the Hessian's lower triangle to `factor`, and the negative gradient to `direction`.
        for i in range(size):
            is_weight = i >= N_INTERCEPTS
            for j in range(i):
                factor[i, j] = sigma * gram[i, j]
            # A constraint with no free variable has no curvature in its intercept. It is given that of one variable,
            # and the line search finds the step length.
            diagonal = sigma * abs(gram[i, i]) + 1 if is_weight else sigma * max(gram[i, i], 1.0)
            factor[i, i] = (1 + jitter) * diagonal
            direction[i] = dual_sums[i] - (coefficients[i] if is_weight else 0.0)

        call_fortran("potrf", (UPPER, size, factor, size, workspace.lapack_info))
        if workspace.lapack_info[0] == 0:
            # 1 is the number of right-hand sides.
            call_fortran("potrs", (UPPER, size, 1, factor, size, direction, size, workspace.lapack_info))
            return True
    return False


@jit_subroutine
def _search_step_length(
    variables: NearMarginVariables,
    problem: int,
    sigma: float,
    score_changes: Floats,
    initial_derivative: float,
    weight_curvature: float,
) -> float:
    """Return a step length that approximately minimises the primal along the Newton direction.

    The derivative along the direction is piecewise linear and increasing, and `initial_derivative` is its negative
    value at length 0. Its root is found by Newton's method, safeguarded by bisection. `weight_curvature` is the second
    derivative of ½‖w‖². The first trial, 1, is accepted only if it is the root to within round-off.
    """
    offsets, _, lower, upper, _, beta, unclipped_beta = variables
    min_length = 0.0
    max_length = np.inf
    length = 1.0
    derivative_tol = -ZERO_RTOL * initial_derivative
    for _ in range(_MAX_LINE_SEARCH_TRIALS):
        derivative = initial_derivative + length * weight_curvature
        loss_curvature = 0.0  # the second derivative of the smoothed hinge loss, divided by σ
        dual_step = length * sigma
        for k in get_index_range(offsets, problem):
            unclipped = unclipped_beta[k] - dual_step * score_changes[k]
            clipped = unclipped if unclipped < upper[k] else upper[k]
            clipped = clipped if clipped > lower[k] else lower[k]
            derivative -= (clipped - beta[k]) * score_changes[k]
            loss_curvature += score_changes[k] * score_changes[k] if clipped == unclipped else 0.0
        if not abs(derivative) > derivative_tol:  # also true of NaN
            break

        if derivative < 0:
            min_length = length
        else:
            max_length = length
        length = length - derivative / (weight_curvature + sigma * loss_curvature)
        derivative_tol = -_LINE_SEARCH_RTOL * initial_derivative
        if not min_length < length < max_length:
            length = (min_length + max_length) / 2 if max_length < np.inf else 2 * min_length
    return length


@jit_subroutine
def _update_dual_variables(
    dense: Floats,
    sparse: SparseRows | None,
    variables: NearMarginVariables,
    problem: int,
    dual_step: float,
    score_changes: Floats,
    dual_sums: Floats,
) -> float:
    """Update a problem's β and its `dual_sums` after a step in (b, w), and return ‖β‖₁ over these variables.

    `dual_step` is the step length times σ, so each unclipped β decreases by `dual_step * score_changes`.
    """
    offsets, rows, lower, upper, constraint_index, beta, unclipped_beta = variables
    Xt_beta = dual_sums[N_INTERCEPTS:]
    l1_norm = 0.0
    first_sum_change = 0.0
    second_sum_change = 0.0
    for k in get_index_range(offsets, problem):
        unclipped_beta[k] -= dual_step * score_changes[k]
        clipped = min(max(unclipped_beta[k], lower[k]), upper[k])
        l1_norm += abs(clipped)
        if clipped != beta[k]:
            change = clipped - beta[k]
            beta[k] = clipped
            add_row(dense, sparse, rows[k], change, Xt_beta)
            first_sum_change += 0.0 if constraint_index[k] else change
            second_sum_change += change if constraint_index[k] else 0.0

    dual_sums[0], dual_sums[1] = dual_sums[0] + first_sum_change, dual_sums[1] + second_sum_change
    return l1_norm
