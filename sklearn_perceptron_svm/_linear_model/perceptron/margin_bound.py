"""An upper bound on the margin of the training set, from the perceptron's updates.

Suppose that a hyperplane with the unit normal u separates the classes with a margin γ. Then every update Δ of the
weights has u·Δ ≥ γ·step_size (Novikoff). The same holds for the mean update over any run of mistakes, and for any
convex combination of such means, so the norm of that combination is an upper bound on γ·step_size. The best bound
comes from the minimum-norm point of the means' convex hull, which Gilbert's algorithm approaches by one line search
per mean.
"""

import math

import numpy as np

from ..._numba.jit import jit
from ..._utils.typing import Floats


class MarginBound:
    """Watches an array of weights that training modifies in place, and bounds γ·step_size from its changes."""

    def __init__(self, weights: Floats) -> None:
        self._previous_weights = np.empty(len(weights))
        self._hull_point = np.empty(len(weights))  # the convex combination of least norm found so far
        self._has_hull_point = False
        self.track_weights(weights)

    def track_weights(self, weights: Floats) -> None:
        """Measure the next change on this array, from its current values. The bound so far is kept."""
        self._weights = weights
        self._previous_weights[:] = weights

    def tighten(self, mistake_count: int) -> float:
        """Return the new bound, given that `mistake_count` updates have changed the weights since the last call."""
        is_first = not self._has_hull_point
        self._has_hull_point = True
        return _take_gilbert_step(self._hull_point, self._previous_weights, self._weights, 1 / mistake_count, is_first)


@jit
def _take_gilbert_step(
    hull_point: Floats, previous_weights: Floats, weights: Floats, inverse_count: float, is_first: bool
) -> float:
    """Move `hull_point` to the minimum-norm point of the segment from it to the mean update, and return its norm.

    The mean update is `inverse_count * (weights - previous_weights)`. If `is_first`, `hull_point` is uninitialised
    and becomes that update. `previous_weights` is then set to `weights`.
    """
    # For the point p and the mean update d, ‖p + t·(d − p)‖² is minimal at t = p·(p − d) / ‖p − d‖².
    numerator = 0.0
    denominator = 0.0
    for j in range(len(weights)):
        mean_update = inverse_count * (weights[j] - previous_weights[j])
        hull_point[j] = mean_update if is_first else hull_point[j]
        numerator += hull_point[j] * (hull_point[j] - mean_update)
        denominator += (hull_point[j] - mean_update) ** 2
    step_length = min(numerator / denominator, 1.0) if numerator > 0 else 0.0

    squared_norm = 0.0
    for j in range(len(weights)):
        mean_update = inverse_count * (weights[j] - previous_weights[j])
        hull_point[j] += step_length * (mean_update - hull_point[j])
        squared_norm += hull_point[j] ** 2
        previous_weights[j] = weights[j]
    return math.sqrt(squared_norm)
