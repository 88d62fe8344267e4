"""The history of L-BFGS, and its two-loop recursion (Nocedal, 1980).

The history holds the most recent correction pairs (s, y): a step s between two iterates, and the change y that it made
in the gradient. With an initial inverse Hessian, they define the approximate inverse Hessian of L-BFGS.
"""

import numpy as np

from ..._numba.jit import jit
from ..._utils.typing import Floats
from .hessian import InverseHessian
from .objective import Iterate


class LBFGSHistory:
    """A ring buffer of the last `capacity` correction pairs, each flattened to length `n_parameters`.

    It has one spare slot, so that a new pair can be computed in place and rejected without losing the oldest one.
    """

    def __init__(self, capacity: int, n_parameters: int) -> None:
        self._n_slots = capacity + 1
        self._steps, self._gradient_changes = np.empty((2, self._n_slots, n_parameters))
        self._curvatures = np.empty(self._n_slots)  # sᵀy of each pair
        self._alphas = np.empty(self._n_slots)  # workspace of the two-loop recursion
        self._n_added = 0  # Pair number k is in slot k % n_slots.

    def __len__(self) -> int:
        return min(self._n_added, self._n_slots - 1)

    def clear(self) -> None:
        self._n_added = 0

    def add(self, previous: Iterate, current: Iterate) -> None:
        """Store the pair from `previous` to `current`, unless it violates the curvature condition sᵀy > 0."""
        slot = self._n_added % self._n_slots
        step = self._steps[slot]
        gradient_change = self._gradient_changes[slot]
        np.subtract(current.parameters.ravel(), previous.parameters.ravel(), out=step)
        np.subtract(current.gradient.ravel(), previous.gradient.ravel(), out=gradient_change)

        curvature = step @ gradient_change
        if curvature > 0:
            self._curvatures[slot] = curvature
            self._n_added += 1

    def compute_direction(self, apply_initial_inverse: InverseHessian, gradient: Floats) -> Floats:
        """Return the L-BFGS direction −H⁻¹·gradient, in the shape of `gradient`. The history must not be empty.

        The initial inverse Hessian H₀⁻¹ is `apply_initial_inverse`, scaled by sᵀy / (yᵀH₀⁻¹y) of the newest pair.
        """
        newest = self._n_added - 1
        oldest = self._n_added - len(self)
        steps = self._steps
        gradient_changes = self._gradient_changes

        direction = -gradient.ravel()
        newest_to_oldest = (newest, oldest - 1, -1)
        _apply_corrections(steps, gradient_changes, self._curvatures, newest_to_oldest, self._alphas, direction)

        direction = apply_initial_inverse(direction.reshape(gradient.shape)).ravel()
        newest_slot = newest % self._n_slots
        y = gradient_changes[newest_slot]
        direction *= self._curvatures[newest_slot] / np.vdot(y, apply_initial_inverse(y.reshape(gradient.shape)))

        oldest_to_newest = (oldest, newest + 1, 1)
        _apply_corrections(gradient_changes, steps, self._curvatures, oldest_to_newest, self._alphas, direction)
        return direction.reshape(gradient.shape)


@jit
def _apply_corrections(
    dot_vectors: Floats,
    update_vectors: Floats,
    curvatures: Floats,
    pair_range: tuple[int, int, int],
    alphas: Floats,
    direction: Floats,
) -> None:
    """Run one loop of the two-loop recursion on `direction` d, in place, over the pairs in `range(*pair_range)`.

    The first loop runs backwards, with s as `dot_vectors` and y as `update_vectors`:  α = sᵀd / sᵀy,  d −= α·y.
    The second runs forwards, with the two exchanged, and reads the stored α:          β = yᵀd / sᵀy,  d −= (β − α)·s.
    """
    start, stop, increment = pair_range
    for pair in range(start, stop, increment):
        slot = pair % len(dot_vectors)
        dot_product = 0.0
        for i in range(len(direction)):
            dot_product += dot_vectors[slot, i] * direction[i]

        coefficient = dot_product / curvatures[slot] - (alphas[slot] if increment > 0 else 0.0)
        alphas[slot] = coefficient
        for i in range(len(direction)):
            direction[i] -= coefficient * update_vectors[slot, i]
