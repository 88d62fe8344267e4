"""The one-class SVM (Schölkopf, Platt, Shawe-Taylor, Smola and Williamson, 2001), and its training outliers.

It solves the dual of `reduced_hulls` with Σβ = νW, where W is the total weight, and scores Σβ·K(row, x) against an
offset ρ. K is the kernel, and β holds the multipliers.

Rows whose multiplier is at its upper bound score below ρ, but they can weigh far less than νW: an isolated
row supports itself with β = ρ/K(x, x), and so scores exactly ρ, as every row with a free multiplier does.

So the boundary rows are ranked by β/weight, which measures how far a row relies on its multiplier, and the first
νW of the weight are the outliers. A second solve, with a linear term of −shift for each of them, lowers their scores
by that shift. The offset then goes into the gap that this opens, which is wide enough for float32. A ridge on K would
give the same ranking, but no such gap.

That dual is to minimize ½βᵀKβ subject to 0 ≤ β ≤ weight. It is solved for β/beta_scale, where `beta_scale` is a power
of 2. In the solver's result, `neg_gradient` is the linear term minus Kβ, the first intercept is −ρ, and `gap` is the
duality gap. `violation_scale` is the divisor that makes a KKT violation relative, and `problems.scale` defines it. A
problem's `cutoff` is the ρ below which the solver may abandon it.

`EQUALITY_RTOL` is the relative tolerance within which two sums count as equal. `ZERO_RTOL` is the fraction of its scale
below which a quantity counts as 0. `EPSILON` maps a dtype to its machine epsilon.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._kernels.matrix import compute_submatrix, select_evenly_spaced
from .._kernels.operators import KernelOperator
from .._qp.problem import DualProblems, QPResult, SolverOptions
from .._qp.solver import solve_dual
from .._qp.state import EPSILON
from .._utils.tolerances import EQUALITY_RTOL, ROUNDOFF_ULPS, ZERO_RTOL
from .._utils.typing import Floats, Ints, Mask
from .formulations import (
    Certificate,
    DualSolution,
    TrainingRows,
    WarmStart,
    build_constant_solution,
    compute_relative_gap,
)
from .reduced_hulls import add_feasible_start, build_problems, check_margin, compute_cutoff

# The number of rows on which the kernel is tested for being nearly constant.
_SAMPLE_SIZE = 16
# It is nearly constant if its mean deviation from K(x, x) is below this fraction of K(x, x).
_NEARLY_CONSTANT_FRACTION = 0.1
# The solver may abandon an expensive problem only where ρ is below this fraction of K(x, x)·Σβ.
_MAX_CUTOFF_RHO = 1e-5
# There is no second solve if the bounded multipliers already hold this fraction of the outliers' weight.
_SUFFICIENT_FRACTION = 0.95
# Two values of β/weight tie if they differ by less than this fraction.
_TIE_RTOL = 1e-5
# The gap below the inliers, in units of a score's round-off in float32, and at most as a fraction of the scores' range.
_GAP_ROUNDOFF_FACTOR = 8
_MAX_GAP_FRACTION = 1e-4
# The KKT violation of the second solve, as a fraction of the gap.
_GAP_TOL_FRACTION = 0.1


class _OutlierRanking(NamedTuple):
    """The training rows to flag. Weights are in the solver's unit of β."""

    weights: Floats
    max_outlier_weight: float  # νW
    box_fractions: Floats  # β/weight, which is 1 for a bounded multiplier
    is_outlier: Mask


class _SeparatedScores(NamedTuple):
    """A solution in which the outliers score below the inliers."""

    result: QPResult
    scores: Floats  # Kβ for each training row
    inlier_score: float  # the lowest score of an inlier


def solve_one_class(
    nu: float,
    point_ids: Ints,
    kernel_operator: KernelOperator,
    samples: TrainingRows,
    warm_start: WarmStart | None,
    options: SolverOptions,
) -> DualSolution:
    """Return the model, whose intercept flags the most outlying training rows, of at most `nu` of the weight.

    `samples` holds one problem, with the rows' weights as `box`. Rows with the same `point_ids` are duplicates of one
    point. Without a margin, the result is the constant 0.
    """
    total = nu * samples.box.sum(keepdims=True)
    problems, beta_scale = _build_problem(kernel_operator, samples, total, warm_start, options)
    result = solve_dual(kernel_operator, problems, options)
    # There is a margin if ρ is well above both its round-off and the KKT violation.
    _, has_margin = check_margin(abs(result.intercepts[:, 0]), result, options)
    if not has_margin[0]:
        return build_constant_solution(intercept=0.0, targets=samples.targets, squared_norm=np.inf)

    ranking = _rank_outliers(result.beta, point_ids, samples.box / beta_scale, total[0] / beta_scale[0])
    gap_width = _choose_gap_width(kernel_operator, problems, result)
    result, scores, inlier_score = _separate_outliers(kernel_operator, problems, result, ranking, gap_width, options)
    offset = _choose_offset(scores, inlier_score, -result.intercepts[0, 0], gap_width)

    certificate = _build_certificate(result, offset, beta_scale, options)
    weights: dict[int, Floats] = {problem: beta_scale * vector for problem, vector in result.weights.items()}
    neg_gradient = samples.targets - beta_scale * scores
    return DualSolution(beta_scale * result.beta, neg_gradient, certificate, result.n_outer_iterations, weights)


def _build_problem(
    kernel_operator: KernelOperator,
    samples: TrainingRows,
    total: Floats,
    warm_start: WarmStart | None,
    options: SolverOptions,
) -> tuple[DualProblems, Floats]:
    """Return the dual with Σβ = `total` and a feasible start, in the variables β/beta_scale, and `beta_scale`."""
    problems, beta_scale = build_problems(
        samples, total, constraint_index=None, scale=_choose_violation_scale(kernel_operator, samples)
    )
    is_nearly_constant = problems.scale[0] != 0
    if not is_nearly_constant:  # A nearly constant kernel has a large ρ, and needs no cutoff.
        max_rho = _MAX_CUTOFF_RHO * kernel_operator.typical_diagonal
        problems = problems._replace(cutoff=compute_cutoff(beta_scale, max_rho, options))
    problems = add_feasible_start(kernel_operator, problems, total / beta_scale, samples.targets, warm_start, options)
    return problems, beta_scale


def _choose_violation_scale(kernel_operator: KernelOperator, samples: TrainingRows) -> tuple[float, float, float]:
    """Return the unit of the KKT violation, as coefficients of (1, the intercept −ρ, an unused second intercept).

    The unit is the intercept's magnitude ρ. If the kernel is nearly constant, the scores vary by far less than ρ, and
    the unit is the kernel's mean deviation.
    """
    sample = select_evenly_spaced(len(samples.rows), _SAMPLE_SIZE)
    values = compute_submatrix(kernel_operator, samples.rows[sample]).ravel()
    magnitude = abs(values[0])
    deviation = float(abs(values - values[0]).mean())
    if deviation < _NEARLY_CONSTANT_FRACTION * magnitude:
        return max(deviation, ZERO_RTOL * magnitude), 0.0, 0.0
    return 0.0, 1.0, 0.0


def _rank_outliers(beta: Floats, point_ids: Ints, weights: Floats, max_outlier_weight: float) -> _OutlierRanking:
    """Select the rows with the largest β/weight, up to `max_outlier_weight`. Ties at that limit are inliers."""
    # Duplicates can divide their multiplier in any way, so the ratio is taken over all rows of a point.
    box_fractions = np.bincount(point_ids, beta)[point_ids] / np.bincount(point_ids, weights)[point_ids]
    inlier_fraction = -_find_weighted_quantile(-box_fractions, weights, max_outlier_weight)
    is_outlier = box_fractions > max(inlier_fraction, 0) * (1 + _TIE_RTOL)
    return _OutlierRanking(weights, max_outlier_weight, box_fractions, is_outlier)


def _separate_outliers(
    kernel_operator: KernelOperator,
    problems: DualProblems,
    result: QPResult,
    ranking: _OutlierRanking,
    gap_width: float,
    options: SolverOptions,
) -> _SeparatedScores:
    """Solve again with the outliers' scores lowered by at least `gap_width`, unless nearly all of them are bounded."""
    weights, max_outlier_weight, box_fractions, is_outlier = ranking
    is_bounded = box_fractions == 1
    if weights[is_bounded].sum() >= _SUFFICIENT_FRACTION * weights[is_outlier].sum():
        scores = -result.neg_gradient
        return _SeparatedScores(result, scores, scores[~is_bounded].min(initial=np.inf))

    # The shift grows with β/weight, so that the scores rank the outliers too.
    shifts = gap_width * is_outlier * (1 + box_fractions / box_fractions.max())
    problems = problems._replace(linear_term=-shifts)
    result = _solve_shifted(kernel_operator, problems, result, _GAP_TOL_FRACTION * gap_width, options)
    scores = -shifts - result.neg_gradient
    return _SeparatedScores(result, scores, _find_weighted_quantile(scores, weights, max_outlier_weight))


def _build_certificate(result: QPResult, offset: float, beta_scale: Floats, options: SolverOptions) -> Certificate:
    """Return the certificate of the model whose intercept is −`offset`, with the KKT violation relative to ρ."""
    violation, _ = check_margin(abs(result.intercepts[:, 0]), result, options)
    relative_gap = compute_relative_gap(result.objective + result.gap, result.objective)
    certificate = Certificate.from_qp_result(result, -offset * beta_scale, relative_gap, beta_scale)
    return certificate._replace(violation=violation)


def _find_weighted_quantile(values: Floats, weights: Floats, max_weight: float) -> float:
    """Return the largest threshold such that the values below it weigh at most `max_weight`; ∞ if they all do."""
    order = np.argsort(values)
    is_in_excess = weights[order].cumsum() > max_weight * (1 + EQUALITY_RTOL)
    return float(values[order][is_in_excess].min(initial=np.inf))


def _choose_gap_width(kernel_operator: KernelOperator, problems: DualProblems, result: QPResult) -> float:
    """Return a difference in score that float32 resolves, unless that is large against the range of the scores."""
    scores = -result.neg_gradient
    magnitude = max(abs(result.intercepts[0, 0]), np.median(abs(scores)))
    # The round-off errors of a score's terms add in quadrature, and each kernel value has a few ulps of error.
    operation_count = np.count_nonzero(result.beta) + ROUNDOFF_ULPS**2
    roundoff = EPSILON[np.float32] * magnitude * np.sqrt(operation_count)
    # Without the term β·K(x, x), a training row scores as a new row would. A constant part of K does not count.
    # `scale[0]` is the mean deviation of a nearly constant kernel, and 0 for any other.
    varying_diagonal = problems.scale[0] or kernel_operator.diagonal[problems.rows]
    new_row_scores = scores - result.beta * varying_diagonal
    score_range = np.ptp([scores, new_row_scores])
    return float(min(_GAP_ROUNDOFF_FACTOR * roundoff, _MAX_GAP_FRACTION * score_range))


def _solve_shifted(
    kernel_operator: KernelOperator,
    problems: DualProblems,
    first_result: QPResult,
    max_violation: float,
    options: SolverOptions,
) -> QPResult:
    """Solve `problems`, which have gained a linear term since `first_result`, to an absolute `max_violation`."""
    # A β with its gradient under the new linear term, which spares the solver a product with K.
    known_point = first_result.beta, first_result.neg_gradient + problems.linear_term
    problems = problems._replace(start=first_result.beta, known_point=known_point, cutoff=None)
    tol = min(options.tol, max_violation / first_result.violation_scale[0])
    return solve_dual(kernel_operator, problems, replace(options, tol=tol))


def _choose_offset(scores: Floats, inlier_score: float, rho: float, gap_width: float) -> float:
    """Return an offset near `rho` and below `inlier_score`, in a gap between the training scores.

    The gap is the highest that is half of `gap_width` wide, or else the widest of those near `rho`.
    """
    edges = np.concatenate([[-np.inf], np.sort(scores[scores < inlier_score]), [inlier_score]])
    lower_edges = edges[:-1]
    upper_edges = edges[1:]
    widths = np.minimum(upper_edges - lower_edges, gap_width / 2)
    widths[upper_edges < min(rho, inlier_score) - 3 * gap_width] = 0
    index = np.flatnonzero(widths == widths.max())[-1]
    edge_distance = min(upper_edges[index] - lower_edges[index], gap_width) / 2
    return float(min(max(rho, lower_edges[index] + edge_distance), upper_edges[index] - edge_distance))
