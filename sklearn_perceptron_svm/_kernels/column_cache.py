"""The cache of kernel columns, which allocates memory as it fills."""

from typing import Any

import numpy as np

from .._utils.typing import Floats, Ints
from .block_ranges import BlockRanges, OutputBuffer
from .operators import KernelOperator

# The smallest allocation. Each segment adds a pass to every product, so the default cache_size takes only one.
# The operating system commits a segment's pages only as columns are written.
_MIN_SEGMENT_BYTES = 200 * 2**20


class ColumnCache:
    """Columns of a block-diagonal kernel matrix, stored as `dtype` in at most `max_bytes`.

    Block k spans the indices from offsets[k] to offsets[k + 1], and index i corresponds to row rows[i] of
    `kernel_operator`. A cached column holds all rows of its block, and no others.

    The cache grows by adding segments, so it never copies a column or holds one twice.
    No column is evicted: a solver sweeps its free variables in cycles, and so needs the oldest column next.
    """

    def __init__(
        self, kernel_operator: KernelOperator, rows: Ints, offsets: Ints, dtype: Any, max_bytes: float
    ) -> None:
        self.kernel_operator = kernel_operator
        self.rows = rows
        self.offsets = offsets
        self.dtype = dtype
        self.segments: list[Floats] = []

        # Column j begins at segments[segment_indices[j]][starts[j]]. Its segment index is -1 until it is cached.
        self.segment_indices = np.full(len(rows), -1)
        self.starts = np.zeros(len(rows), dtype=np.int64)

        block_sizes = np.diff(offsets)
        # Each index relative to the start of its block, which is its position within a cached column.
        self.indices_in_block = np.arange(len(rows)) - offsets[:-1].repeat(block_sizes)
        self._column_lengths = block_sizes.repeat(block_sizes)
        self._itemsize = np.dtype(dtype).itemsize
        self._max_entries = max_bytes / self._itemsize
        self._free_entries = 0  # at the end of the last segment

    def fetch(self, columns: Ints) -> None:
        """Compute and store those of the ascending `columns` that are missing, as far as `max_bytes` allows."""
        missing = columns[self.segment_indices[columns] < 0]
        while len(missing):
            cumulative_lengths = self._column_lengths[missing].cumsum()
            if cumulative_lengths[0] > self._free_entries:
                segment_size = self._compute_next_segment_size()
                # If `max_bytes` allows no further column, the remaining ones stay uncached.
                if cumulative_lengths[0] > segment_size:
                    return
                self.segments.append(np.empty(segment_size, self.dtype))
                self._free_entries = segment_size
            column_count = cumulative_lengths.searchsorted(self._free_entries, side="right")
            self._append_to_last_segment(missing[:column_count])
            missing = missing[column_count:]

    def _compute_next_segment_size(self) -> int:
        """Return the number of entries that doubles the cache, within `max_bytes` and the size of the matrix."""
        allocated_entries = sum(map(len, self.segments))
        preferred_entries = max(allocated_entries, _MIN_SEGMENT_BYTES // self._itemsize, len(self.rows))
        missing_entries = self._column_lengths[self.segment_indices < 0].sum()
        return int(min(preferred_entries, missing_entries, self._max_entries - allocated_entries))

    def _append_to_last_segment(self, columns: Ints) -> None:
        """Compute `columns`, which must fit in the free entries of the last segment, and record where they are."""
        segment = self.segments[-1]
        lengths = self._column_lengths[columns]
        starts = len(segment) - self._free_entries + lengths.cumsum() - lengths

        column_offsets = columns.searchsorted(self.offsets)
        blocks = BlockRanges.from_offsets(self.rows, self.offsets, self.rows[columns], column_offsets)
        # The output is indexed by the row of the whole matrix, and a column holds only the rows of its block.
        block_starts = columns - self.indices_in_block[columns]
        self.kernel_operator.fill_block(blocks, OutputBuffer(segment, starts - block_starts))

        self.starts[columns] = starts
        self.segment_indices[columns] = len(self.segments) - 1
        self._free_entries -= int(lengths.sum())
