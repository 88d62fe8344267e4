"""Blocks of a built-in kernel's matrix K, computed in cache-sized tiles. Each is summed or stored before the next.

Entry (i, j) of a `BlockRanges` is the kernel value of left[blocks.rows[i]] and right[blocks.columns[j]], where `left`
and `right` are sets of points with the same feature layout and precision. In training they are the same set.

A tile is a row-major array of up to `_TILE_HEIGHT` rows. It first receives inner products or negated distances, which
the `KernelFunction` then turns into kernel values. The dense inner products follow the design of a blocked matrix
product (Goto and van de Geijn, 2008):

- The *panel* is a packed copy of the dense features of a tile's columns. All tiles with those columns reuse it.
- A *strip* is a group of adjacent columns in the panel, as many as a SIMD vector has lanes.
- The *stride* is the distance between the rows of a tile: its number of columns, rounded up to whole strips.

A set of points holds its features in two parts: the array `dense`, and the CSR arrays `sparse` or None. The inner
products of the sparse parts come from an *inverted index*, which groups the entries of a tile's columns by feature.

The *rows* and *columns* of a tile are both points. The coordinates of a point are its *features*. Indices are cast to
`np.uint64`, which removes numba's check for negative indices.
"""

from typing import NamedTuple

import numpy as np

from .._numba.jit import jit, jit_subroutine
from .._numba.simd import broadcast_scalar, find_aligned_index, get_lane_count, load_vector, reduce_sum, store_vector
from .._utils.typing import Floats, Ints
from .block_ranges import BlockRanges, OutputBuffer, run_tasks, split_into_tasks, sum_over_tasks
from .distances import EUCLIDEAN, INNER_PRODUCT, RowArrays, fill_distances
from .functions import KernelFunction, evaluate_kernel_vector
from .hybrid_matrix import HybridMatrix
from .inverted_index import InvertedIndex, add_sparse_products, clear_index, fill_index

# Rows in a tile. It must be a multiple of 6, the number of rows that `_multiply_strips` writes at a time.
_TILE_HEIGHT = 48
# The largest number of columns in a tile of dense points. Points with sparse features get twice as many.
_MAX_TILE_WIDTH = 448
# The largest size of a panel, so that it stays in the L2 cache.
_MAX_PANEL_BYTES = 400_000
# Tiles on the diagonal are computed whole even if only a triangle is needed. To limit that waste, a triangular block
# is at least this many tiles wide.
_MIN_DIAGONAL_TILES = 6
# Features that are packed into the panel per pass. With more, the writes would evict each other from the CPU cache.
_FEATURES_PER_PASS = 32


class _TileMode(NamedTuple):
    """What the tile loop does with each kernel value (i, j).

    A mode that works both by row and by column is for symmetric blocks. It has `lower_only`, and each value below the
    diagonal also serves as the value (j, i).
    """

    add_to_rows: bool = False  # sums[i] += value · weights[j]
    add_to_columns: bool = False  # sums[j] += value · weights[i]
    store_rows: bool = False  # values[starts[i] + j] = value
    store_columns: bool = False  # values[starts[j] + i] = value
    lower_only: bool = False  # Only the values with i ≥ j are needed. Each block starts on the diagonal.


_MULTIPLY = _TileMode(add_to_rows=True)
_MULTIPLY_TRANSPOSED = _TileMode(add_to_columns=True)
_MULTIPLY_SYMMETRIC = _TileMode(add_to_rows=True, add_to_columns=True, lower_only=True)
_STORE_ROW_MAJOR = _TileMode(store_rows=True)
_STORE_COLUMN_MAJOR = _TileMode(store_columns=True)
_STORE_SYMMETRIC = _TileMode(store_rows=True, store_columns=True, lower_only=True)
_STORE_TRIANGLE = _TileMode(store_columns=True, lower_only=True)

_UNUSED_SUMS = np.empty(0)
_UNUSED_STARTS = np.empty(0, dtype=np.int64)


class _TileOutput(NamedTuple):
    """The arrays that a `_TileMode` refers to.

    Those that it does not use are empty arrays of the same types, so that one compiled loop serves every mode.
    """

    weights: Floats
    sums: Floats
    values: Floats
    starts: Ints

    @classmethod
    def from_sums(cls, weights: Floats, sums: Floats) -> _TileOutput:
        return cls(weights, sums, weights[:0], _UNUSED_STARTS)

    @classmethod
    def from_storage(cls, values: Floats, starts: Ints) -> _TileOutput:
        return cls(values[:0], _UNUSED_SUMS, values, starts)


class _TilePlan(NamedTuple):
    """The scalar parameters of the tile loop."""

    kernel_function: KernelFunction
    mode: _TileMode
    tile_width: int  # a multiple of `strip_width`
    strip_width: int  # the number of SIMD lanes, or 1 if there are very few columns
    uses_products: bool  # whether the metric is computed from inner products
    has_norm_columns: bool  # whether each dense row ends in −½‖x‖² and 1


def multiply_kernel(
    kernel_function: KernelFunction, points: HybridMatrix, blocks: BlockRanges, weights: Floats, symmetric: bool
) -> Floats:
    """Return, for each row i, Σⱼ entry (i, j) · weights[j]. Only half of a `symmetric` block is computed."""
    mode = _MULTIPLY_SYMMETRIC if symmetric else _MULTIPLY

    def add_terms(task: BlockRanges, sums: Floats) -> None:
        _process_blocks(kernel_function, points, points, task, mode, _TileOutput.from_sums(weights, sums))

    if symmetric:
        tasks = split_into_tasks(blocks, _get_entry_cost(points), lower_only=True)
        return sum_over_tasks(add_terms, tasks, len(blocks.rows))

    # Tasks with disjoint rows can share one vector of sums.
    sums = np.zeros(len(blocks.rows))
    tasks = split_into_tasks(blocks, _get_entry_cost(points), split_rows=True)
    run_tasks(lambda task: add_terms(task, sums), tasks)
    return sums


def fill_kernel_block(
    kernel_function: KernelFunction, points: HybridMatrix, blocks: BlockRanges, out: OutputBuffer, symmetric: bool
) -> None:
    """Write all entries of `blocks` to `out`. Only half of a `symmetric` block is computed."""
    mode = _STORE_SYMMETRIC if symmetric else _STORE_COLUMN_MAJOR
    output = _TileOutput.from_storage(out.values, out.column_starts)
    tasks = split_into_tasks(blocks, _get_entry_cost(points), lower_only=symmetric)
    run_tasks(lambda task: _process_blocks(kernel_function, points, points, task, mode, output), tasks)


def fill_kernel_triangle(
    kernel_function: KernelFunction, points: HybridMatrix, blocks: BlockRanges, out: OutputBuffer
) -> None:
    """Write the entries of `blocks` with i ≥ j to `out`. Each block must start on the diagonal."""
    output = _TileOutput.from_storage(out.values, out.column_starts)
    tasks = split_into_tasks(blocks, _get_entry_cost(points), lower_only=True)
    run_tasks(lambda task: _process_blocks(kernel_function, points, points, task, _STORE_TRIANGLE, output), tasks)


def compute_kernel_sums(
    kernel_function: KernelFunction, queries: HybridMatrix, support: HybridMatrix, weights: Floats
) -> Floats:
    """Return K(queries, support) @ weights, of shape (n_queries,), for prediction.

    The queries are the columns of the block, so that only they are packed into panels, and the support vectors are not.
    """
    sums = np.zeros(len(queries))
    # Copy `weights`, since numba would compile the tile loop again for a read-only or non-contiguous array.
    output = _TileOutput.from_sums(np.array(weights), sums)
    blocks = BlockRanges.from_indices(np.arange(len(support)), np.arange(len(queries)))
    tasks = split_into_tasks(blocks, _get_entry_cost(support))
    run_tasks(
        lambda task: _process_blocks(kernel_function, support, queries, task, _MULTIPLY_TRANSPOSED, output), tasks
    )
    return sums


def compute_kernel_block(
    kernel_function: KernelFunction,
    support: HybridMatrix,
    support_slice: slice,
    queries: HybridMatrix,
    query_slice: slice,
) -> Floats:
    """Return K(support[support_slice], queries[query_slice]), for prediction. It runs in the calling thread."""
    rows = np.arange(support_slice.start, support_slice.stop)
    columns = np.arange(query_slice.start, query_slice.stop)
    values = np.empty((len(rows), len(columns)))
    output = _TileOutput.from_storage(values.ravel(), np.arange(0, values.size, len(columns)))
    blocks = BlockRanges.from_indices(rows, columns)
    _process_blocks(kernel_function, support, queries, blocks, _STORE_ROW_MAJOR, output)
    return values


def _get_entry_cost(points: HybridMatrix) -> float:
    """Return the estimated nanoseconds per kernel value. A SIMD vector holds half as many float64 as float32."""
    return points.layout.cost if points.dense.dtype == np.float32 else 2 * points.layout.cost


def _process_blocks(
    kernel_function: KernelFunction,
    left: HybridMatrix,
    right: HybridMatrix,
    blocks: BlockRanges,
    mode: _TileMode,
    output: _TileOutput,
) -> None:
    """Choose the tile shape and the method for the metric, allocate the buffers, and run the compiled tile loop."""
    layout = left.layout
    uses_products = layout.metric in (INNER_PRODUCT, EUCLIDEAN)
    tile_width, strip_width = _choose_tile_and_strip_width(left, blocks, mode)
    plan = _TilePlan(kernel_function, mode, tile_width, strip_width, uses_products, layout.metric == EUCLIDEAN)

    inverted_index = None
    if uses_products and right.sparse is not None:
        inverted_index = InvertedIndex.allocate(right.sparse, blocks.columns, layout.n_sparse)

    # Euclidean distances from inner products lose digits to cancellation only if both points are far from the origin.
    # `has_cancellation` says that a set contains such a point.
    distance_metric = None
    if not uses_products or (left.has_cancellation and right.has_cancellation):
        distance_metric = layout.metric

    # The workspace holds the column weights, the column sums, the panel, the tile, and padding for SIMD alignment.
    workspace_size = (2 + left.dense.shape[1] + _TILE_HEIGHT) * tile_width + 4 * get_lane_count(left.dense)
    workspace = np.empty(workspace_size, left.dense.dtype)

    left_arrays = (left.dense, left.sparse)
    right_arrays = (right.dense, right.sparse)
    _run_tile_loop(plan, left_arrays, right_arrays, inverted_index, distance_metric, blocks, output, workspace)


def _choose_tile_and_strip_width(points: HybridMatrix, blocks: BlockRanges, mode: _TileMode) -> tuple[int, int]:
    """Return the number of columns in a tile and in a strip. The first is a multiple of the second."""
    n_columns = len(blocks.columns)
    lane_count = get_lane_count(points.dense)
    # With very few columns, a strip would be nearly all padding. Row sums need whole SIMD vectors in any case.
    strip_width = lane_count if mode.add_to_rows or 8 * n_columns > lane_count else 1

    if mode.lower_only:
        n_columns //= _MIN_DIAGONAL_TILES * len(blocks.limits)
    max_width = _MAX_TILE_WIDTH if points.sparse is None else 2 * _MAX_TILE_WIDTH
    row_bytes = points.dense.shape[1] * points.dense.itemsize
    tile_width = max(min(n_columns, max_width, _MAX_PANEL_BYTES // max(row_bytes, 1)), 1)

    n_strips = (tile_width + strip_width - 1) // strip_width
    return n_strips * strip_width, strip_width


@jit
def _run_tile_loop(
    plan: _TilePlan,
    left: RowArrays,
    right: RowArrays,
    inverted_index: InvertedIndex | None,
    distance_metric: int | None,
    blocks: BlockRanges,
    output: _TileOutput,
    workspace: Floats,
) -> None:
    """Compute `blocks` tile by tile, and sum or store each tile as `plan.mode` says.

    `inverted_index` is an empty index for the inner products of sparse features. `distance_metric` requests distances
    that are summed feature by feature. They are separate arguments because numba then omits the code for one that is
    None. All modes share this one function, since it takes seconds to compile.
    """
    kernel_function, mode, tile_width, strip_width, uses_products, has_norm_columns = plan
    left_dense, left_sparse = left
    right_dense, right_sparse = right
    weights, sums, values, starts = output
    is_symmetric = mode.lower_only and (mode.add_to_rows or mode.store_rows)

    column_weights = workspace[find_aligned_index(workspace) :]
    column_sums = column_weights[tile_width:]
    panel = column_sums[tile_width:]
    tile = panel[left_dense.shape[1] * tile_width :]

    for block in range(len(blocks.limits)):
        block_row_start = blocks.limits[block, 0]
        block_row_stop = blocks.limits[block, 1]
        block_column_start = blocks.limits[block, 2]
        block_column_stop = blocks.limits[block, 3]
        if block_row_start >= block_row_stop:
            continue

        for column_start in range(block_column_start, block_column_stop, tile_width):
            # Prepare what all tiles in these columns share.
            column_stop = min(column_start + tile_width, block_column_stop)
            columns = blocks.columns[column_start:column_stop]
            stride = (len(columns) + strip_width - 1) // strip_width * strip_width
            _pack_panel(right_dense, columns, stride, strip_width, has_norm_columns, panel)
            for j in range(stride):
                column_weights[j] = weights[column_start + j] if mode.add_to_rows and j < len(columns) else 0
                column_sums[j] = 0
            if inverted_index is not None:
                # Fill the empty `inverted_index` with the sparse entries of the points `columns`.
                fill_index(right_sparse, columns, inverted_index)

            row_start = column_start if mode.lower_only else block_row_start
            while row_start < block_row_stop:
                # The square on the diagonal of a symmetric block is computed whole, so it is used only by row.
                is_on_diagonal = is_symmetric and row_start < column_stop
                row_stop = min(row_start + _TILE_HEIGHT, column_stop if is_on_diagonal else block_row_stop)
                rows = blocks.rows[row_start:row_stop]

                # Overwrite the tile with the dense inner products. With norm entries, these are −½‖x − x′‖².
                if uses_products and strip_width > 1:
                    _multiply_strips(left_dense, rows, panel, stride, tile)
                elif uses_products:
                    _multiply_columns(left_dense, rows, panel, stride, tile)
                if inverted_index is not None:
                    # Add the inner products of the sparse features to the tile.
                    add_sparse_products(left_sparse, rows, inverted_index, tile, stride)
                if distance_metric is not None:
                    # For `EUCLIDEAN`, recompute only the entries that suffered cancellation. For any other metric,
                    # overwrite every entry with the negated distance.
                    fill_distances(distance_metric, left, rows, right, columns, stride, tile)

                # Convert the entries to kernel values, and sum or store those.
                row_sums = sums[row_start:]
                _evaluate_tile(kernel_function, tile, len(rows), stride, mode.add_to_rows, column_weights, row_sums)
                if mode.add_to_columns and not is_on_diagonal:
                    _add_column_sums(tile, weights[row_start:row_stop], column_sums[:stride])
                limits = (row_start, row_stop, column_start, column_stop)
                if mode.store_rows:
                    _store_rows(tile, stride, limits, values, starts)
                if mode.store_columns and not is_on_diagonal:
                    _store_columns(tile, stride, limits, mode.lower_only, values, starts)
                row_start = row_stop

            if mode.add_to_columns:
                for j in range(len(columns)):
                    sums[column_start + j] += column_sums[j]
            if inverted_index is not None:
                clear_index(right_sparse, columns, inverted_index)


@jit_subroutine
def _pack_panel(
    dense: Floats, columns: Ints, stride: int, strip_width: int, has_norm_columns: bool, panel: Floats
) -> None:
    """Copy dense[columns] into `panel`, with shape (stride / strip_width, n_features, strip_width).

    The last strip is padded with copies of the last column. With `has_norm_columns`, each row of `dense` ends in −½‖x‖²
    and 1. These two are swapped in the panel, so that the inner product of a row with a packed column is
    x·x′ − ½‖x‖² − ½‖x′‖² = −½‖x − x′‖².
    """
    n_features = dense.shape[1]
    for strip_start in range(0, stride, strip_width):
        strip = panel[strip_start * n_features :]
        for feature_start in range(0, n_features, _FEATURES_PER_PASS):
            for lane in range(strip_width):
                source = dense[columns[min(strip_start + lane, len(columns) - 1)]]
                for feature in range(feature_start, min(feature_start + _FEATURES_PER_PASS, n_features)):
                    strip[np.uint64(feature * strip_width + lane)] = source[np.uint64(feature)]

        if has_norm_columns:
            for norm_index in range((n_features - 2) * strip_width, (n_features - 1) * strip_width):
                strip[norm_index + strip_width] = strip[norm_index]
                strip[norm_index] = 1


@jit_subroutine
def _multiply_strips(dense: Floats, rows: Ints, panel: Floats, stride: int, tile: Floats) -> None:
    """Write the inner products of dense[rows] with the panel's columns to `tile`.

    Six rows are multiplied by one strip at a time, so that the six accumulators stay in SIMD registers. An incomplete
    group repeats the last row. The rows are read in place, where BLAS would first copy both operands of every tile.
    """
    n_features = dense.shape[1]
    strip_width = get_lane_count(dense)
    last = len(rows) - 1
    for strip_start in range(0, stride, strip_width):
        for i in range(0, len(rows), 6):
            row0 = dense[rows[i]]
            row1 = dense[rows[min(i + 1, last)]]
            row2 = dense[rows[min(i + 2, last)]]
            row3 = dense[rows[min(i + 3, last)]]
            row4 = dense[rows[min(i + 4, last)]]
            row5 = dense[rows[min(i + 5, last)]]

            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = broadcast_scalar(tile, 0)
            for feature in range(n_features):
                packed = load_vector(panel, strip_start * n_features + feature * strip_width)
                sum0 = sum0 + row0[feature] * packed
                sum1 = sum1 + row1[feature] * packed
                sum2 = sum2 + row2[feature] * packed
                sum3 = sum3 + row3[feature] * packed
                sum4 = sum4 + row4[feature] * packed
                sum5 = sum5 + row5[feature] * packed

            start = i * stride + strip_start
            store_vector(tile, start, sum0)
            store_vector(tile, start + stride, sum1)
            store_vector(tile, start + 2 * stride, sum2)
            store_vector(tile, start + 3 * stride, sum3)
            store_vector(tile, start + 4 * stride, sum4)
            store_vector(tile, start + 5 * stride, sum5)


@jit_subroutine
def _multiply_columns(dense: Floats, rows: Ints, panel: Floats, stride: int, tile: Floats) -> None:
    """Write the inner products of dense[rows] with the panel's columns to `tile`, for strips of one column.

    Each column is then contiguous in the panel, so the SIMD lanes run along the features.
    """
    n_features = dense.shape[1]
    for j in range(stride):
        column = panel[j * n_features : (j + 1) * n_features]
        for i in range(len(rows)):
            row = dense[rows[i]]
            lane_sums = broadcast_scalar(tile, 0)
            for feature in range(0, n_features, get_lane_count(dense)):
                lane_sums = lane_sums + load_vector(row, feature) * load_vector(column, feature)
            tile[i * stride + j] = reduce_sum(lane_sums)


@jit_subroutine
def _evaluate_tile(
    kernel_function: KernelFunction,
    tile: Floats,
    n_rows: int,
    stride: int,
    add_to_rows: bool,
    weights: Floats,
    sums: Floats,
) -> None:
    """Apply `kernel_function` to `tile` in place. With `add_to_rows`, also do sums[:n_rows] += tile @ weights.

    Without it, the tile is processed as one long row, so `stride` need not be a multiple of the lane count. `lane_sums`
    is then discarded.
    """
    n_passes = n_rows if add_to_rows else 1
    length = stride if add_to_rows else n_rows * stride
    for i in range(n_passes):
        lane_sums = broadcast_scalar(tile, 0)
        for j in range(0, length, get_lane_count(tile)):
            kernel_values = evaluate_kernel_vector(tile, i * length + j, kernel_function)
            store_vector(tile, i * length + j, kernel_values)
            lane_sums = lane_sums + kernel_values * load_vector(weights, j)
        if add_to_rows:
            sums[i] += reduce_sum(lane_sums)


@jit_subroutine
def _add_column_sums(tile: Floats, weights: Floats, sums: Floats) -> None:
    """Do sums += weights @ tile, where `tile` has shape (len(weights), len(sums))."""
    for j in range(0, len(sums), get_lane_count(tile)):
        lane_sums = broadcast_scalar(tile, 0)
        for i in range(len(weights)):
            lane_sums = lane_sums + weights[i] * load_vector(tile, i * len(sums) + j)
        store_vector(sums, j, load_vector(sums, j) + lane_sums)


@jit_subroutine
def _store_rows(tile: Floats, stride: int, limits: tuple[int, int, int, int], values: Floats, starts: Ints) -> None:
    """Copy each entry (i, j) of the tile that spans `limits` to values[starts[i] + j]."""
    row_start, row_stop, column_start, column_stop = limits
    for row in range(row_stop - row_start):
        source = tile[row * stride :]
        destination = values[starts[row_start + row] + column_start :]
        for column in range(column_stop - column_start):
            destination[column] = source[column]


@jit_subroutine
def _store_columns(
    tile: Floats, stride: int, limits: tuple[int, int, int, int], lower_only: bool, values: Floats, starts: Ints
) -> None:
    """Copy each entry (i, j) of the tile that spans `limits` to values[starts[j] + i]. `lower_only` skips i < j."""
    row_start, row_stop, column_start, column_stop = limits
    for column in range(column_stop - column_start):
        source = tile[column:]
        destination = values[starts[column_start + column] + row_start :]
        first_row = max(column_start + column - row_start, 0) if lower_only else 0
        for row in range(first_row, row_stop - row_start):
            destination[np.uint64(row)] = source[np.uint64(row * stride)]
