"""The cost model by which the dual solver chooses between its strategies. Costs are estimated nanoseconds.

A multiplier is free if it lies strictly between its bounds. A presolve has stalled if it stopped above its tolerance. A
problem is degenerate if far more multipliers are near the margin than are free. K is the kernel matrix.
"""

from typing import Any

from .._numba.jit import jit_subroutine
from .._utils.cost_model import STORED_ENTRY_COST

# The largest number of a linear kernel's weights that cvxopt takes as variables.
MAX_EXPLICIT_FEATURES = 2000
# The largest number of bounded multipliers of a degenerate problem that cvxopt takes in one outer iteration.
MAX_DEGENERATE_CANDIDATES = 200


@jit_subroutine
def estimate_smo_cost(size: int, n_steps: int, n_entries: int) -> float:
    """Return the cost of `n_steps` SMO steps on `size` variables, and of reading `n_entries` further kernel values.

    The coefficients are empirical. The constant added to `size` stands for the fixed overhead of a step.
    """
    return STORED_ENTRY_COST * ((size + 300) * (n_steps / 2 + size) + n_entries)


@jit_subroutine
def choose_subproblem_size(n_free: Any, n_stalls: int) -> Any:
    """Return how many multipliers cvxopt takes from a stalled presolve that has `n_free` free multipliers.

    The area of their block of K grows linearly with the number of consecutive stalls. `n_free` may be an array.
    """
    return (n_free + 64) * (1 + n_stalls / 2) ** 0.5


@jit_subroutine
def estimate_block_iteration_cost(size: Any) -> Any:
    """Return the cost of one cvxopt iteration on a block of K with `size` rows, which may be an array.

    It is that of a Cholesky factorisation, with the size increased to account for the overhead of Python.
    """
    return (size + 250.0) ** 3 / 300
