"""The entry point and outer loop of the dual solver, and the planning of memory and batches that precedes it.

Each problem has a `stage`, which says how its next outer iteration begins: with the presolve in FLOAT32 or FLOAT64, or
with cvxopt (NO_PRESOLVE). It is pending while it has one of these. It leaves the loop as DONE, as UNBOUNDED, as
ABANDONED if its margin is below `DualProblems.cutoff`, under which the caller prefers another formulation, or as
FEATURE_SPACE, to be solved with the weight vector w as a variable.

The dual objective is pᵀβ − ½βᵀKβ, the negative of the function that the solver minimises.

The certificate is the objective, the duality gap and `violation_upper_bound`, the KKT violation plus its round-off.
Dividing that by `violation_scale` makes it relative. A stall is a presolve that stopped above its tolerance.
`kernel_operator.features` is the matrix X of a linear kernel K = XXᵀ, and otherwise None.
"""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from .._kernels.operators import KernelOperator, PrecomputedKernel
from .._utils.cost_model import MIN_TASK_COST, STORED_ENTRY_COST
from .._utils.memory import get_available_memory
from .._utils.typing import Floats, Ints
from .cost_model import MAX_EXPLICIT_FEATURES
from .linear import feature_space, strategy
from .optimality import refine_gradients, update_certificate, update_kkt_violation
from .presolve.shrinking import run_presolve
from .problem import DualProblems, QPResult, SolverOptions
from .state import ABANDONED, FEATURE_SPACE, FLOAT32, FLOAT64, NO_PRESOLVE, UNBOUNDED, Batch
from .subproblem import solve_subproblems
from .termination import apply_cutoff, end_outer_iteration, update_stall_counts

# The number of variables that a batch of problems should not exceed, so that its arrays stay in the CPU cache.
MAX_BATCH_SIZE = 24_000
# Problems with fewer variables than this in total form one batch, and are not divided among threads.
_MIN_PARALLEL_SIZE = 4800
# A warm start is discarded if its dual objective is below 0 by more than this multiple of Σ|pᵢβᵢ|.
_MAX_WARM_START_DEFICIT = 3
_FLOAT64_BYTES = 8


def solve_dual(kernel_operator: KernelOperator, problems: DualProblems, options: SolverOptions) -> QPResult:
    """Solve a batch of independent SVM duals on rows of one kernel matrix K.

    Each problem is

        minimise ½βᵀKβ − pᵀβ    subject to    lower ≤ β ≤ upper,    one or two constraints that fix a sum of β.

    Each outer iteration has three steps, and most problems need one iteration:

    1. The presolve finds an approximate solution by SMO, which shows which variables end at their bounds.
    2. cvxopt's interior-point method solves the subproblem on the candidate set: the free and the nearly free
       variables. The others stay fixed.
    3. The KKT conditions are tested on all the variables, in float64.

    A linear kernel has additional presolves, and its problems may leave the loop to be solved in feature space.

    Parameters
    ----------
    kernel_operator : KernelOperator
        Provides the entries of K.
    problems : DualProblems
        The rows of K, the linear term p, the bounds and the initial β, each of shape (n_variables,).
    options : SolverOptions
        The tolerances and limits.

    Returns
    -------
    QPResult
        β, of shape (n_variables,), and each problem's intercepts and optimality certificate.
    """
    batch = Batch(kernel_operator, problems, options, kernel_scale=kernel_operator.typical_diagonal)
    batch.states["stage"] = _choose_initial_stage(kernel_operator, options)
    feature_space.select_feature_space(batch)
    if problems.start.any():
        _apply_warm_start(batch)
    # This updates β and the gradient in place, and does nothing unless the kernel is linear.
    strategy.run_linear_presolve(batch)

    while np.count_nonzero(is_pending := batch.is_pending):
        # A problem for which float32 proves too inaccurate continues in float64 at once.
        run_presolve(batch, FLOAT32)
        run_presolve(batch, FLOAT64)
        update_kkt_violation(batch, is_pending)
        update_certificate(batch, is_pending)

        # Each of these can remove problems from the loop.
        update_stall_counts(batch)
        feature_space.select_feature_space(batch)
        apply_cutoff(batch)
        is_pending = batch.is_pending

        # Steps 2 and 3 update β, the gradient and the states in place. The last call sets each next stage.
        solve_subproblems(batch, is_pending)
        refine_gradients(batch, is_pending)
        update_certificate(batch, is_pending)
        end_outer_iteration(batch, is_pending)

    feature_space_problems = (batch.states["stage"] == FEATURE_SPACE).nonzero()[0].tolist()
    weights = {problem: feature_space.solve_in_feature_space(batch, problem) for problem in feature_space_problems}
    return _build_result(batch, weights)


def _choose_initial_stage(kernel_operator: KernelOperator, options: SolverOptions) -> int:
    """Return the stage in which every problem begins its first outer iteration."""
    if not options.presolve:
        return NO_PRESOLVE
    return FLOAT32 if kernel_operator.supports_float32 else FLOAT64


def _apply_warm_start(batch: Batch) -> None:
    """Compute the negative gradient g at a nonzero initial β.

    A problem whose initial objective is far worse than that of β = 0 restarts from β = 0, if that is feasible.
    """
    linear_term = batch.problems.linear_term
    beta = batch.variables.beta
    dtype = np.float32 if (batch.states["stage"] == FLOAT32).any() else np.float64
    # `known_point`, if given, is a nearby β with its g, so that only their difference is multiplied by K.
    batch.recompute_neg_gradient(batch.is_pending, dtype, batch.problems.known_point)

    # pᵀβ − ½βᵀKβ = ½βᵀ(p + g). The negated comparison is also true of NaN.
    objective = batch.sum_by_problem(beta * (linear_term + batch.variables.neg_gradient)) / 2
    min_objective = -_MAX_WARM_START_DEFICIT * batch.sum_by_problem(abs(beta * linear_term))
    is_worse_than_zero = ~(objective > min_objective)
    if not is_worse_than_zero.any():
        return

    should_restart = is_worse_than_zero & batch.is_zero_feasible
    if should_restart.any():
        beta[should_restart.repeat(batch.sizes)] = 0
        batch.recompute_neg_gradient(should_restart, np.float64)


def _build_result(batch: Batch, weights: dict[int, Floats]) -> QPResult:
    """Collect the result of a finished batch. `weights` has the w of each problem solved in feature space.

    `intercept` has the Lagrange multipliers of the equality constraints, `gap` is the duality gap, and `squared_norm`
    is βᵀKβ = ‖w‖². cvxopt has failed on a problem if it was called for it and no call returned a usable point.
    """
    states = batch.states
    return QPResult(
        beta=batch.variables.beta,
        neg_gradient=batch.variables.neg_gradient,
        intercepts=states["intercept"],
        violation_scale=states["violation_scale"],
        violation=states["violation_upper_bound"] / states["violation_scale"],
        objective=states["objective"],
        gap=states["gap"],
        squared_norm=states["squared_norm"],
        n_outer_iterations=states["n_outer_iterations"],
        is_unbounded=states["stage"] == UNBOUNDED,
        is_abandoned=states["stage"] == ABANDONED,
        has_cvxopt_failed=states["has_cvxopt_run"] & ~states["has_cvxopt_succeeded"],
        weights=weights,
    )


def store_matrix_if_cheaper(
    kernel_operator: KernelOperator, sizes: Ints, n_fits: int, options: SolverOptions
) -> tuple[KernelOperator, SolverOptions]:
    """Compute and store the whole kernel matrix, if it fits in `options.cache_bytes` and saves time.

    The caller will solve problems with `sizes` variables, `n_fits` times each. Return the operator over the stored
    matrix and the options with its memory deducted from `cache_bytes`, or else both arguments unchanged.
    """
    n_rows = len(kernel_operator.diagonal)
    # float32 halves the memory and the cost of storing. A single fit gets float64 if that fits.
    exceeds_cache_in_float64 = _FLOAT64_BYTES * n_rows**2 > options.cache_bytes
    uses_float32 = kernel_operator.supports_float32 and (n_fits > 1 or exceeds_cache_in_float64)
    dtype = np.dtype(np.float32 if uses_float32 else np.float64)

    remaining_bytes = options.cache_bytes - dtype.itemsize * n_rows**2
    # A `PrecomputedKernel` already holds the whole matrix.
    if remaining_bytes < 0 or isinstance(kernel_operator, PrecomputedKernel):
        return kernel_operator, options

    if kernel_operator.features:
        # The presolves of the linear kernel read X and not K. Storing K is useless if they solve most of the problems.
        uses_proximal_point, uses_coordinate_descent = strategy.select_presolve_methods(kernel_operator, sizes)
        if (uses_proximal_point | uses_coordinate_descent).mean() > 0.5:
            return kernel_operator, options

    if not _is_storing_cheaper(kernel_operator, sizes, n_fits, dtype.itemsize):
        return kernel_operator, options
    return kernel_operator.precompute(dtype), replace(options, cache_bytes=remaining_bytes)


def _is_storing_cheaper(kernel_operator: KernelOperator, sizes: Ints, n_fits: int, itemsize: int) -> bool:
    """Return whether storing K, at `itemsize` bytes an entry, costs less than it saves in `n_fits` fits.

    Costs are estimated nanoseconds, with empirical coefficients. `kernel_operator.cost` is that of one float32 entry.
    """
    n_rows = len(kernel_operator.diagonal)
    entry_cost = kernel_operator.cost

    # How often a fit computes each entry of its problem's matrix. With as many features as rows, nearly all rows are
    # support vectors, whose entries the certificate computes again in float64.
    evaluations_per_entry = 0.7 + 1.5 * min(kernel_operator.n_features / n_rows, 1)
    overhead_per_fit = 5e4
    saving_per_fit = evaluations_per_entry * float(sizes @ sizes) * (entry_cost - STORED_ENTRY_COST) + overhead_per_fit

    # By symmetry, half of the entries are computed, at `entry_cost` for every 4 bytes. Writing a byte costs 0.1.
    storing_cost = n_rows**2 * itemsize * (entry_cost / 8 + 0.1)
    return n_fits * saving_per_fit > storing_cost


def should_store_submatrices(kernel_operator: KernelOperator, sizes: Ints, cache_bytes: float) -> bool:
    """Return whether to solve problems with `sizes` variables one at a time, each on its stored submatrix of K.

    This is the alternative when the whole of K is not stored. It saves time if there are more features than variables,
    because nearly every row is then a support vector and nearly every entry is needed.
    """
    # A single problem's submatrix is the whole of K, and the presolves of a linear kernel read X and not K.
    if len(sizes) <= 1 or _FLOAT64_BYTES * sizes.max() ** 2 > cache_bytes or kernel_operator.features:
        return False

    # Each submatrix must be expensive enough to amortise the overhead of a separate solve.
    submatrix_cost = kernel_operator.cost * np.mean(sizes) ** 2
    return bool(sizes.max() <= kernel_operator.n_features and submatrix_cost > 10 * MIN_TASK_COST)


def check_available_memory(kernel_operator: KernelOperator, sizes: Ints, options: SolverOptions) -> None:
    """Raise ValueError if `presolve=False` and cvxopt's matrices for the largest of `sizes` do not fit in memory."""
    # With the presolve, `cache_bytes` limits cvxopt's block of K and its factor.
    if options.presolve:
        return

    n_rows = int(sizes.max())
    features = kernel_operator.features
    # Up to `MAX_EXPLICIT_FEATURES` features, cvxopt takes a linear kernel's weights as variables and K is not formed.
    n_columns = features.n_features if features and features.n_features <= MAX_EXPLICIT_FEATURES else n_rows
    # Two matrices are held at once: K and its Cholesky factor, or two copies of the features of a linear kernel.
    required_bytes = 2 * _FLOAT64_BYTES * n_rows * n_columns
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise ValueError(
            f"With presolve=False, a dual of {n_rows:,} rows needs {required_bytes / 1e9:,.1f} GB of memory, and only "
            f"{available_bytes / 1e9:,.1f} GB is available. Use presolve=True, which solves the same problem."
        )


def split_into_batches(sizes: Ints, n_threads: int) -> list[slice]:
    """Partition problems with `sizes` variables into consecutive batches for `solve_dual`, and return their slices.

    A batch is large enough to amortise Python's overhead, and small enough to stay in the CPU cache. The batches have
    about equally many variables, and their number is a multiple of `n_threads` where the sizes allow it.
    """
    n_problems = len(sizes)
    if n_problems == 0:
        return []

    cumulative_sizes = sizes.cumsum()
    n_variables = cumulative_sizes[-1]
    if n_problems == 1 or n_variables < _MIN_PARALLEL_SIZE:
        return [slice(n_problems)]

    n_batches = n_threads * math.ceil(n_variables / MAX_BATCH_SIZE / n_threads)
    equal_split_points = np.arange(1, n_batches) * (n_variables / n_batches)
    boundaries = np.unique([0, *cumulative_sizes.searchsorted(equal_split_points, side="right"), n_problems])
    return [slice(start, stop) for start, stop in pairwise(boundaries.tolist())]
