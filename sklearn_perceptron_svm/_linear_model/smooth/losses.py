"""Compiled cross-entropy losses, binary (sigmoid) and multiclass (softmax), with their gradients and probabilities.

Samples are processed in chunks, by short loops over the chunk that the compiler can vectorise. For the same reason,
exp and log1p are vectorisable implementations and not calls to the math library.

X is given as the arrays (data, indices, indptr) of the CSR format, with `indices=None` if it is dense.
"""

import math

import numpy as np

from ..._kernels.functions import EXP, KernelFunction, apply_kernel_function
from ..._numba.jit import jit, jit_inline
from ..._utils.typing import Floats, Ints
from ..rows import FlatRows, add_row_strictly, compute_row_score

# `apply_kernel_function(values, _EXP)` replaces `values` by exp(values), with SIMD instructions.
_EXP = KernelFunction(EXP)
# The lower bound on the argument of exp. Subnormal arithmetic is slow, and exp(−300)² is still a normal number.
_MIN_EXPONENT = -300.0
# The maximum number of samples in a chunk.
_MAX_CHUNK_SIZE = 256
# The target number of entries of X in a chunk, so that they stay in the CPU cache from the scores to the gradient.
_CHUNK_ENTRIES = 16_000
# 1/19, 1/17, …, 1/3, 1: the Taylor coefficients of atanh(r)/r in r², in the order of Horner's method.
_ATANH_COEFFICIENTS = tuple(1 / n for n in range(19, 0, -2))
# The layout of a float64.
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023


@jit
def compute_sigmoid_loss(
    X_rows: FlatRows,
    labels: Ints,
    sample_weight: Floats,
    parameters: Floats,
    error_probabilities: Floats,
    gradient: Floats,
) -> float:
    """Return the weighted binary cross-entropy, and add its gradient to `gradient`.

    `labels` are 0 or 1. `parameters` and `gradient` have shape (n_features + 1,), with the intercept last.
    `error_probabilities`, of shape (n_samples,), is filled with the probability of each sample's incorrect class.

    With z the score, signed so that z > 0 favours the incorrect class, the loss is log(1 + exp(z)). It is evaluated as
    log1p(exp(−|z|)) + max(z, 0), which cannot overflow.
    """
    data, indices, indptr = X_rows
    scores = np.empty(_MAX_CHUNK_SIZE)
    score_gradient = scores  # ∂loss/∂score overwrites each score.
    odds = np.empty(_MAX_CHUNK_SIZE)  # exp(−|z|), the odds of the less likely class
    loss = 0.0
    intercept_gradient = 0.0

    # A multiple of 8 samples that have about `_CHUNK_ENTRIES` entries together.
    n_entries = int(indptr[-1] - indptr[0])
    chunk_size = min(_MAX_CHUNK_SIZE, 8 + _CHUNK_ENTRIES * len(labels) // (n_entries + 1) // 8 * 8)

    for start in range(0, len(labels), chunk_size):
        stop = min(start + chunk_size, len(labels))
        size = stop - start
        chunk_labels = labels[start:stop]
        chunk_weights = sample_weight[start:stop]
        chunk_probabilities = error_probabilities[start:stop]

        _compute_scores(data, indices, indptr[start : stop + 1], parameters, scores)
        for i in range(size):
            odds[i] = max(-abs(scores[i]), _MIN_EXPONENT)
        apply_kernel_function(odds[:size], _EXP)

        for i in range(size):
            sign = 1.0 - 2.0 * chunk_labels[i]
            z = sign * scores[i]
            loss += chunk_weights[i] * (_log1p(odds[i]) + (0.0 if z < 0 else z))
            chunk_probabilities[i] = (odds[i] if z < 0 else 1.0) / (1 + odds[i])
            score_gradient[i] = sign * chunk_weights[i] * chunk_probabilities[i]
            intercept_gradient += score_gradient[i]
        _add_coef_gradient(data, indices, indptr[start : stop + 1], score_gradient, gradient)

    gradient[-1] += intercept_gradient
    return loss


@jit_inline
def _compute_scores(data: Floats, indices: Ints | None, indptr: Ints, parameters: Floats, scores: Floats) -> None:
    """Set `scores[i]` to w·X[i] + b, where `parameters` is w followed by b.

    Dense rows are unrolled four at a time, which amortises the loads of w and the overhead of a short loop.
    """
    n_unrolled = (len(indptr) - 1) // 4 * 4 if indices is None else 0
    for i in range(0, n_unrolled, 4):
        start0, start1, start2, start3 = indptr[i], indptr[i + 1], indptr[i + 2], indptr[i + 3]
        score0 = score1 = score2 = score3 = parameters[-1]
        for feature in range(start1 - start0):
            score0 += data[start0 + feature] * parameters[feature]
            score1 += data[start1 + feature] * parameters[feature]
            score2 += data[start2 + feature] * parameters[feature]
            score3 += data[start3 + feature] * parameters[feature]
        scores[i], scores[i + 1], scores[i + 2], scores[i + 3] = score0, score1, score2, score3

    for i in range(n_unrolled, len(indptr) - 1):
        scores[i] = compute_row_score(data, indices, indptr[i], indptr[i + 1], parameters)[0]


@jit_inline
def _add_coef_gradient(
    data: Floats, indices: Ints | None, indptr: Ints, score_gradient: Floats, gradient: Floats
) -> None:
    """Add Xᵀ·score_gradient to the first n_features entries of `gradient`. Dense rows are unrolled four at a time."""
    n_unrolled = (len(indptr) - 1) // 4 * 4 if indices is None else 0
    for i in range(0, n_unrolled, 4):
        start0, start1, start2, start3 = indptr[i], indptr[i + 1], indptr[i + 2], indptr[i + 3]
        factor0 = score_gradient[i]
        factor1 = score_gradient[i + 1]
        factor2 = score_gradient[i + 2]
        factor3 = score_gradient[i + 3]
        for feature in range(start1 - start0):
            gradient[feature] += (
                data[start0 + feature] * factor0
                + data[start1 + feature] * factor1
                + data[start2 + feature] * factor2
                + data[start3 + feature] * factor3
            )

    for i in range(n_unrolled, len(indptr) - 1):
        # gradient[:-1] += score_gradient[i]·X[i], without fused multiply-adds.
        add_row_strictly(data, indices, indptr[i], indptr[i + 1], score_gradient[i], gradient)


@jit
def compute_softmax_loss(
    scores: Floats,
    intercepts: Floats,
    labels: Ints,
    sample_weight: Floats,
    probabilities: Floats,
    offset: int,
    intercept_gradient: Floats,
) -> float:
    """Return the weighted multiclass cross-entropy of a block of samples.

    `scores`, of shape (n_classes, len(labels)), holds w·x without the intercepts. It is overwritten with ∂loss/∂score,
    whose row sums are added to `intercept_gradient`. The softmax probabilities are written to
    `probabilities[:, offset : offset + len(labels)]`.

    A sample's loss is log Σₖ exp(scoreₖ − max_score) + max_score − true_score. The incorrect classes are summed
    separately from the true class, since 1 − p would lose every digit when its probability p is near 1.
    """
    max_score = np.empty(_MAX_CHUNK_SIZE)
    inverse_normalizer = max_score  # 1 / Σₖ exp(scoreₖ − max_score) overwrites each maximum.
    true_exp = np.empty(_MAX_CHUNK_SIZE)  # exp(true_score − max_score)
    true_score = np.empty(_MAX_CHUNK_SIZE)  # the score of the sample's label
    incorrect_exp_sum = np.empty(_MAX_CHUNK_SIZE)  # Σ exp(score − max_score) over the incorrect classes
    loss = 0.0

    for start in range(0, len(labels), _MAX_CHUNK_SIZE):
        stop = min(start + _MAX_CHUNK_SIZE, len(labels))
        size = stop - start
        chunk_labels = labels[start:stop]
        chunk_weights = sample_weight[start:stop]

        # Add the intercepts, and find each sample's maximum score.
        for i in range(size):
            true_score[i] = max_score[i] = scores[chunk_labels[i], start + i] + intercepts[chunk_labels[i]]
            incorrect_exp_sum[i] = 0
        for output in range(len(scores)):
            chunk = scores[output, start:stop]
            intercept = intercepts[output]
            for i in range(size):
                chunk[i] += intercept
                max_score[i] = max(max_score[i], chunk[i])

        # Replace each score by exp(score − max_score).
        for output in range(len(scores)):
            chunk = scores[output, start:stop]
            for i in range(size):
                chunk[i] = max(chunk[i] - max_score[i], _MIN_EXPONENT)
            apply_kernel_function(chunk, _EXP)
            for i in range(size):
                incorrect_exp_sum[i] += 0.0 if chunk_labels[i] == output else chunk[i]
        for i in range(size):
            true_exp[i] = scores[chunk_labels[i], start + i]

        # Accumulate the loss. If the true class has the maximum score, normalizer − 1 needs no subtraction.
        for i in range(size):
            normalizer_minus_1 = incorrect_exp_sum[i] if true_exp[i] == 1 else true_exp[i] + incorrect_exp_sum[i] - 1
            loss += chunk_weights[i] * (
                _log1p(normalizer_minus_1) + (0.0 if max_score[i] == true_score[i] else max_score[i] - true_score[i])
            )
            inverse_normalizer[i] = 1 / (true_exp[i] + incorrect_exp_sum[i])

        # Normalise. ∂loss/∂score is weight·(p − 1) for the true class, and weight·p for the others.
        for output in range(len(scores)):
            chunk = scores[output, start:stop]
            chunk_probabilities = probabilities[output, offset + start : offset + stop]
            gradient_sum = 0.0
            for i in range(size):
                chunk_probabilities[i] = chunk[i] * inverse_normalizer[i]
                numerator = -incorrect_exp_sum[i] if chunk_labels[i] == output else chunk[i]
                chunk[i] = numerator * inverse_normalizer[i] * chunk_weights[i]
                gradient_sum += chunk[i]
            intercept_gradient[output] += gradient_sum
    return loss


@jit_inline
def _log1p(x: float) -> float:
    """Return log(1 + x) for x ≥ 0, by arithmetic that vectorises.

    Write 1 + x = 2ᵏ·m with 1/√2 ≤ m < √2. Then log(1 + x) = k·log 2 + log m, and log m = 2·atanh(r) with
    r = (m − 1) / (m + 1), whose Taylor series converges quickly.
    """
    # k is read from the exponent bits of √2·(1 + x), and 2⁻ᵏ is built from its exponent bits.
    k = (np.float64(math.sqrt(2) * (1 + x)).view(np.int64) >> _MANTISSA_BITS) - _EXPONENT_BIAS
    m_minus_1 = (1 + x) * np.int64((_EXPONENT_BIAS - k) << _MANTISSA_BITS).view(np.float64) - 1 if k else x

    r = m_minus_1 / (m_minus_1 + 2)
    series = 0.0
    for coefficient in _ATANH_COEFFICIENTS:
        series = series * (r * r) + coefficient
    return k * math.log(2) + 2 * r * series
