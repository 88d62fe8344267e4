"""The mutable state of the dual solver: the variables of a batch of problems, and one state record for each problem.

Each problem is to minimise ½βᵀKβ − pᵀβ subject to lower ≤ β ≤ upper and one or two equality constraints, each of which
fixes the sum of its variables. K is the kernel matrix, p the linear term, and g = p − Kβ the negative gradient.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .._kernels.matrix import KernelMatrix
from .._kernels.operators import KernelOperator
from .._numba.jit import get_index_range, jit, jit_subroutine
from .._utils.tolerances import ROUNDOFF_ULPS, SUMMATION_RTOL, TINY, ZERO_RTOL
from .._utils.typing import Floats, Ints, Mask
from .problem import DualProblems, SolverOptions
from .tolerances import DEFAULT_PRESOLVE_TOL, JITTER_GROWTH

# The machine epsilon of each dtype.
EPSILON = {dtype: float(np.finfo(dtype).eps) for dtype in (np.float32, np.float64)}
# The fractions of a matrix's diagonal that are added to it, in turn, until its Cholesky factorisation succeeds.
# They grow geometrically from the float64 round-off to nearly 1.
# `ROUNDOFF_ULPS` is the round-off of one value in machine epsilons, and `JITTER_GROWTH` the common ratio.
JITTERS = tuple(np.exp(np.arange(math.log(ROUNDOFF_ULPS * EPSILON[np.float64]), 0, math.log(JITTER_GROWTH))))

# Terms of equal sign make the partial sums of a dot product large. The round-off that this adds is estimated as
# machine epsilon times the sum of the terms' magnitudes, divided by this.
_PARTIAL_SUM_DIVISOR = 16
# With infinite bounds, the presolve is abandoned once the mean |β| exceeds this, in units of 1 / `kernel_scale`.
# The margin is then too narrow for SMO to converge quickly, or does not exist.
_MAX_MEAN_MULTIPLIER = 10

# The values of a state's `stage`. The first three say how the problem's next outer iteration begins.
FLOAT32 = 0  # with the presolve in float32
FLOAT64 = 1  # with the presolve in float64
NO_PRESOLVE = 2  # with cvxopt
# The others mean that the problem has left the outer loop.
FEATURE_SPACE = 3  # It has a linear kernel, and will be solved alone with the weight vector w as a variable.
DONE = 4  # It has converged, has reached the iteration limit, or can make no further progress.
UNBOUNDED = 5  # Its dual is unbounded.
ABANDONED = 6  # Its margin is below its cutoff.

# The state of one problem. "Absolute" means in the units of g, and "relative" means divided by `violation_scale`.
STATE_DTYPE = np.dtype(
    [
        # One of the stage constants above.
        ("stage", np.int64),
        # The number of variables.
        ("size", np.int64),
        # The number of outer iterations completed.
        ("n_outer_iterations", np.int64),
        #
        # The KKT conditions, as `compute_kkt_violation` last found them
        #
        # For each equality constraint, the largest g among its variables with β < upper. Absolute.
        ("g_max", np.float64, 2),
        # For each equality constraint, the smallest g among its variables with β > lower. Absolute.
        ("g_min", np.float64, 2),
        # For each equality constraint, the estimate of its Lagrange multiplier, between g_min and g_max. Absolute.
        ("intercept", np.float64, 2),
        # The KKT violation: the largest g_max − g_min. It can be negative at the optimum. Absolute.
        ("violation", np.float64),
        # The divisor that makes a violation relative: a constant, or the margin ρ from the intercepts. Absolute.
        ("violation_scale", np.float64),
        # The lower bound on `violation_scale` where that is computed from the intercepts, and otherwise 0. Absolute.
        ("min_violation_scale", np.float64),
        # The number of free variables: those with lower < β < upper.
        ("n_free", np.int64),
        #
        # The certificate, as `update_certificate` last computed it
        #
        # The KKT violation if the round-off in each g has its least favourable sign. Absolute.
        ("violation_upper_bound", np.float64),
        # The dual objective in its maximisation form, pᵀβ − ½βᵀKβ.
        ("objective", np.float64),
        # The duality gap, in the units of `objective`.
        ("gap", np.float64),
        # βᵀKβ = ‖w‖², in the units of `objective`.
        ("squared_norm", np.float64),
        # The KKT violation at the first certificate, before cvxopt ran, or 0 until then. Relative.
        ("initial_violation", np.float64),
        # The KKT violation that the solver tries to reach, which is at most `tol`. Relative.
        ("target_tol", np.float64),
        #
        # The presolve
        #
        # The KKT violation at which the presolve stops. Relative.
        ("presolve_tol", np.float64),
        # The estimated variance of the round-off accumulated in g[i], divided by `error_scale[i]`.
        ("roundoff_variance", np.float64),
        # The mean of the variables' `error_scale`, in the units of K.
        ("mean_error_scale", np.float64),
        # ‖β‖₁.
        ("l1_norm", np.float64),
        # The ‖β‖₁ above which the presolve is abandoned. It is finite if and only if some bound on β is infinite.
        ("max_l1_norm", np.float64),
        # The number of SMO steps in the current presolve.
        ("n_smo_steps", np.int64),
        # The estimated cost of SMO since the presolve last made progress, in nanoseconds.
        ("cost_since_progress", np.float64),
        # `violation` when the presolve last made progress. Absolute.
        ("last_progress_violation", np.float64),
        # `l1_norm` when the presolve last made progress.
        ("last_progress_l1_norm", np.float64),
        # Whether the presolve of the current outer iteration stopped without reaching `presolve_tol`.
        ("is_stalled", np.bool_),
        # Whether far more bound constraints are nearly active than there are free variables.
        ("is_degenerate", np.bool_),
        # Whether the proximal-point presolve ran. Its w is accurate, but its β has more free variables than is optimal.
        ("is_smoothed", np.bool_),
        # Whether products through the sparse rows of X are cheaper than a block of K on the free variables.
        ("has_short_rows", np.bool_),
        #
        # Progress across outer iterations
        #
        # The number of consecutive outer iterations that count as stalled. cvxopt's subproblem grows with it.
        ("n_stalls", np.int64),
        # The number of consecutive outer iterations that improved neither `best_violation` nor `best_objective`.
        ("n_iter_no_change", np.int64),
        # The highest rank at which a low-rank factorisation of K has been attempted.
        ("rank_tried", np.int64),
        # The KKT violation when it was last halved. Relative.
        ("best_violation", np.float64),
        # `objective` when it last increased significantly.
        ("best_objective", np.float64),
        # Whether cvxopt has been called for this problem.
        ("has_cvxopt_run", np.bool_),
        # Whether any of those calls returned a usable point.
        ("has_cvxopt_succeeded", np.bool_),
        # The margin ρ below which the problem may be abandoned, or 0 if there is none. Absolute.
        ("cutoff", np.float64),
    ],
    align=True,
)
type States = Any  # an array of STATE_DTYPE, of shape (n_problems,)
type State = Any  # one element of such an array. Compiled code can read its fields as attributes.


class DualVariables(NamedTuple):
    """Arrays of shape (n_variables,). The solver updates `beta` and `neg_gradient` in place."""

    lower: Floats
    upper: Floats
    beta: Floats
    neg_gradient: Floats  # g = p − Kβ
    error_scale: Floats  # The round-off in K[i, j] is about machine epsilon times √(error_scale[i]·error_scale[j]).
    constraint_index: Mask  # the equality constraint, 0 or 1, that each variable belongs to

    def take(self, indices: Ints) -> DualVariables:
        """Return a copy of the variables at `indices`."""
        return DualVariables._make([array.take(indices) for array in self])


@jit_subroutine
def estimate_gradient_roundoff(state: State) -> float:
    """Return the estimated standard deviation of the round-off accumulated in a typical entry of g."""
    return math.sqrt(state["roundoff_variance"] * state["mean_error_scale"])


@jit_subroutine
def is_below_cutoff(state: Any) -> Any:
    """Return whether the optimal margin ρ is below the cutoff, for one state or an array of states.

    `violation_scale` is the current estimate of ρ, and its error is at most about the KKT violation.
    """
    return state["violation_scale"] + np.maximum(state["violation"], 0.0) < state["cutoff"]


def estimate_matvec_roundoff(offsets: Ints, error_scale: Floats, weights: Floats, dtype: Any) -> Floats:
    """Estimate the round-off in each problem's K @ weights, computed in `dtype`.

    The result has shape (n_problems,). The error in row i is about its problem's entry times √error_scale[i].
    """
    roundoff = np.empty(len(offsets) - 1)
    _fill_matvec_roundoff(offsets, error_scale, weights, EPSILON[dtype], roundoff)
    return roundoff


@jit
def _fill_matvec_roundoff(offsets: Ints, error_scale: Floats, weights: Floats, epsilon: float, out: Floats) -> None:
    """Write the result of `estimate_matvec_roundoff` to `out`.

    The errors of the individual terms are independent, so they add in quadrature. The error of the partial sums is
    proportional to the sum of the terms' magnitudes.
    """
    for problem in range(len(out)):
        sum_of_squares = 0.0
        sum_of_magnitudes = 0.0
        for k in get_index_range(offsets, problem):
            magnitude = math.sqrt(error_scale[k]) * abs(weights[k])
            sum_of_squares += magnitude * magnitude
            sum_of_magnitudes += magnitude
        out[problem] = epsilon * (math.sqrt(sum_of_squares) + sum_of_magnitudes / _PARTIAL_SUM_DIVISOR)


class Batch:
    """Problems that are solved together, so that each compiled call serves all of them.

    β begins at `problems.start`, but g begins at p, its value for β = 0. After a nonzero start, the caller must call
    `recompute_neg_gradient`.

    Attributes
    ----------
    problems : DualProblems
    options : SolverOptions
    kernel_scale : float
        A typical K(x, x), that is, a squared length in feature space. The margin counts as narrow or wide relative to
        its square root.
    n_constraints : int
        The number of equality constraints in each problem: 1 or 2.
    offsets : ndarray of shape (n_problems + 1,)
        Problem k has the variables `offsets[k]:offsets[k + 1]`.
    sizes : ndarray of shape (n_problems,)
        The number of variables in each problem.
    matrix : KernelMatrix
        The block-diagonal matrix that has each problem's K as a block.
    variables : DualVariables
    is_exact : bool ndarray of shape (n_variables,)
        Whether each entry of g is accurate to float64.
    float64_roundoff : ndarray of shape (n_variables,)
        The estimated error of each entry of g when it is computed in float64.
    states : ndarray of STATE_DTYPE, of shape (n_problems,)
    """

    def __init__(
        self, kernel_operator: KernelOperator, problems: DualProblems, options: SolverOptions, kernel_scale: float
    ) -> None:
        self.problems = problems
        self.options = options
        self.kernel_scale = kernel_scale
        self.n_constraints = 1 if problems.constraint_index is None else 2
        self.offsets = problems.offsets
        self.matrix = KernelMatrix(kernel_operator, problems.rows, problems.offsets)
        self.sizes = self.matrix.sizes

        self.variables = self._create_variables(kernel_operator)
        self.is_exact = np.zeros(len(problems.rows), dtype=bool)
        self.float64_roundoff = np.zeros(len(problems.rows))
        self.states = self._create_states()

    def _create_variables(self, kernel_operator: KernelOperator) -> DualVariables:
        """Return the initial variables, with their bounds clipped to the range that float64 can use."""
        problems = self.problems
        beta = problems.start.copy()

        constraint_index = problems.constraint_index
        if constraint_index is None:
            constraint_index = np.zeros(len(beta), dtype=bool)

        # With a larger |β|, the round-off in Kβ would exceed a constant `violation_scale`. That constant is
        # `scale[0]`, which is 0 if `violation_scale` is computed from the intercepts.
        constant_scale = problems.scale[0] or np.inf
        max_magnitude = np.maximum(constant_scale / EPSILON[np.float64] / self.kernel_scale, abs(beta))
        return DualVariables(
            lower=np.maximum(problems.lower, -max_magnitude),
            upper=np.minimum(problems.upper, max_magnitude),
            beta=beta,
            neg_gradient=problems.linear_term.copy(),
            error_scale=kernel_operator.error_scale[problems.rows],
            constraint_index=constraint_index,
        )

    def _create_states(self) -> States:
        """Return the initial state records. The fields that are not set here begin at 0."""
        problems = self.problems
        error_scale = self.variables.error_scale

        states = np.zeros(len(self.sizes), STATE_DTYPE)
        states["size"] = self.sizes
        states["presolve_tol"] = self.options.coarse_tol or DEFAULT_PRESOLVE_TOL
        states["mean_error_scale"] = self.sum_by_problem(error_scale) / self.sizes
        states["best_violation"] = np.inf
        states["best_objective"] = -np.inf
        if problems.cutoff is not None:
            states["cutoff"] = problems.cutoff

        has_infinite_bounds = np.isinf(self.sum_by_problem(problems.upper - problems.lower))
        max_l1_norms = _MAX_MEAN_MULTIPLIER / self.kernel_scale * self.sizes
        states["max_l1_norm"] = np.where(has_infinite_bounds, max_l1_norms, np.inf)

        if not problems.scale[0]:
            # `violation_scale` is computed from the intercepts alone, and must stay well above their round-off.
            weighted_squares = self.sum_by_problem(error_scale * self.variables.beta**2)
            gradient_magnitude = np.sqrt(states["mean_error_scale"] * weighted_squares)
            # `ZERO_RTOL` is the relative size that counts as 0, and `TINY` keeps this divisor positive.
            states["min_violation_scale"] = ZERO_RTOL * gradient_magnitude + TINY
        return states

    @property
    def is_pending(self) -> Mask:
        """For each problem, whether it is pending: it still takes part in the outer loop."""
        return self.states["stage"] < FEATURE_SPACE

    @property
    def is_zero_feasible(self) -> Mask:
        """For each problem, whether β = 0 satisfies the equality constraints and the bounds."""
        start = self.problems.start
        total_sum = self.sum_by_problem(start)
        second_constraint_sum = self.sum_by_problem(start * self.variables.constraint_index)
        has_zero_sums = abs(total_sum) + abs(second_constraint_sum) <= ZERO_RTOL * self.sum_by_problem(abs(start))

        excludes_zero = (self.problems.lower > 0) | (self.problems.upper < 0)
        return has_zero_sums & (self.sum_by_problem(excludes_zero) == 0)

    def sum_by_problem(self, values: Floats | Mask) -> Floats:
        """Sum `values`, of shape (n_variables,), over the variables of each problem."""
        return np.add.reduceat(values, self.offsets[:-1])

    def compute_exact_neg_gradient(self, indices: Ints) -> Floats:
        """Return g = p − Kβ at `indices`, computed from β in float64."""
        return self.problems.linear_term[indices] - self.matrix.matvec(self.variables.beta, np.float64, indices)

    def recompute_neg_gradient(
        self, is_selected: Mask, dtype: Any, known_point: tuple[Floats, Floats] | None = None
    ) -> None:
        """Recompute all of g in `dtype` for the problems in `is_selected`, and reset their round-off estimate.

        It computes g = g₀ − K(β − β₀), where (β₀, g₀) is `known_point`, or (0, p) by default.
        """
        beta = self.variables.beta
        is_variable_selected = is_selected.repeat(self.sizes)
        indices = is_variable_selected.nonzero()[0]
        known_beta, known_neg_gradient = known_point or (0.0, self.problems.linear_term)

        step = (beta - known_beta) * is_variable_selected
        # Each nonzero entry costs a column of K, so differences that are only round-off are dropped.
        # `SUMMATION_RTOL` is the relative round-off allowed in a sum.
        step[abs(step) <= SUMMATION_RTOL * abs(beta)] = 0
        self.variables.neg_gradient[indices] = known_neg_gradient[indices] - self.matrix.matvec(step, dtype, indices)

        selected_beta = beta * is_variable_selected
        roundoff = estimate_matvec_roundoff(self.offsets, self.variables.error_scale, selected_beta, dtype)
        self.states["roundoff_variance"][is_selected] = 0
        self.states["roundoff_variance"] += roundoff**2
