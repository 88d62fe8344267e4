"""Approximate inverses of the Hessian of the logistic objective: diagonal, block-diagonal and full.

Let x be a sample with a constant 1 appended for the intercept, and p its predicted probabilities. The Hessian of the
loss has one block of shape (n_inputs, n_inputs) for each pair of outputs a and b:

    H[a, a] = Σ sample_weight·p[a]·(1 − p[a])·xxᵀ        H[a, b] = −Σ sample_weight·p[a]·p[b]·xxᵀ

The factor sample_weight·p·(1 − p) is called a sample's curvature. The L2 penalty adds a ridge to the diagonal, except
for the intercepts. The block-diagonal and full approximations estimate the sums from a subsample.

Parameters and gradients have shape (n_inputs, n_outputs), with the intercepts in the last row. Probabilities and
curvatures have shape (n_outputs, n_samples).

An *output* is one linear score: there is one for two classes, and otherwise one per class. With two classes, p is the
probability of the sample's incorrect class, which gives the same curvature.
"""

import math
from collections.abc import Callable
from enum import IntEnum

import numpy as np
from scipy.linalg.blas import dtrsv
from scipy.linalg.lapack import dpotrf, dtpqrt

from ..._numba.jit import jit
from ..._utils.parallel import map_in_parallel
from ..._utils.typing import Floats, Ints
from ..rows import OVERFLOW_MESSAGE
from .gram import ParameterIndices, compute_gram_matrix, has_low_density, iter_design_chunks
from .objective import Objective

# Maps a gradient g to a new array H⁻¹g of the same shape.
type InverseHessian = Callable[[Floats], Floats]
# The term added to the Hessian's diagonal: a scalar, or one value per feature.
type Ridge = Floats | float

# The maximum number of entries in all Cholesky factors together: 128 MB, and under a second to compute.
_MAX_FACTOR_ENTRIES = 16_000_000
# The unit of cost is the time to process one entry of a dense X, and `Objective.evaluation_cost` is the cost of one
# gradient. A dense matrix product does this many operations per unit.
_FLOPS_PER_COST_UNIT = 10
# The cost of drawing the subsample, per sample and output.
_SAMPLING_COST = 10

# The lower bound on 1 − p, so that a sample keeps some curvature when 1 − p rounds to 0.
_MIN_COMPLEMENT_PROBABILITY = 1e-16
# A Hessian is outdated when the curvatures have changed by this fraction, in the L1 norm.
_MAX_CURVATURE_CHANGE = 0.3
# That change is estimated from at most this many evenly spaced samples.
_CURVATURE_CHECK_SIZE = 1000

# Entries of the diagonal approximation are moved towards their median by up to this factor.
_DIAGONAL_SHRINK_FACTOR = 3
# The lower bound on a feature's centered second moment, relative to the uncentered one. Less is cancellation error.
_MIN_RELATIVE_VARIANCE = 1e-14

# A Cholesky factor is accepted if every squared pivot exceeds this fraction of its diagonal entry.
_MIN_PENALIZED_PIVOT = 1e-12
_MIN_UNPENALIZED_PIVOT = 1e-14
# The first relative increase of the diagonal when an unpenalised Hessian is singular.
_INITIAL_JITTER = 1e-13
# In the QR factorisation: the square root of the intercepts' ridge, relative to the largest scale of a sample.
_QR_INTERCEPT_RIDGE = 1e-6
# In the QR factorisation: the lower bound on a pivot, relative to the norm of its column.
_QR_MIN_PIVOT = 1e-13
# The block size of LAPACK's dtpqrt, in columns.
_QR_BLOCK_SIZE = 32


class HessianStructure(IntEnum):
    """Which entries of the Hessian an approximation keeps, in increasing order of accuracy and cost."""

    DIAGONAL = 0
    BLOCK_DIAGONAL = 1  # one block per output, without the terms that couple two classes
    FULL = 2


def estimate_inverse_cost(objective: Objective, structure: HessianStructure, subsample_size: int) -> float:
    """Return the cost of `build_inverse_hessian` in the unit of `objective.evaluation_cost`, or inf if too large."""
    if structure == HessianStructure.DIAGONAL:
        return objective.evaluation_cost

    if structure == HessianStructure.FULL:
        n_blocks = 1
        block_size = objective.n_parameters
    else:
        n_blocks = objective.n_outputs
        block_size = objective.n_inputs
    if n_blocks * block_size**2 > _MAX_FACTOR_ENTRIES:
        return math.inf

    sampling_cost = _SAMPLING_COST * objective.n_samples * objective.n_outputs
    gram_cost = min(subsample_size, objective.n_samples) * _estimate_cost_per_sample(objective, block_size)
    # A few passes over the block, and its Cholesky factorisation.
    factorization_cost = block_size**2 * (4 + block_size / 2 / _FLOPS_PER_COST_UNIT)
    return sampling_cost + n_blocks * (gram_cost + factorization_cost)


def count_affordable_samples(objective: Objective, budget: float) -> int:
    """Return how many samples can be accumulated into the full Hessian at a cost of `budget`."""
    return int(budget / _estimate_cost_per_sample(objective, objective.n_parameters))


def _estimate_cost_per_sample(objective: Objective, block_size: int) -> float:
    """Return the cost of adding one sample's outer product to a square block of `block_size` rows."""
    if block_size == objective.n_inputs and has_low_density(objective.X):
        # A fixed overhead, and a cost for each pair of stored entries.
        entries_per_sample = objective.X.size / objective.n_samples
        return 100 + 5 * entries_per_sample**2
    # Building the dense row, and its part in a matrix product.
    return block_size * (2 + block_size / _FLOPS_PER_COST_UNIT)


def compute_curvatures(objective: Objective, probabilities: Floats) -> Floats:
    """Return sample_weight·p·(1 − p), of shape (n_outputs, n_samples)."""
    curvatures = np.empty(probabilities.shape)
    _fill_curvatures(probabilities, objective.sample_weight, curvatures)
    return curvatures


@jit
def _fill_curvatures(probabilities: Floats, sample_weight: Floats, curvatures: Floats) -> None:
    """Set `curvatures` to sample_weight·p·(1 − p), with a lower bound on 1 − p."""
    for output in range(len(probabilities)):
        for sample in range(len(sample_weight)):
            curvatures[output, sample] = (
                probabilities[output, sample]
                * max(1 - probabilities[output, sample], _MIN_COMPLEMENT_PROBABILITY)
                * sample_weight[sample]
            )


@jit
def has_curvature_changed(old_probabilities: Floats, new_probabilities: Floats) -> bool:
    """Return whether p·(1 − p) has changed enough to make a Hessian from `old_probabilities` outdated."""
    n_outputs, n_samples = new_probabilities.shape
    total_change = 0.0
    total_curvature = 0.0
    for output in range(n_outputs):
        for sample in range(0, n_samples, n_samples // _CURVATURE_CHECK_SIZE + 1):
            new_curvature = new_probabilities[output, sample] * (1 - new_probabilities[output, sample])
            old_curvature = old_probabilities[output, sample] * (1 - old_probabilities[output, sample])
            total_change += abs(new_curvature - old_curvature)
            total_curvature += new_curvature
    return total_change > _MAX_CURVATURE_CHANGE * total_curvature


def compute_directional_curvature(objective: Objective, probabilities: Floats, direction: Floats) -> float:
    """Return directionᵀ·H·direction for the exact Hessian H, including the L2 penalty."""
    score_changes = (objective.X @ direction[:-1] + direction[-1]).T
    if objective.n_outputs == 1:
        weights = compute_curvatures(objective, probabilities)
    else:
        # For the softmax, a sample contributes the variance of its score changes under its probabilities.
        weights = probabilities * objective.sample_weight
        score_changes = score_changes - np.einsum("ki,ki->i", probabilities, score_changes)

    loss_curvature = np.einsum("ki,ki,ki->", weights, score_changes, score_changes)
    penalty_curvature = objective.penalty.l2 * np.vdot(direction[:-1], direction[:-1])
    return float(loss_curvature + penalty_curvature)


def build_inverse_hessian(
    objective: Objective, probabilities: Floats, ridge: Ridge, structure: HessianStructure, subsample_size: int
) -> InverseHessian:
    """Return a function that applies an approximate inverse of the Hessian at `probabilities`.

    `ridge` is added to the diagonal for the coefficients. The block-diagonal and full structures use about
    `subsample_size` samples. The diagonal one uses all samples.
    """
    curvatures = compute_curvatures(objective, probabilities)
    if structure == HessianStructure.DIAGONAL:
        apply_inverse = _build_diagonal_inverse(objective, curvatures, ridge)
    elif structure == HessianStructure.BLOCK_DIAGONAL or objective.n_outputs == 1:
        apply_inverse = _build_block_diagonal_inverse(objective, curvatures, ridge, subsample_size)
    else:
        apply_inverse = _build_full_inverse(objective, probabilities, curvatures, ridge, subsample_size)
    if objective.n_outputs == 1:
        return apply_inverse

    averaging_weights = np.full((objective.n_outputs, 1), 1 / objective.n_outputs)

    def apply_centered_inverse(gradient: Floats) -> Floats:
        # The softmax is invariant to adding the same vector to every output, so project that component out.
        step = apply_inverse(gradient)
        step -= step @ averaging_weights
        return step

    return apply_centered_inverse


def _build_diagonal_inverse(objective: Objective, curvatures: Floats, ridge: Ridge) -> InverseHessian:
    """Invert the diagonal of the Hessian in centered features. All outputs share it, by their mean curvature.

    Centering each feature on its curvature-weighted mean decouples it from the intercept, so that the approximation
    does not depend on the feature's offset.
    """
    mean_curvatures = curvatures.mean(axis=0)
    total_curvature = mean_curvatures.sum()
    sums, squared_sums = objective.compute_feature_moments(mean_curvatures)
    feature_means = sums / total_curvature if objective.fit_intercept else np.zeros_like(sums)
    centered_squared_sums = squared_sums - total_curvature * feature_means**2
    diagonal = ridge + np.maximum(centered_squared_sums, _MIN_RELATIVE_VARIANCE * squared_sums)

    # Give features of similar scale the same entry. If n_samples < n_features, the steps then stay in the row space of
    # X, outside which only the penalty has curvature. The median is estimated from at most 100 entries.
    median = np.median(diagonal[:: len(diagonal) // 100 + 1])
    diagonal = np.clip(median, diagonal / _DIAGONAL_SHRINK_FACTOR, diagonal * _DIAGONAL_SHRINK_FACTOR)

    diagonal = np.append(diagonal, total_curvature)  # the intercept's entry
    raise_if_overflowed(diagonal)
    inverse_diagonal = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > 0)

    def apply_inverse(gradient: Floats) -> Floats:
        step = np.empty(gradient.shape)
        _apply_diagonal_inverse(feature_means, inverse_diagonal, gradient.ravel(), step.ravel())
        return step

    return apply_inverse


@jit
def _apply_diagonal_inverse(feature_means: Floats, inverse_diagonal: Floats, gradient: Floats, step: Floats) -> None:
    """Transform `gradient` to centered features, multiply by `inverse_diagonal`, and transform back into `step`.

    `gradient` and `step` are flattened from shape (n_inputs, n_outputs).
    """
    n_outputs = len(step) // len(inverse_diagonal)
    for output in range(n_outputs):
        output_gradient = gradient[output::n_outputs]
        output_step = step[output::n_outputs]
        intercept_gradient = gradient[output - n_outputs]  # in the last row

        intercept_step = inverse_diagonal[-1] * intercept_gradient
        for j in range(len(feature_means)):
            output_step[j] = inverse_diagonal[j] * (output_gradient[j] - feature_means[j] * intercept_gradient)
            intercept_step -= feature_means[j] * output_step[j]
        output_step[-1] = intercept_step


def _build_block_diagonal_inverse(
    objective: Objective, curvatures: Floats, ridge: Ridge, subsample_size: int
) -> InverseHessian:
    """Factorise each output's block H[a, a], from a subsample drawn for that output."""
    variables = ParameterIndices.from_shape(objective.n_inputs, n_outputs=1)

    def factorize_block(output_curvatures: Floats) -> Floats:
        sample_indices, sampling_weights = _draw_subsample(objective, output_curvatures, subsample_size)
        scales = np.sqrt(output_curvatures[sample_indices] * sampling_weights)[None]
        # The Gram matrix is Σ scale²·xxᵀ over the subsample.
        block = compute_gram_matrix(objective, variables, sample_indices, scales)
        factor = _factorize_by_cholesky(objective, block, ridge)
        if factor is None:
            factor = _factorize_by_qr(objective, sample_indices, [scales])
        return factor

    factors = map_in_parallel(factorize_block, list(curvatures))

    def apply_inverse(gradient: Floats) -> Floats:
        step = np.empty_like(gradient)
        for output, factor in enumerate(factors):
            step[:, output] = _solve_cholesky(factor, gradient[:, output])
        return step

    return apply_inverse


def _build_full_inverse(
    objective: Objective, probabilities: Floats, curvatures: Floats, ridge: Ridge, subsample_size: int
) -> InverseHessian:
    """Factorise the whole Hessian of a multiclass problem, from one subsample."""
    sample_indices, sampling_weights = _draw_subsample(objective, curvatures.sum(axis=0), subsample_size)
    probabilities = probabilities[:, sample_indices]
    weights = objective.sample_weight[sample_indices] * sampling_weights

    hessian = _compute_softmax_hessian(objective, sample_indices, probabilities, weights)
    factor = _factorize_by_cholesky(objective, hessian, ridge)
    if factor is None:
        scales_by_term = [_compute_root_scales(probabilities, weights, output) for output in range(objective.n_outputs)]
        factor = _factorize_by_qr(objective, sample_indices, scales_by_term)

    def apply_inverse(gradient: Floats) -> Floats:
        step = _solve_cholesky(factor, gradient.T.ravel())  # The Hessian is ordered by output, then by input.
        return step.reshape(objective.n_outputs, -1).T.copy()

    return apply_inverse


def _compute_softmax_hessian(
    objective: Objective, sample_indices: Ints, probabilities: Floats, weights: Floats
) -> Floats:
    """Return the loss's Hessian on a subsample, ordered by output and then by input, with its null space filled in.

    `probabilities` and `weights` hold only the samples in `sample_indices`.
    """
    n_inputs, n_outputs = objective.parameter_shape
    variables = ParameterIndices.from_shape(n_inputs, n_outputs)
    # For a ≠ b, block (a, b) of this Gram matrix is −H[a, b].
    hessian = compute_gram_matrix(objective, variables, sample_indices, probabilities * np.sqrt(weights))
    blocks = hessian.reshape(n_outputs, n_inputs, n_outputs, n_inputs)
    diagonal_blocks = np.einsum("aiaj->aij", blocks)  # a writable view

    # Each row of blocks of H sums to zero, which gives H[a, a] without cancellation.
    diagonal_blocks[:] = 0
    off_diagonal_sums = blocks.sum(axis=2)

    # H is singular along the directions that change all outputs equally. They are projected out of every step, so
    # their curvature is arbitrary. Adding the same matrix to every block gives them a typical one.
    null_space_term = off_diagonal_sums.sum(axis=0)[:, None] / n_outputs**2
    np.subtract(null_space_term, blocks, out=blocks)
    diagonal_blocks += off_diagonal_sums
    return hessian


def _compute_root_scales(probabilities: Floats, weights: Floats, output: int) -> Floats:
    """Return r = √(weight·p[output])·(p − e) for each sample, where e is the one-hot vector of `output`.

    The sum of rrᵀ over all outputs is weight·(diag(p) − ppᵀ), the Hessian of the softmax loss in the scores.
    """
    residuals = probabilities.copy()
    # Compute p[output] − 1 as minus the sum of the other probabilities, which avoids cancellation.
    residuals[output] = 0
    residuals[output] = -residuals.sum(axis=0)
    return residuals * np.sqrt(weights * probabilities[output])


def _solve_cholesky(factor: Floats, rhs: Floats) -> Floats:
    """Solve L·Lᵀ·x = rhs for the lower triangular `factor` L.

    LAPACK's dpotrs is tuned for many right-hand sides, and would first copy the factor.
    """
    return dtrsv(factor, dtrsv(factor, rhs, lower=True), lower=True, trans=True)


def _draw_subsample(objective: Objective, importance: Floats, subsample_size: int) -> tuple[Ints, Floats | float]:
    """Select about `subsample_size` samples in proportion to `importance`, of shape (n_samples,).

    Return their indices, and their inverse inclusion probabilities, which keep weighted sums unbiased.
    """
    n_samples = len(importance)
    if subsample_size >= n_samples:
        return np.arange(n_samples), 1.0

    # A leverage score is large for an outlier or a sample with a rare feature, which the subsample should not miss.
    # For a smaller subsample, the leverage scores would cost more than the Hessian.
    if subsample_size * objective.n_parameters > 4 * n_samples:
        importance = importance * objective.leverage_scores

    interval = float(importance.sum()) / subsample_size
    sample_indices = np.zeros(subsample_size + 2, dtype=np.intp)  # with spare entries for round-off
    n_selected = _sample_systematically(importance, interval, sample_indices)
    sample_indices = sample_indices[: max(n_selected, 1)]
    return sample_indices, np.maximum(interval / importance[sample_indices], 1)


@jit
def _sample_systematically(importance: Floats, interval: float, sample_indices: Ints) -> int:
    """Select each sample at which the cumulative importance crosses (k + ½)·interval for some integer k.

    Write the selected samples to the start of `sample_indices`, each at most once, and return their number.
    """
    n_selected = 0
    position = 0.5  # the cumulative importance in units of `interval`, plus ½
    n_crossings = 0
    inverse_interval = 1 / interval
    for sample in range(len(importance)):
        position += importance[sample] * inverse_interval
        n_previous_crossings = n_crossings
        n_crossings = int(position)
        # Branch-free: a sample that is not selected is overwritten by the next one.
        sample_indices[n_selected] = sample
        n_selected = min(n_selected + (n_crossings > n_previous_crossings), len(sample_indices) - 1)
    return n_selected


def _factorize_by_cholesky(objective: Objective, hessian: Floats, ridge: Ridge) -> Floats | None:
    """Add `ridge` to `hessian` in place, except for the intercepts, and return the lower Cholesky factor.

    With an L2 penalty, return None if the matrix is numerically singular, which means that round-off exceeds the
    penalty. Without one, increase the diagonal until the factorisation succeeds.
    """
    diagonal = hessian.ravel()[:: len(hessian) + 1]  # a writable view
    diagonal.reshape(-1, objective.n_inputs)[:, :-1] += ridge
    raise_if_overflowed(diagonal)
    diagonal[diagonal == 0] = 1  # An input that is always 0 is decoupled from the others.

    jitter = _INITIAL_JITTER
    while True:
        factor, info = dpotrf(hessian.T, lower=True, clean=False)
        min_pivot = (factor.diagonal() ** 2 / diagonal).min() if info == 0 else 0
        if objective.penalty.l2:
            return factor if min_pivot > _MIN_PENALIZED_PIVOT else None
        if min_pivot > _MIN_UNPENALIZED_PIVOT:
            return factor
        # Without a penalty, the coefficients of collinear features are not unique, so any of the solutions will do.
        diagonal *= 1 + jitter
        jitter *= 10


def _factorize_by_qr(objective: Objective, sample_indices: Ints, scales_by_term: list[Floats]) -> Floats:
    """Return a lower triangular L with L·Lᵀ = l2·I + Σ AᵀA, by a QR factorisation of √l2·I stacked on the matrices A.

    For a Hessian of k outputs, `scales_by_term` has k arrays of shape (k, len(sample_indices)). Each defines one A,
    whose rows are the inputs of those samples times each output's scale. This is slower than Cholesky, but keeps the
    digits that AᵀA loses when a large sentinel value, such as 1e9 for "missing", fills several features of a sample.
    """
    # The intercepts get a small ridge, since the loss has no curvature along changing them all equally.
    intercept_root = _QR_INTERCEPT_RIDGE * np.abs(scales_by_term[0]).max()
    ridge_roots = [math.sqrt(objective.penalty.l2)] * (objective.n_inputs - 1) + [intercept_root]
    upper_factor = np.diag(ridge_roots * len(scales_by_term)).T  # in Fortran order, for LAPACK
    block_size = min(len(upper_factor), _QR_BLOCK_SIZE)

    # dtpqrt updates a triangular factor with further rows. Its first argument is how many of them are upper
    # trapezoidal: none of a chunk's, and all of the diagonal matrix's below.
    for scales in scales_by_term:
        variables = ParameterIndices.from_shape(objective.n_inputs, len(scales))
        for chunk in iter_design_chunks(objective, variables, sample_indices, scales):
            upper_factor = dtpqrt(0, block_size, upper_factor, chunk, overwrite_a=True)[0]

    # Regularise the directions whose curvature is below the round-off of the columns, or their steps would be noise.
    min_pivots = np.diag(_QR_MIN_PIVOT * np.linalg.norm(upper_factor, axis=0))
    upper_factor = dtpqrt(len(min_pivots), block_size, upper_factor, min_pivots, overwrite_a=True)[0]
    return np.asfortranarray(upper_factor.T)


def raise_if_overflowed(diagonal: Floats) -> None:
    """Raise ValueError if the diagonal of a Hessian contains inf or NaN."""
    if not diagonal.max() < math.inf:
        raise ValueError(OVERFLOW_MESSAGE)
