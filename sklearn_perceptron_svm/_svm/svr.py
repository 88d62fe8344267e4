"""ε-SVR and ν-SVR, which minimize ½‖w‖² + Σᵢ boxᵢ·max(0, |tᵢ − f(xᵢ)| − ε) for targets t and box = C·weight.

The model is f(x) = Σᵢ βᵢ·K(xᵢ, x) + b, and the band f ± ε is its tube. The solver has two adjacent variables for each
sample: one in [0, box] for the upper side of the tube, and one in [−box, 0] for the lower side. Their sum is the
sample's β, and `SVRKernel` is the kernel matrix of the doubled variables.

The solver works on standardized targets, (t − center)/scale, and so on β/scale.

`samples` has each sample's row of K, target and box. In the solver's result, `objective` is the dual objective, `gap`
the primal objective minus that, and `squared_norm` is ‖w‖². Its `intercepts` are the Lagrange multipliers of the
equality constraints. A `known_point` is a β with its negative gradient, from which the solver computes the initial
gradient cheaply.

`EQUALITY_RTOL` is the relative tolerance within which two sums count as equal.
"""

from typing import NamedTuple

import numpy as np

from .._kernels.matrix import KernelMatrix
from .._kernels.operators import KernelOperator
from .._kernels.svr_kernel import SVRKernel
from .._qp.problem import DualProblems, QPResult, SolverOptions
from .._qp.solver import solve_dual
from .._utils.tolerances import EQUALITY_RTOL
from .._utils.typing import Floats
from .feasible_start import adjust_start_to_totals, start_from_subsample, to_coarse_options
from .formulations import (
    Certificate,
    DualSolution,
    TrainingRows,
    WarmStart,
    build_constant_solution,
    compute_relative_gap,
    round_down_to_power_of_two,
)
from .warm_start import project_warm_start

# The KKT violation of the approximate ν-SVR solve that tests whether the optimal ε is 0.
_ZERO_EPSILON_TEST_TOL = 0.03
# ε = 0 is tried if Σ|β| of that solve is below this fraction of its limit, ν·Σbox.
_ZERO_EPSILON_FRACTION = 0.98
# The lower bound on the targets' spread, as a fraction of their mean nonzero deviation from the median.
_MIN_SPREAD_FRACTION = 1e-5


class _TargetScaling(NamedTuple):
    center: float  # the median target
    spread: float  # a robust estimate of the standard deviation, which is the unit of the KKT violation
    scale: float  # `spread`, rounded down to a power of 2


def solve_epsilon_svr(
    epsilon: float,
    kernel_operator: KernelOperator,
    samples: TrainingRows,
    warm_start: WarmStart | None,
    options: SolverOptions,
) -> DualSolution:
    """Maximize tᵀβ − εΣ|β| − ½βᵀKβ subject to Σβ = 0 and |β| ≤ box.

    `samples` holds one problem, and the β of `warm_start` and of the result has the shape (n_samples,). Raise
    ValueError if the box is infinite and no tube contains all the targets.
    """
    min_target = float(samples.targets.min())
    max_target = float(samples.targets.max())
    if max_target / 2 - min_target / 2 <= epsilon:  # The tube around a constant contains every target.
        return build_constant_solution(min_target / 2 + max_target / 2, samples.targets)._replace(epsilon=epsilon)

    scaling = _compute_target_scaling(samples.targets)
    problems = _build_problem(samples, scaling, epsilon)
    if warm_start is not None:
        old_beta, _, C_ratios = warm_start.to_arrays()
        variables = _split_by_side(old_beta / scaling.scale)
        unused_neg_gradient = np.zeros(len(variables))
        # Scale `variables` to the new C, and write a feasible point near them to `problems.start`.
        project_warm_start(
            problems.offsets,
            problems.linear_term,
            problems.lower,
            problems.upper,
            C_ratios.repeat(2),
            variables,
            unused_neg_gradient,
            problems.start,
        )

    if epsilon == 0:
        result = _solve_with_zero_epsilon(kernel_operator, problems, options)
    else:
        result = solve_dual(SVRKernel(kernel_operator), problems, options)
    if result.is_unbounded[0]:
        raise ValueError(
            f"With this kernel no function is within epsilon={epsilon} of every target at float64 precision, so C=inf "
            "has no solution. Use a finite C."
        )
    intercept = scaling.center + scaling.scale * result.intercepts[:, 0]
    return _build_solution(result, samples, intercept, epsilon, scaling.scale)


def solve_nu_svr(
    nu: float,
    kernel_operator: KernelOperator,
    samples: TrainingRows,
    warm_start: WarmStart | None,
    options: SolverOptions,
) -> DualSolution:
    """Maximize tᵀβ − ½βᵀKβ subject to Σβ = 0, |β| ≤ box and Σ|β| ≤ ν·Σbox, which also determines ε.

    The solver has one equality constraint for each side of the tube, whose variables sum to ±ν·Σbox/2. The intercepts
    of these two groups are b + ε and b − ε. The shapes are as in `solve_epsilon_svr`.
    """
    # If all targets are equal, the constant model is exact.
    if not np.ptp(samples.targets):
        return build_constant_solution(samples.targets[0], samples.targets)

    scaling = _compute_target_scaling(samples.targets)
    problems = _build_problem(samples, scaling, epsilon=0.0)
    is_lower_side = np.arange(len(problems.rows)) % 2 == 1
    problems = problems._replace(constraint_index=is_lower_side)
    side_total = nu * problems.upper.sum(keepdims=True) / 2
    svr_kernel = SVRKernel(kernel_operator)

    if warm_start is None:
        problems = start_from_subsample(svr_kernel, problems, side_total, options)
    else:
        beta: Floats = warm_start.C_ratio * warm_start.beta / scaling.scale
        K_beta = KernelMatrix(kernel_operator, samples.rows, samples.offsets).matvec(beta, np.float64)
        variables = _split_by_side(beta)
        neg_gradient = problems.linear_term - K_beta.repeat(2)
        problems = problems._replace(start=variables, known_point=(variables, neg_gradient))
        # Change `start` greedily until Σ|β| on each side equals `side_total`.
        problems = adjust_start_to_totals(problems, side_total, neg_gradient)

    if options.presolve:
        coarse = solve_dual(svr_kernel, problems, to_coarse_options(options, _ZERO_EPSILON_TEST_TOL))
        problems = problems._replace(start=coarse.beta, known_point=(coarse.beta, coarse.neg_gradient))

        # If the limit on Σ|β| is inactive, then ε = 0, and the equality constraints put the excess on both variables of
        # arbitrary samples. That problem is degenerate, so it is slow to solve, and has cancellation if C is large.
        # ε-SVR with ε = 0 has the same optimum, provided that its solution is within the limit.
        if abs(_sum_sides(coarse.beta, samples)).sum() < _ZERO_EPSILON_FRACTION * 2 * side_total[0]:
            result = _solve_with_zero_epsilon(kernel_operator, problems, options)
            if abs(result.beta).sum() <= 2 * side_total[0]:
                intercept = scaling.center + scaling.scale * result.intercepts[:, 0]
                return _build_solution(result, samples, intercept, epsilon=0.0, scale=scaling.scale)

    result = solve_dual(svr_kernel, problems, options)
    upper_intercept, lower_intercept = result.intercepts.T
    intercept = scaling.center + scaling.scale * (upper_intercept + lower_intercept) / 2
    epsilon = max(scaling.scale * (upper_intercept - lower_intercept)[0] / 2, 0.0)
    return _build_solution(result, samples, intercept, epsilon, scaling.scale)


def _compute_target_scaling(targets: Floats) -> _TargetScaling:
    """Return the center and the scale of `targets`, which must not all be equal."""
    center = float(np.sort(targets)[len(targets) // 2])
    deviations = np.sort(abs(targets - center))
    deviations = deviations[deviations.searchsorted(0, side="right") :]  # Drop the zeros.

    # The spread is the 2/3 quantile, since the loss is robust to outliers. Its two lower bounds apply where most of the
    # deviations are only round-off.
    quantile = deviations[2 * (len(deviations) - 1) // 3]
    spread = max(quantile, _MIN_SPREAD_FRACTION * deviations.mean(), EQUALITY_RTOL * abs(center))
    if not np.isfinite(spread):
        raise ValueError("The spread of the targets y overflows float64. Scale them down.")
    return _TargetScaling(center, float(spread), float(round_down_to_power_of_two(spread)))


def _build_problem(samples: TrainingRows, scaling: _TargetScaling, epsilon: float) -> DualProblems:
    """Return the ε-SVR dual on standardized targets, starting at 0. Even variables are for the tube's upper side."""
    offsets, rows, targets, box = samples
    linear_term, lower, upper, start = np.zeros((4, 2 * len(rows)))
    linear_term[::2] = (targets - scaling.center - epsilon) / scaling.scale
    linear_term[1::2] = (targets - scaling.center + epsilon) / scaling.scale
    upper[::2] = box / scaling.scale
    lower[1::2] = -box / scaling.scale
    # The solver divides the KKT violation by the first element. The other two are coefficients of `intercepts`, and
    # are 0 so that the divisor is constant.
    violation_scale = (scaling.spread / scaling.scale, 0.0, 0.0)
    return DualProblems(2 * offsets, rows.repeat(2), linear_term, lower, upper, start, scale=violation_scale)


def _solve_with_zero_epsilon(
    kernel_operator: KernelOperator, problems: DualProblems, options: SolverOptions
) -> QPResult:
    """Solve with one variable in [−box, box] per sample, since for ε = 0 its two variables have one linear term."""
    start = problems.start[::2] + problems.start[1::2]
    # Cancellation between the sides leaves round-off in Σβ, and the solver would preserve that sum.
    if abs(start.sum()) > EQUALITY_RTOL * abs(start).sum():
        start[:] = 0

    merged_problem = DualProblems(
        problems.offsets // 2,
        problems.rows[::2].copy(),
        problems.linear_term[::2].copy(),
        problems.lower[1::2].copy(),
        problems.upper[::2].copy(),
        start,
        scale=problems.scale,
    )
    return solve_dual(kernel_operator, merged_problem, options)


def _split_by_side(beta: Floats) -> Floats:
    """Return the solver's two variables for each entry of β: its positive part, then its negative part."""
    return np.column_stack([np.maximum(beta, 0), np.minimum(beta, 0)]).ravel()


def _sum_sides(variables: Floats, samples: TrainingRows) -> Floats:
    """Return each sample's β, from solver `variables` that have either one or two entries per sample."""
    return variables.reshape(len(samples.rows), -1).sum(axis=1)


def _build_solution(
    result: QPResult, samples: TrainingRows, intercept: Floats, epsilon: float, scale: float
) -> DualSolution:
    """Convert `result` to the targets' units, in which `intercept` and `epsilon` are already given."""
    beta = scale * _sum_sides(result.beta, samples)
    # With an infinite C any slack would make the primal objective infinite, so it is left to the KKT violation.
    has_infinite_box = np.isinf(samples.box).any()
    primal_objective = result.squared_norm / 2 if has_infinite_box else result.objective + result.gap
    relative_gap = compute_relative_gap(primal_objective, result.objective)
    certificate = Certificate.from_qp_result(result, intercept, relative_gap, scale)
    weights = {problem: scale * vector for problem, vector in result.weights.items()}
    return DualSolution(beta, np.full(len(beta), np.nan), certificate, result.n_outer_iterations, weights, epsilon)
