"""Gram matrices of scaled columns of X, from which the Hessians of the logistic loss are assembled.

The inputs of the model are the features of X, followed by a constant input for the intercept: 1, or 0 if the intercept
is not fitted. A variable is one entry of the parameter array, identified by its input and its output. Given `scales`
for each output and sample, the design matrix A has one column per variable:

    A[i, variable] = (value of the variable's input in sample i) · scales[the variable's output, i]

The Gram matrix is AᵀA. Compiled loops read X as the arrays (data, indices, indptr) of the CSR format, with
`indices=None` if it is dense.

An *output* is one linear score: there is one for two classes, and otherwise one per class.

`get_column_index(indices, start, entry)` is the column of an entry in the row that begins at `start`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._numba.jit import jit
from ..._utils.parallel import map_in_parallel, raise_if_cancelled
from ..._utils.typing import Floats, Ints, Matrix
from ..rows import FlatRows, get_column_index
from .objective import Objective

# The target number of entries in a chunk of A, so that it stays in the CPU cache until it has been multiplied.
_CHUNK_ENTRIES = 100_000
# The minimum number of samples in a chunk of A.
_MIN_CHUNK_SIZE = 256
# Below this fraction of stored entries in X, sparse outer products are faster than a dense matrix product.
_MAX_SPARSE_DENSITY = 0.15
# The cost of one pair of entries in a sparse outer product, in multiplications of a dense matrix product.
_SPARSE_PAIR_COST = 20
# The overhead of building a row of A, as a number of extra columns in the dense matrix product.
_OVERHEAD_COLUMNS = 30
# A Gram matrix that costs more than this many multiplications is computed in parallel.
_MIN_PARALLEL_COST = 30_000_000
# The number of parallel tasks. It is independent of the thread count, so that sums round identically on every host.
_N_TASKS = 4


class ParameterIndices(NamedTuple):
    """A list of variables, as a NumPy index into a parameter array of shape (n_inputs, n_outputs)."""

    inputs: Ints
    outputs: Ints

    @classmethod
    def from_shape(cls, n_inputs: int, n_outputs: int) -> ParameterIndices:
        """Return every variable, ordered by output and then by input."""
        outputs, inputs = np.divmod(np.arange(n_inputs * n_outputs), n_inputs)
        return cls(inputs, outputs)


def compute_gram_matrix(
    objective: Objective, variables: ParameterIndices, sample_indices: Ints, scales: Floats
) -> Floats:
    """Return AᵀA, of shape (n_variables, n_variables), for the samples `sample_indices` of `objective.X`.

    `scales` has one row per output and one column per entry of `sample_indices`.
    """
    X = objective.X
    n_samples = len(sample_indices)
    n_variables = len(variables.inputs)
    use_sparse_products = len(scales) == 1 and has_low_density(X)

    @np.errstate(all="ignore")
    def compute_partial_gram(block: slice) -> Floats:
        if use_sparse_products:
            return _compute_sparse_gram(objective, variables.inputs, sample_indices[block], scales[0, block])
        chunks = iter_design_chunks(objective, variables, sample_indices[block], scales[:, block])
        first_chunk = next(chunks)
        partial_gram = first_chunk.T @ first_chunk
        for chunk in chunks:
            partial_gram += chunk.T @ chunk
        return partial_gram

    if use_sparse_products:
        cost_per_sample = _SPARSE_PAIR_COST * (X.size / X.shape[0]) ** 2
    else:
        cost_per_sample = (n_variables + _OVERHEAD_COLUMNS) ** 2
    # Each task returns a whole Gram matrix, so it should have more samples than there are variables.
    is_parallel = n_samples * cost_per_sample > _MIN_PARALLEL_COST and n_samples > _N_TASKS * n_variables
    block_size = math.ceil(n_samples / _N_TASKS) if is_parallel else n_samples

    blocks = [slice(start, start + block_size) for start in range(0, n_samples, block_size)]
    partial_grams = map_in_parallel(compute_partial_gram, blocks)
    return sum(partial_grams[1:], start=partial_grams[0])


def has_low_density(X: Matrix) -> bool:
    """Return whether X stores so few entries that sparse outer products are faster than a dense matrix product."""
    return X.size < _MAX_SPARSE_DENSITY * X.shape[0] * X.shape[1]


def _compute_sparse_gram(objective: Objective, inputs: Ints, sample_indices: Ints, scales: Floats) -> Floats:
    """Return AᵀA for the `inputs` of a single output, as a sum of sparse outer products of the rows of A."""
    n_variables = len(inputs)
    input_to_variable = np.full(objective.n_inputs, n_variables, dtype=np.uint32)
    input_to_variable[inputs] = np.arange(n_variables)

    half_gram = np.zeros((n_variables, n_variables))
    workspace = (np.empty(n_variables + 1, dtype=np.uint32), np.empty(n_variables + 1))
    intercept_input = float(objective.fit_intercept)
    _add_outer_products(
        objective.X_rows, sample_indices, scales, intercept_input, input_to_variable, workspace, half_gram
    )

    half_gram.flat[:: n_variables + 1] /= 2  # Adding the transpose counts the diagonal twice.
    return half_gram + half_gram.T


@jit
def _add_outer_products(
    X_rows: FlatRows,
    sample_indices: Ints,
    scales: Floats,
    intercept_input: float,
    input_to_variable: Ints,
    workspace: tuple[Ints, Floats],
    half_gram: Floats,
) -> None:
    """Add the outer product of each row of A to `half_gram`, each pair of entries on only one side of the diagonal.

    `input_to_variable` holds each input's column in A, or n_variables if it has none. `workspace` is two arrays of
    length n_variables + 1.
    """
    data, indices, indptr = X_rows
    row_variables, row_values = workspace
    n_variables = len(half_gram)

    for i in range(len(sample_indices)):
        # Gather the row of A without branches: an input that has no variable is overwritten by the next one.
        row_variables[0] = input_to_variable[-1]
        row_values[0] = intercept_input * scales[i]
        n_entries = int(input_to_variable[-1] < n_variables)
        start = indptr[sample_indices[i]]
        for entry in range(start, indptr[sample_indices[i] + 1]):
            variable = input_to_variable[get_column_index(indices, start, entry)]
            row_variables[n_entries] = variable
            row_values[n_entries] = data[entry] * scales[i]
            n_entries += variable < n_variables

        for first in range(n_entries):
            first_variable = row_variables[first]
            first_value = row_values[first]
            for second in range(first + 1):
                half_gram[first_variable, row_variables[second]] += first_value * row_values[second]


def iter_design_chunks(
    objective: Objective, variables: ParameterIndices, sample_indices: Ints, scales: Floats
) -> Iterator[Floats]:
    """Yield consecutive rows of the design matrix A, as dense chunks of shape (chunk_size, n_variables)."""
    n_variables = len(variables.inputs)
    chunk_size = max(_CHUNK_ENTRIES // n_variables, _MIN_CHUNK_SIZE, n_variables // 2)
    dense_row = np.zeros(objective.n_inputs)
    dense_row[-1] = objective.fit_intercept
    # With unsigned indices, numba omits its check for negative ones.
    variables = ParameterIndices(variables.inputs.astype(np.uint32), variables.outputs.astype(np.uint32))

    for start in range(0, len(sample_indices), chunk_size):
        raise_if_cancelled()
        chunk_indices = sample_indices[start : start + chunk_size]
        chunk_scales = scales[:, start : start + chunk_size].T.copy()
        chunk = np.empty((len(chunk_indices), n_variables))
        _fill_design_chunk(*objective.X_rows, chunk_indices, variables, chunk_scales, dense_row, chunk)
        yield chunk


@jit
def _fill_design_chunk(
    data: Floats,
    indices: Ints | None,
    indptr: Ints,
    sample_indices: Ints,
    variables: ParameterIndices,
    scales: Floats,
    dense_row: Floats,
    chunk: Floats,
) -> None:
    """Fill `chunk` with the rows of A for `sample_indices`. Here `scales` has shape (len(sample_indices), n_outputs).

    `dense_row` is a workspace of length n_inputs. It holds zeros, and the intercept's input in its last entry.
    """
    inputs, outputs = variables
    n_inputs = len(dense_row)
    n_outputs = scales.shape[1]
    # Whether `variables` is `ParameterIndices.from_shape(n_inputs, n_outputs)`.
    has_all_variables = len(inputs) == n_inputs * n_outputs
    for variable in range(len(inputs)):
        has_all_variables &= outputs[variable] * n_inputs + inputs[variable] == variable

    for i in range(len(sample_indices)):
        start = indptr[sample_indices[i]]
        stop = indptr[sample_indices[i] + 1]

        # Read a subset of a dense row directly from X, without copying the row. The intercept lies past its end.
        if indices is None and not has_all_variables:
            for variable in range(len(inputs)):
                entry = start + inputs[variable]
                chunk[i, variable] = (data[entry] if entry < stop else dense_row[-1]) * scales[i, outputs[variable]]
            continue

        for entry in range(start, stop):
            dense_row[get_column_index(indices, start, entry)] = data[entry]

        if has_all_variables:  # Without indirect indexing, this loop vectorises.
            for output in range(n_outputs):
                for j in range(n_inputs):
                    chunk[i, np.uint64(output * n_inputs + j)] = dense_row[j] * scales[i, output]
        else:
            for variable in range(len(inputs)):
                chunk[i, variable] = dense_row[inputs[variable]] * scales[i, outputs[variable]]

        if indices is not None:  # Reset the workspace for the next sparse row.
            for entry in range(start, stop):
                dense_row[indices[entry]] = 0
