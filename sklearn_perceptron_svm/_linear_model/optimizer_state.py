"""The per-feature state that `partial_fit` keeps between batches.

Each column has a *record*: a fixed number of float64 *fields*, such as its weights and their accumulators. Only the
columns that have occurred are stored, so a batch costs time in proportion to the columns that it uses, even among
millions of hashed features. An array of records has shape (n_fields, len(columns)).
"""

import weakref
from copy import copy

import numpy as np

from .._utils.sparse import allocate_lazy_zeros
from .._utils.typing import Floats, Ints


class SparseOptimizerState:
    """A map from each of `n_columns` columns to its record, which is all zeros until it is written.

    An instance never changes what it returns: `with_records` makes a new one. The two share a table, and the new
    records stay *pending* until the new state is first read, which flushes them to the table. A `partial_fit` that
    fails therefore leaves the previous state valid. If the previous state is still referenced at the time of the
    flush, as by a prediction in another thread, the table is copied first (copy-on-write).
    """

    def __init__(
        self, n_columns: int, columns: Ints, records: Floats, previous: SparseOptimizerState | None = None
    ) -> None:
        """Hold `records` for `columns`. Every other column has its record in `previous`, or zeros."""
        self.n_columns = n_columns
        self._pending: tuple[Ints, Floats] | None = (columns, records)
        self._table: _RecordTable | None = None
        self._previous: weakref.ref[SparseOptimizerState] | None = None
        if previous is not None:
            self._table = previous._flush()
            self._table.reserve_slots(columns)
            self._previous = weakref.ref(previous)

    def read_records(self, columns: Ints) -> Floats:
        """Return a copy of the records of `columns`, with shape (n_fields, len(columns))."""
        table = self._flush()
        slots = table.slots.take(columns)
        # A slot past the end was reserved by a later state in its copy of the table. Clipping maps it to zeros.
        return table.records.take(slots, axis=0, mode="clip").T.copy()

    def read_all_records(self) -> tuple[Ints, Floats]:
        """Return every column that may have a non-zero record, and the records. The caller must not modify them."""
        pending = self._pending  # Read once, since another thread may flush.
        if pending is not None and self._table is None:
            return pending
        columns = np.flatnonzero(self._flush().slots)
        return columns, self.read_records(columns)

    def with_records(self, columns: Ints, records: Floats) -> SparseOptimizerState:
        """Return a new state in which `columns` have these `records`, and all other columns are unchanged."""
        return SparseOptimizerState(self.n_columns, columns, records, previous=self)

    def _flush(self) -> _RecordTable:
        """Write the pending records, if any, to the table, and return the table.

        This is idempotent, so it is safe to repeat after an interrupt, or to run in two threads that predict at once.
        """
        pending = self._pending
        if pending is not None:
            columns, records = pending
            table = self._table
            if table is None:
                table = _RecordTable(self.n_columns, n_fields=len(records))
                table.reserve_slots(columns)

            is_previous_alive = self._previous is not None and self._previous() is not None
            if is_previous_alive:
                table = table.copy_records()

            table.records[table.slots.take(columns)] = records.T
            # In this order, so that a state without pending records always has its table.
            self._table = table
            self._pending = None

        assert self._table is not None
        return self._table


class _RecordTable:
    """A growable array of records, in which the record of a column is `records[slots[column]]`.

    The first and the last row of `records` stay zero. Slot 0 is that of every column without a record.
    """

    def __init__(self, n_columns: int, n_fields: int) -> None:
        self.slots = allocate_lazy_zeros(n_columns, np.uint32)
        self.records = np.zeros((1, n_fields))
        self.slot_count = 1  # the slots in use, including slot 0

    def copy_records(self) -> _RecordTable:
        """Return a table with a copy of `records`. It shares `slots`, since an assigned slot never changes."""
        table = copy(self)
        table.records = self.records.copy()
        return table

    def reserve_slots(self, columns: Ints) -> None:
        """Assign a slot to each of `columns` that has none. Their records remain zero."""
        new_columns = columns[self.slots.take(columns) == 0]
        if len(new_columns) == 0:
            return

        start = self.slot_count
        stop = start + len(new_columns)
        if stop >= len(self.records):  # At least double the capacity.
            n_fields = self.records.shape[1]
            self.records = np.concatenate([self.records, np.zeros((stop, n_fields))])
        self.slot_count = stop
        self.slots[new_columns] = np.arange(start, stop)
