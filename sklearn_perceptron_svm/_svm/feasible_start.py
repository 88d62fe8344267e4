"""Feasible starting points for the ν-formulations, in which β = 0 is infeasible.

Each problem's variables form one or two groups, given by `constraint_index`, and Σ|β| in each group must equal the
problem's entry of `totals`. One of each variable's bounds is 0. The objective is pᵀβ − ½βᵀKβ, for a kernel matrix K.

In `DualProblems`, problem k has the variables from offsets[k] to offsets[k + 1]. `rows` is each variable's row of K,
`linear_term` is p, and `start` is the initial β. `scale` defines the unit of the KKT violation, and `cutoff` the margin
below which the solver may abandon a problem. `options.presolve` allows the solver an approximate method before cvxopt.

`EQUALITY_RTOL` is the relative tolerance within which two sums count as equal. `get_index_range(offsets, k)` is the
range from offsets[k] to offsets[k + 1].
"""

from dataclasses import replace

import numpy as np

from .._kernels.matrix import KernelMatrix
from .._kernels.operators import KernelOperator
from .._numba.jit import get_index_range, jit
from .._qp.problem import DualProblems, SolverOptions
from .._qp.solver import solve_dual
from .._utils.tolerances import EQUALITY_RTOL
from .._utils.typing import Floats, Ints, Mask

# The subsample that chooses the start takes one row in this many, and is solved to this KKT violation.
_SUBSAMPLE_STRIDE = 12
_SUBSAMPLE_TOL = 0.1
# There is no subsample if a problem has fewer variables than this, or if the problems' kernel matrices together take
# fewer nanoseconds than this to compute.
_MIN_SIZE_TO_SUBSAMPLE = 200
_MIN_COST_TO_SUBSAMPLE = 1e6


def start_from_subsample(
    kernel_operator: KernelOperator, problems: DualProblems, totals: Floats, options: SolverOptions
) -> DualProblems:
    """Return `problems` with a feasible start, chosen by the gradient at an approximate solution on a subsample.

    This saves time because each multiplier that is wrong at the start costs a column of K to correct.
    """
    if not options.presolve or not _should_subsample(kernel_operator.cost, np.diff(problems.offsets)):
        return adjust_start_to_totals(problems, totals)

    # Adjacent variables with the same row of K, as in a regressor, are sampled together.
    is_new_row = np.diff(problems.rows, prepend=problems.rows[0]) != 0
    indices = np.flatnonzero(is_new_row.cumsum() % _SUBSAMPLE_STRIDE == 0)
    subsample = adjust_start_to_totals(_take_subsample(problems, indices), totals)
    beta = np.zeros(len(problems.rows))
    beta[indices] = solve_dual(kernel_operator, subsample, to_coarse_options(options, _SUBSAMPLE_TOL)).beta

    dtype = np.float32 if kernel_operator.supports_float32 else np.float64
    K_beta = KernelMatrix(kernel_operator, problems.rows, problems.offsets).matvec(beta, dtype)
    return adjust_start_to_totals(problems, totals, problems.linear_term - K_beta)


def _should_subsample(entry_cost: float, sizes: Ints) -> bool:
    """Whether problems of these `sizes`, at `entry_cost` nanoseconds per kernel value, gain from a subsample."""
    return bool(sizes.min() >= _MIN_SIZE_TO_SUBSAMPLE and entry_cost * (sizes @ sizes) >= _MIN_COST_TO_SUBSAMPLE)


def _take_subsample(problems: DualProblems, indices: Ints) -> DualProblems:
    """Return the problems on the variables `indices`, with bounds that are widened so that they reach the same sums."""
    return DualProblems(
        indices.searchsorted(problems.offsets),
        problems.rows[indices],
        problems.linear_term[indices],
        _SUBSAMPLE_STRIDE * problems.lower[indices],
        _SUBSAMPLE_STRIDE * problems.upper[indices],
        problems.start[indices],
        None if problems.constraint_index is None else problems.constraint_index[indices],
        problems.scale,
        cutoff=problems.cutoff,
    )


def to_coarse_options(options: SolverOptions, coarse_tol: float) -> SolverOptions:
    """Return the options for an approximate solve: one outer iteration, to a KKT violation of `coarse_tol`."""
    return replace(options, coarse_tol=coarse_tol, max_outer_iterations=1)


def adjust_start_to_totals(problems: DualProblems, totals: Floats, neg_gradient: Floats | None = None) -> DualProblems:
    """Return `problems` with a start that meets `totals`, changed greedily in as few variables as the order allows.

    The magnitudes |β| increase first where `neg_gradient` = p − Kβ shows the largest gain in the objective, and
    decrease first where it shows the least. Without `neg_gradient` the order is that of the rows, which is
    pseudorandom, since they are sorted by hash. In each group, all variables but one end unchanged or on a bound.
    """
    nonzero_bounds = problems.lower + problems.upper
    variable_count = len(nonzero_bounds)
    if neg_gradient is None:
        order = np.arange(variable_count)
    else:
        problem_indices = np.arange(len(totals)).repeat(np.diff(problems.offsets))
        order = np.lexsort((-np.sign(nonzero_bounds) * neg_gradient, problem_indices))

    constraint_index = problems.constraint_index
    if constraint_index is None:
        constraint_index = np.zeros(variable_count, dtype=bool)
    magnitudes = abs(problems.start)
    _adjust_magnitudes(problems.offsets, constraint_index, abs(nonzero_bounds), totals, order, magnitudes)
    return problems._replace(start=np.copysign(magnitudes, nonzero_bounds) + 0.0)  # Adding 0.0 converts −0.0 to 0.0.


@jit
def _adjust_magnitudes(
    offsets: Ints, constraint_index: Mask, box: Floats, totals: Floats, order: Ints, magnitudes: Floats
) -> None:
    """Change `magnitudes` in place, within [0, box], so that each group of each problem sums to the problem's total.

    Variables are raised to `box` in the given `order`, or lowered to 0 in the reverse order.
    """
    for problem in range(len(totals)):
        first = offsets[problem]
        last = offsets[problem + 1] - 1
        # A smaller deficit is ignored, since correcting it would move a multiplier off its bound.
        tolerance = EQUALITY_RTOL * totals[problem]
        for group in range(2):
            deficit = totals[problem]
            for k in get_index_range(offsets, problem):
                if constraint_index[k] == group:
                    magnitudes[k] = box[k] if magnitudes[k] > box[k] * (1 - EQUALITY_RTOL) else magnitudes[k]
                    deficit -= magnitudes[k]

            must_increase = deficit > 0
            for position in range(first, last + 1):
                k = order[position if must_increase else first + last - position]
                if constraint_index[k] == group and abs(deficit) > tolerance:
                    bound = box[k] if must_increase else 0.0
                    reaches_bound = abs(bound - magnitudes[k]) < abs(deficit) + tolerance
                    new_magnitude = bound if reaches_bound else magnitudes[k] + deficit
                    deficit = deficit - (new_magnitude - magnitudes[k])
                    magnitudes[k] = new_magnitude
