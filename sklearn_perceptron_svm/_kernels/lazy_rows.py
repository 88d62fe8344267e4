"""Access by row to the diagonal blocks of a kernel matrix K, for compiled SMO, which reads only a few of the rows.

Each block belongs to one dual problem, and has a row and a column for each of that problem's variables.

Indices are cast to `np.uint64`, which removes numba's check for negative indices.
"""

from typing import NamedTuple

import numpy as np

from .._numba.jit import jit_subroutine
from .._utils.typing import Floats, Ints


class LazyRows(NamedTuple):
    """The rows of K's blocks. If K is in memory, a row is gathered from it into `values` on first use.

    Otherwise all rows were computed in advance, and `stored_matrix` is empty.

    Attributes
    ----------
    stored_matrix : ndarray of shape (n_samples, n_samples) or (0, 0)
    shift : float
        A constant that is subtracted from every gathered entry, so that nearly equal entries keep their differences in
        float32. SMO's steps in β sum to 0, so the constant does not change them.
    values : ndarray
        The buffer that holds the available rows, one after another.
    rows : ndarray of shape (n_variables,)
        Each variable's row in `stored_matrix`.
    diagonal : ndarray of shape (n_variables,)
        The diagonal of the blocks, with `shift` already subtracted.
    row_stops : ndarray of shape (n_variables + 1,)
        The position in `values` at which each variable's row ends, or 0 if it has not been gathered. The last element
        is the number of gathered entries in `values`.
    """

    stored_matrix: Floats
    shift: float
    values: Floats
    rows: Ints
    diagonal: Floats
    row_stops: Ints


@jit_subroutine
def reset_row_buffer(blocks: LazyRows) -> None:
    """Let the next block's rows overwrite those of the previous block, so that the buffer stays in the CPU cache."""
    blocks.row_stops[-1] = 0


@jit_subroutine
def fetch_row_start(blocks: LazyRows, start: int, size: int, i: int) -> int:
    """Return where row i of a block starts in `blocks.values`, after gathering it if necessary.

    The block has the `size` variables from `start` on, and i is relative to `start`.
    """
    stored_matrix, shift, values, rows, _, row_stops = blocks
    variable = start + i
    if not row_stops[variable]:
        n_gathered = row_stops[-1]
        source = stored_matrix[rows[variable]]
        columns = rows[start:]
        destination = values[n_gathered:]
        for j in range(size):
            destination[j] = source[np.uint64(columns[j])] - shift
        row_stops[variable] = n_gathered + size
        row_stops[-1] = n_gathered + size
    return int(row_stops[variable]) - size
