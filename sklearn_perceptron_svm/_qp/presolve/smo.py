"""Sequential minimal optimisation (SMO) on working sets, with second-order selection of the pair.

It minimises ½βᵀKβ − pᵀβ subject to lower ≤ β ≤ upper and one or two equality constraints, each of which fixes the sum
of its variables. K is the kernel matrix and g = p − Kβ the negative gradient. The up set of a constraint holds its
variables with β < upper, and the low set those with β > lower. The KKT violation is the largest g in the up set minus
the smallest in the low set.

Each step increases β[i] and decreases β[j] by the same amount, within one constraint. i has the largest g in the up
set, and j is the variable of the low set that then promises the largest decrease in the objective (Fan, Chen and Lin,
2005). The step is slightly longer than the exact minimiser, as in successive over-relaxation.

Membership of a set is stored as an additive mask, 0 for a member and −inf for any other variable, so that the loops
over the variables use SIMD vectors and no branches.

Fields of the variables and the state records:

- `intercept`: each constraint's Lagrange multiplier, which equals the g of its free variables at the optimum.
- `violation`: the KKT violation, in the units of the gradient. Divided by `violation_scale`, it is relative.
- `presolve_tol`: the relative KKT violation at which the presolve stops.
- `l1_norm`, `n_free`: ‖β‖₁, and the number of variables with lower < β < upper.
- `cost_since_progress`: the estimated nanoseconds of SMO since the presolve last made progress.
- `is_stalled`: whether the presolve stops above `presolve_tol`.
- `error_scale`: the round-off in K[i, j] is about machine epsilon times √(error_scale[i]·error_scale[j]).
- `mean_error_scale`: the mean of `error_scale` over a problem's variables.
- `roundoff_variance`: the estimated variance of the round-off accumulated in gradient entry i, divided by
  `error_scale[i]`.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._kernels.lazy_rows import LazyRows, fetch_row_start, reset_row_buffer
from ..._kernels.matrix import KernelMatrix
from ..._numba.jit import jit, jit_inline, jit_subroutine
from ..._numba.simd import (
    VECTOR_BYTES,
    broadcast_scalar,
    find_aligned_index,
    find_index,
    get_lane_count,
    load_vector,
    reduce_max,
    store_vector,
)
from ..._utils.tolerances import ROUNDOFF_ULPS, SUMMATION_RTOL
from ..._utils.typing import Floats, Ints
from ..cost_model import estimate_smo_cost
from ..state import EPSILON, DualVariables, State, States
from ..tolerances import INNER_TOL_FACTOR
from .working_set import MAX_WORKING_SET_SIZE, MIN_SHRUNK_VARIABLES

# SMO leaves a working set once its KKT violation has fallen to this fraction of the initial one.
WORKING_SET_REDUCTION = 0.2
# The step length as a multiple of the exact minimiser's. It saves up to half of the steps where the iterates zigzag.
_OVER_RELAXATION = 1.3
# The limit on the steps in one call of `take_smo_steps`, for each variable of the working set.
_MAX_STEPS_PER_VARIABLE = 10
# Added to the lower bound on a pair's curvature, so that this divisor is not 0 even in float32.
_FLOAT32_TINY = 1e-30
# The rows of the workspace: g, the diagonal of K, the scores, and an up and a low mask for each of two constraints.
_N_WORKSPACE_ROWS = 7


class _SMOBuffers(NamedTuple):
    """Views of the workspace for one working set.

    Each begins at its row and extends to the end of the workspace, so that a SIMD load is never partial.
    """

    scaled_gradient: Floats  # g minus its constraint's intercept, divided by the initial KKT violation
    diagonal: Floats  # of K
    scores: Floats  # the criterion by which i or j is being selected
    masks: Floats  # four rows: the up mask and the low mask of constraint 0, and then those of constraint 1
    size: int  # the number of variables
    stride: int  # the length of a row: `size` rounded up to whole SIMD vectors


def run_smo(matrix: KernelMatrix, dtype: Any, variables: DualVariables, states: States, problem_sizes: Ints) -> None:
    """Optimise the working set of each problem in place, computing in `dtype`.

    `variables` holds the concatenated working sets, and `matrix` is K restricted to them. `problem_sizes`, of shape
    (n_problems,), gives the number of unshrunk variables from which each working set was selected.
    """
    kernel_rows = matrix.to_lazy_rows(dtype)
    workspace = allocate_smo_workspace(dtype)
    _optimize_working_sets(kernel_rows, matrix.offsets, variables, states, problem_sizes, workspace, EPSILON[dtype])


def allocate_smo_workspace(dtype: Any) -> Floats:
    """Return an uninitialised workspace for `take_smo_steps`, with padding for alignment.

    `MAX_WORKING_SET_SIZE` limits a selection. One that is then extended to its whole problem can be twice as large.
    """
    return np.empty(_N_WORKSPACE_ROWS * (2 * MAX_WORKING_SET_SIZE + VECTOR_BYTES), dtype)


@jit
def _optimize_working_sets(
    kernel_rows: LazyRows,
    offsets: Ints,
    variables: DualVariables,
    states: States,
    problem_sizes: Ints,
    workspace: Floats,
    epsilon: float,
) -> None:
    """Run SMO on each working set `offsets[k]:offsets[k + 1]`, and record its steps and their cost in `states[k]`."""
    for problem in range(len(states)):
        start = offsets[problem]
        size = offsets[problem + 1] - start
        if size == 0:
            continue
        state = states[problem]

        # A working set that is the whole problem is solved to the final tolerance, unless it has so many variables at
        # their bounds that shrinking may soon remove much of it.
        # `MIN_SHRUNK_VARIABLES` is the number of variables that shrinking must remove to be worthwhile.
        is_final = size == problem_sizes[problem] and size - state.n_free < 2 * MIN_SHRUNK_VARIABLES
        reduction = 0.0 if is_final else WORKING_SET_REDUCTION
        # `INNER_TOL_FACTOR` is below 1, so that the variables outside the working set seldom force another pass.
        inner_tol = max(INNER_TOL_FACTOR * state.presolve_tol * state.violation_scale, reduction * state.violation)
        n_steps = take_smo_steps(kernel_rows, start, size, variables, state, inner_tol, workspace, epsilon)

        # Updating g outside the working set reads a column of K for each variable that has changed.
        n_outside_entries = min(size, n_steps) * (problem_sizes[problem] - size)
        state.cost_since_progress += estimate_smo_cost(size, n_steps, n_outside_entries)
        state.n_smo_steps += n_steps
        # Without a step, the next pass would select the same working set.
        state.is_stalled = n_steps == 0


@jit_subroutine
def take_smo_steps(
    kernel_rows: LazyRows,
    start: int,
    size: int,
    variables: DualVariables,
    state: State,
    inner_tol: float,
    workspace: Floats,
    epsilon: float,
) -> int:
    """Run SMO on one working set until its KKT violation is below `inner_tol`, and return the number of steps.

    Parameters
    ----------
    kernel_rows : LazyRows
        Provides the rows of the working set's block of K.
    start, size : int
        The working set is `start:start + size` of `variables`.
    variables : DualVariables
        `beta` and `neg_gradient` are updated in place.
    state : State
        Its `intercept` and `violation` centre and scale a working copy of g, which preserves digits in float32. Its
        `l1_norm` and `roundoff_variance` are updated.
    inner_tol : float
        The absolute KKT violation at which to stop.
    workspace : ndarray
        From `allocate_smo_workspace`, with the dtype of `kernel_rows.values`.
    epsilon : float
        The machine epsilon of that dtype.
    """
    # Discard the rows of K that were buffered for the previous working set. `fetch_row_start` adds them on demand.
    reset_row_buffer(kernel_rows)
    kernel_values = kernel_rows.values
    to_dtype: Any = kernel_values.dtype.type
    working_set = _slice_variables(variables, start)
    lower, upper, beta, neg_gradient, error_scale, constraint_index = working_set
    gradient_scale = state.violation

    buffers = _partition_workspace(workspace, size)
    n_constraints = _fill_buffers(buffers, working_set, kernel_rows.diagonal[start:], state)
    scaled_gradient, diagonal, scores, masks, _, stride = buffers

    # Each iteration first applies the previous step to g. Initially that step is 0, so any finite rows will do.
    scaled_step = to_dtype(0)
    row_i = diagonal
    row_j = diagonal
    constraint = 0
    n_steps = 0
    n_converged_constraints = 0  # consecutive iterations that found no step to take
    weighted_squared_steps = 0.0  # for the round-off estimate
    while True:
        # The constraints alternate.
        constraint = constraint + 1 if constraint + 1 < n_constraints else 0
        constraint_masks = masks[2 * constraint * stride :]
        g_max = _update_gradient_and_score_up_set(buffers, constraint_masks, scaled_step, row_i, row_j)
        scaled_step = to_dtype(0)
        if n_converged_constraints == n_constraints or n_steps > _MAX_STEPS_PER_VARIABLE * size:
            break

        # Select i. If the up set is empty, every score is −inf.
        i = min(find_index(scores, g_max), size - 1)
        diagonal_i = diagonal[i]
        row_i = kernel_values[fetch_row_start(kernel_rows, start, size, i) :][:size]

        # Select j. A curvature below `min_curvature` is due to round-off or to an indefinite kernel.
        min_curvature = to_dtype(ROUNDOFF_ULPS * epsilon * error_scale[i] + _FLOAT32_TINY)
        max_score, scaled_violation = _score_low_set(buffers, constraint_masks, g_max, diagonal_i, row_i, min_curvature)
        if scaled_violation * gradient_scale < inner_tol or not max_score:
            n_converged_constraints += 1
            continue
        j = find_index(scores, max_score)
        row_j = kernel_values[fetch_row_start(kernel_rows, start, size, j) :][:size]

        # The exact minimiser is (g[i] − g[j]) / curvature. Over-relax it, and clip it to the bounds.
        max_step_i = upper[i] - beta[i]
        max_step_j = beta[j] - lower[j]
        curvature = diagonal_i + diagonal[j] - to_dtype(2) * row_i[j]
        step = min(
            _OVER_RELAXATION * (g_max - scaled_gradient[j]) * gradient_scale / max(curvature, min_curvature),
            min(max_step_i, max_step_j),
        )

        # Take the step. A variable that ends within round-off of a bound is set exactly to it.
        state.l1_norm -= abs(beta[i]) + abs(beta[j])
        beta[i] = upper[i] if step >= max_step_i * (1 - SUMMATION_RTOL) else beta[i] + step
        beta[j] = lower[j] if step >= max_step_j * (1 - SUMMATION_RTOL) else beta[j] - step
        state.l1_norm += abs(beta[i]) + abs(beta[j])
        _set_masks(constraint_masks, stride, i, lower[i], beta[i], upper[i])
        _set_masks(constraint_masks, stride, j, lower[j], beta[j], upper[j])

        weighted_squared_steps += step * step * (error_scale[i] + error_scale[j])
        scaled_step = to_dtype(step / gradient_scale)
        n_steps += 1
        n_converged_constraints = 0

    for k in range(size):
        neg_gradient[k] = scaled_gradient[k] * gradient_scale + state.intercept[np.int64(constraint_index[k])]

    # The round-off in g comes from the kernel values of each step, and from rounding the working copy after each.
    # The latter is the same for every entry, so it is divided by `mean_error_scale` to get the variance's units.
    state.roundoff_variance += (
        epsilon
        * epsilon
        * (weighted_squared_steps + (n_steps + 1) * gradient_scale * gradient_scale / state.mean_error_scale)
    )
    return n_steps


@jit_inline
def _slice_variables(variables: DualVariables, start: int) -> DualVariables:
    """Return views of the variables from index `start` on."""
    lower, upper, beta, neg_gradient, error_scale, constraint_index = variables
    return DualVariables(
        lower[start:], upper[start:], beta[start:], neg_gradient[start:], error_scale[start:], constraint_index[start:]
    )


@jit_inline
def _partition_workspace(workspace: Floats, size: int) -> _SMOBuffers:
    """Divide `workspace` into aligned rows for `size` variables. Fill the masks with −inf and the other rows with 0."""
    lane_count = get_lane_count(workspace)
    stride = (size + lane_count - 1) // lane_count * lane_count
    aligned = workspace[find_aligned_index(workspace) :]
    for k in range(_N_WORKSPACE_ROWS * stride):
        # The masks follow the three rows of g, the diagonal and the scores.
        aligned[k] = 0 if k < 3 * stride else -np.inf
    return _SMOBuffers(aligned, aligned[stride:], aligned[2 * stride :], aligned[3 * stride :], size, stride)


@jit_inline
def _fill_buffers(buffers: _SMOBuffers, working_set: DualVariables, kernel_diagonal: Floats, state: State) -> int:
    """Write the working set's scaled g, diagonal and masks to `buffers`. Return its number of equality constraints."""
    lower, upper, beta, neg_gradient, _, constraint_index = working_set
    scaled_gradient, diagonal, _, masks, size, stride = buffers
    gradient_scale = state.violation
    n_constraints = 1
    for k in range(size):
        constraint = int(constraint_index[k])
        n_constraints = max(n_constraints, constraint + 1)
        scaled_gradient[k] = (neg_gradient[k] - state.intercept[constraint]) / gradient_scale
        diagonal[k] = kernel_diagonal[k]
        _set_masks(masks[2 * constraint * stride :], stride, k, lower[k], beta[k], upper[k])
    return n_constraints


@jit_subroutine
def _set_masks(constraint_masks: Floats, stride: int, k: int, lower: float, beta: float, upper: float) -> None:
    """Record whether variable `k` is in the up set and in the low set, whose masks begin at 0 and at `stride`."""
    constraint_masks[k] = 0.0 if beta < upper else -np.inf
    constraint_masks[stride + k] = 0.0 if beta > lower else -np.inf


@jit_inline
def _update_gradient_and_score_up_set(
    buffers: _SMOBuffers, constraint_masks: Floats, scaled_step: float, row_i: Floats, row_j: Floats
) -> Any:
    """Apply the previous step, g −= step·(K[i] − K[j]), and return the largest scaled g in the constraint's up set.

    The same pass writes each variable's score: its scaled g if it is in the up set, and −inf otherwise.
    """
    scaled_gradient, _, scores, _, size, _ = buffers
    max_scores = broadcast_scalar(scores, -np.inf)
    for k in range(0, size, get_lane_count(scores)):
        gradients = load_vector(scaled_gradient, k) - scaled_step * (load_vector(row_i, k) - load_vector(row_j, k))
        store_vector(scaled_gradient, k, gradients)

        masked_gradients = gradients + load_vector(constraint_masks, k)
        store_vector(scores, k, masked_gradients)
        max_scores = max(masked_gradients, max_scores)
    return reduce_max(max_scores)


@jit_inline
def _score_low_set(
    buffers: _SMOBuffers, constraint_masks: Floats, g_max: float, diagonal_i: float, row_i: Floats, min_curvature: float
) -> tuple[Any, Any]:
    """Score each variable j as the partner of i, whose scaled g is `g_max` and whose row of K is `row_i`.

    The score is (g[i] − g[j])² / (K[i, i] + K[j, j] − 2K[i, j]), which is proportional to the decrease in the objective
    from an unclipped step. It is 0 unless j is in the low set and g[j] < g[i]. Return the largest score, and the
    largest g[i] − g[j], which is the constraint's scaled KKT violation.
    """
    scaled_gradient, diagonal, scores, _, size, stride = buffers
    max_scores = broadcast_scalar(scores, 0)
    max_differences = broadcast_scalar(scores, 0)
    for k in range(0, size, get_lane_count(scores)):
        differences = max(g_max - load_vector(scaled_gradient, k) + load_vector(constraint_masks, stride + k), 0)
        curvatures = max(diagonal_i + load_vector(diagonal, k) - 2 * load_vector(row_i, k), min_curvature)
        pair_scores = differences * differences / curvatures
        store_vector(scores, k, pair_scores)

        max_scores = max(pair_scores, max_scores)
        max_differences = max(differences, max_differences)
    return reduce_max(max_scores), reduce_max(max_differences)
