"""The arrays that the perceptron's training modifies, and the averaged weights that follow from them.

An *output* is one binary perceptron, whose `weights` are w followed by the intercept b. A *visit* is the presentation
of one sample to an output, and visits are numbered t = 0, 1, … over all epochs.

The average of the weights over T visits is not accumulated at every visit. Instead, a change Δ of a weight at visit t
adds t·Δ to its `average_offset`, and then the average is `weights - average_offset / T`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..._utils.typing import Floats, Ints, Mask

# An upper bound on the size of a CPU cache line, in float64 values.
_CACHE_LINE_VALUES = 16


class OutputState(NamedTuple):
    """One output's rows of a `PerceptronState`, as compiled code takes them. Each has shape (n_columns,)."""

    weights: Floats
    average_offset: Floats
    cumulative_penalty: Floats


class PerceptronState:
    """Named views of two arrays, `records` and `counts`, through which training modifies both in place.

    `records` has shape (k·n_outputs, n_columns), with the intercept in the last column. It stacks k blocks:

    - `weights`;
    - `average_offset`;
    - `cumulative_penalty`, only if there is a penalty: the number of L1 steps applied to each weight, with a sign.

    `counts` has shape (3, n_outputs). Its rows are:

    - `visit_counts`: the visits so far;
    - `mistake_counts`: the mistakes so far;
    - `mistake_free_visit_counts`: the visits in the epochs without a mistake, since the last mistake.
    """

    def __init__(self, records: Floats, counts: Ints) -> None:
        self.n_outputs = counts.shape[1]
        self._blocks = records.reshape(-1, self.n_outputs, records.shape[1])
        self.weights = self._blocks[0]
        self.average_offset = self._blocks[1]
        # Without a penalty this is an alias of `average_offset` that nothing uses.
        self.cumulative_penalty = self._blocks[-1]

        self._counts = counts
        self.visit_counts = counts[0]
        self.mistake_counts = counts[1]
        self.mistake_free_visit_counts = counts[2]

    def get_output(self, output: int) -> OutputState:
        """Return views of the arrays of one output."""
        return OutputState(self.weights[output], self.average_offset[output], self.cumulative_penalty[output])

    @contextmanager
    def copy_output(self, output: int) -> Iterator[PerceptronState]:
        """Yield a state that holds a copy of this output alone, and write it back unless an exception is raised.

        The copy is padded on both sides, to prevent false sharing of cache lines between threads.
        """
        original = self._blocks[:, output]
        padded_buffer = np.empty(original.size + 2 * _CACHE_LINE_VALUES)
        records = padded_buffer[_CACHE_LINE_VALUES:-_CACHE_LINE_VALUES].reshape(original.shape)
        records[:] = original
        yield PerceptronState(records, self._counts[:, output : output + 1])
        original[:] = records

    def compute_model_weights(self, is_averaged: Mask) -> Floats:
        """Return each output's averaged weights where `is_averaged`, and otherwise its current weights."""
        offset_factors = is_averaged / -np.maximum(self.visit_counts, 1)  # −1/T where averaged, and otherwise 0
        model_weights = self.average_offset * offset_factors[:, None]
        model_weights += self.weights
        return model_weights


def build_initial_records(weights: Floats, has_penalty: bool) -> Floats:
    """Return the `records` of a `PerceptronState` that starts from `weights`, of shape (n_outputs, n_columns)."""
    n_outputs, n_columns = weights.shape
    block_count = 3 if has_penalty else 2
    records = np.zeros((block_count * n_outputs, n_columns))
    records[:n_outputs] = weights
    return records


def build_initial_counts(n_outputs: int) -> Ints:
    """Return the `counts` of a `PerceptronState` that has made no visit."""
    return np.zeros((3, n_outputs), dtype=np.int64)
