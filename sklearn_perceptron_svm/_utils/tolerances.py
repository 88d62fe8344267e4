"""Tolerances for round-off that the kernels, the dual solver and the SVM formulations share."""

# Added to a divisor, or used as its lower bound, so that it is not 0.
TINY = 1e-300
# The round-off in a value that took a few operations, in units in the last place.
ROUNDOFF_ULPS = 4
# The round-off in a long float64 sum, relative to the sum of the magnitudes of its terms.
SUMMATION_RTOL = 1e-13
# Two sums of the caller's numbers, such as weights, count as equal within this relative difference.
EQUALITY_RTOL = 1e-12
# A quantity counts as 0 below this fraction of its scale.
ZERO_RTOL = 1e-9
# A change in the scores is negligible below this fraction of their scale.
SCORE_RTOL = 1e-8
# An estimate of a gradient's typical round-off, times this factor, bounds the round-off in every entry.
ROUNDOFF_BOUND_FACTOR = 8
