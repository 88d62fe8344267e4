"""The scaling and centring that turn a block of the kernel matrix K into the Hessian P of cvxopt's QP.

cvxopt's variables are x = δ / step_scale, for a step δ in the multipliers. Its gradients are divided by the problem's
`violation_scale`. φᵢ denotes sample i in the kernel's feature space, so that Kᵢⱼ = φᵢ·φⱼ.

`violation_scale` is the typical size of a gradient, to which the tolerances are relative. The round-off in Kᵢⱼ is about
machine epsilon times √(error_scale[i]·error_scale[j]). `triangles` holds the stored rows of K, which are the first
`len(triangles.row_starts)`. A multiplier's box is the interval between its bounds.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._kernels.stored_blocks import StoredBlocks, Triangles, get_entry
from ..._numba.jit import get_index_range, jit, jit_subroutine
from ..._utils.tolerances import ROUNDOFF_ULPS, TINY
from ..._utils.typing import Floats, Ints
from ..state import EPSILON, DualVariables, States

_FLOAT64_EPSILON = EPSILON[np.float64]
# The smallest `step_scale`, as a fraction of the largest allowed. It keeps one very narrow box from setting the scale.
_MIN_STEP_SCALE_FRACTION = 1e-12
# The initial jitter on a diagonal entry of P, relative to its curvature, in machine epsilons of the stored block.
_INITIAL_JITTER_ULPS = 50


class BlockScaling(NamedTuple):
    """Defines P[i, j] = hessian_scale · (K[i, j] − shift[i] − shift[j]).

    The shifts do not change the QP, because its steps sum to 0. They move the origin of the feature space to the sample
    of smallest norm, φₒ, which removes any large common component that would dominate the round-off. They also add a
    typical squared distance to every entry, without which P would be singular:

        K[i, j] − shift[i] − shift[j] = (φᵢ − φₒ)·(φⱼ − φₒ) + typical_squared_distance
    """

    # Shape (n_problems,)
    step_scales: Floats
    hessian_scales: Floats  # step_scale / violation_scale
    # Shape (n_multipliers,)
    kernel_diagonal: Floats  # Kᵢᵢ
    shift: Floats
    hessian_diagonal: Floats  # Pᵢᵢ
    curvature: Floats  # hessian_scale · ‖φᵢ − φₒ‖², kept positive
    jitter: Floats  # added to Pᵢᵢ in a factorisation, so that round-off does not make P indefinite


@jit_subroutine
def choose_step_scale(max_step: float, min_box_width: float, max_box_width: float) -> float:
    """Return the change in a multiplier that corresponds to x = 1: the width of the narrowest box, within limits.

    `max_step` is the upper limit, a step that changes a gradient entry by about `violation_scale`.
    """
    max_step = min(max_step, max_box_width)
    return min(max(min_box_width, _MIN_STEP_SCALE_FRACTION * max_step), max_step)


def compute_block_scaling(blocks: StoredBlocks, variables: DualVariables, states: States) -> BlockScaling:
    """Return the scaling of `blocks`, which has one block for each entry of `states`."""
    matrix = blocks.matrix
    step_scales, hessian_scales = np.empty((2, len(states)))
    shift, hessian_diagonal, curvature, jitter = np.empty((4, len(matrix)))
    kernel_diagonal = matrix.kernel_operator.diagonal[matrix.rows]
    scaling = BlockScaling(step_scales, hessian_scales, kernel_diagonal, shift, hessian_diagonal, curvature, jitter)
    _fill_scaling(scaling, blocks.triangles, matrix.offsets, variables, states, EPSILON[blocks.dtype])
    return scaling


@jit
def _fill_scaling(
    scaling: BlockScaling, triangles: Triangles, offsets: Ints, variables: DualVariables, states: States, epsilon: float
) -> None:
    """Fill in `scaling`, given its `kernel_diagonal`. `epsilon` is the machine epsilon of the values in `triangles`."""
    step_scales, hessian_scales, kernel_diagonal, shift, hessian_diagonal, curvature, jitter = scaling
    for problem in range(len(states)):
        violation_scale = states[problem].violation_scale

        # Choose the origin φₒ among the stored rows. Their diagonal is read again from the stored block, so that it is
        # rounded like the other entries.
        origin = 0
        origin_diagonal = np.inf
        for k in range(offsets[problem], min(offsets[problem + 1], len(triangles.row_starts))):
            kernel_diagonal[k] = get_entry(triangles, k, k)
            if abs(kernel_diagonal[k]) < abs(origin_diagonal):
                origin = k
                origin_diagonal = kernel_diagonal[k]

        # Measure the squared distances from the origin, and the widths of the boxes. Until the last loop, `shift[k]`
        # holds K[origin, k] and `curvature[k]` the unscaled squared distance.
        log_sum = 0.0
        n_positive = 0
        max_squared_distance = 0.0
        min_box_width = np.inf
        max_box_width = TINY
        for k in range(offsets[problem], offsets[problem + 1]):
            shift[k] = get_entry(triangles, origin, k)
            squared_distance = abs(kernel_diagonal[k] - 2 * shift[k] + origin_diagonal)
            curvature[k] = squared_distance
            if squared_distance > 0:
                log_sum += math.log(squared_distance)
                n_positive += 1
                max_squared_distance = max(max_squared_distance, squared_distance)
            box_width = variables.upper[k] - variables.lower[k]
            min_box_width = min(min_box_width, box_width)
            max_box_width = max(max_box_width, box_width)

        step_scale = choose_step_scale(violation_scale / max_squared_distance, min_box_width, max_box_width)
        step_scales[problem] = step_scale
        hessian_scale = step_scale / violation_scale
        hessian_scales[problem] = hessian_scale
        # The geometric mean, or a negligible value if all the samples coincide.
        typical_squared_distance = math.exp(log_sum / n_positive) if n_positive else _FLOAT64_EPSILON / hessian_scale

        for k in get_index_range(offsets, problem):
            shift[k] -= (origin_diagonal + typical_squared_distance) / 2
            hessian_diagonal[k] = hessian_scale * (kernel_diagonal[k] - 2 * shift[k])
            squared_distance = curvature[k] if curvature[k] else typical_squared_distance
            curvature[k] = max(hessian_scale * squared_distance, _FLOAT64_EPSILON)
            # The round-off in Pᵢᵢ, in machine epsilons: that of the shifts, plus that of the kernel value.
            entry_error_scale = hessian_scale * (ROUNDOFF_ULPS * typical_squared_distance + variables.error_scale[k])
            jitter[k] = epsilon * (_INITIAL_JITTER_ULPS * curvature[k] + entry_error_scale)
