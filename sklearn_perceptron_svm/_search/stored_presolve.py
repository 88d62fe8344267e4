"""SMO on a stored kernel matrix K, for many class pairs and folds in one compiled call.

Each class pair of each fold is one C-SVC dual in the signed coefficients β = y·α, with labels y = ±1:

    minimise ½βᵀKβ − yᵀβ    subject to    lower ≤ β ≤ upper,    Σβ = 0

Its negative gradient is g = y − Kβ. As in libsvm, the up set holds the variables with β < upper, and the low set those
with β > lower. A free variable is in both. The KKT violation is g_max − g_min, where g_max is the maximum of g over the
up set, and g_min the minimum over the low set.

A search solves thousands of these problems, each from a good warm start and to a coarse tolerance. Few variables
change, so the general presolve in `_qp` would spend its time in Python and on copying blocks of K. Here g is kept in
float64 and is exact for the stored K, so it can be rescaled with C along a whole regularization path.

`MAX_WORKING_SET_SIZE` is the most variables that one call of `take_smo_steps` optimises. Indices are cast to
`np.uint64`, which removes numba's check for negative indices.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from .._kernels.lazy_rows import LazyRows
from .._numba.jit import jit, jit_subroutine
from .._qp.cost_model import choose_subproblem_size, estimate_block_iteration_cost, estimate_smo_cost
from .._qp.optimality import from_sortable_int, to_sortable_int
from .._qp.presolve.smo import WORKING_SET_REDUCTION, allocate_smo_workspace, take_smo_steps
from .._qp.presolve.working_set import MAX_WORKING_SET_SIZE, draw_quasirandom
from .._qp.state import EPSILON, STATE_DTYPE, DualVariables, States
from .._svm.warm_start import project_warm_start
from .._utils.tolerances import SUMMATION_RTOL
from .._utils.typing import Floats, Ints, Mask

# SMO leaves a problem to the general solver once it has cost as much as this many iterations of cvxopt.
_COST_LIMIT_IN_CVXOPT_ITERATIONS = 24
# It also stops at this estimated cost in nanoseconds, because compiled code delays a KeyboardInterrupt.
_MAX_PROBLEM_COST = 8e8
# A working set is solved to no less than this fraction of `tol`. It is below 1 because the variables outside the
# working set add to the violation.
_INNER_TOL_FRACTION = 0.8
# The free variables fill at most about this fraction of the largest working set.
_MAX_FREE_FRACTION = 0.7
# A relative change in a variable up to this size is round-off, and does not update the gradient.
_UNCHANGED_RTOL = 1e-15
_FLOAT32_EPSILON = EPSILON[np.float32]

# The location of one class pair's variables. A field of length 2 has an entry for each of the two classes.
CLASS_PAIR_DTYPE = np.dtype(
    [
        ("pair_index", np.int64),
        ("class_size", np.int64, 2),  # the number of samples
        ("beta_row", np.int64, 2),  # the row of a fold's `beta` that holds the class's variables for this pair
        ("first_column", np.int64, 2),  # the column of `beta` at which the class starts
        ("first_matrix_row", np.int64, 2),  # the row and column of the stored matrix at which the class starts
    ]
)
type ClassPair = Any  # a record of CLASS_PAIR_DTYPE
type ClassPairs = Any  # an array of CLASS_PAIR_DTYPE


class StoredKernelValues(NamedTuple):
    """The kernel matrix of all samples, or of the samples of one class pair."""

    matrix: Floats  # square, in float32 or float64
    roundoff_scale: float  # The round-off in `matrix` changes an entry of g by about roundoff_scale·‖β‖.


class FoldArrays(NamedTuple):
    """The dual variables of several folds. The samples are sorted by class, and `beta[fold]` is like `dual_coef_`."""

    upper_bounds: Floats  # (n_folds, n_samples): the bound on α, which is 0 outside the fold's training set
    beta: Floats  # (n_folds, n_classes − 1, n_samples)
    neg_gradient: Floats  # the same shape as `beta`
    has_valid_gradient: Mask  # (n_folds,): whether `neg_gradient` was computed from the current stored matrix
    intercept: Floats  # (n_folds, n_pairs)
    violation: Floats  # (n_folds, n_pairs): the KKT violation, or the round-off in g if that is larger
    beta_norm: Floats  # (n_folds, n_pairs): ‖β‖


class PairVariables(NamedTuple):
    """Buffers for the variables of one class pair in one fold. The first class's come first."""

    y: Floats
    lower: Floats
    upper: Floats
    beta: Floats
    neg_gradient: Floats
    gradient_beta: Floats  # the β at which `neg_gradient` was last evaluated
    matrix_rows: Ints  # each variable's row in the stored matrix

    @classmethod
    def allocate(cls, max_size: int) -> Self:
        """Return uninitialised buffers for up to `max_size` variables."""
        return cls._make([*np.empty((6, max_size)), np.empty(max_size, np.uint32)])


class WorkingSetBuffers(NamedTuple):
    """Buffers for the subset of a pair's variables that one call of `take_smo_steps` optimises."""

    indices: Ints  # into `PairVariables`; it is long enough to index all of them
    matrix_rows: Ints  # each variable's row in the stored matrix
    row_ends: Ints  # the offset at which each variable's row ends in `block`, or 0 until the row is copied
    diagonal: Floats
    variables: DualVariables
    states: States  # one record, which passes the intercept and the violation to `take_smo_steps`
    block: Floats  # float32 copies of the rows of K that SMO has read, restricted to the working set
    smo_workspace: Floats

    @classmethod
    def allocate(cls, max_size: int) -> Self:
        """Return buffers for the working sets of problems with up to `max_size` variables."""
        capacity = min(max_size, MAX_WORKING_SET_SIZE)
        constraint_index = np.zeros(capacity, dtype=bool)  # There is only one equality constraint.
        return cls(
            indices=np.empty(max_size, np.uint32),
            matrix_rows=np.empty(capacity + 1, np.uint32),
            row_ends=np.empty(capacity + 1, np.uint32),
            diagonal=np.empty(capacity),
            variables=DualVariables._make([*np.empty((5, capacity)), constraint_index]),
            states=np.zeros(1, STATE_DTYPE),
            block=np.empty(capacity**2, np.float32),
            smo_workspace=allocate_smo_workspace(np.float32),
        )


class PairWorkspace(NamedTuple):
    """All the buffers of one call of `solve_stored_problems`. Concurrent calls need separate ones."""

    variables: PairVariables
    working_set: WorkingSetBuffers

    @classmethod
    def allocate(cls, max_size: int) -> Self:
        """Return a workspace for class pairs with up to `max_size` samples."""
        return cls(PairVariables.allocate(max_size), WorkingSetBuffers.allocate(max_size))


@jit
def solve_stored_problems(
    kernel: StoredKernelValues,
    pairs: ClassPairs,
    fold_indices: Ints,
    folds: FoldArrays,
    C_ratio: float,
    tol: float,
    workspace: PairWorkspace,
) -> None:
    """Solve each of `pairs` in each of `fold_indices` to a KKT violation of `tol`, and update `folds` in place.

    Each problem is warm-started from its β in `folds`, since which C has been multiplied by `C_ratio`. A problem ends
    above `tol` if the round-off in the stored matrix exceeds `tol`, or if cvxopt would be faster, so the caller must
    check `folds.violation`.
    """
    variables, working_set = workspace
    y, lower, upper, beta, neg_gradient, gradient_beta, _ = variables
    # `project_warm_start` takes a batch of problems. Here the batch has one.
    offsets = np.zeros(2, np.int64)
    C_ratios = np.empty(1)
    C_ratios[0] = C_ratio

    for pair in pairs:
        size = pair.class_size[0] + pair.class_size[1]
        offsets[1] = size
        for fold in fold_indices:
            _gather_variables(folds, fold, pair, variables)
            # This rescales `gradient_beta` and `neg_gradient` with C, and writes a nearby feasible point to `beta`.
            project_warm_start(offsets, y, lower, upper, C_ratios, gradient_beta, neg_gradient, beta)
            if not folds.has_valid_gradient[fold]:
                # Reset the gradient to its value at β = 0, so that the first update recomputes it in full.
                for k in range(size):
                    gradient_beta[k] = 0.0
                    neg_gradient[k] = y[k]

            intercept, violation, beta_norm = _solve_pair(kernel, pair, tol, variables, working_set)
            folds.intercept[fold, pair.pair_index] = intercept
            folds.violation[fold, pair.pair_index] = violation
            folds.beta_norm[fold, pair.pair_index] = beta_norm
            _scatter_variables(variables, pair, folds, fold)


@jit_subroutine
def _gather_variables(folds: FoldArrays, fold: int, pair: ClassPair, variables: PairVariables) -> None:
    """Copy one pair of one fold to `variables`. Its β goes to `gradient_beta`, and `variables.beta` is not set."""
    y, lower, upper, _, neg_gradient, gradient_beta, matrix_rows = variables
    for side in range(2):
        offset = 0 if side == 0 else pair.class_size[0]
        sign = 1.0 if side == 0 else -1.0
        row = pair.beta_row[side]
        first_column = pair.first_column[side]
        for k in range(pair.class_size[side]):
            # With unsigned indices numba omits its test for negative ones, which would prevent vectorisation.
            index = np.uint64(offset + k)
            column = np.uint64(first_column + k)
            signed_bound = sign * folds.upper_bounds[fold, column]
            y[index] = sign
            lower[index] = min(signed_bound, 0.0)
            upper[index] = max(signed_bound, 0.0)
            gradient_beta[index] = folds.beta[fold, row, column]
            neg_gradient[index] = folds.neg_gradient[fold, row, column]
            matrix_rows[index] = pair.first_matrix_row[side] + k


@jit_subroutine
def _scatter_variables(variables: PairVariables, pair: ClassPair, folds: FoldArrays, fold: int) -> None:
    """Copy β and the negative gradient of one pair from `variables` back to one fold of `folds`."""
    for side in range(2):
        offset = 0 if side == 0 else pair.class_size[0]
        row = pair.beta_row[side]
        first_column = pair.first_column[side]
        for k in range(pair.class_size[side]):
            index = np.uint64(offset + k)
            column = np.uint64(first_column + k)
            folds.beta[fold, row, column] = variables.beta[index]
            folds.neg_gradient[fold, row, column] = variables.neg_gradient[index]


@jit_subroutine
def _solve_pair(
    kernel: StoredKernelValues, pair: ClassPair, tol: float, variables: PairVariables, working_set: WorkingSetBuffers
) -> tuple[float, float, float]:
    """Optimise `variables` by SMO on successive working sets, and return the intercept, the violation and ‖β‖.

    It stops when the violation is at most `tol` or the round-off in g, when SMO takes no step, or at the cost limit.
    """
    size = pair.class_size[0] + pair.class_size[1]
    cost = 0.0
    iteration = 0
    n_steps = 1  # in the previous iteration; any positive value lets the first one run
    while True:
        _round_to_bounds(variables, size)
        _update_gradient(kernel.matrix, pair, variables, working_set.indices)
        g_max, g_min, n_free, free_gradient_sum, beta_norm = _scan_kkt_conditions(variables, size)
        violation = g_max - g_min
        midpoint = (g_max + g_min) / 2
        # The up set or the low set is empty, so no step is possible.
        if violation == -np.inf:
            return _choose_constant_intercept(g_max, g_min), 0.0, beta_norm

        roundoff = kernel.roundoff_scale * beta_norm
        has_stalled = n_steps == 0 or cost > _compute_cost_limit(size, n_free)
        if has_stalled or not violation > max(tol, roundoff):  # A NaN violation also ends the loop.
            intercept = free_gradient_sum / n_free if n_free else midpoint
            return intercept, max(violation, roundoff, SUMMATION_RTOL), beta_norm

        n_selected = _select_working_set(variables, size, g_max, g_min, n_free, iteration, working_set.indices)
        # SMO on a working set stops once its violation has fallen to the fraction `WORKING_SET_REDUCTION`.
        inner_tol = max(_INNER_TOL_FRACTION * tol, WORKING_SET_REDUCTION * violation)
        n_steps = _solve_working_set(kernel.matrix, variables, working_set, n_selected, midpoint, violation, inner_tol)
        cost += estimate_smo_cost(n_selected, n_steps, 0)  # 0: no kernel values are read besides the steps'
        iteration += 1


@jit_subroutine
def _scan_kkt_conditions(variables: PairVariables, size: int) -> tuple[float, float, int, float, float]:
    """Return g_max, g_min, the number of free variables, the sum of g over them, and ‖β‖.

    An empty up set gives g_max = −inf, and an empty low set gives g_min = +inf.
    """
    _, lower, upper, beta, neg_gradient, _, _ = variables
    # The loop is branch-free, and takes its maxima on integer keys with the order of the floats, so that it vectorises.
    g_max_key = to_sortable_int(-np.inf)
    negated_g_min_key = to_sortable_int(-np.inf)
    n_free = 0
    free_gradient_sum = 0.0
    squared_norm = 0.0
    for k in range(size):
        in_up_set = beta[k] < upper[k]
        in_low_set = beta[k] > lower[k]
        g = neg_gradient[k]
        g_max_key = max(g_max_key, to_sortable_int(g if in_up_set else -np.inf))
        negated_g_min_key = max(negated_g_min_key, to_sortable_int(-g if in_low_set else -np.inf))
        is_free = in_up_set & in_low_set
        n_free += is_free
        free_gradient_sum += g if is_free else 0.0
        squared_norm += beta[k] * beta[k]

    g_max = from_sortable_int(g_max_key)
    g_min = -from_sortable_int(negated_g_min_key)
    return g_max, g_min, n_free, free_gradient_sum, math.sqrt(squared_norm)


@jit_subroutine
def _choose_constant_intercept(g_max: float, g_min: float) -> float:
    """Return the intercept of a pair in which a class has zero weight, so that the up set or the low set is empty.

    β is 0, and the pair always predicts the class that has weight: +1 for the first, −1 for the second, 0 for neither.
    """
    if g_max > -np.inf:
        return 1.0
    if g_min < np.inf:
        return -1.0
    return 0.0


@jit_subroutine
def _compute_cost_limit(size: int, n_free: int) -> float:
    """Return the cost of SMO, in estimated nanoseconds, beyond which the general solver should take the problem.

    It is the cost of a solve by cvxopt, plus that of one SMO step per variable, up to `_MAX_PROBLEM_COST`.
    """
    # The number of variables that cvxopt would take after one stall of SMO.
    subproblem_size = min(size, choose_subproblem_size(n_free, 1))
    cvxopt_cost = _COST_LIMIT_IN_CVXOPT_ITERATIONS * estimate_block_iteration_cost(subproblem_size)
    # The arguments are the variable count, the step count, and the further kernel values read.
    return min(cvxopt_cost + estimate_smo_cost(size, size, 0), _MAX_PROBLEM_COST)


@jit_subroutine
def _round_to_bounds(variables: PairVariables, size: int) -> None:
    """Move each variable that is within the round-off of Σβ from a bound onto that bound.

    Otherwise it would count as free, and its gradient would determine the intercept.

    `SUMMATION_RTOL` is the round-off of a float64 sum, relative to the sum of its terms' magnitudes.
    """
    _, lower, upper, beta, _, _, _ = variables
    roundoff = 0.0
    for k in range(size):
        roundoff += SUMMATION_RTOL * abs(beta[k])

    for k in range(size):
        nearest_bound = upper[k] if upper[k] - beta[k] < beta[k] - lower[k] else lower[k]
        beta[k] = nearest_bound if abs(nearest_bound - beta[k]) < roundoff else beta[k]


@jit_subroutine
def _update_gradient(matrix: Floats, pair: ClassPair, variables: PairVariables, changed_indices: Ints) -> None:
    """Subtract K·(beta − gradient_beta) from `neg_gradient`, and then set `gradient_beta` to `beta`.

    It reads only the rows of `matrix` whose variables have changed, four in each pass over the gradient.
    `changed_indices` is a buffer that is overwritten.
    """
    _, _, _, beta, neg_gradient, gradient_beta, _ = variables
    size = pair.class_size[0] + pair.class_size[1]
    n_changed = 0
    for k in range(size):  # Branch-free compaction: the entry is kept only if the counter advances.
        changed_indices[n_changed] = k
        n_changed += abs(beta[k] - gradient_beta[k]) > _UNCHANGED_RTOL * abs(beta[k])

    for position in range(0, n_changed, 4):
        row0, step0 = _get_row_and_step(matrix, variables, changed_indices, position, n_changed)
        row1, step1 = _get_row_and_step(matrix, variables, changed_indices, position + 1, n_changed)
        row2, step2 = _get_row_and_step(matrix, variables, changed_indices, position + 2, n_changed)
        row3, step3 = _get_row_and_step(matrix, variables, changed_indices, position + 3, n_changed)
        for side in range(2):  # Each class is a contiguous range of the matrix's columns.
            first_matrix_column = pair.first_matrix_row[side]
            offset = 0 if side == 0 else pair.class_size[0]
            class_neg_gradient = neg_gradient[offset:]
            for k in range(pair.class_size[side]):
                j = np.uint64(first_matrix_column + k)
                class_neg_gradient[k] -= step0 * row0[j] + step1 * row1[j] + step2 * row2[j] + step3 * row3[j]

    for k in range(size):
        gradient_beta[k] = beta[k]


@jit_subroutine
def _get_row_and_step(
    matrix: Floats, variables: PairVariables, changed_indices: Ints, position: int, n_changed: int
) -> tuple[Floats, float]:
    """Return the row of K and the change in β of the variable `changed_indices[position]`.

    From position `n_changed` on, it returns the last variable's row and a step of 0, which pads a group of four.
    """
    k = changed_indices[min(position, n_changed - 1)]
    # The mask is a factor because a conditional changes the order in which the compiler sums the four rows.
    is_in_range = position < n_changed
    return matrix[variables.matrix_rows[k]], (variables.beta[k] - variables.gradient_beta[k]) * is_in_range


@jit_subroutine
def _select_working_set(
    variables: PairVariables, size: int, g_max: float, g_min: float, n_free: int, iteration: int, indices: Ints
) -> int:
    """Write the next working set to the start of `indices`, in ascending order, and return its size.

    The midpoint of g_max and g_min estimates the intercept. A violator is a variable at its lower bound with g above
    the midpoint, or at its upper bound with g below it. The working set has:

    - the maximal violating pair, which attains g_max and g_min;
    - the free variables and the two kinds of violators. A group that exceeds its quota is subsampled, by a
      quasirandom sequence that depends on `iteration`;
    - the other bounded variables whose g is nearest the midpoint, to fill any quota that the violators leave.
    """
    _, lower, upper, beta, neg_gradient, _, _ = variables
    midpoint = (g_max + g_min) / 2
    half_violation = (g_max - g_min) / 2

    # Count each group. This loop and the next are branch-free, so that they vectorise.
    n_up_violators = 0
    n_low_violators = 0
    n_near_violators = 0  # bounded variables that are within `half_violation` of being violators
    g_max_index = 0
    g_min_index = 0
    for k in range(size):
        in_up_set = beta[k] < upper[k]
        in_low_set = beta[k] > lower[k]
        deviation = neg_gradient[k] - midpoint
        is_bounded = in_up_set != in_low_set
        n_up_violators += in_up_set & (not in_low_set) & (deviation > 0)
        n_low_violators += in_low_set & (not in_up_set) & (deviation < 0)
        n_near_violators += is_bounded & (abs(deviation) < half_violation) & ((deviation > 0) == in_low_set)
        g_max_index = max(g_max_index, k if in_up_set & (neg_gradient[k] == g_max) else 0)
        g_min_index = max(g_min_index, k if in_low_set & (neg_gradient[k] == g_min) else 0)

    # The quota for each kind of violator grows with the problem and with its free variables. The factors are empirical.
    quota = min(max(64 + size / 16, n_free / 4), MAX_WORKING_SET_SIZE / 8)
    unused_quota = 2 * quota - min(n_up_violators, quota) - min(n_low_violators, quota)
    near_distance = half_violation * min(unused_quota / (n_near_violators + 1), 1.0)
    up_probability = quota / (n_up_violators + 1)
    low_probability = quota / (n_low_violators + 1)
    free_probability = _MAX_FREE_FRACTION * MAX_WORKING_SET_SIZE / (n_free + 1)

    # Store each variable's priority in `indices`: 0 if it is not selected, 1 if it is, and 2 if it is required.
    for k in range(size):
        in_up_set = beta[k] < upper[k]
        in_low_set = beta[k] > lower[k]
        deviation = neg_gradient[k] - midpoint
        uniform = draw_quasirandom(k, iteration)
        violation = deviation if in_up_set else -deviation
        probability = up_probability if in_up_set else low_probability
        is_candidate = (in_up_set != in_low_set) & (violation > -near_distance)
        is_selected_bounded = is_candidate & ((violation <= 0) | (uniform < probability))
        is_selected_free = in_up_set & in_low_set & (uniform < free_probability)
        indices[k] = is_selected_bounded | is_selected_free
    indices[g_max_index] = 2
    indices[g_min_index] = 2

    # Replace the priorities by the selected indices, with a branch-free counter. The last two slots of the largest
    # working set are reserved for the required variables.
    n_selected = 0
    for k in range(size):
        priority = indices[k]
        indices[n_selected] = k
        min_priority = 2 if n_selected >= MAX_WORKING_SET_SIZE - 2 else 1
        n_selected += priority >= min_priority
    return n_selected


@jit_subroutine
def _solve_working_set(
    matrix: Floats,
    variables: PairVariables,
    working_set: WorkingSetBuffers,
    n_selected: int,
    intercept: float,
    violation: float,
    inner_tol: float,
) -> int:
    """Run SMO in float32 on the variables `working_set.indices[:n_selected]`, and return the number of steps.

    `intercept` and `violation` are the current estimates, by which SMO centres and scales the gradient. It stops when
    the working set's violation is `inner_tol`. This updates `variables.beta`, but not `variables.neg_gradient`.
    """
    indices, matrix_rows, row_ends, diagonal, selected_variables, states, block, smo_workspace = working_set
    lower, upper, beta, neg_gradient, error_scale, _ = selected_variables
    # The changes in β sum to 0, so subtracting a constant from K does not affect them. At a small gamma the entries of
    # K are nearly equal, and subtracting one of them preserves their differences in the float32 copy.
    first_row = variables.matrix_rows[indices[0]]
    kernel_offset = matrix[first_row, first_row]

    for k in range(n_selected):
        index = indices[k]
        matrix_rows[k] = variables.matrix_rows[index]
        beta[k] = variables.beta[index]
        neg_gradient[k] = variables.neg_gradient[index]
        lower[k] = variables.lower[index]
        upper[k] = variables.upper[index]
        row_ends[k] = 0  # SMO copies a row of K when a step first needs it.
        diagonal[k] = matrix[matrix_rows[k], matrix_rows[k]] - kernel_offset
        # SMO assumes that the round-off in K[i, j] is about machine epsilon times √(error_scale[i]·error_scale[j]).
        # This is the magnitude of the row's shifted entries, with an allowance for their round-off before the shift.
        error_scale[k] = 2 * abs(diagonal[k]) + 16 * _FLOAT32_EPSILON * abs(kernel_offset)

    state = states[0]
    state.intercept[0] = intercept
    state.violation = violation
    # `kernel_rows` copies rows of `matrix` to `block` on demand, and subtracts `kernel_offset` from them.
    kernel_rows = LazyRows(matrix, kernel_offset, block, matrix_rows, diagonal, row_ends)
    # The working set is the range from 0 to `n_selected` of `selected_variables`, whose `beta` SMO updates in place.
    n_steps = take_smo_steps(
        kernel_rows, 0, n_selected, selected_variables, state, inner_tol, smo_workspace, _FLOAT32_EPSILON
    )

    for k in range(n_selected):
        variables.beta[indices[k]] = beta[k]
    return n_steps
